"""Recompute running statistics over a whole dataset."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels._compat import InstanceNormBase
from jsnorm.kernels.reference import shrink_statistics
from jsnorm.layers.behavior import RunningStatistics, get_own_buffers
from jsnorm.layers.inspection import get_running_statistics, iter_norm_layers, uses_batch_statistics
from jsnorm.layers.js_batch import JSBatchNorm
from jsnorm.layers.state import probe_model
from jsnorm.layers.statistics import compute_channel_moments


@dataclass
class MomentAccumulator:
    """The mean and the summed squared deviations of all values so far (Chan et al., 1979)."""

    mean: Tensor
    deviations: Tensor
    count: int = 0
    batch_count: int = 0

    def add_batch(self, mean: Tensor, var: Tensor, count: int) -> None:
        delta, fraction = mean.double() - self.mean, count / (self.count + count)
        self.mean += fraction * delta
        self.deviations += count * var.double() + self.count * fraction * delta.square()
        self.count += count
        self.batch_count += 1


def recalibrate(model: nn.Module, batches: Iterable[Any]) -> list[str]:
    """Set the batch norms' running statistics to the statistics of all `batches`.

    Every value has the same weight, and the variance includes that between batches. A JSNorm layer
    gets the shrunk statistics. Dropout is disabled during the pass; no other state changes.

    Args:
        model: The model to update in place.
        batches: Inputs of the model, or sequences that begin with one, as a DataLoader yields.

    Returns:
        The names of the updated layers.

    Raises:
        InvalidInputError: If `batches` is empty.
    """
    layers = _find_batch_norms(model)
    if not layers:
        return []
    accumulators: dict[Any, MomentAccumulator] = {}

    def accumulate_moments(layer: nn.Module, x: Tensor) -> None:
        mean, var = compute_channel_moments(layer, x, layers[layer][1].channel_axis)
        if layer not in accumulators:
            accumulators[layer] = MomentAccumulator(
                *torch.zeros(2, len(mean), dtype=torch.float64, device="cpu")
            )
        # On the CPU, since MPS has no float64.
        accumulators[layer].add_batch(mean.cpu(), var.cpu(), x.numel() // len(mean))

    device = next(iter(get_own_buffers(next(iter(layers))).values())).device
    with probe_model(model, layers, accumulate_moments):
        model.eval()
        for layer in layers:
            layer.training = True
        for batch in batches:
            model((batch[0] if isinstance(batch, tuple | list) else batch).to(device))
    if not accumulators:
        raise InvalidInputError("batches is empty; recalibration needs at least one batch")
    for layer, accumulator in accumulators.items():
        mean, var = accumulator.mean, accumulator.deviations / (accumulator.count - 1)
        if isinstance(layer, JSBatchNorm):
            mean, var = shrink_statistics(mean), shrink_statistics(var)
        running = layers[layer][1]
        for name, values in (running.mean_name, mean), (running.variance_name, var):
            buffer = get_own_buffers(layer)[name].detach()
            buffer.copy_(values.view_as(buffer).to(buffer.dtype))
        if isinstance(counter := getattr(layer, "num_batches_tracked", None), Tensor):
            counter.fill_(accumulator.batch_count)
    return [layers[layer][0] for layer in accumulators]


def _find_batch_norms(model: nn.Module) -> dict[nn.Module, tuple[str, RunningStatistics]]:
    layers = {}
    for name, layer in iter_norm_layers(model):
        if isinstance(layer, InstanceNormBase) or not uses_batch_statistics(layer):
            continue
        if running := get_running_statistics(layer):
            layers[layer] = name, running
        elif any(buffer.is_floating_point() for buffer in get_own_buffers(layer).values()):
            message = f"recalibrate skips {name}: its buffers are not a running mean and variance"
            warnings.warn(message, stacklevel=3)
    return layers
