"""The inner loop of a matrix product, which keeps its sums in registers."""

from collections.abc import Callable
from typing import Any

import torch
from numba import types

from jsnorm.kernels._compat import cgutils
from jsnorm.kernels.cpu.simd import FLOATS, LANES, broadcast_scalar, define_intrinsic, multiply_add

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MATMUL_ROWS = 12 if HAS_AVX512 else 6
"""The number of sums that fit in the vector registers beside the operands."""
TILE_SIZE = MATMUL_ROWS * LANES


def define_matmul(
    row_count: int,
    strides: tuple[int, int, int],
    accumulate: bool,
    emit_multiply_add: Callable[..., Any] = multiply_add,
) -> Any:
    """Return the float32 intrinsic `multiply(scalars, vectors, run_count, term_count, out)`.

    Each of the `row_count` vectors of `out` is set to, or with `accumulate` increased by, the sum
    over runs and terms of the next vector times a scalar. `strides` are those of `scalars` by row,
    run and term.
    """

    @define_intrinsic(lambda *_: types.none)
    def multiply_matrices(
        builder: Any, scalars: Any, vectors: Any, run_count: Any, term_count: Any, out: Any
    ) -> None:
        index_type = term_count.type

        def advance_pointer(pointer: Any, count: Any, stride: int) -> Any:
            return builder.gep(pointer, [builder.mul(count, index_type(stride))], inbounds=True)

        def get_vector_pointer(pointer: Any, vector_index: Any) -> Any:
            return builder.bitcast(
                advance_pointer(pointer, vector_index, LANES), FLOATS.as_pointer()
            )

        sums = [cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in range(row_count)]
        with (
            cgutils.for_range(builder, run_count) as run_loop,
            cgutils.for_range(builder, term_count) as term_loop,
        ):
            vector_index = builder.add(builder.mul(run_loop.index, term_count), term_loop.index)
            factor = builder.load(get_vector_pointer(vectors, vector_index), align=1)
            column = advance_pointer(
                advance_pointer(scalars, run_loop.index, strides[1]), term_loop.index, strides[2]
            )
            for row, accumulator in enumerate(sums):
                scalar = builder.load(advance_pointer(column, index_type(row), strides[0]))
                operands = (
                    factor,
                    broadcast_scalar(builder, scalar, FLOATS),
                    builder.load(accumulator),
                )
                builder.store(emit_multiply_add(builder, *operands), accumulator)
        for row, accumulator in enumerate(sums):
            value, target = builder.load(accumulator), get_vector_pointer(out, index_type(row))
            value = builder.fadd(value, builder.load(target, align=1)) if accumulate else value
            builder.store(value, target, align=1)

    return multiply_matrices
