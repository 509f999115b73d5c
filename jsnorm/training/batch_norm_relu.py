"""A batch norm in training mode, a residual sum and a ReLU, in one kernel call on the CPU."""

from collections.abc import Sequence
from functools import lru_cache
from operator import is_
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from jsnorm.kernels._compat import get_native_apply
from jsnorm.kernels.dispatch import TensorSpec, select_kernels
from jsnorm.kernels.reference import RunningBuffers
from jsnorm.kernels.validation import is_batch_counter
lazy from jsnorm.kernels.cpu import james_stein


class BatchNormReLU:
    """The two passes of `relu(norm(x) + residual)` for one shape, without autograd."""

    def __init__(self, norm: Any, tensor_spec: TensorSpec, has_residual: bool) -> None:
        self._plan = _create_plan(tensor_spec, type(norm) is not nn.BatchNorm2d, has_residual)
        self.parameters, self._eps = (norm.weight, norm.bias), float(norm.eps)
        self._running = _get_running_buffers(norm)

    @classmethod
    def create(cls, norm: Any, x: Tensor, has_residual: bool) -> Self | None:
        """Return None if the kernels cannot read the norm's tensors.

        `norm` is BatchNorm or JSBatchNorm with running statistics. `x` and any residual are
        float32 and channels-last, with one shape of over 8 channels.
        """
        running = _get_running_buffers(norm)
        tensors = x, norm.weight, norm.bias, running.mean, running.var
        selection = select_kernels("james_stein", tensors, 0, False)
        if selection is None or not all(map(is_, tensors, selection[1], strict=True)):
            return None
        is_supported = is_batch_counter(running.batch_count, x)
        return cls(norm, selection[0].tensor_spec, has_residual) if is_supported else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the tensors to save for `backward`."""
        terms = x.new_empty(3, x.shape[1])
        y, statistics = james_stein.forward(
            self._plan, x, *self.parameters, self._eps, False, self._running, residual, terms
        )
        return y, [statistics, x, terms if residual is None else y]

    def backward(self, grad_y: Tensor, saved: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the gradients of x, the weight, the bias and any residual."""
        statistics, x, relu_state = saved
        relu_terms, y = (relu_state, None) if relu_state.ndim == 2 else (None, relu_state)
        grad_y = grad_y.contiguous(memory_format=torch.channels_last)
        return james_stein.backward(
            self._plan, grad_y, statistics, x, *self.parameters, self._eps, False, relu_terms, y
        )

    def apply(self, x: Tensor, residual: Tensor | None) -> Tensor:
        y: Tensor = _apply(self, x, *self.parameters, *[] if residual is None else [residual])
        return y


def _get_running_buffers(norm: Any) -> RunningBuffers:
    return RunningBuffers(
        norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum
    )


@lru_cache(maxsize=256)
def _create_plan(tensor_spec: TensorSpec, shrinks: bool, has_residual: bool) -> Any:
    """`has_residual` is only part of the key, since a plan serves one kind of call."""
    return james_stein.create_plan(tensor_spec, shrinks)


class _BatchNormReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: BatchNormReLU, x: Tensor, *inputs: Tensor) -> Tensor:
        y, saved = passes.forward(x, *inputs[2:])
        ctx.save_for_backward(*saved)
        ctx.passes = passes
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.passes.backward(grad_y, ctx.saved_tensors)


_apply = get_native_apply(_BatchNormReLU)
