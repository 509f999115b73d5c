"""Replace layers by faster equivalents for training on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from jsnorm.kernels._compat import (
    apply_convolution,
    has_cpu_kernels,
    has_forward_hooks,
    override_convolution,
)
from jsnorm.kernels.dispatch import load_kernel_module

MIN_TILE_UTILIZATION = 0.6
"""Tiles are 2x2, so on a small map of odd height or width most of their work is wasted."""
# The pixels per thread that amortize reading the larger weight and, in training, transforming it.
MIN_EVALUATION_PIXELS = 128
MIN_TRAINING_PIXELS = 512
MAX_LARGE_TILE_WEIGHTS = 2**20
"""For 4x4 tiles, a transformed weight takes four times the memory."""
MIN_ONEDNN_LINEAR_ELEMENTS = 2**18


def is_padded_3x3(conv: nn.Conv2d) -> bool:
    is_unit_geometry = {*conv.stride, *conv.padding, *conv.dilation, conv.groups} == {1}
    return is_unit_geometry and conv.kernel_size == (3, 3) and conv.padding_mode == "zeros"


def supports_winograd(conv: nn.Conv2d) -> bool:
    return (
        is_padded_3x3(conv)
        and (conv.weight.device.type, conv.weight.dtype) == ("cpu", torch.float32)
        and conv.in_channels % 16 == conv.out_channels % 16 == 0
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and has_cpu_kernels()
    )


def is_winograd_faster(x: Tensor, min_pixels_per_thread: int) -> bool:
    batch_size, _, height, width = x.shape
    tiled_area = (height + height % 2) * (width + width % 2)
    is_large = batch_size * height * width >= min_pixels_per_thread * torch.get_num_threads()
    return is_large and height * width >= MIN_TILE_UTILIZATION * tiled_area


class FrozenWinogradWeight:
    """A weight that never changes, transformed once for each tile size in use."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._transformed: dict[int, Tensor] = {}

    def get_transformed(self, height: int, width: int) -> Tensor:
        """Return the weight for `winograd.forward`, for the tile size that suits the map."""
        small_cost, large_cost = (
            (size + 2) ** 2 * ceil(height / size) * ceil(width / size) for size in (2, 4)
        )
        is_large = large_cost < small_cost and self._weight.numel() <= MAX_LARGE_TILE_WEIGHTS
        if (size := 4 if is_large else 2) not in self._transformed:
            winograd = load_kernel_module("winograd", False)
            self._transformed[size] = winograd.transform_weight(self._weight, size)
        return self._transformed[size]


@contextmanager
def use_fast_cpu_layers(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is nn.Conv2d and supports_winograd(layer):
                stack.enter_context(override_convolution(layer, partial(_convolve, layer)))
            elif torch.backends.mkldnn.is_available() and _is_large_linear(layer):
                # On AMD's CPUs, MKL takes twice as long as oneDNN.
                stack.enter_context(layer.register_forward_pre_hook(_convert_to_onednn))
                stack.enter_context(layer.register_forward_hook(lambda _, __, y: y.to_dense()))
        yield


def _convert_to_onednn(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.to_mkldnn() if x.ndim == 2 else x for x in inputs)


def _is_large_linear(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or has_forward_hooks(layer):
        return False
    weight = layer.weight
    return (
        weight.is_cpu
        and weight.dtype is torch.float32
        and weight.numel() >= MIN_ONEDNN_LINEAR_ELEMENTS
    )


def _convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_supported = x.dtype is torch.float32 and x.is_contiguous(memory_format=torch.channels_last)
    if is_supported and is_winograd_faster(x, MIN_TRAINING_PIXELS):
        y: Tensor = WinogradConvolution.apply(x, weight, bias)
    else:
        y = apply_convolution(conv, x, weight, bias)
    return y


class WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve_winograd(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        output_grad = output_grad.contiguous(memory_format=torch.channels_last)
        return (
            _convolve_winograd(output_grad, weight.transpose(0, 1).flip(2, 3), None)
            if needs_x
            else None,
            load_kernel_module("winograd_gradient", False).compute_weight_gradient(x, output_grad)
            if needs_weight
            else None,
            output_grad.sum((0, 2, 3)) if needs_bias else None,
        )


def _convolve_winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    winograd = load_kernel_module("winograd", False)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    y: Tensor = winograd.forward(x, winograd.transform_weight(weight), bias, None, False)
    return y
