"""BatchNorm with James-Stein shrinkage of its statistics."""

import sys
from collections.abc import Iterator
from copy import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, distributed, nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels import functional, reference
from jsnorm.kernels._compat import BatchNormBase
from jsnorm.kernels.reference import RunningBuffers
from jsnorm.layers.base import NormContext, check_channels, create_shape_error, mark_fx_leaf
from jsnorm.layers.wrappers import get_base_type, set_base_type, set_input_layout


class JSBatchNorm(BatchNormBase):
    """Normalizes with the batch's mean vector and variance vector, each shrunk towards zero.

    The running statistics track the shrunk values, and evaluation equals BatchNorm's. The state
    keys are those of `nn.BatchNorm1d`, `2d` and `3d`.

    Args:
        num_features: The number of channels, C.
        eps: The constant added to the variance.
        momentum: The update rate of the running statistics; None for a cumulative average.
        affine: Whether to learn a per-channel `weight` and `bias`.
        track_running_stats: Whether evaluation uses running statistics instead of the batch's.
        device: The device of the parameters and buffers.
        dtype: The dtype of the parameters and buffers.
        bias: Whether to learn `bias`, if `affine` is true.

    Raises:
        InvalidInputError: In `forward`, if the input has the wrong number of axes or channels,
            or if batch statistics are needed of one value per channel.
    """

    input_ndims: ClassVar[tuple[int, ...]]

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim not in self.input_ndims:
            raise create_shape_error(self, x, f"{' or '.join(map(str, self.input_ndims))} axes")
        check_channels(self, x, self.num_features, axis=1)

    @mark_fx_leaf
    def forward(self, x: Tensor) -> Tensor:
        if self.training and self._is_distributed():
            self._check_input_dim(x)
            return _normalize_across_processes(self, x, self._get_running_buffers())
        if (not self.training and self.running_mean is not None) or x.numel() == 0:
            return super().forward(x)
        self._check_input_dim(x)
        if x.numel() == self.num_features:
            raise create_shape_error(self, x, "more than one value per channel")
        return functional.apply_james_stein(
            x, self.weight, self.bias, self.eps, False, self._get_running_buffers()
        )

    def _is_distributed(self) -> bool:
        return False

    def _get_running_buffers(self) -> RunningBuffers | None:
        if self.training and self.track_running_stats:
            mean, var, batch_count = self.running_mean, self.running_var, self.num_batches_tracked
            if mean is not None and var is not None and batch_count is not None:
                return RunningBuffers(mean, var, batch_count, self.momentum)
        return None

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # The `convert_sync_batchnorm` of PyTorch and of timm replace every `_BatchNorm` by a
        # SyncBatchNorm, and have no extension point. Both call this method once the replacement
        # exists, so it is corrected here; leaving the `_BatchNorm` hierarchy would instead hide
        # the layer from `update_bn` and from code that freezes BatchNorm.
        if not torch.compiler.is_compiling() and "sync" in sys._getframe(1).f_code.co_name.lower():
            for value in sys._getframe(1).f_locals.values():
                if isinstance(value, nn.SyncBatchNorm) and _is_replacement(value, self):
                    _convert_replacement(value, self)
        return super().named_children()


class JSBatchNorm1d(JSBatchNorm):
    """JSNorm for (N, C) or (N, C, L) input, in place of `nn.BatchNorm1d`.

    See `JSBatchNorm` for the arguments and errors.
    """

    input_ndims = (2, 3)


class JSBatchNorm2d(JSBatchNorm):
    """JSNorm for (N, C, H, W) input, in place of `nn.BatchNorm2d`.

    See `JSBatchNorm` for the arguments and errors.
    """

    input_ndims = (4,)


class JSBatchNorm3d(JSBatchNorm):
    """JSNorm for (N, C, D, H, W) input, in place of `nn.BatchNorm3d`.

    See `JSBatchNorm` for the arguments and errors.
    """

    input_ndims = (5,)


