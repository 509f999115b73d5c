"""Rewrite a built-in network so that a training step on a GPU launches fewer kernels."""

import operator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import once_differentiable

from jsnorm.kernels._compat import apply_convolution, copy_tensors
from jsnorm.kernels.dispatch import Kernels, select_kernels
from jsnorm.kernels.reference import RunningBuffers
from jsnorm.kernels.self_check import create_test_input, require_close, verify_fast_path
from jsnorm.layers.dyt import DynamicTanh
from jsnorm.layers.factory import make_norm
from jsnorm.layers.inspection import is_norm
from jsnorm.layers.js_batch import JSBatchNorm2d
from jsnorm.layers.js_layer import JSLayerNorm
from jsnorm.layers.r_layer import RLayerNorm
from jsnorm.models.residual import StochasticDepth
from jsnorm.training.graph_chains import find_following_relu, find_following_sum, replace_chain

FUSED_KINDS = "batch", "js_batch", "js_layer", "r_layer", "instance", "group", "dyt"
"""One kind for each fused layer class; `layer` is a GroupNorm too."""


class KernelCall(NamedTuple):
    """How a layer in training mode maps to an operation of `jsnorm.kernels.dispatch`."""

    kind: str
    operation: str
    parameters: tuple[Tensor, ...]
    settings: tuple[Any, ...] = ()
    per_sample: bool = True
    group_size: int | None = None
    running: RunningBuffers | None = None


