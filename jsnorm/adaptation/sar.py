"""SAR (Niu et al., 2023): sharpness-aware minimization of the entropy of reliable predictions."""

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from jsnorm.adaptation.entropy import AVERAGE_DECAY, FilteringAdapter
from jsnorm.adaptation.inspection import AdaptableLayer

TOP_LAYER_NAMES = ("layer4", "blocks.9", "blocks.10", "blocks.11", "norm.")
"""The authors freeze the modules whose name contains one of these, and the module `norm`."""


class SarAdapter(FilteringAdapter):
    def reset_state(self) -> None:
        super().reset_state()
        self._source_values = self._copy_parameters()
        self._mean_loss: float | None = None

    def is_frozen(self, layer: AdaptableLayer) -> bool:
        is_top = layer.name == "norm" or any(name in layer.name for name in TOP_LAYER_NAMES)
        return is_top and self.options["freeze_top"]

    @torch.enable_grad()
    def predict_and_update(self, inputs: Tensor) -> Tensor:
        logits = self.compute_logits(inputs)
        entropies, _ = self.compute_entropies(logits)
        is_kept, loss = entropies < self.entropy_limit, None
        if is_kept.any():
            self.backpropagate_loss(entropies[is_kept].mean())
            loss = self._backpropagate_perturbed_loss(inputs, is_kept)
        if loss is None:  # The step still applies the momentum.
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step(self.options["lr"])
        if loss is not None:
            self._update_mean_loss(loss)
        return logits.detach()

    def _backpropagate_perturbed_loss(self, inputs: Tensor, is_kept: Tensor) -> float | None:
        """Replace the gradient by that at the worst nearby point. None if nothing is kept there."""
        values = self._copy_parameters()
        gradients = {p: p.grad for p in self.parameters if p.grad is not None}
        scale = self.options["radius"] / (get_total_norm(gradients.values()) + 1e-12)
        with torch.no_grad():
            for parameter, gradient in gradients.items():
                parameter.addcmul_(gradient, scale).grad = None
        entropies, _ = self.compute_entropies(self.compute_logits(inputs))
        kept = entropies[is_kept & (entropies < self.entropy_limit)]
        if len(kept):
            self.backpropagate_loss(kept.mean())
        self._load_parameters(values)
        return kept.mean().item() if len(kept) else None

    def _update_mean_loss(self, loss: float) -> None:
        previous = loss if self._mean_loss is None else self._mean_loss
        self._mean_loss = AVERAGE_DECAY * previous + (1 - AVERAGE_DECAY) * loss
        if self._mean_loss < self.options["reset_threshold"]:
            # As in the published implementations, the momentum survives.
            self._load_parameters(self._source_values)
            self._mean_loss = None
            self.reset_count += 1

    def _copy_parameters(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters]

    @torch.no_grad()
    def _load_parameters(self, values: list[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.copy_(value)
