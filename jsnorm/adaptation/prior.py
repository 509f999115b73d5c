"""Mix the stored statistics with the batch's (Schneider et al., 2020)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from jsnorm.adaptation.inspection import AdaptableLayer
from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels.reference import shrink_statistics
from jsnorm.layers.inspection import get_running_statistics
from jsnorm.layers.js_batch import JSBatchNorm
from jsnorm.layers.state import register_input_hook
from jsnorm.layers.statistics import compute_channel_moments
from jsnorm.models.base import TaskModel


class StatisticsMixer:
    """Overwrites each layer's running statistics before it runs in evaluation mode.

    This leaves the rest of the layer's `forward`, such as a layout or an activation, unchanged.
    """

    def __init__(self, model: TaskModel, layers: Sequence[AdaptableLayer]) -> None:
        self.batch_weight = 1.0
        for layer in layers:
            if not layer.uses_batch_statistics:
                continue
            module = layer.get_module(model)
            if (running := get_running_statistics(module)) is None:
                raise InvalidInputError(
                    f"a prior needs the stored mean and variance of {layer.name!r}, and no two of "
                    "its buffers track them; omit the prior"
                )
            buffers = [module.get_buffer(n) for n in (running.mean_name, running.variance_name)]
            stored = [buffer.clone() for buffer in buffers]
            register_input_hook(module, partial(self._mix, buffers, stored, running.channel_axis))

    @torch.no_grad()
    def _mix(
        self, buffers: list[Tensor], stored: list[Tensor], axis: int, module: nn.Module, x: Tensor
    ) -> None:
        moments = compute_channel_moments(module, x, axis)
        for buffer, source, moment in zip(buffers, stored, moments, strict=True):
            estimate = shrink_statistics(moment) if isinstance(module, JSBatchNorm) else moment
            torch.lerp(source, estimate.to(source).view_as(source), self.batch_weight, out=buffer)
