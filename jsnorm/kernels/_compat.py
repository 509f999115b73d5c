"""The only module that uses private PyTorch and Numba APIs.

Each private name is resolved once. If a release lacks it, a substitute built on public APIs takes
its place, and `self_check.get_fallbacks` reports the name.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache
from importlib import import_module
from operator import attrgetter
from pkgutil import resolve_name
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
lazy from numba.core import cgutils as cgutils

from jsnorm.kernels.self_check import disable_fast_path


def _resolve(path: str, substitute: Any = None, *, is_expected: bool = True) -> Any:
    """Return the object at `path` ("module:attribute"), or else `substitute`.

    `is_expected` is false if this build of PyTorch lacks the feature, which is not a fallback.
    """
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        if is_expected:
            disable_fast_path(path.replace(":", "."), error)
        return substitute


def _has_attribute(instance: object, name: str) -> bool:
    if not (is_present := hasattr(instance, name)):
        owner = type(instance).__name__
        disable_fast_path(f"{owner}.{name}", f"{owner} has no attribute {name!r}")
    return is_present


# Base classes. Only `BatchNormBase` may be subclassed; the others are for `isinstance`.

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
    from torch.nn.modules.dropout import _DropoutNd
    from torch.nn.modules.instancenorm import _InstanceNorm

    BatchNormBase = _BatchNorm
    InstanceNormBase = _InstanceNorm
    NormBase = _NormBase
    DropoutBase = _DropoutNd
else:
    BatchNormBase = _resolve("torch.nn.modules.batchnorm:_BatchNorm", nn.BatchNorm2d.__base__)
    InstanceNormBase = _resolve(
        "torch.nn.modules.instancenorm:_InstanceNorm",
        nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d,
    )
    NormBase = _resolve("torch.nn.modules.batchnorm:_NormBase", BatchNormBase | InstanceNormBase)
    DropoutBase = _resolve(
        "torch.nn.modules.dropout:_DropoutNd",
        (nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d)
        | (nn.AlphaDropout | nn.FeatureAlphaDropout),
    )


# Modules

_HAS_MODULE_DICT = _has_attribute(nn.Module(), "_modules")
_HAS_HOOK_DICTS = all(
    _has_attribute(nn.Module(), name) for name in ("_forward_hooks", "_forward_pre_hooks")
)
_conv_forward = _resolve("torch.nn:Conv2d._conv_forward")


def get_child_modules(module: nn.Module) -> dict[str, nn.Module]:
    """Return the children by name. Unlike `named_children`, list a shared child under each name."""
    if _HAS_MODULE_DICT:
        return {name: child for name, child in module._modules.items() if child is not None}
    descendants = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in descendants if name and "." not in name}


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether `module` may have forward hooks or forward pre-hooks."""
    return not _HAS_HOOK_DICTS or bool(module._forward_hooks or module._forward_pre_hooks)