class JSSyncBatchNorm(JSBatchNorm):
    """JSNorm with the statistics of all processes' batches, in place of `nn.SyncBatchNorm`.

    It takes (N, C, ...) input on any device. In evaluation, or without a process group of at least
    two processes, it equals `JSBatchNorm1d`, `2d` or `3d`.

    Args:
        process_group: The processes that share statistics; by default all. See `JSBatchNorm` for
            the other arguments and the errors.
    """

    input_ndims = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        options = eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(num_features, *options, bias=bias)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Convert JSNorm layers to this class, and other batch norms to `nn.SyncBatchNorm`.

        Args:
            module: A layer, or a model that contains layers.
            process_group: The processes that share statistics; by default all.

        Returns:
            The converted module.

        Raises:
            InvalidInputError: If a subclass of a JSNorm layer overrides `forward`.
        """
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        return converted

    def _is_distributed(self) -> bool:
        return (
            distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size(self.process_group) > 1
        )


class _AllReduce(torch.autograd.Function):
    """The sum over processes. Every process's loss depends on it, so gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, process_group: Any) -> Tensor:
        ctx.process_group = process_group
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=process_group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.process_group), None


def _normalize_across_processes(layer: Any, x: Tensor, running: RunningBuffers | None) -> Tensor:
    group, channel_count = layer.process_group, layer.num_features
    promoted = reference.promote_to_float32(x)
    local_count = x.numel() // channel_count
    if local_count:
        mean, var = functional.compute_moments(promoted, per_sample=False)
    else:  # Zeros that depend on x, so that this process joins the backward collective too.
        mean = var = promoted.sum([0, *range(2, x.ndim)])
    # One row for each process, so that a single collective gathers them all.
    rows = mean.new_zeros(distributed.get_world_size(group), 2 * channel_count + 1)
    rows[distributed.get_rank(group)] = torch.cat([mean, var, mean.new_full((1,), local_count)])
    means, variances, counts = _AllReduce.apply(rows, group).split(channel_count, 1)
    counts = counts.detach()
    total_count = counts.sum()
    if local_count < 2 and total_count < 2:
        raise create_shape_error(layer, x, "more than one value per channel over all processes")
    mean = (means * counts).sum(0) / total_count
    var = ((variances + (means - mean).square()) * counts).sum(0) / total_count
    mean, var = reference.shrink_statistics(mean), reference.shrink_statistics(var)
    if running is not None:
        running.update(mean.detach(), var.detach() * (total_count / (total_count - 1)))
    y = reference.standardize_input(promoted, mean, var, layer.eps)
    return reference.apply_affine(y, layer.weight, layer.bias).to(x.dtype)


def _is_replacement(candidate: nn.SyncBatchNorm, layer: JSBatchNorm) -> bool:
    return candidate.weight is layer.weight and candidate.running_mean is layer.running_mean


def _convert_replacement(replacement: nn.SyncBatchNorm, layer: JSBatchNorm) -> None:
    """Turn a converter's `replacement` for `layer` into a `JSSyncBatchNorm`, in place."""
    if get_base_type(layer).forward is not JSBatchNorm.forward:
        raise InvalidInputError(
            f"convert_sync_batchnorm would drop the forward method of {type(layer).__name__}; "
            "derive that class from jsnorm.JSSyncBatchNorm and do not convert it"
        )
    attributes = {k: copy(v) if isinstance(v, dict) else v for k, v in vars(layer).items()}
    vars(replacement).update(attributes, process_group=replacement.process_group)
    converted: nn.Module = replacement
    converted.__class__ = type(layer)
    set_base_type(converted, JSSyncBatchNorm)


def build_js_batch_norm(context: NormContext) -> nn.Module:
    norm_type = (JSBatchNorm1d, JSBatchNorm2d, JSBatchNorm3d)[context.get_spatial_dims() - 1]
    norm = norm_type(
        context.channel_count, context.eps, context.momentum, True, context.track_running_stats
    )
    return set_input_layout(norm, context.layout)
