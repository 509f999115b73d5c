"""Gaffke's test and confidence bound for the mean of a bounded variable.

The sample is joined by one pseudo-observation at the upper bound, which stands for what a sample
of this size may have missed. The bound on the mean is then a quantile of the Bayesian bootstrap:
of the average under flat Dirichlet weights. Its tail is computed by the saddlepoint approximation
rather than by sampling, so it is repeatable and resolves the small p-values of a large family.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.optimize.elementwise import find_root

from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL
from jsnorm.statistics.outcomes import ROUNDING_TOLERANCE, Floats, Outcomes

_BIN_COUNT = 512
_MAX_TILT = 25.0
_TOLERANCE = 1e-11
Indices = NDArray[np.intp]


class SampleHistogram(NamedTuple):
    values: Floats
    counts: Indices


def build_histogram(sample: Floats) -> SampleHistogram:
    """Merge values within 1/512 of the sample's range into their mean, which keeps its sum."""
    scale = (_BIN_COUNT - 1) / max(float(np.ptp(sample)), _TOLERANCE)
    bins = ((sample - sample.min()) * scale + 0.5).astype(np.intp)
    counts = np.bincount(bins)
    occupied = counts > 0
    return SampleHistogram(np.bincount(bins, sample)[occupied] / counts[occupied], counts[occupied])


class BoundedMeans:
    """Samples of variables that lie between `lower` and `upper`, one for each hypothesis."""

    def __init__(self, histograms: Sequence[SampleHistogram], lower: Floats, upper: Floats) -> None:
        values, counts = np.zeros((2, len(histograms), max(len(h.values) for h in histograms)))
        for row, histogram in enumerate(histograms):
            values[row, : len(histogram.values)] = histogram.values
            counts[row, : len(histogram.counts)] = histogram.counts
        self._upper_tail = _UpperTail(values, counts, upper)
        self._lower_tail = _UpperTail(-values, counts, -lower)

    def compute_interval(self, level: float) -> tuple[Floats, Floats]:
        """Return the equal-tailed interval that misses the mean with probability `level`."""
        return (
            -self._lower_tail.compute_quantile(level / 2),
            self._upper_tail.compute_quantile(level / 2),
        )

    def compute_p_below(self, threshold: float) -> Floats:
        """Return the p-value for the alternative that the mean is below `threshold`."""
        return self._upper_tail.compute_probability(threshold)

    def compute_p_above(self, threshold: float) -> Floats:
        """Return the p-value for the alternative that the mean is above `threshold`."""
        return self._lower_tail.compute_probability(-threshold)


class _UpperTail:
    """The distribution of the Dirichlet-weighted average of each row and its `bound`."""

    def __init__(self, values: Floats, counts: Floats, bound: Floats) -> None:
        self._bound = bound
        # The offset keeps the range positive for a sample that lies entirely at the bound.
        maximum = bound[:, None] + 1e-7
        values = np.hstack([np.where(counts > 0, values, maximum), maximum])
        self._counts = np.hstack([counts, np.ones_like(maximum)])
        self._minimum = values.min(1)
        self._mean = np.average(values, axis=1, weights=self._counts)
        self._centered = values - self._mean[:, None]
        self._rows = np.arange(len(values))

    def compute_probability(self, threshold: float) -> Floats:
        """Return the probability that the average is at least `threshold`."""
        tilt = self._solve_for_tilt(lambda tilt, rows: self._compute_point(tilt, rows) - threshold)
        probability = special.ndtr(-self._compute_z_score(tilt, self._rows))
        return np.where(threshold <= self._minimum + _TOLERANCE, 1.0, probability)

    def compute_quantile(self, tail: float) -> Floats:
        """Return the point that the average exceeds with probability `tail`."""
        z_score = -special.ndtri(tail)
        tilt = self._solve_for_tilt(lambda tilt, rows: self._compute_z_score(tilt, rows) - z_score)
        quantile: Floats = np.minimum(self._compute_point(tilt, self._rows), self._bound)
        return quantile

    def _solve_for_tilt(self, compute_residual: Callable[[Floats, Indices], Floats]) -> Floats:
        """Return the root of an increasing function of the tilt, clipped to `_MAX_TILT`."""
        root = find_root(
            compute_residual,
            (-_MAX_TILT, _MAX_TILT),
            args=(self._rows,),
            tolerances={"xatol": 1e-10},
        )
        return np.where(root.success, root.x, -_MAX_TILT * np.sign(root.f_bracket[0]))

    def _compute_inverse_weights(self, tilt: Floats, rows: Indices) -> Floats:
        """At a saddlepoint they are linear in the values; `tilt` keeps them all positive."""
        centered = self._centered[rows]
        extreme = np.where(tilt > 0, centered[:, -1], self._minimum[rows] - self._mean[rows])
        inverse_weights: Floats = 1 + (np.expm1(-np.abs(tilt)) / extreme)[:, None] * centered
        return inverse_weights

    def _compute_point(self, tilt: Floats, rows: Indices) -> Floats:
        """Return the value of the average whose saddlepoint is `tilt`."""
        weights = self._counts[rows] / self._compute_inverse_weights(tilt, rows)
        point: Floats = self._mean[rows] + np.average(self._centered[rows], axis=1, weights=weights)
        return point

    def _compute_z_score(self, tilt: Floats, rows: Indices) -> Floats:
        """Return Barndorff-Nielsen's r*, whose normal tail is the tail of the average."""
        counts, centered = self._counts[rows], self._centered[rows]
        inverse_weights = self._compute_inverse_weights(tilt, rows)
        weights = 1 / inverse_weights
        weights /= np.average(weights, axis=1, weights=counts, keepdims=True)
        likelihood_root = np.sqrt(np.abs(2 * (counts * (weights - 1 - np.log(weights))).sum(1)))
        wald_statistic = np.sqrt((counts * (weights - 1) ** 2).sum(1))
        # At the mean the correction is 0/0; its limit is a sixth of the skewness.
        squares = counts * centered**2
        correction = (squares * centered).sum(1) / squares.sum(1) ** 1.5 / 3
        regular = likelihood_root > 1e-3
        signed_root = np.copysign(likelihood_root, tilt)
        ratio = wald_statistic[regular] / likelihood_root[regular]
        correction[regular] = np.log(ratio) / signed_root[regular]
        z_score: Floats = signed_root + correction
        return z_score


def compare_histograms(
    histograms: Sequence[SampleHistogram], difference: Floats, bound: Floats, margin: float
) -> Outcomes:
    """Test the mean of each histogram of per-image differences, which lie within `bound`."""
    means = BoundedMeans(histograms, -bound, bound)
    p_below, p_above = means.compute_p_below(0), means.compute_p_above(0)
    outcomes = Outcomes.create_empty(len(difference))
    outcomes.difference = np.where(np.abs(difference) < ROUNDING_TOLERANCE, 0, difference)
    outcomes.direction = np.sign(p_below - p_above)
    outcomes.ci_low, outcomes.ci_high = means.compute_interval(SIGNIFICANCE_LEVEL)
    outcomes.p = np.minimum(2 * np.minimum(p_below, p_above), 1)
    outcomes.min_p[:] = 0
    outcomes.p_equivalence = np.maximum(
        means.compute_p_below(margin), means.compute_p_above(-margin)
    )
    outcomes.probability_higher = (p_below + 1 - p_above) / 2
    for values in vars(outcomes).values():
        values[np.isnan(difference)] = np.nan
    return outcomes
