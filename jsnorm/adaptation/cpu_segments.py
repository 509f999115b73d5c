"""Run consecutive frozen convolutions and batch norms as one autograd node.

At small batch sizes, calling a module, validating its input and recording its node take as long
as a kernel. A segment validates once for each input shape, and then only calls kernels.
"""

import operator
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import once_differentiable

from jsnorm.adaptation.frozen_convolution import FrozenConvolution
from jsnorm.kernels._compat import get_native_apply
from jsnorm.training.batch_norm_relu import BatchNormReLU
from jsnorm.training.graph_chains import find_module
from jsnorm.training.moment_norms import NormReLU

MAX_CACHED_SHAPES = 16


class Step(NamedTuple):
    """A segment's values are its inputs, and then each step's output."""

    module: Any
    sources: tuple[int, ...]
    """The indices of the values that it reads."""
    last_uses: tuple[int, ...]
    """Those that nothing reads after it."""


def fuse_segments(traced: fx.GraphModule) -> None:
    for is_supported, nodes in groupby(list(traced.graph.nodes), lambda n: _is_step(traced, n)):
        if is_supported:
            _replace_nodes(traced, list(nodes))


def _is_step(traced: fx.GraphModule, node: fx.Node) -> bool:
    module = find_module(traced, node, nn.Conv2d, NormReLU)
    if module is None or node.kwargs:
        return False
    if type(module) is NormReLU:
        return module.uses_batch_statistics
    return FrozenConvolution.supports_layer(module)


def _replace_nodes(traced: fx.GraphModule, nodes: list[fx.Node]) -> None:
    inputs = [*dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in nodes)]
    outputs = [node for node in nodes if not node.users or node.users.keys() - nodes]
    indices: dict[Any, int] = {node: index for index, node in enumerate(inputs + nodes)}
    steps, used_later = [], {indices[node] for node in outputs}
    for node in reversed(nodes):
        sources = tuple(indices[source] for source in node.args)
        module = traced.get_submodule(str(node.target))
        steps.append(Step(module, sources, tuple(set(sources) - used_later)))
        used_later.update(sources)
    name, graph = f"segment_{nodes[0].name}", traced.graph
    traced.add_submodule(name, Segment(steps[::-1], [indices[node] for node in outputs]))
    with graph.inserting_before(nodes[0]):
        segment = graph.call_module(name, tuple(inputs))
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (segment, index)))
    for node in reversed(nodes):
        graph.erase_node(node)


class Segment(nn.Module):
    """Shares the state of its layers, whose tensors may change only in place."""

    def __init__(self, steps: Sequence[Step], output_indices: Sequence[int]) -> None:
        super().__init__()
        self.steps, self.output_indices = steps, output_indices
        convs = [step.module for step in steps if type(step.module) is nn.Conv2d]
        self._convolutions = {conv: FrozenConvolution(conv) for conv in convs}
        self._programs: dict[Any, _Program | None] = {}

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        key = torch.get_num_threads(), *((x.shape, x.dtype) for x in inputs)
        if key not in self._programs:
            if len(self._programs) >= MAX_CACHED_SHAPES:
                self._programs.clear()
            self._programs[key] = self._create_program(inputs)
        if (program := self._programs[key]) is None:
            values = list(inputs)
            for step in self.steps:
                values.append(step.module(*(values[index] for index in step.sources)))
            return [values[index] for index in self.output_indices]
        tensors = [*inputs, *program.parameters]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            outputs: Sequence[Tensor] = _apply_program(program, len(inputs), *tensors)
            return outputs
        return program.run_forward(inputs, None)

    def _create_program(self, inputs: Sequence[Tensor]) -> _Program | None:
        """Return None if a step has no kernels for these inputs."""
        if not all(x.ndim == 4 and x.dtype is torch.float32 for x in inputs):
            return None
        shapes, passes = [x.shape for x in inputs], list[Any]()
        for step in self.steps:
            x, *residuals = (
                torch.empty(shapes[index], memory_format=torch.channels_last, dtype=torch.float32)
                for index in step.sources
            )
            if convolution := self._convolutions.get(step.module):
                passes.append(convolution.create_passes(x))
                shapes.append(torch.Size([len(x), *step.module(x[:0]).shape[1:]]))
            else:
                passes.append(step.module.create_batch_passes(x, *residuals))
                shapes.append(x.shape)
        return _Program(self, passes) if all(passes) else None


class _Program:
    """A segment's kernels for one shape of its inputs."""

    def __init__(self, segment: Segment, passes: Sequence[Any]) -> None:
        self._steps = list(zip(segment.steps, passes, strict=True))
        self._output_indices = segment.output_indices
        self.parameters = [*p.parameters for p in passes if type(p) is BatchNormReLU]

    def run_forward(self, inputs: Sequence[Tensor], saved: list[Tensor] | None) -> list[Tensor]:
        values: list[Any] = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
        for (_, sources, last_uses), passes in self._steps:
            y, tensors = passes.forward(*[values[index] for index in sources])
            values.append(y)
            if saved is not None:
                saved += tensors
            for index in last_uses:
                values[index] = None
        return [values[index] for index in self._output_indices]

    def run_backward(
        self, output_grads: Sequence[Tensor], saved: list[Tensor], needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return the gradients of the inputs, for which `needs_grad`, and of the parameters."""
        grads: list[Any] = [None] * (len(needs_grad) + len(self._steps))
        for index, grad in zip(self._output_indices, output_grads, strict=True):
            grads[index] = grad
        parameter_grads: list[Any] = []
        for (_, sources, _), passes in reversed(self._steps):
            grad_y = grads.pop()
            if type(passes) is BatchNormReLU:
                grad_x, grad_weight, grad_bias, *rest = passes.backward(grad_y, saved[-3:])
                del saved[-3:]
                parameter_grads += grad_bias, grad_weight
                for index, grad in zip(sources, (grad_x, *rest), strict=True):
                    grads[index] = grad if grads[index] is None else grad.add_(grads[index])
            elif (index := sources[0]) >= len(needs_grad) or needs_grad[index]:
                grads[index] = passes.backward(grad_y, grads[index])
        return [*grads, *reversed(parameter_grads)]


class _RunProgram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: _Program, input_count: int, *tensors: Tensor) -> Any:
        saved: list[Tensor] = []
        outputs = program.run_forward(tensors[:input_count], saved)
        ctx.save_for_backward(*saved)
        ctx.program, ctx.input_count = program, input_count
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> Any:
        needs_grad = ctx.needs_input_grad[2 : 2 + ctx.input_count]
        return None, None, *ctx.program.run_backward(output_grads, [*ctx.saved_tensors], needs_grad)


_apply_program = get_native_apply(_RunProgram)
