"""Blocks of float32 values as 16-bit integers and one step size, and their dot products.

A block's integers have a norm of at most `MAX_NORM`. By the Cauchy-Schwarz inequality, the dot
product of two blocks then fits in 32 bits. Float32 pointers and lanes hold the integers, in pairs.
"""

from math import sqrt
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from jsnorm.kernels.cpu.runtime import compile_helper
from jsnorm.kernels.cpu.simd import (
    FLOATS,
    INT32,
    INTS,
    LANES,
    Pointer,
    abs_lanes,
    define_intrinsic,
    load,
    max_lanes,
    select_below,
    shuffle_lanes,
    splat,
    sum_lanes,
)

BLOCK_LENGTH = 128
"""The root mean square error, relative to the block's, is about 0.29 √128 / `MAX_NORM`."""
MAX_NORM = 46_300
"""√(2³¹) is 46,341, and rounding adds at most √128 / 2."""
MAX_MAGNITUDE = 32_760
MIN_STEP = 1e-20
"""Smaller blocks have squares that underflow, so their norm is unknown."""
_INT16 = ir.IntType(16)


def multiply_add_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Emit the pattern that LLVM compiles to VPMADDWD and VPADDD, or to VPDPWSSD."""
    a, b = (builder.bitcast(v, ir.VectorType(_INT16, 2 * LANES)) for v in (a, b))
    products = builder.mul(*(builder.sext(v, ir.VectorType(INT32, 2 * LANES)) for v in (a, b)))
    even, odd = (
        shuffle_lanes(builder, products, products, list(range(first, 2 * LANES, 2)))
        for first in (0, 1)
    )
    return builder.bitcast(builder.add(builder.bitcast(sums, INTS), builder.add(even, odd)), FLOATS)


@define_intrinsic(lambda lanes: lanes)
def convert_sums(builder: Any, sums: Any) -> Any:
    """Convert the 32-bit integers of `multiply_add_pairs` to float32."""
    return builder.sitofp(builder.bitcast(sums, INTS), FLOATS)


@define_intrinsic(lambda *_: types.none)
def _store_rounded(builder: Any, pointer: Any, pair_offset: Any, lanes: Any) -> None:
    # The sum's lowest bits are the nearest integer. A conversion would be undefined for NaN.
    bits = builder.bitcast(builder.fadd(lanes, FLOATS(1.5 * 2**23), flags=["contract"]), INTS)
    integers = builder.trunc(bits, ir.VectorType(_INT16, LANES))
    address = builder.bitcast(builder.gep(pointer, [pair_offset]), integers.type.as_pointer())
    builder.store(integers, address, align=1)


@compile_helper
def quantize_block(x: Pointer, length: int, pairs: Pointer) -> Any:
    """Write the integers and return their step size, which is not finite unless `x` is."""
    squares = magnitudes = splat(np.float32(0))
    for i in range(0, length, LANES):
        magnitude = abs_lanes(load(x, i, length - i))
        squares += magnitude * magnitude
        magnitudes = select_below(magnitudes, magnitude, magnitude, magnitudes)
    step = np.float32(sqrt(sum_lanes(squares)) * np.float32(1 / MAX_NORM))
    min_step = max_lanes(magnitudes) * np.float32(1 / MAX_MAGNITUDE) + np.float32(MIN_STEP)
    if step < min_step:
        step = min_step
    factor = np.float32(1) / step
    for i in range(0, length, LANES):
        _store_rounded(pairs, i >> 1, load(x, i, length - i) * factor)
    return step
