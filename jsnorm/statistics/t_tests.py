"""t-tests from summary statistics. Each array has one entry for each hypothesis."""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.optimize.elementwise import find_root

from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL
from jsnorm.statistics.outcomes import Floats

_MIN_TAIL = 1e-140
"""At one degree of freedom, the squared quantile of a much smaller tail overflows."""


class TTestResult(NamedTuple):
    p: Floats
    half_width: Floats
    """Of the 95% interval."""
    p_equivalence: Floats
    """Of two one-sided tests."""


def run_t_test(difference: Floats, variance: Floats, df: Floats, margin: float) -> TTestResult:
    """Run Student's test, given the estimated `variance` of `difference`."""
    magnitude, standard_error = np.abs(difference), np.sqrt(variance)
    return TTestResult(
        p=2 * special.stdtr(df, -magnitude / standard_error),
        half_width=-special.stdtrit(df, SIGNIFICANCE_LEVEL / 2) * standard_error,
        p_equivalence=special.stdtr(df, (magnitude - margin) / standard_error),
    )


def run_welch_test(difference: Floats, variances: Floats, df: Floats, margin: float) -> TTestResult:
    """Run Welch's test. `variances` and `df` are (terms, hypotheses)."""
    total = variances.sum(0)
    return run_t_test(difference, total, total**2 / (variances**2 / df).sum(0), margin)


def run_banerjee_test(
    difference: Floats, variances: Floats, df: Floats, margin: float
) -> TTestResult:
    """Run Banerjee's test. `variances` and `df` are (terms, hypotheses).

    The squared half-width is the sum of each variance term times its own squared t quantile.
    The chi-squared distribution function with one degree of freedom is concave, so by Jensen's
    inequality the interval covers at every level, whatever the true variances. Welch's estimated
    degrees of freedom give no such bound: they grow when a small sample's variance is too low.
    """
    magnitude = np.abs(difference)
    tail = _compute_tail(np.abs(margin - magnitude), variances, df)
    return TTestResult(
        p=2 * _compute_tail(magnitude, variances, df),
        half_width=_compute_half_width(SIGNIFICANCE_LEVEL / 2, variances, df),
        p_equivalence=np.where(magnitude < margin, tail, 1 - tail),
    )


def _compute_half_width(tail: Floats | float, variances: Floats, df: Floats) -> Floats:
    half_width: Floats = np.sqrt((variances * special.stdtrit(df, tail) ** 2).sum(0))
    return half_width


def _compute_tail(distance: Floats, variances: Floats, df: Floats) -> Floats:
    """Return the one-sided probability at which the half-width equals `distance`."""
    statistic = distance / np.sqrt(variances.sum(0))
    # The root lies between the tails at the largest and the smallest degrees of freedom.
    lower, upper = (
        np.log(np.maximum(special.stdtr(extreme, -statistic), _MIN_TAIL))
        for extreme in (df.max(0), df.min(0))
    )

    def compute_residual(log_tail: Floats, index: np.ndarray) -> Floats:
        half_width = _compute_half_width(np.exp(log_tail), variances[:, index], df[:, index])
        residual: Floats = np.arcsinh(half_width) - np.arcsinh(distance[index])
        return residual

    root = find_root(
        compute_residual,
        (lower, upper),
        args=(np.arange(len(distance)),),
        tolerances={"xatol": 1e-10},
    )
    # Where the residual does not change sign, the root is at one end, up to rounding.
    endpoint = np.where(root.f_bracket[0] <= 0, lower, upper)
    tail: Floats = np.exp(np.where(root.success, root.x, endpoint))
    return tail
