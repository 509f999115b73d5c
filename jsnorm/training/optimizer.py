"""SGD, Adam and AdamW, and the learning rate of each step."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from jsnorm.spec.train import TrainSpec


class Optimizer:
    """PyTorch's fused updates, with all their state in tensors that exist from the start.

    This lets a step be captured as a CUDA graph, and a resume point be restored in place. The
    `torch.optim` classes give identical results, but are slower and import `torch._dynamo`.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        kind: str,
        weight_decay: float = 0,
        momentum: float = 0,
        lr_scales: Mapping[Tensor, float] | None = None,
    ) -> None:
        self._parameters = [p for p in parameters if p.requires_grad]
        self._lr_scales = [(lr_scales or {}).get(p, 1.0) for p in self._parameters]
        self._kind, self._weight_decay, self._momentum = kind, weight_decay, momentum
        self._state = {"mean": [torch.zeros_like(p) for p in self._parameters]}
        if kind != "sgd":
            self._state["square"] = [torch.zeros_like(p) for p in self._parameters]
            self._state["step"] = [p.new_zeros((), dtype=torch.float32) for p in self._parameters]

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}.{index}": tensor
            for name, tensors in self._state.items()
            for index, tensor in enumerate(tensors)
        }

    @torch.no_grad()
    def step(self, lr: Tensor | float) -> None:
        """Apply the gradients, then clear them."""
        groups: dict[tuple[float, float], list[int]] = {}
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is not None:
                # Biases, scales and lambdas do not decay: that would treat the norms unequally.
                decay = self._weight_decay * (parameter.ndim > 1)
                groups.setdefault((decay, self._lr_scales[index]), []).append(index)
        for (decay, scale), indices in groups.items():
            self._update_group(
                indices, {"lr": lr if scale == 1 else lr * scale, "weight_decay": decay}
            )
        for parameter in self._parameters:
            parameter.grad = None

    def _update_group(self, indices: list[int], settings: dict[str, Any]) -> None:
        parameters = [self._parameters[index] for index in indices]
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        state: dict[str, Any] = {
            name: [tensors[index] for index in indices] for name, tensors in self._state.items()
        }
        settings |= {"fused": True, "maximize": False}
        if self._kind == "sgd":
            settings |= {"momentum": self._momentum, "dampening": 0, "nesterov": False}
            momentum_buffers = state["mean"] if self._momentum else [None] * len(indices)
            sgd(parameters, gradients, momentum_buffers, **settings)
        else:
            settings |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            settings["decoupled_weight_decay"] = self._kind == "adamw"
            adam(
                parameters, gradients, state["mean"], state["square"], [], state["step"], **settings
            )


def compute_learning_rates(
    spec: TrainSpec, batch_size: int, step_count: int
) -> NDArray[np.float32]:
    """Return the learning rate of every step: a linear warmup_step_count-up, then the schedule."""
    assert spec.lr is not None
    peak_learning_rate = spec.lr * batch_size / (spec.lr_batch_size or batch_size)
    warmup_step_count = round(spec.warmup * step_count)
    fractions = np.linspace(0, 1, step_count - warmup_step_count, endpoint=False)
    decay = {
        "cosine": (1 + np.cos(np.pi * fractions)) / 2,
        "linear": 1 - fractions,
        "step": 0.1 ** np.digitize(fractions, [0.5, 0.75]),
        "constant": np.ones_like(fractions),
    }[spec.schedule]
    return (
        peak_learning_rate * np.concatenate([np.linspace(0, 1, warmup_step_count + 1)[1:], decay])
    ).astype(np.float32)
