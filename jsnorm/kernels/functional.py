"""Run a layer's fused kernels where they apply, and its reference implementation otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jsnorm.kernels import reference
from jsnorm.kernels._compat import get_native_apply, is_traced
from jsnorm.kernels.dispatch import Kernels, TensorSpec, select_kernels
from jsnorm.kernels.reference import RunningBuffers
from jsnorm.kernels.validation import is_batch_counter, is_materialized_tensor


def apply_james_stein(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    per_sample: bool,
    running: RunningBuffers | None = None,
) -> Tensor:
    tensors = (x, weight, bias) if running is None else (x, weight, bias, running.mean, running.var)
    is_supported = running is None or is_batch_counter(running.batch_count, x)
    if (
        not is_supported
        or (selection := select_kernels("james_stein", tensors, 0, per_sample)) is None
    ):
        return reference.james_stein(x, weight, bias, eps, per_sample, running)
    kernels, prepared = selection
    if running is None:
        return _run_kernels(kernels, prepared, (float(eps), per_sample, None))
    mean, var = prepared[3:]
    prepared_running = RunningBuffers(mean, var, running.batch_count, running.momentum)
    y = _run_kernels(kernels, prepared[:3], (float(eps), per_sample, prepared_running))
    if mean is not running.mean or var is not running.var:
        running.mean.copy_(mean)
        running.var.copy_(var)
    return y


def apply_scalar_operation(
    name: str, tensors: tuple[Tensor | None, ...], *settings: float
) -> Tensor:
    """Run operation `name` on `tensors`: the input, weight, bias and one scalar parameter."""
    if (selection := select_kernels(name, tensors, 1)) is None:
        y: Tensor = getattr(reference, name)(*tensors, *settings)
        return y
    return _run_kernels(*selection, settings)


def compute_moments(x: Tensor, per_sample: bool) -> tuple[Tensor, Tensor]:
    if (selection := select_kernels("james_stein", (x, None, None), 0, per_sample)) is None:
        return reference.compute_moments(x, per_sample)
    moments: tuple[Tensor, Tensor] = FusedMoments.apply(selection[0], *selection[1])
    return moments


def _run_kernels(kernels: Kernels, inputs: Sequence[Tensor], settings: tuple[Any, ...]) -> Tensor:
    if torch.is_grad_enabled():
        return _apply_fused(kernels, settings, *inputs)
    return kernels.forward(*inputs, *settings)[0]


class FusedOperation(torch.autograd.Function):
    """Saves only the input, the parameters and the statistics for the backward pass."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, settings: tuple[Any, ...], *inputs: Tensor) -> Any:
        y, statistics = kernels.forward(*inputs, *settings)
        ctx.save_for_backward(statistics, *inputs)
        ctx.call = kernels, settings[:2]  # The backward pass needs no running buffers.
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        statistics, x, *parameters = ctx.saved_tensors
        kernels, settings = ctx.call
        if torch.is_grad_enabled() or is_traced() or not is_materialized_tensor(grad_y):
            return None, None, *_differentiate_reference(ctx, grad_y, [x, *parameters])
        tensor_spec = kernels.tensor_spec
        if grad_y.stride() != tensor_spec.strides:
            grad_y = _copy_to_layout(tensor_spec, grad_y)
        # Saved-tensor hooks may return `x` in another layout or dtype.
        if x.stride() != tensor_spec.strides or x.nbytes != grad_y.nbytes:
            x = _copy_to_layout(tensor_spec, x)
        return None, None, *kernels.backward(grad_y, statistics, x, *parameters, *settings)


# Not `torch.library.custom_op`, whose dispatch costs more than the kernels on small inputs.
_apply_fused: Callable[..., Tensor] = get_native_apply(FusedOperation)


class FusedMoments(torch.autograd.Function):
    """Means and variances from the James-Stein kernels, many times faster than `var_mean`."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        per_sample = kernels.tensor_spec.per_sample
        statistics = kernels.forward(x, weight, bias, 1.0, per_sample, None)[1].to(weight.dtype)
        mean, var = statistics.unbind(1) if per_sample else statistics[0].unbind()
        ctx.save_for_backward(x, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> tuple[None, Tensor, None, None]:
        x, mean = ctx.saved_tensors
        inverse_count = mean.numel() / x.numel()
        slope, offset = 2 * inverse_count * grad_var, inverse_count * grad_mean
        offset, slope = (
            reference.reshape_for_broadcast(tensor, x) for tensor in (offset - slope * mean, slope)
        )
        return None, (x * slope).add_(offset), None, None


def _copy_to_layout(tensor_spec: TensorSpec, tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(
        tensor_spec.shape, tensor_spec.strides, dtype=tensor_spec.dtype
    ).copy_(tensor)


def _differentiate_reference(ctx: Any, grad_y: Tensor, inputs: list[Tensor]) -> list[Tensor | None]:
    """Return gradients that support double backward and `vmap`."""
    kernels, settings = ctx.call
    create_graph, needs_grad = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
    with torch.enable_grad():
        # Differentiate by views, so that any dependence of x on the same parameters is excluded.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        y = getattr(reference, kernels.name)(*inputs, *settings)
    required_inputs = [
        tensor for tensor, is_needed in zip(inputs, needs_grad, strict=True) if is_needed
    ]
    grads = iter(torch.autograd.grad(y, required_inputs, grad_y, create_graph=create_graph))
    return [next(grads) if is_needed else None for is_needed in needs_grad]
