"""Compile kernels, cache them, and run them on PyTorch's threads.

A second thread pool, such as Numba's, would compete for cores with PyTorch's idle threads, which
spin. Kernels therefore call the OpenMP runtime that PyTorch has loaded.

Call overhead dominates on small inputs, so kernels take raw addresses instead of arrays, and
allocate their own scratch memory.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast
from zlib import crc32

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from torch import Tensor

from jsnorm.kernels import _compat
from jsnorm.kernels._compat import cgutils
from jsnorm.kernels.cpu.simd import LANES, Pointer, load, store
from jsnorm.kernels.self_check import disable_fast_path

ThreadConfig = tuple[int, int]
"""The address of a table of OpenMP's functions, and the number of workers."""
Addresses = tuple[int, ...]

ELEMENTS_PER_WORKER = 32_768
_TYPE_TOKENS = {
    torch.float32: np.float32(0),
    torch.float64: np.float64(0),
    torch.bfloat16: np.uint16(0),
}

_compile: Any = partial(cast(Any, numba.njit), error_model="numpy", **_compat.NUMBA_OPTIONS)
_SOURCES = [Path(__file__).parents[1] / "reference.py", *Path(__file__).parent.glob("*.py")]
_SOURCE_CHECKSUM = crc32(b"".join(path.read_bytes() for path in sorted(_SOURCES)))
_OPENMP_NAMES = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
_openmp_functions: list[Any] = [
    getattr(ctypes.CDLL(_compat.TORCH_LIBRARY_PATH), name, None) for name in _OPENMP_NAMES
]
_OPENMP_TABLE = (ctypes.c_void_p * len(_OPENMP_NAMES))(
    *(ctypes.cast(f, ctypes.c_void_p) for f in _openmp_functions)
)
if not all(_OPENMP_TABLE):
    disable_fast_path(
        "cpu_kernel_threads", "PyTorch exports no GNU OpenMP functions", torch.device("cpu")
    )
_ALIGNMENT = 64
_aligned_alloc: Any = types.ExternalFunction("aligned_alloc", types.intp(types.intp, types.intp))
free_scratch: Any = types.ExternalFunction("free", types.none(types.intp))


class CpuPlan(NamedTuple):
    forward: Callable[..., None]
    backward: Callable[..., None]
    statistics: Tensor
    """The allocation template of the statistics that `forward` saves."""


