"""A 16-lane SIMD vector as a Numba type, and the intrinsics that kernels use to operate on it.

LLVM maps the type to the CPU's instruction set. Numba's auto-vectorizer skips loops as short as 16
channels, and loops with logarithms. Vectors support + - * / with each other and with scalars.
Pointers to uint16 address bfloat16 values.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from jsnorm.kernels._compat import cgutils

Lanes = Any
Pointer = Any

LANES = 16
INT32 = ir.IntType(32)
INTS = ir.VectorType(INT32, LANES)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_INTERLEAVED = 0, 8, 1, 9, 4, 12, 5, 13


class LanesType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.vector_type = DOUBLES if dtype == types.float64 else FLOATS
        super().__init__(f"Lanes({dtype})")


@extending.register_model(LanesType)
class LanesModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        super().__init__(manager, lanes, lanes.vector_type)  # type: ignore[no-untyped-call]


def define_intrinsic(infer_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which emits LLVM IR, callable in kernels.

    `infer_type` maps the arguments' Numba types to the result's.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def infer_signature(_: Any, *args: Any) -> Any:
            def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
                value = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
                return context.get_dummy_value() if value is None else value

            return infer_type(*args)(types.StarArgTuple.from_types(args)), generate_code

        infer_signature.__name__ = emit.__name__
        return extending.intrinsic(infer_signature)

    return decorate


def shuffle_lanes(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(order))(order))


def broadcast_scalar(builder: Any, value: Any, vector_type: Any) -> Any:
    """Convert a scalar to the element type of `vector_type`, and repeat it in each lane."""
    if value.type == vector_type:
        return value
    if value.type != vector_type.element:
        if isinstance(value.type, ir.IntType):
            convert = builder.trunc if vector_type == INTS else builder.sitofp
        else:
            convert = builder.fpext if vector_type == DOUBLES else builder.fptrunc
        value = convert(value, vector_type.element)
    first_lane = builder.insert_element(vector_type(ir.Undefined), value, INT32(0))
    return shuffle_lanes(builder, first_lane, first_lane, [0] * LANES)


def call_llvm(builder: Any, name: str, vector_type: Any, return_type: Any, *args: Any) -> Any:
    """Call the LLVM intrinsic `name`, in which `{}` stands for the suffix of `vector_type`."""
    element = {"float": "f32", "double": "f64"}.get(str(vector_type.element), vector_type.element)
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    full_name = "llvm." + name.format(f"v{LANES}{element}")
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, full_name), args
    )


def multiply_add(builder: Any, *args: Any) -> Any:
    return call_llvm(builder, "fmuladd.{}", FLOATS, FLOATS, *args)


def _define_operator(function: Any, name: str) -> None:
    def infer_type(a: Any, b: Any) -> Any:
        lanes = {operand for operand in (a, b) if isinstance(operand, LanesType)}
        return lanes.pop() if len(lanes) == 1 else None

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = (
            broadcast_scalar(builder, value, signature.return_type.vector_type) for value in values
        )
        return getattr(builder, name)(a, b, flags=["contract"])

    extending.type_callable(function)(lambda _: infer_type)
    for operand_types in (
        (LanesType, LanesType),
        (LanesType, types.Number),
        (types.Number, LanesType),
    ):
        extending.lower_builtin(function, *operand_types)(generate_code)


for _name, _opcode in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _define_operator(getattr(operator, _name), _opcode)
    _define_operator(getattr(operator, "i" + _name), _opcode)


def _get_first_type(lanes: Any, *_: Any) -> Any:
    return lanes


def _get_void_type(*_: Any) -> Any:
    return types.none


def _get_loaded_type(pointer: Any, *_: Any) -> LanesType:
    return LanesType(types.float64 if pointer.dtype == types.float64 else types.float32)


def _create_mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", INTS(list(range(LANES))), broadcast_scalar(builder, count, INTS)
    )


def _branch_on_count(builder: Any, count: Any) -> Any:
    """Branch to unmasked access if `count` fills a vector: masked access is slow on many CPUs."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True)


