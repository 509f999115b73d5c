"""What the adapters that minimize the prediction entropy share."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from jsnorm.adaptation.batch_stats import BatchStatsAdapter
from jsnorm.adaptation.inspection import AdaptableLayer
from jsnorm.core.errors import InvalidInputError
from jsnorm.tasks.classification import convert_to_logits, is_probability_distribution
from jsnorm.training.device import is_out_of_memory
from jsnorm.training.optimizer import Optimizer

SGD_MOMENTUM = 0.9
AVERAGE_DECAY = 0.9
"""Of the moving averages of ETA and SAR."""


class EntropyAdapter(BatchStatsAdapter):
    """Uses each batch's own statistics, and optimizes the norm layers' scales and shifts."""

    requires_gradients = True
    _names_without_gradient: Sequence[str] = ()

    def reset_state(self) -> None:
        super().reset_state()
        parameters = [*layer.get_parameters(self.model) for layer in self._list_optimized_layers()]
        self.parameters = [parameter.requires_grad_() for parameter in dict.fromkeys(parameters)]
        kind = self.options.get("optimizer", "sgd")
        self.optimizer = Optimizer(self.parameters, kind, momentum=SGD_MOMENTUM)

    def is_frozen(self, layer: AdaptableLayer) -> bool:
        return False

    def is_adapted(self, layer: AdaptableLayer) -> bool:
        is_optimized = bool(layer.parameter_names) and not self.is_frozen(layer)
        is_updated = is_optimized and layer.name not in self._names_without_gradient
        return is_updated or super().is_adapted(layer)

    def backpropagate_loss(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise self._create_no_gradient_error()
        try:
            loss.backward()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            message = f"{self.name} cannot backpropagate through the model: {error}"
            raise InvalidInputError(message) from error

    def verify_model(self) -> None:
        if not self._list_optimized_layers():
            has_frozen = any(layer.parameter_names for layer in self.source.layers)
            reason = "freeze_top freezes all of them" if has_frozen else "this model has none"
            raise InvalidInputError(
                f"{self.name} adapts the norm layers' scales and shifts; {reason}"
            )
        super().verify_model()

    def verify_trial(self, output: Any, batch_size: int) -> None:
        super().verify_trial(output, batch_size)
        task, layers = self.source.task, self._list_optimized_layers()
        self.backpropagate_loss(task.compute_entropy(task.extract_logits(output, batch_size)))
        if not any(map(self._has_gradient, layers)):
            raise self._create_no_gradient_error()
        self._names_without_gradient = [
            layer.name for layer in layers if layer.is_called and not self._has_gradient(layer)
        ]
        if self._names_without_gradient:
            self.warnings.append(
                f"{self.name} does not update {', '.join(self._names_without_gradient)}: no "
                "gradient reaches these layers, as under torch.no_grad or before a detach."
            )

    def _list_optimized_layers(self) -> list[AdaptableLayer]:
        layers = self.source.layers
        return [layer for layer in layers if layer.parameter_names and not self.is_frozen(layer)]

    def _has_gradient(self, layer: AdaptableLayer) -> bool:
        return any(parameter.grad is not None for parameter in layer.get_parameters(self.model))

    def _create_no_gradient_error(self) -> InvalidInputError:
        return InvalidInputError(
            f"{self.name} needs gradients, but none reaches the norm layers: forward runs under "
            "torch.no_grad or torch.inference_mode, or detaches its result. Remove that, or use "
            "batch_stats"
        )


class FilteringAdapter(EntropyAdapter):
    """Learns only from predictions of low entropy. In segmentation, each pixel is a prediction."""

    @property
    def output_count(self) -> int:
        """A point-cloud checkpoint may predict more classes than the dataset has."""
        return self.source.task.logits_shape[0]

    @property
    def entropy_limit(self) -> float:
        return float(self.options["entropy_limit"]) * math.log(self.output_count)

    def verify_model(self) -> None:
        task = self.source.task
        if task.class_count < 2 or self.output_count < task.class_count:
            raise InvalidInputError(
                f"{self.name} filters by the entropy of class probabilities, and task "
                f"{type(task).__name__} predicts none"
            )
        super().verify_model()

    def compute_entropies(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (P,) entropies and the (P, classes) probabilities of all P predictions."""
        if logits.ndim == 2 and is_probability_distribution(logits):
            logits = convert_to_logits(logits)
        log_probabilities = logits.movedim(1, -1).flatten(end_dim=-2).log_softmax(1)
        probabilities = log_probabilities.exp()
        return -(probabilities * log_probabilities).sum(1), probabilities.detach()
