"""The passes of `channel_passes` for layers that compute their per-channel terms in PyTorch.

`x` is dense, and gradients have its dtype and strides. Per-channel values are (groups, channels).
"""

from typing import Any, Self

import torch
from torch import Tensor

from jsnorm.kernels.cpu.channel_passes import (
    ChannelLayout,
    compute_layout,
    rescale_channels,
    sum_channels,
)
from jsnorm.kernels.cpu.runtime import (
    Addresses,
    ThreadConfig,
    compile_kernel,
    get_thread_config,
    get_type_tokens,
)
from jsnorm.kernels.cpu.simd import to_pointer, to_pointers


@compile_kernel
def _run_sums(
    thread_config: ThreadConfig,
    layout: ChannelLayout,
    input_type: Any,
    parameter_type: Any,
    addresses: Addresses,
    grad_address: int | None,
    relu_address: int | None,
) -> None:
    x, centers = to_pointer(addresses[0], input_type), to_pointer(addresses[1], parameter_type)
    grad_y = to_pointer(grad_address, input_type)
    relu_terms = to_pointer(relu_address, parameter_type)
    sum_channels(
        thread_config, layout, x, grad_y, centers, to_pointer(addresses[2], 0.0), relu_terms, None
    )


@compile_kernel
def _run_rescale(
    thread_config: ThreadConfig,
    layout: ChannelLayout,
    input_type: Any,
    parameter_type: Any,
    addresses: Addresses,
    grad_address: int | None,
    relu_address: int | None,
    relu: bool,
) -> None:
    x, out = to_pointers(addresses[:2], input_type)
    centers, terms = to_pointers(addresses[2:], parameter_type)
    grad_y = to_pointer(grad_address, input_type)
    relu_terms = to_pointer(relu_address, parameter_type)
    rescale_channels(thread_config, layout, x, grad_y, centers, terms, out, relu_terms, relu)


class ChannelAffine:
    """Computes `(x - center) * scale + offset`, and its gradient through the moments of `x`."""

    def __init__(self, x: Tensor, per_sample: bool, mean: Tensor, var: Tensor) -> None:
        shape = len(x), x.shape[1], x[0, 0].numel()
        layout = self._layout = compute_layout(shape, not x.is_contiguous(), per_sample)
        self.value_count = layout.row_count * layout.run_length
        thread_config = get_thread_config(
            torch.get_num_threads(), x.numel(), layout.group_count * layout.row_count * shape[1]
        )
        self._constants = thread_config, layout, *get_type_tokens(x.dtype)
        self._dtype = torch.promote_types(x.dtype, torch.float32)
        self._relu_terms: Tensor | None = None
        self.mean, self.var, self.center = mean, var, mean.to(self._dtype).contiguous()

    @classmethod
    def from_input(cls, x: Tensor, per_sample: bool) -> Self:
        """Compute `mean` and `var` in float64. `center` is the rounded mean."""
        # Centering on each channel's first value avoids cancellation under a large mean.
        first_values = x.detach()[: len(x) if per_sample else 1].flatten(2)[..., 0]
        first_pass = cls(x, per_sample, first_values, first_values)
        offset, square = (first_pass.sum_products(x, None) / first_pass.value_count).unbind(1)
        return cls(x, per_sample, first_values + offset, (square - offset.square()).abs())

    def sum_products(self, x: Tensor, grad_y: Tensor | None) -> Tensor:
        """Given `grad_y`, return the gradients of the offset and of the scale, along axis 1."""
        layout = self._layout
        shape = layout.group_count, layout.chunk_count, 2, layout.channel_count
        sums = x.new_empty(shape, dtype=torch.float64)
        self._launch(_run_sums, (x, self.center, sums), grad_y)
        return sums.sum(1)

    def apply(self, x: Tensor, scale: Tensor, offset: Tensor, relu: bool = False) -> Tensor:
        """`relu` also applies to later gradients. It needs over 8 channels, in the last axis."""
        y, terms = torch.empty_like(x), self._stack_terms(scale, offset, scale)
        self._launch(_run_rescale, (x, y, self.center, terms), None, relu)
        self._relu_terms = terms if relu else None
        return y

    def apply_and_add(self, x: Tensor, scale: Tensor, offset: Tensor, residual: Tensor) -> Tensor:
        """Add `residual`, then apply ReLU. It has the shape, dtype and strides of `x`."""
        y, terms = torch.empty_like(x), self._stack_terms(scale, offset, torch.ones_like(scale))
        self._launch(_run_rescale, (x, y, self.center, terms), residual, True)
        return y

    def compute_input_gradient(
        self, x: Tensor, grad_y: Tensor, scale: Tensor, grad_mean: Tensor, grad_var: Tensor
    ) -> Tensor:
        slope = grad_var * (2 / self.value_count)
        offset = grad_mean / self.value_count + slope * (self.center - self.mean)
        grad_x, terms = torch.empty_like(x), self._stack_terms(slope, offset, scale)
        self._launch(_run_rescale, (x, grad_x, self.center, terms), grad_y, False)
        return grad_x

    def _stack_terms(self, *terms: Tensor) -> Tensor:
        return torch.stack(terms, 1).to(self._dtype).contiguous()

    def _launch(
        self, kernel: Any, tensors: tuple[Tensor, ...], grad_y: Tensor | None, *settings: bool
    ) -> None:
        optional = (None if t is None else t.data_ptr() for t in (grad_y, self._relu_terms))
        kernel(
            *self._constants, tuple(tensor.data_ptr() for tensor in tensors), *optional, *settings
        )
