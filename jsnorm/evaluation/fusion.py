"""The fused, inference-only layers of a folded model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from jsnorm.kernels._compat import (
    HAS_ONEDNN_OPERATORS,
    convolve_onednn,
    has_cpu_kernels,
    multiply_onednn,
    pack_onednn_weight,
)
from jsnorm.kernels.dispatch import load_kernel_module
from jsnorm.kernels.validation import has_triton
from jsnorm.layers.base import create_shape_error
from jsnorm.training.cpu_layers import (
    MIN_EVALUATION_PIXELS,
    FrozenWinogradWeight,
    is_padded_3x3,
    is_winograd_faster,
    supports_winograd,
)
lazy from jsnorm.kernels.cpu import activations, winograd

TENSOR_CORE_CHANNELS = 32
"""With fewer channels than this, cuDNN falls back to kernels that are four times slower."""
MIN_LARGE_LINEAR_WEIGHTS = 2**22


class FusedConv(nn.Module):
    """Computes `relu(norm(conv(x)) + residual)` in one pass over memory, where the backend can."""

    def __init__(self, conv: nn.Conv2d, norm: Any, relu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = conv.weight, conv.bias
        if norm is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = fuse_conv_bn_weights(weight, bias, *statistics)
        self.weight = weight.detach().to(dtype, memory_format=torch.channels_last)
        self.bias = (weight.new_zeros(len(weight)) if bias is None else bias).detach().to(dtype)
        self.stride, self.padding, self.dilation = conv.stride, conv.padding, conv.dilation
        self.groups, self.relu, self.has_bias = conv.groups, relu, bias is not None
        geometry = conv.kernel_size, conv.stride, conv.padding, conv.groups
        self.is_pointwise = geometry == ((1, 1), (1, 1), (0, 0), 1)
        self._packed_weights: dict[int, Tensor] = {}
        self._paired_parameters = None
        if is_padded_3x3(conv) and weight.is_cuda and 8 <= conv.in_channels < TENSOR_CORE_CHANNELS:
            self._paired_parameters = create_paired_weight(self.weight), self.bias.repeat(2)
        self._supports_winograd = supports_winograd(conv) and dtype is torch.float32
        self._winograd_weight = FrozenWinogradWeight(self.weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.weight.dtype, memory_format=torch.channels_last)
        if residual is not None:
            residual = residual.to(self.weight.dtype, memory_format=torch.channels_last)
        if self._supports_winograd and is_winograd_faster(x, MIN_EVALUATION_PIXELS):
            return self._convolve_winograd(x, residual)
        if x.is_cpu and HAS_ONEDNN_OPERATORS:
            return self._convolve_onednn(x, residual)
        if self._paired_parameters is None or x.shape[3] % 2:
            return self._convolve(x, residual, self.weight, self.bias)
        residual = None if residual is None else reshape_width(residual, x.shape[3] // 2)
        y = self._convolve(reshape_width(x, x.shape[3] // 2), residual, *self._paired_parameters)
        return reshape_width(y, x.shape[3])

    def _convolve(self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
        geometry: Any = self.stride, self.padding, self.dilation, self.groups
        if x.is_cuda and self.relu and self.groups == 1:
            if residual is None:
                return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)
        y = functional.conv2d(x, weight, bias if self.has_bias else None, *geometry)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if self.relu else y

    def _convolve_winograd(self, x: Tensor, residual: Tensor | None) -> Tensor:
        weight = self._winograd_weight.get_transformed(*x.shape[2:])
        return winograd.forward(x, weight, self.bias, residual, self.relu)

    def _convolve_onednn(self, x: Tensor, residual: Tensor | None) -> Tensor:
        geometry = self.padding, self.stride, self.dilation, self.groups
        # The layout can depend on the thread count, and each call would convert another one.
        if (thread_count := torch.get_num_threads()) not in self._packed_weights:
            self._packed_weights[thread_count] = pack_onednn_weight(self.weight, geometry, x.shape)
        weight = self._packed_weights[thread_count]
        return convolve_onednn(x, weight, self.bias, geometry, residual, self.relu)


class LargeLinear(nn.Module):
    """A linear layer with few input rows, which the time to read its weight limits.

    The libraries copy a product's second operand, so the weight is passed as the first.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    @staticmethod
    def supports_layer(layer: nn.Linear) -> bool:
        weight = layer.weight
        is_large = weight.numel() >= MIN_LARGE_LINEAR_WEIGHTS
        return is_large and weight.is_cpu and weight.dtype is torch.float32 and HAS_ONEDNN_OPERATORS

    def forward(self, x: Tensor) -> Tensor:
        y = multiply_onednn(self.weight, x.contiguous()).T.contiguous()
        return y if self.bias is None else y.add_(self.bias)


class FastActivation(nn.Module):
    def __init__(self, function: Callable[..., Tensor], inplace: bool) -> None:
        super().__init__()
        self.kind, self.inplace = activations.KINDS[function], inplace
        self._reference = partial(function, inplace=True) if inplace else function

    def forward(self, x: Tensor) -> Tensor:
        is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
        if is_dense and x.dtype is torch.float32:
            return activations.forward(x, self.kind, self.inplace)
        return self._reference(x)


class FusedGroupNorm(nn.Module):
    """Computes `relu(norm(x))`. InstanceNorm is the case of one channel per group."""

    def __init__(self, norm: Any, relu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = (t.detach().float().contiguous() for t in (norm.weight, norm.bias))
        self.group_size, self.eps = _get_group_size(norm), float(norm.eps)
        self.relu, self.dtype = relu, dtype

    @staticmethod
    def supports_layer(norm: Any) -> bool:
        if norm.weight is None or norm.bias is None or getattr(norm, "track_running_stats", False):
            return False
        if norm.weight.is_cuda and has_triton(norm.weight.device):
            return _get_group_size(norm).bit_count() == 1 and _get_group_size(norm) <= 512
        return bool(norm.weight.is_cpu) and has_cpu_kernels()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] != len(self.weight):  # The kernels read raw memory.
            raise create_shape_error(self, x, f"{len(self.weight)} channels")
        x = x.to(self.dtype).contiguous(memory_format=torch.channels_last)
        settings = self.weight, self.bias, self.group_size, self.eps, self.relu
        y: Tensor = load_kernel_module("group_norm", x.is_cuda).forward(x, *settings)
        return y


def _get_group_size(norm: Any) -> int:
    channels = len(norm.weight)
    return int(channels // getattr(norm, "num_groups", channels))


def reshape_width(x: Tensor, width: int) -> Tensor:
    """View a channels-last map at `width`, merging adjacent pixels' channels or splitting them."""
    count, _, height, _ = x.shape
    return x.permute(0, 2, 3, 1).reshape(count, height, width, -1).permute(0, 3, 1, 2)


def create_paired_weight(weight: Tensor) -> Tensor:
    """Return the equivalent 3x3 kernel for a map in which adjacent pixels are merged in pairs."""
    out_channels, in_channels = weight.shape[:2]
    # Three pairs are six columns; a pair's left pixel reads columns 1-3, its right pixel 2-4.
    columns = torch.stack([functional.pad(weight, (1, 2)), functional.pad(weight, (2, 1))])
    pairs = columns.reshape(2 * out_channels, in_channels, 3, 3, 2).permute(0, 4, 1, 2, 3)
    return pairs.reshape(2 * out_channels, 2 * in_channels, 3, 3).contiguous(
        memory_format=torch.channels_last
    )