def get_kernel_call(norm: Any) -> KernelCall | None:
    """Return None for a layer that no kernel computes. Subclasses may override `forward`."""
    norm_type = type(norm)
    affine: Any = getattr(norm, "weight", None), getattr(norm, "bias", None)
    if affine[0] is None or affine[1] is None or getattr(norm, "channels_last", False):
        return None
    if norm_type is DynamicTanh:
        return KernelCall("dyt", "dynamic_tanh", (*affine, norm.alpha))
    if norm_type is RLayerNorm and norm.spatial_dims in (None, 2) and not norm.unordered_positions:
        return KernelCall(
            "r_layer", "r_layer_maps", (*affine, norm.noise_lambda), (float(norm.eps),)
        )

    def create_call(
        kind: str, group_size: int, running: RunningBuffers | None = None
    ) -> KernelCall:
        settings = float(norm.eps), running is None
        return KernelCall(kind, "james_stein", affine, settings, settings[1], group_size, running)

    if norm_type in (nn.BatchNorm2d, JSBatchNorm2d) and norm.track_running_stats:
        buffers = norm.running_mean, norm.running_var, norm.num_batches_tracked
        kind, group_size = ("batch", 1) if norm_type is nn.BatchNorm2d else ("js_batch", 0)
        return create_call(kind, group_size, RunningBuffers(*buffers, norm.momentum))
    if norm_type is JSLayerNorm:
        return create_call("js_layer", 0)
    if norm_type is nn.InstanceNorm2d and not norm.track_running_stats:
        return create_call("instance", 1)
    if norm_type is nn.GroupNorm and (norm.num_channels // norm.num_groups).bit_count() == 1:
        return create_call("group", norm.num_channels // norm.num_groups)
    return None


class FusedNormReLU(nn.Module):
    """Shares the parameters and buffers of `norm`, which must be float32 and in training mode."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        call = get_kernel_call(self.norm)
        assert call is not None
        is_feature_map = x.ndim == 4 and x.shape[2] * x.shape[3] > 1
        if is_feature_map and (residual is None or residual.shape == x.shape):
            inputs, scalar_size = (x, *call.parameters), len(call.parameters) - 2
            if selection := select_kernels(call.operation, inputs, scalar_size, call.per_sample):
                output: Tensor = _NormReLU.apply(selection[0], call, residual, *selection[1])
                return output
        normalized: Tensor = self.norm(x)
        return (normalized if residual is None else normalized + residual).relu()


class _NormReLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, call: KernelCall, residual: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        options = {} if call.group_size is None else {"group_size": call.group_size}
        running = () if call.group_size is None else (call.running,)
        if residual is not None:
            residual = _match_layout(residual, inputs[0])
        output, statistics = kernels.forward(
            *inputs, *call.settings, *running, relu=True, residual=residual, **options
        )
        ctx.save_for_backward(output, statistics, *inputs)
        ctx.compute_gradients, ctx.settings = partial(kernels.backward, **options), call.settings
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        output, statistics, *inputs = ctx.saved_tensors
        residual_grad = torch.empty_like(output) if ctx.needs_input_grad[2] else None
        arguments = _match_layout(output_grad, output), statistics, *inputs, *ctx.settings
        grads = ctx.compute_gradients(*arguments, output=output, residual_grad=residual_grad)
        return None, None, residual_grad, *grads


def _match_layout(tensor: Tensor, template: Tensor) -> Tensor:
    if tensor.stride() == template.stride() and tensor.dtype is template.dtype:
        return tensor
    return torch.empty_like(template).copy_(tensor)


def verify_fused_norm(kind: str, device: torch.device) -> bool:
    """Return whether `FusedNormReLU` agrees with the unfused layers on `device`."""
    return verify_fast_path(f"fused_{kind}", device, partial(_check_fused_norm, kind))


def _check_fused_norm(kind: str, device: torch.device) -> None:
    shape = 2, 32, 12, 12
    norm: Any = make_norm(kind, shape[1]).to(device)
    with torch.no_grad():
        norm.weight.copy_(create_test_input(shape[1:2], device, 0))
        norm.bias.copy_(create_test_input(shape[1:2], device, 1))
    reference = deepcopy(norm).double()  # No Triton kernel takes float64.
    x, residual, noise = (create_test_input(shape, device, seed).bfloat16() for seed in (2, 3, 4))
    inputs = [x.requires_grad_(), residual.requires_grad_()]
    expected = (reference(x.double()) + residual).relu()
    # Correlation with the output keeps the sums in the parameters' gradients from cancelling.
    output_grad = (noise + expected.detach()).bfloat16()
    expected_grads = torch.autograd.grad(
        expected, [*inputs, *reference.parameters()], output_grad.double()
    )
    output = FusedNormReLU(norm)(*inputs)
    grads = torch.autograd.grad(output, [*inputs, *norm.parameters()], output_grad)
    require_close(
        [output, *grads, *norm.buffers()],
        [expected, *expected_grads, *reference.buffers()],
        torch.bfloat16,
    )


def fuse_for_training(
    network: nn.Module, device: torch.device, uses_bfloat16: bool
) -> fx.GraphModule:
    """Return a module that shares the state of `network` and computes its training-mode output.

    Tracing freezes Python control flow and fusing skips hooks, so this is only for networks whose
    code is known, and whose layers have no hooks.
    """
    traced = trace_for_training(network)
    for node in [node for node in traced.graph.nodes if node.op == "call_module"]:
        _fuse_norm(traced, node, device)
    if uses_bfloat16 and verify_batched_weights(device):
        _batch_weight_casts(traced)
    traced.recompile()
    return traced


def trace_for_training(network: nn.Module) -> fx.GraphModule:
    return fx.GraphModule(network, _TrainingTracer().trace(network))


class _TrainingTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_random = isinstance(m, StochasticDepth) and m.rate > 0
        return is_random or is_norm(m) or super().is_leaf_module(m, module_qualified_name)


def _fuse_norm(traced: fx.GraphModule, node: fx.Node, device: torch.device) -> None:
    """Replace norm, optional sum and ReLU, each used only by the next, by a `FusedNormReLU`."""
    norm = traced.get_submodule(str(node.target))
    chain, inputs = [node], node.all_input_nodes
    if total := find_following_sum(node):
        chain, inputs = [node, total.node], [*inputs, total.residual]
    relu = find_following_relu(traced, chain[-1])
    if relu and (call := get_kernel_call(norm)) and verify_fused_norm(call.kind, device):
        replace_chain(traced, chain + relu, inputs, FusedNormReLU(norm))


def _batch_weight_casts(traced: fx.GraphModule) -> None:
    """Cast all convolution weights in one launch, where autocast would use one for each."""
    graph = traced.graph
    calls = [node for node in graph.nodes if node.op == "call_module"]
    modules = {node: traced.get_submodule(str(node.target)) for node in calls}
    nodes = [node for node, module in modules.items() if type(module) is nn.Conv2d]
    if not nodes:
        return
    with graph.inserting_before(nodes[0]):
        weights = tuple(graph.get_attr(f"{node.target}.weight") for node in nodes)
        cast_weights = graph.call_function(cast_to_bfloat16, weights)
    for index, node in enumerate(nodes):
        with graph.inserting_before(node):
            weight = graph.call_function(operator.getitem, (cast_weights, index))
            arguments = graph.get_attr(str(node.target)), node.args[0], weight
            node.replace_all_uses_with(graph.call_function(convolve_with_weight, arguments))
        graph.erase_node(node)


def verify_batched_weights(device: torch.device) -> bool:
    """Return whether convolutions with jointly cast weights agree with autocast on `device`."""
    return verify_fast_path("batched_weights", device, _check_batched_weights)


def _check_batched_weights(device: torch.device) -> None:
    network = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1, device="meta") for _ in range(2)))
    network.to_empty(device=device)  # Initializing would advance the caller's generator.
    parameters = list(network.parameters())
    for seed, parameter in enumerate(parameters):
        parameter.data = create_test_input(parameter.shape, device, seed)
    traced = fx.symbolic_trace(network)
    _batch_weight_casts(traced)
    traced.recompile()
    x = create_test_input((4, 16, 8, 8), device, 0)

    def compute_results(module: nn.Module) -> list[Tensor]:
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            output = module(x)
        return [output, *torch.autograd.grad(output, parameters, x.bfloat16())]

    require_close(compute_results(traced), compute_results(network), torch.bfloat16)


def convolve_with_weight(conv: nn.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
    return apply_convolution(conv, x, weight, conv.bias)


def cast_to_bfloat16(*tensors: Tensor) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...] = _CastToBfloat16.apply(*tensors)
    return results


class _CastToBfloat16(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _cast_tensors(tensors, torch.bfloat16)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return _cast_tensors(grads, torch.float32)


def _cast_tensors(tensors: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    results = tuple(torch.empty_like(tensor, dtype=dtype) for tensor in tensors)
    copy_tensors(results, tensors)
    return results