def _load(builder: Any, pointer: Any, offset: Any, count: Any = None) -> Any:
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    address = builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer())
    if count is None:
        value = builder.load(address, align=1)
    else:
        slot = cgutils.alloca_once(builder, vector_type)
        with _branch_on_count(builder, count) as (full, partial):
            with full:
                builder.store(builder.load(address, align=1), slot)
            with partial:
                args = address, INT32(1), _create_mask(builder, count), vector_type(None)
                builder.store(
                    call_llvm(builder, "masked.load.{}.p0", vector_type, vector_type, *args), slot
                )
        value = builder.load(slot)
    if vector_type in (FLOATS, DOUBLES):
        return value
    return builder.bitcast(builder.shl(builder.zext(value, INTS), INTS(16)), FLOATS)


def _store(builder: Any, pointer: Any, offset: Any, value: Any, count: Any = None) -> None:
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    address = builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer())
    if vector_type == FLOATS and value.type == DOUBLES:
        value = builder.fptrunc(value, FLOATS)
    elif vector_type != value.type:  # Round to the nearest bfloat16, ties to even.
        bits = builder.bitcast(value, INTS)
        is_odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
        rounded = builder.lshr(builder.add(builder.add(bits, is_odd), INTS(0x7FFF)), INTS(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        value = builder.trunc(builder.select(is_nan, INTS(0x7FC0), rounded), vector_type)
    if count is None:
        builder.store(value, address, align=1)
        return
    with _branch_on_count(builder, count) as (full, partial):
        with full:
            builder.store(value, address, align=1)
        with partial:
            args = value, address, INT32(1), _create_mask(builder, count)
            call_llvm(builder, "masked.store.{}.p0", vector_type, ir.VoidType(), *args)


load = define_intrinsic(_get_loaded_type)(_load)
"""`load(pointer, offset[, count])`: lanes from index `count` on are zero and not read."""
store = define_intrinsic(_get_void_type)(_store)
"""`store(pointer, offset, lanes[, count])`"""


@define_intrinsic(
    lambda address, type_token: types.none if address == types.none else types.CPointer(type_token)
)
def to_pointer(builder: Any, address: Any, type_token: Any) -> Any:
    """Return `address` as a pointer to values of the type of `type_token`. None stays None."""
    if not isinstance(address.type, ir.IntType):
        return None
    return builder.inttoptr(address, type_token.type.as_pointer())


@define_intrinsic(
    lambda addresses, type_token: types.UniTuple(types.CPointer(type_token), len(addresses))
)
def to_pointers(builder: Any, addresses: Any, type_token: Any) -> Any:
    items = cgutils.unpack_tuple(builder, addresses)
    return cgutils.pack_array(
        builder, [builder.inttoptr(a, type_token.type.as_pointer()) for a in items]
    )


@define_intrinsic(lambda _: types.int64)
def get_itemsize(builder: Any, number: Any) -> Any:
    """Return the size of `number` in bytes."""
    return ir.IntType(64)({"double": 8, "float": 4, "i16": 2}[str(number.type)])


@define_intrinsic(_get_void_type)
def prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    """Start loading memory into the cache. Invalid addresses are ignored."""
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    call_llvm(builder, "prefetch.p0", INTS, ir.VoidType(), address, INT32(0), INT32(3), INT32(1))


@define_intrinsic(_get_first_type)
def offset_pointer(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset])


@define_intrinsic(lambda pointer, _: _get_loaded_type(pointer).dtype)
def load_scalar(builder: Any, pointer: Any, offset: Any) -> Any:
    value = builder.load(builder.gep(pointer, [offset]))
    if not isinstance(value.type, ir.IntType):
        return value
    return builder.bitcast(builder.shl(builder.zext(value, INT32), INT32(16)), FLOATS.element)


@define_intrinsic(_get_loaded_type)
def load_cyclic(builder: Any, pointer: Any, start: Any, period: Any) -> Any:
    """Load consecutive values from index `start`, with indices taken modulo `period`."""
    lanes, i = ir.VectorType(pointer.type.pointee, LANES)(None), builder.urem(start, period)
    for lane in range(LANES):
        lanes = builder.insert_element(lanes, builder.load(builder.gep(pointer, [i])), INT32(lane))
        i = builder.add(i, i.type(1))
        i = builder.select(builder.icmp_signed("<", i, period), i, i.type(0))
    return lanes


@define_intrinsic(lambda lanes, _: lanes.dtype)
def extract_lane(builder: Any, lanes: Any, index: Any) -> Any:
    return builder.extract_element(lanes, index)


@define_intrinsic(lambda value: LanesType(value))
def splat(builder: Any, value: Any) -> Any:
    return broadcast_scalar(builder, value, ir.VectorType(value.type, LANES))


@define_intrinsic(_get_first_type)
def zeros_like(builder: Any, lanes: Any) -> Any:
    return lanes.type(None)


@define_intrinsic(lambda _: LanesType(types.float64))
def to_float64(builder: Any, lanes: Any) -> Any:
    return lanes if lanes.type == DOUBLES else builder.fpext(lanes, DOUBLES)


@define_intrinsic(_get_first_type)
def mask_lanes(builder: Any, lanes: Any, count: Any) -> Any:
    """Set the lanes with an index of `count` or more to zero."""
    return builder.select(_create_mask(builder, count), lanes, lanes.type(None))


@define_intrinsic(_get_first_type)
def select_below(builder: Any, lanes: Any, limit: Any, below: Any, otherwise: Any) -> Any:
    """Return `below` in the lanes that are less than `limit`, and `otherwise` in the rest."""
    limit, below, otherwise = (
        broadcast_scalar(builder, v, lanes.type) for v in (limit, below, otherwise)
    )
    return builder.select(builder.fcmp_ordered("<", lanes, limit), below, otherwise)


def _reduce_lanes(builder: Any, lanes: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for half in 8, 4, 2, 1:
        low = shuffle_lanes(builder, lanes, lanes, list(range(half)))
        lanes = combine(low, shuffle_lanes(builder, lanes, lanes, list(range(half, 2 * half))))
    return builder.extract_element(lanes, INT32(0))


@define_intrinsic(lambda lanes: lanes.dtype)
def sum_lanes(builder: Any, lanes: Any) -> Any:
    return _reduce_lanes(builder, lanes, builder.fadd)


@define_intrinsic(lambda lanes: lanes.dtype)
def max_lanes(builder: Any, lanes: Any) -> Any:
    """Return the largest lane. If one is NaN, the result may be any of them."""
    return _reduce_lanes(
        builder, lanes, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


@define_intrinsic(_get_first_type)
def abs_lanes(builder: Any, lanes: Any) -> Any:
    return call_llvm(builder, "fabs.{}", lanes.type, lanes.type, lanes)


@define_intrinsic(_get_first_type)
def sqrt_lanes(builder: Any, lanes: Any) -> Any:
    return call_llvm(builder, "sqrt.{}", lanes.type, lanes.type, lanes)


@define_intrinsic(_get_void_type)
def transpose_block(builder: Any, block: Any) -> None:
    """Transpose a 16 x 16 block in place, in 8 x 8 parts, which fit in AVX2's registers."""

    def locate(row: int, column: int, width: int) -> Any:
        address = builder.gep(block, [INT32(row * LANES + column)])
        return builder.bitcast(address, ir.VectorType(block.type.pointee, width).as_pointer())

    def load_part(top: int, left: int) -> list[Any]:
        """Swap the 4 x 4 sub-blocks while loading, so that no shuffle crosses a register's half."""
        rows = []
        for column in left, left + 4:
            group = []
            for row in range(top, top + 4):
                low, high = (builder.load(locate(r, column, 4), align=1) for r in (row, row + 4))
                group.append(shuffle_lanes(builder, low, high, list(range(8))))
            for _ in range(2):
                group = [
                    shuffle_lanes(builder, group[k], group[k + 2], [i + step for i in _INTERLEAVED])
                    for k in range(2)
                    for step in (0, 2)
                ]
            rows += group
        return rows

    for corners in [(0, 0)], [(8, 8)], [(0, 8), (8, 0)]:
        for (top, left), rows in [(corner, load_part(*corner)) for corner in corners]:
            for index, row in enumerate(rows):
                builder.store(row, locate(left + index, top, 8), align=1)
