"""Elementary functions of SIMD vectors: polynomial fits in float32, and libm in float64."""

from collections.abc import Callable
from math import erfc, log, sqrt
from typing import Any

import numpy as np
from llvmlite import ir

from jsnorm.kernels._compat import cgutils
from jsnorm.kernels.cpu.simd import (
    DOUBLES,
    FLOATS,
    INT32,
    INTS,
    LANES,
    call_llvm,
    define_intrinsic,
    multiply_add,
)

MAX_NORMAL_TAIL = 6.0
"""Beyond this many standard deviations, the normal distribution has less than 1e-9."""
MIN_EXPONENT = -40.0
"""Products of smaller powers of e would be denormal."""


def _get_float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _evaluate_polynomial(builder: Any, coefficients: list[float], v: Any) -> Any:
    """Emit Horner's scheme. The constant term comes first."""
    series = FLOATS(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        series = multiply_add(builder, series, v, FLOATS(coefficient))
    return series


def _evaluate_polynomial_fit(
    builder: Any, function: Callable[[Any], Any], degree: int, interval: list[float], v: Any
) -> Any:
    """Emit the Chebyshev fit of `function` on `interval`, evaluated at `v`."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, interval)
    coefficients = fit.convert(kind=np.polynomial.Polynomial).coef.tolist()
    return _evaluate_polynomial(builder, coefficients, v)


@define_intrinsic(lambda lanes: lanes)
def log2_1p(builder: Any, v: Any) -> Any:
    """Return log2(1 + v) for v >= 0. In float32 this is k + 2 atanh(s) / log 2, with s² < 0.03."""
    if v.type == DOUBLES:
        return call_llvm(builder, "log2.{}", DOUBLES, DOUBLES, builder.fadd(v, DOUBLES(1.0)))
    one = FLOATS(1.0)
    argument = builder.fadd(v, one)
    # The bits of 2 ** k. Adding to the mantissa rounds the exponent up from √2.
    carry = INTS(_get_float_bits(1) - _get_float_bits(sqrt(0.5)))
    bits = builder.and_(builder.add(builder.bitcast(argument, INTS), carry), INTS(-(2**23)))
    power = builder.bitcast(bits, FLOATS)
    # The numerator uses v, whose low bits `argument` has lost.
    s = builder.fdiv(builder.fadd(v, builder.fsub(one, power)), builder.fadd(argument, power))
    series = _evaluate_polynomial_fit(
        builder,
        lambda t: 2 / log(2) * np.arctanh(t**0.5) / t**0.5,
        2,
        [0, 0.02944],
        builder.fmul(s, s),
    )
    k = multiply_add(builder, builder.sitofp(bits, FLOATS), FLOATS(2.0**-23), FLOATS(-127.0))
    return multiply_add(builder, series, s, k)


def _reduce_exponent(builder: Any, v: Any, step: float) -> tuple[Any, Any]:
    """Return 2 ** k and f such that v = k step + f, with |f| <= step / 2."""
    # Adding the constant rounds k into the lowest mantissa bits, and adds the exponent's bias.
    rounding_constant = FLOATS(1.5 * 2**23 + 127)
    biased = multiply_add(builder, v, FLOATS(1 / step), rounding_constant)
    f = multiply_add(builder, builder.fsub(biased, rounding_constant), FLOATS(-step), v)
    return builder.bitcast(builder.shl(builder.bitcast(biased, INTS), INTS(23)), FLOATS), f


@define_intrinsic(lambda lanes: lanes)
def exp(builder: Any, v: Any) -> Any:
    """Return exp(max(v, `MIN_EXPONENT`)) for float32 v <= 0."""
    v = builder.select(builder.fcmp_ordered("<", v, FLOATS(MIN_EXPONENT)), FLOATS(MIN_EXPONENT), v)
    power, f = _reduce_exponent(builder, v, log(2))
    series = _evaluate_polynomial_fit(
        builder, lambda f: np.expm1(f) / f, 5, [-log(2) / 2, log(2) / 2], f
    )
    return multiply_add(builder, series, builder.fmul(f, power), power)


@define_intrinsic(lambda lanes: lanes)
def normal_tail(builder: Any, v: Any) -> Any:
    """Return Φ(-v) for float32 v from 0 to `MAX_NORMAL_TAIL`, as a polynomial's eighth power."""
    points = np.linspace(0, MAX_NORMAL_TAIL, 601)
    roots = np.array([erfc(point / sqrt(2)) / 2 for point in points]) ** (1 / 8)
    # The weights are the power's slope, so that the fit minimizes the power's error.
    fit = np.polynomial.polynomial.polyfit(points, roots, 8, w=np.maximum(roots**7, 3e-5))
    tail = _evaluate_polynomial(builder, fit.tolist(), v)
    for _ in range(3):
        tail = builder.fmul(tail, tail)
    return tail


@define_intrinsic(lambda lanes: lanes)
def tanh(builder: Any, v: Any) -> Any:
    """Return tanh(v). In float32 this is e / (e + 2); e = exp(2 v) - 1, v = k log(2) / 2 + f."""
    if v.type == DOUBLES:
        function_type = ir.FunctionType(DOUBLES.element, [DOUBLES.element])
        scalar = cgutils.get_or_insert_function(builder.module, function_type, "tanh")
        for lane in map(INT32, range(LANES)):
            value = builder.call(scalar, [builder.extract_element(v, lane)])
            v = builder.insert_element(v, value, lane)
        return v
    for comparison, limit in ("<", FLOATS(-10.0)), (">", FLOATS(10.0)):  # NaN propagates.
        v = builder.select(builder.fcmp_ordered(comparison, v, limit), limit, v)
    step = log(2) / 2
    power, f = _reduce_exponent(builder, v, step)
    series = _evaluate_polynomial_fit(
        builder, lambda f: np.expm1(2 * f) / f, 5, [-step / 2, step / 2], f
    )
    e = multiply_add(builder, series, builder.fmul(f, power), builder.fsub(power, FLOATS(1.0)))
    return builder.fdiv(e, builder.fadd(e, FLOATS(2.0)))
