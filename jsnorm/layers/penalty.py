"""Ridge and LASSO shrinkage of a model's normalization statistics, as a term of the loss."""

from math import isfinite
from typing import Literal, Self

import torch
from torch import Tensor, nn

from jsnorm.core.errors import InvalidInputError, create_unknown_name_error
from jsnorm.layers.inspection import iter_norm_layers
from jsnorm.layers.state import register_input_hook
from jsnorm.layers.statistics import compute_input_moments, has_moments

_PENALTY_FUNCTIONS = {"ridge": torch.square, "lasso": torch.abs}


class ShrinkagePenalty:
    """Maps a loss L to `L + strength * detach(L / R) * R`.

    R sums the squared L2 norms (`ridge`) or the L1 norms (`lasso`) of the means and variances
    that the norm layers computed in the latest training pass. The layers' outputs are unchanged.

        with ShrinkagePenalty(model, "ridge", 0.1) as penalty:
            penalty(criterion(model(x), labels)).backward()

    Args:
        model: The model on which to register forward hooks, until `remove` or the end of `with`.
        kind: `ridge` or `lasso`.
        strength: The penalty as a fraction of the loss.

    Raises:
        InvalidInputError: If `kind` is unknown, `strength` is negative or not finite, or no norm
            layer of `model` computes means and variances.
    """

    def __init__(self, model: nn.Module, kind: Literal["ridge", "lasso"], strength: float) -> None:
        if kind not in _PENALTY_FUNCTIONS:
            raise create_unknown_name_error("penalty", kind, _PENALTY_FUNCTIONS)
        if not (isfinite(strength) and strength >= 0):
            raise InvalidInputError(
                f"strength must be a finite number of at least 0, not {strength}"
            )
        layers = [layer for _, layer in iter_norm_layers(model) if has_moments(layer)]
        if not layers:
            raise InvalidInputError(f"{kind} needs a norm layer that computes means and variances")
        self.kind = kind
        self.strength = strength
        self._statistics: list[Tensor] = []
        self._hooks = [model.register_forward_pre_hook(lambda *_: self._statistics.clear())]
        self._hooks += [register_input_hook(layer, self._collect_statistics) for layer in layers]

    def _collect_statistics(self, layer: nn.Module, x: Tensor) -> None:
        if layer.training and torch.is_grad_enabled():
            self._statistics += compute_input_moments(layer, x)

    def __call__(self, loss: Tensor) -> Tensor:
        """Add the penalty to a loss.

        Args:
            loss: The loss of the latest forward pass.

        Returns:
            The penalized loss.

        Raises:
            InvalidInputError: If no norm layer has run in training mode since the last call.
        """
        if not self._statistics:
            raise InvalidInputError("no norm layer has run in training mode since the last penalty")
        statistics = torch.cat([values.flatten() for values in self._statistics])
        self._statistics.clear()
        total = _PENALTY_FUNCTIONS[self.kind](statistics).sum()
        return loss + self.strength * loss.detach() * total / total.detach().where(total > 0, 1)

    def remove(self) -> None:
        """Remove the hooks from the model."""
        for hook in self._hooks:
            hook.remove()
        self._statistics.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
