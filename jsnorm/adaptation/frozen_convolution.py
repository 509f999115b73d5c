"""A convolution whose weight never changes, on the CPU."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from jsnorm.training.cpu_layers import (
    MIN_EVALUATION_PIXELS,
    FrozenWinogradWeight,
    is_winograd_faster,
    supports_winograd,
)
lazy from jsnorm.kernels.cpu import winograd


class FrozenConvolution:
    """Creates the passes for each input shape, which share the prepared weights."""

    def __init__(self, conv: nn.Conv2d) -> None:
        self.conv = conv
        self.weight = conv.weight.detach().contiguous(memory_format=torch.channels_last)
        self.forward_weight = FrozenWinogradWeight(self.weight)

    @staticmethod
    def supports_layer(conv: nn.Conv2d) -> bool:
        has_plain_padding = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
        is_frozen = not any(parameter.requires_grad for parameter in conv.parameters())
        is_float32 = conv.weight.is_cpu and conv.weight.dtype is torch.float32
        return has_plain_padding and is_frozen and is_float32

    @cached_property
    def backward_weight(self) -> FrozenWinogradWeight:
        return FrozenWinogradWeight(self.weight.transpose(0, 1).flip(2, 3))

    def create_passes(self, x: Tensor) -> LibraryPasses | WinogradPasses:
        if supports_winograd(self.conv) and is_winograd_faster(x, MIN_EVALUATION_PIXELS):
            return WinogradPasses(self, x)
        return LibraryPasses(self, x)


class LibraryPasses:
    """PyTorch's convolution and its input gradient, without autograd."""

    def __init__(self, layer: FrozenConvolution, x: Tensor) -> None:
        conv, self._weight = layer.conv, layer.weight
        self._bias = None if conv.bias is None else conv.bias.detach()
        self._geometry: Any = conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups
        # The input gradient needs only the input's shape.
        self._input = x.new_empty(()).expand(x.shape)

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        y = torch.convolution(x, self._weight, self._bias, *self._geometry)
        return y.contiguous(memory_format=torch.channels_last), ()

    def backward(self, grad_y: Tensor, other_grad: Tensor | None) -> Tensor:
        """Return the input's gradient, plus `other_grad` from its other uses."""
        x = torch.empty_like(self._input, memory_format=torch.channels_last)
        grad_x: Tensor = torch.ops.aten.convolution_backward.default(
            grad_y, x, self._weight, None, *self._geometry, (True, False, False)
        )[0]
        return grad_x if other_grad is None else grad_x.add_(other_grad)


class WinogradPasses:
    """Like `LibraryPasses`."""

    def __init__(self, layer: FrozenConvolution, x: Tensor) -> None:
        conv, self._layer, self._size = layer.conv, layer, x.shape[2:]
        self._weight = layer.forward_weight.get_transformed(*self._size)
        self._bias = x.new_zeros(conv.out_channels) if conv.bias is None else conv.bias.detach()
        self._zeros = x.new_zeros(conv.in_channels)

    @cached_property
    def _backward_weight(self) -> Tensor:
        return self._layer.backward_weight.get_transformed(*self._size)

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return winograd.forward(x, self._weight, self._bias, None, False), ()

    def backward(self, grad_y: Tensor, other_grad: Tensor | None) -> Tensor:
        return winograd.forward(grad_y, self._backward_weight, self._zeros, other_grad, False)