def apply_convolution(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with the geometry of `conv` and these parameters, bypassing hooks and overrides."""
    if _conv_forward is not None:
        y: Tensor = _conv_forward(conv, x, weight, bias)
        return y
    proxy = copy(conv)
    vars(proxy).update(weight=weight, bias=bias)
    return nn.Conv2d.forward(proxy, x)


@contextmanager
def override_convolution(conv: nn.Conv2d, convolve: Callable[..., Tensor]) -> Iterator[None]:
    """Make `conv.forward` call `convolve(x, weight, bias)`, if this PyTorch release allows it."""
    if _conv_forward is not None:
        vars(conv)["_conv_forward"] = convolve
    try:
        yield
    finally:
        vars(conv).pop("_conv_forward", None)


# Tracing and autograd

_is_transform_active = _resolve("torch._C:_are_functorch_transforms_active")
_count_dispatch_modes = _resolve("torch._C:_len_torch_dispatch_stack")
_get_tracing_state = _resolve("torch._C:_get_tracing_state")
_CAN_DETECT_TRACING = None not in (
    _is_transform_active,
    _count_dispatch_modes,
    _get_tracing_state,
    _resolve("torch.autograd.forward_ad:_current_level"),
)
_HAS_OPERATOR_SCHEMA = _has_attribute(torch.ops.aten.relu.default, "_schema")


def is_traced() -> bool:
    """Return whether a tracer or transform may be active. It would not see the fused kernels."""
    return bool(
        torch.compiler.is_compiling()
        or not _CAN_DETECT_TRACING
        or _is_transform_active()
        or _count_dispatch_modes() > 0
        or _get_tracing_state() is not None
        or forward_ad._current_level >= 0
    )


def get_native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only `torch.func` needs."""
    native_base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = (
        native_base.apply if _has_attribute(native_base, "apply") else function.apply
    )
    return apply


def get_operator_arguments(node: fx.Node) -> dict[str, Any]:
    """Return the arguments of a node that calls an ATen operator by name, or else nothing."""
    if _HAS_OPERATOR_SCHEMA:
        if (schema := getattr(node.target, "_schema", None)) is None:
            return {}
        names = (argument.name for argument in schema.arguments)
        return dict(zip(names, node.args, strict=False)) | node.kwargs
    if not isinstance(node.target, type(torch.ops.aten.relu.default)):
        return {}
    normalized = node.normalized_arguments(nn.Module(), normalize_to_only_use_kwargs=True)
    return dict(normalized.kwargs if normalized else node.kwargs)


def get_uncompiled_function(function: FunctionType) -> Any | None:
    """Return the callable that a `torch.compile` wrapper wraps, or None for any other function."""
    if vars(function).get("_torchdynamo_wrapper_id") == id(function):
        return vars(function).get("_torchdynamo_orig_callable")
    return None


# Tensors


def _can_read_address(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _copy_each(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


has_storage: Callable[[Tensor], bool] = _resolve("torch._C:_has_storage", _can_read_address)
is_zero_tensor: Callable[[Tensor], bool] = _resolve(
    "torch:Tensor._is_zerotensor", lambda tensor: tensor.numel() > 0 and tensor.data_ptr() == 0
)
"""Whether a tensor is autograd's symbolic zero, which has no memory."""
copy_tensors: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = _resolve(
    "torch:_foreach_copy_", _copy_each
)
"""`copy_tensors(destinations, sources)`, in one kernel launch."""
_TensorGuards = _resolve("torch._C:_dynamo.guards.TensorGuards")
_HAS_STORAGE_HANDLE = _resolve("torch:UntypedStorage._cdata") is not None


def get_storage_id(tensor: Tensor) -> int:
    """Return an identifier that `tensor` shares with its views and aliases."""
    if not has_storage(tensor):
        return id(tensor)
    storage = tensor.untyped_storage()
    return storage._cdata if _HAS_STORAGE_HANDLE else storage.data_ptr() or id(tensor)


def create_tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Return a fast test of whether its arguments differ from `tensors` only in their values."""
    if _TensorGuards is None:
        return None
    sizes = [list(tensor.shape) for tensor in tensors]
    strides = [list(tensor.stride()) for tensor in tensors]
    try:
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        check: Callable[..., bool] = guards.check
    except (TypeError, AttributeError) as error:
        disable_fast_path("torch._C._dynamo.guards.TensorGuards", error)
        return None
    return check


# Nested containers. The substitutes support tuples, lists and dicts.


def _map_containers(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, dict):
        mapped = copy(tree)
        for key, value in tree.items():
            mapped[key] = _map_containers(function, value, *(other[key] for other in others))
        return mapped
    if isinstance(tree, tuple | list):
        items = [_map_containers(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree, *others)


def _list_container_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _map_containers(leaves.append, tree)
    return leaves


tree_map: Callable[..., Any] = _resolve("torch.utils._pytree:tree_map", _map_containers)
tree_leaves: Callable[[Any], list[Any]] = _resolve(
    "torch.utils._pytree:tree_leaves", _list_container_leaves
)


def tree_map_only(leaf_type: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, leaf_type) else leaf, tree)


# Backends

_IS_CUDA_BUILT = torch.backends.cuda.is_built()
get_cuda_device_index: Callable[[], int] = _resolve(
    "torch._C:_cuda_getDevice", torch.cuda.current_device, is_expected=_IS_CUDA_BUILT
)
get_cuda_stream_handle: Callable[[int], int] = _resolve(
    "torch._C:_cuda_getCurrentRawStream",
    lambda device_index: torch.cuda.current_stream(device_index).cuda_stream,
    is_expected=_IS_CUDA_BUILT,
)
TORCH_LIBRARY_PATH: str | None = _resolve("torch._C:__file__")
"""The shared library through which PyTorch's OpenMP runtime is reachable."""

_get_precision_state = _resolve("torch.backends:_get_fp32_precision_state")
_set_precision_state = _resolve("torch.backends:_set_fp32_precision_state")
_set_cudnn_allow_tf32 = _resolve(
    "torch._C:_set_cudnn_allow_tf32",
    lambda is_allowed: setattr(torch.backends.cudnn, "allow_tf32", is_allowed),
)
_PRECISION_OPERATORS = "cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.conv", "mkldnn.matmul"


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Disable the TF32 and bfloat16 products that PyTorch may substitute for float32 ones."""
    operators = attrgetter(*_PRECISION_OPERATORS)(torch.backends)
    precisions = [operator.fp32_precision for operator in operators]
    state = _get_precision_state() if _get_precision_state and _set_precision_state else None
    try:
        # Set the legacy flags too: reading one raises if it disagrees with the per-operator
        # settings, and `torch.backends.cudnn.flags()` reads them.
        _set_cudnn_allow_tf32(False)
        torch.set_float32_matmul_precision("highest")
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield
    finally:
        if state is not None:
            _set_precision_state(state)
        else:
            _set_cudnn_allow_tf32(precisions[0] == "tf32")
            matmul_precision = "high" if precisions[2] == "tf32" else "highest"
            torch.set_float32_matmul_precision(matmul_precision)
            for operator, precision in zip(operators, precisions, strict=True):
                operator.fp32_precision = precision


_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_reorder_weight, _convolve_onednn, _convolve_add_onednn, _multiply_onednn = _onednn_operators = [
    _resolve(f"torch:ops.mkldnn.{name}", is_expected=_HAS_ONEDNN)
    for name in (
        "_reorder_convolution_weight",
        "_convolution_pointwise.default",
        "_convolution_pointwise.binary",
        "_linear_pointwise.default",
    )
]
HAS_ONEDNN_OPERATORS = _HAS_ONEDNN and None not in _onednn_operators
"""Whether `pack_onednn_weight`, `convolve_onednn` and `multiply_onednn` may be called."""


def pack_onednn_weight(weight: Tensor, geometry: Sequence[Any], input_shape: torch.Size) -> Tensor:
    """Reorder `weight` for `convolve_onednn`. `geometry` is (padding, stride, dilation, groups)."""
    packed: Tensor = _reorder_weight(weight, *geometry, input_shape)
    return packed


def convolve_onednn(
    x: Tensor,
    packed_weight: Tensor,
    bias: Tensor,
    geometry: Sequence[Any],
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    """Return `conv(x) + bias + residual`, followed by ReLU if `relu`, from one oneDNN call."""
    arguments = packed_weight, bias, *geometry
    if residual is None:
        y: Tensor = _convolve_onednn(x, *arguments, "relu" if relu else "none", [], "")
    else:
        y = _convolve_add_onednn(
            x, residual, *arguments, "add", 1, "relu" if relu else None, [], ""
        )
    return y


def multiply_onednn(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T`."""
    product: Tensor = _multiply_onednn(a, b, None, "none", [], "")
    return product


# Numba, which is imported on the first use of a CPU kernel

NUMBA_OPTIONS = {"no_cfunc_wrapper": True, "_nrt": False}
"""Undocumented `njit` options: no C wrapper and no reference-counting runtime."""
NUMBA_INTERNAL_OPTIONS = {"no_cpython_wrapper": True}
"""Undocumented `njit` options for a function that Python never calls."""
_CGUTILS_NAMES = (
    "alloca_once",
    "alloca_once_value",
    "for_range",
    "for_range_slice",
    "get_or_insert_function",
    "pack_array",
    "unpack_tuple",
    "voidptr_t",
)
_NUMBA_PATHS = (
    *(f"numba.core.cgutils:{name}" for name in _CGUTILS_NAMES),
    *(f"numba.core.cpu:CPUTargetOptions.{name}" for name in NUMBA_OPTIONS | NUMBA_INTERNAL_OPTIONS),
    "numba.core.dispatcher:Dispatcher.compile",
    "numba.core.dispatcher:Dispatcher.get_compile_result",
    "numba.core.cpu:CPUContext.add_linking_libs",
    "numba.core.cpu:CPUContext.call_internal_no_propagate",
    "numba.core.cpu:CPUContext.get_dummy_value",
)


@cache
def has_cpu_kernels() -> bool:
    """Return whether Numba imports and has every internal API that `kernels.cpu` relies on."""
    try:
        for path in _NUMBA_PATHS:
            resolve_name(path)
        import_module("numba.extending")
    except (ImportError, AttributeError) as error:
        disable_fast_path("cpu_kernels", error, torch.device("cpu"))
        return False
    return True


def compile_callee(dispatcher: Any, signature: Any) -> Callable[[Any, Any, list[Any]], None]:
    """Compile a Numba function; return `emit_call(context, builder, arguments)` for intrinsics."""
    compiled = dispatcher.get_compile_result(signature)

    def emit_call(context: Any, builder: Any, arguments: list[Any]) -> None:
        context.add_linking_libs([compiled.library])
        context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, arguments)

    return emit_call
