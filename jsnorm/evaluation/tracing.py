"""Trace a model for inference, including one whose control flow depends on its input's shape."""

import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, fx, nn

from jsnorm.evaluation.lazy_graph import LazyGraphModule
from jsnorm.layers.inspection import is_norm
from jsnorm.training.graph_chains import find_constant_sources

_TRANSPARENT_TYPES = nn.TransformerEncoder, nn.TransformerEncoderLayer


def trace_for_inference(root: nn.Module, example: Tensor) -> fx.GraphModule:
    """Follow the branches that `example` takes. The result raises on input that takes others."""
    graph = _InferenceTracer(root, example).trace(root)
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    return LazyGraphModule(root, graph)


def require_traced_value(actual: Any, expected: float) -> None:
    if type(expected)(actual) != expected:
        raise ValueError(f"the model was traced with the value {expected}, but now has {actual}")


class _InferenceTracer(fx.Tracer):
    def __init__(self, root: nn.Module, example: Tensor) -> None:
        super().__init__()
        # Before tracing, since `is_norm` may run a layer.
        self._norms = {module for module in root.modules() if is_norm(module)}
        # Buffers too, since a tensor's `expand` rejects a traced batch size.
        tensors = chain(root.named_parameters(), root.named_buffers())
        self._tensor_names = {id(tensor): name for name, tensor in tensors}
        self._interpreter = fx.Interpreter(root, garbage_collect_values=False, graph=fx.Graph())
        self._example, self._is_interpreting = example, False

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if type(m) in _TRANSPARENT_TYPES:
            return False
        return m in self._norms or super().is_leaf_module(m, module_qualified_name)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self._is_interpreting:
            return forward(*args, **kwargs)
        with _record_len_calls(getattr(m.forward, "__globals__", {})):
            return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        """Like the base class's, which searches all parameters in each call."""
        if self._is_interpreting or (name := self._tensor_names.get(id(attr_val))) is None:
            return attr_val
        if name not in parameter_proxy_cache:
            parameter_proxy_cache[name] = self.create_proxy("get_attr", name, (), {})
        return parameter_proxy_cache[name]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _ConvertibleProxy(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        return bool(self.specialize_value(obj.node, bool))

    def specialize_value(self, node: fx.Node, convert: type[float]) -> Any:
        """Return the example's value of `node`, and make the graph require it."""
        values, self._is_interpreting = self._interpreter.env, True
        try:
            for pending in self.graph.nodes:
                if pending.op == "placeholder":
                    values.setdefault(pending, self._example)
                elif pending not in values:
                    values[pending] = self._interpreter.run_node(pending)
        finally:
            self._is_interpreting = False
        if isinstance(values[node], Tensor) and not find_constant_sources(node):
            raise fx.proxy.TraceError("the model's control flow depends on a tensor's values")
        value = convert(values[node])
        self.create_node("call_function", require_traced_value, (node, value), {})
        return value


class _ConvertibleProxy(fx.Proxy):
    tracer: _InferenceTracer

    def __getattr__(self, name: str) -> fx.proxy.Attribute:
        return _ConvertibleAttribute(self, name)

    def __int__(self) -> int:
        return int(self.tracer.specialize_value(self.node, int))

    def __float__(self) -> float:
        return float(self.tracer.specialize_value(self.node, float))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def __iter__(self) -> Iterator[fx.Proxy]:
        # `a, b = proxy` states the length, which would otherwise take a forward pass to find.
        frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        length = count if opcode == dis.opmap["UNPACK_SEQUENCE"] else len(self)
        return (self[index] for index in range(length))  # type: ignore[index]

    def __len__(self) -> int:
        return int(_get_length(self))


class _ConvertibleAttribute(fx.proxy.Attribute, _ConvertibleProxy):
    pass


def _get_length(value: Any) -> Any:
    if isinstance(value, fx.Proxy):
        return value.tracer.create_proxy("call_function", len, (value,), {})
    return len(value)


@contextmanager
def _record_len_calls(namespace: dict[str, Any]) -> Iterator[None]:
    """The built-in `len` returns only integers, which would fix the batch size in the graph."""
    if "len" in namespace:
        yield
        return
    namespace["len"] = _get_length
    try:
        yield
    finally:
        del namespace["len"]