def get_thread_config(thread_count: int, element_count: int, task_count: int) -> ThreadConfig:
    """Use at most one worker per thread, per task and per `ELEMENTS_PER_WORKER` elements."""
    worker_count = min(thread_count, task_count, element_count // ELEMENTS_PER_WORKER)
    return ctypes.addressof(_OPENMP_TABLE), max(1, worker_count) if all(_OPENMP_TABLE) else 1


def get_type_tokens(dtype: torch.dtype) -> tuple[Any, Any]:
    """Return zeros of the input's and the parameters' type, on which Numba specializes a kernel."""
    return _TYPE_TOKENS[dtype], _TYPE_TOKENS[torch.promote_types(dtype, torch.float32)]


def compile_helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return _compile(function, forceinline=True, **_compat.NUMBA_INTERNAL_OPTIONS)


def compile_function(function: Callable[..., Any]) -> Any:
    """Like `compile_helper`, for a function too long to inline at each call."""
    return _compile(function, **_compat.NUMBA_INTERNAL_OPTIONS)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache its machine code on disk if possible."""
    # Numba only detects changes to the function's own file, but names its cache by `__qualname__`.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    try:
        return _compile(function, nogil=True, cache=True)
    except RuntimeError:  # No cache directory is writable.
        return _compile(function, nogil=True)


def dispatch_on_layout(functions: dict[type, Any]) -> Any:
    """Return a function for kernels that calls `functions[type(layout)](layout, *args)`.

    The choice is made during compilation, so only the functions in use are compiled.
    """

    def dispatch(layout: Any, *args: Any) -> None:
        raise NotImplementedError("only a kernel can call this function")

    @extending.overload(dispatch, jit_options=cast(Any, _compat.NUMBA_OPTIONS), strict=False)
    def select_function(layout: Any, *args: Any) -> Any:
        function = functions[layout.instance_class]
        return lambda layout, *args: function(layout, *args)

    return dispatch


def bind_kernel(dispatcher: Any, *constants: Any) -> Callable[..., None]:
    """Bind a kernel's first arguments. The first call's types select the code for all calls."""
    entry_point = None

    def call(*args: Any) -> None:
        nonlocal entry_point
        entry_point = entry_point or dispatcher.compile(tuple(map(numba.typeof, constants + args)))
        entry_point(*constants, *args)

    return call


def create_allocation_template(dtype: torch.dtype, *shape: int) -> Tensor:
    """Return a one-element expanded tensor for `empty_like`, the fastest way to allocate."""
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)


def parallelize(function: Callable[..., None]) -> Any:
    """Wrap `function(worker, worker_count, *args)` as `function(thread_config, *args)`.

    The wrapper calls `function` once for each worker, and returns when all have finished.
    """
    body = compile_function(function)

    def infer_signature(_: Any, *args: Any) -> Any:
        arguments = (types.int64, types.int64, *map(types.unliteral, args[1:]))
        emit_call = _compat.compile_callee(body, types.none(*arguments))

        def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
            _fork_and_join(context, builder, emit_call, values[0])
            return context.get_dummy_value()

        return types.none(types.StarArgTuple.from_types(args)), generate_code

    infer_signature.__name__ = function.__name__
    return extending.intrinsic(infer_signature)


def _fork_and_join(context: Any, builder: Any, emit_call: Any, arguments: Any) -> None:
    int32, int64 = ir.IntType(32), ir.IntType(64)
    shared_arguments = cgutils.alloca_once_value(builder, arguments)
    thread_type = ir.FunctionType(ir.VoidType(), [shared_arguments.type])
    thread = ir.Function(builder.module, thread_type, builder.module.get_unique_name("thread"))
    thread.linkage = "internal"

    # Thread n processes part n, as in PyTorch's operators, so the part is in that core's cache.
    thread_builder = ir.IRBuilder(thread.append_basic_block())
    thread_config, *other_arguments = cgutils.unpack_tuple(
        thread_builder, thread_builder.load(thread.args[0])
    )
    table, worker_count = cgutils.unpack_tuple(thread_builder, thread_config)
    first, step = (
        thread_builder.sext(_call_openmp(thread_builder, table, name, int32), int64)
        for name in _OPENMP_NAMES[1:]
    )
    with cgutils.for_range_slice(thread_builder, first, worker_count, step) as (worker, _):
        emit_call(context, thread_builder, [worker, worker_count, *other_arguments])
    thread_builder.ret_void()

    thread_config, *other_arguments = cgutils.unpack_tuple(builder, arguments)
    table, worker_count = cgutils.unpack_tuple(builder, thread_config)
    has_several_workers = builder.icmp_signed(">", worker_count, int64(1))
    with builder.if_else(has_several_workers) as (multi_threaded, single_threaded):
        with multi_threaded:
            # Zero requests the full OpenMP team: resizing it would stop and restart threads.
            fork_arguments = thread, shared_arguments, int32(0), int32(0)
            _call_openmp(builder, table, "GOMP_parallel", ir.VoidType(), *fork_arguments)
        with single_threaded:
            emit_call(context, builder, [int64(0), worker_count, *other_arguments])


def _call_openmp(builder: Any, table: Any, name: str, return_type: Any, *args: Any) -> Any:
    function = ir.FunctionType(return_type, [arg.type for arg in args]).as_pointer()
    entries = builder.inttoptr(table, function.as_pointer())
    entry = builder.gep(entries, [ir.IntType(32)(_OPENMP_NAMES.index(name))])
    return builder.call(builder.load(entry), args)


@compile_helper
def allocate_scratch(byte_count: int) -> int:
    """Return the address of `byte_count` vector-aligned bytes, to pass to `free_scratch`."""
    address: int = _aligned_alloc(_ALIGNMENT, (byte_count // _ALIGNMENT + 1) * _ALIGNMENT)
    if not address:
        raise MemoryError("cannot allocate scratch memory for a fused CPU kernel")
    return address


@compile_helper
def round_up_to_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@compile_helper
def split_range(count: int, part: int, part_count: int) -> tuple[int, int]:
    """Return the bounds of `part` when `range(count)` is split into `part_count` similar parts."""
    return count * part // part_count, count * (part + 1) // part_count


@compile_helper
def sum_rows(matrix: Pointer, row_count: int, stride: int, column_count: int, out: Pointer) -> None:
    """Sum the rows of `matrix` in a fixed order. `out` may be its first row."""
    for i in range(0, column_count, LANES):
        total = load(matrix, i, column_count - i)
        for row in range(1, row_count):
            total += load(matrix, row * stride + i, column_count - i)
        store(out, i, total, column_count - i)
