"""Tests whose unit is the seed. They take arrays of (hypotheses, seeds), and test every row."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from jsnorm.schemas.comparisons import AppliedTest
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL, Correction
from jsnorm.statistics import resampling
from jsnorm.statistics.outcomes import ROUNDING_TOLERANCE, Estimates, Floats, Outcomes
from jsnorm.statistics.resolution import compute_tie_half_width, guard_equivalence
from jsnorm.statistics.t_tests import run_t_test


def estimate_means(values: Floats, counts: Sequence[int]) -> Estimates:
    """Return each method's mean and t interval. Its `counts[i]` rows of `values` are adjacent."""
    n = np.array(counts, int)
    mean, sd, half_width = np.full((3, len(n), values.shape[1]), np.nan)
    if len(values):
        has_seeds, starts = n > 0, np.cumsum(n) - n
        mean[has_seeds] = np.add.reduceat(values, starts[has_seeds]) / n[has_seeds, None]
        squares = np.add.reduceat((values - np.repeat(mean, n, axis=0)) ** 2, starts[has_seeds])
        has_variance = n > 1
        sd[has_variance] = np.sqrt(squares[has_variance[has_seeds]] / (n[has_variance, None] - 1))
        half_width = (
            sd
            * (-special.stdtrit(n - 1, SIGNIFICANCE_LEVEL / 2) / np.sqrt(np.maximum(n, 1)))[:, None]
        )
        half_width[sd < ROUNDING_TOLERANCE] = np.nan
    return Estimates(mean, sd, mean - half_width, mean + half_width)


def compare_paired(
    candidate: Floats, baseline: Floats, test: AppliedTest, resolution: Floats, margin: float
) -> Outcomes:
    """Test `candidate` minus `baseline`, seed by seed. Equivalence is always tested with t."""
    outcomes, seed_count = Outcomes.create_empty(len(candidate)), candidate.shape[1]
    difference = candidate.mean(1) - baseline.mean(1)
    outcomes.difference = difference = np.where(
        np.abs(difference) < ROUNDING_TOLERANCE, 0, difference
    )
    outcomes.direction = np.sign(difference)
    outcomes.probability_higher = _compute_probability_higher(candidate, baseline)
    std = (candidate - baseline).std(1, ddof=1)
    variance = std**2 / seed_count
    # Zero variance permits no test, unless scores vary by seed and are equal on every seed.
    identical = (
        (std < ROUNDING_TOLERANCE) & (difference == 0) & (candidate.std(1) >= ROUNDING_TOLERANCE)
    )
    outcomes.p[identical], outcomes.p_equivalence[identical] = 1, 0
    half_width = np.where(identical, compute_tie_half_width(resolution, seed_count), np.nan)
    testable = std >= ROUNDING_TOLERANCE
    outcomes.min_p[identical | testable] = resampling.compute_min_p(
        test, True, seed_count, seed_count
    )
    outcomes.difference_std[testable] = std[testable]
    outcomes.effect_size = difference / outcomes.difference_std
    outcomes.p[testable], half_width[testable], outcomes.p_equivalence[testable] = run_t_test(
        difference[testable], variance[testable], np.array(seed_count - 1), margin
    )
    outcomes.ci_low, outcomes.ci_high = difference - half_width, difference + half_width
    outcomes.p_equivalence = guard_equivalence(
        outcomes.p_equivalence, difference, variance, resolution / seed_count, margin
    )
    if testable.any():
        samples = candidate[testable], baseline[testable]
        if test == "bootstrap":
            outcomes.p[testable], interval = resampling.run_bootstrap_test(*samples, paired=True)
            outcomes.ci_low[testable], outcomes.ci_high[testable] = interval
        elif test == "permutation":
            outcomes.p[testable] = resampling.run_permutation_test(*samples, paired=True)
        elif test == "wilcoxon":
            result = resampling.run_signed_rank_test(*samples)
            outcomes.p[testable], outcomes.direction[testable] = result
    return outcomes


def _compute_probability_higher(candidate: Floats, baseline: Floats) -> Floats:
    """Return the Mann-Whitney statistic as a probability; a tie counts as half."""
    n, m = candidate.shape[1], baseline.shape[1]
    ranks = stats.rankdata(np.hstack([candidate, baseline]).round(resampling.TIE_DECIMALS), axis=1)
    probability: Floats = (ranks[:, :n].sum(1) - n * (n + 1) / 2) / (n * m)
    return probability


def adjust_p_values(p: Floats, correction: Correction) -> Floats:
    """Correct one family for multiple testing. NaN entries are excluded from it."""
    adjusted = np.full(p.shape, np.nan)
    tested = p[~np.isnan(p)]
    if correction == "bh":
        tested = stats.false_discovery_control(tested)
    else:
        # statsmodels' Holm runs the garbage collector, which costs more than a whole comparison.
        order = np.argsort(tested)
        tested[order] = np.maximum.accumulate(tested[order] * np.arange(len(order), 0, -1))
    adjusted[~np.isnan(p)] = np.minimum(tested, 1)
    return adjusted


def run_friedman_test(values: Floats) -> tuple[float | None, float | None, Floats]:
    """Return the statistic, p and mean ranks of (methods, seeds), in which lower is better."""
    ranks = stats.rankdata(values.round(resampling.TIE_DECIMALS), axis=0)
    if values.shape[1] < 2 or np.ptp(ranks) == 0:
        return None, None, ranks.mean(1)
    result = stats.friedmanchisquare(*ranks)
    return float(result.statistic), float(result.pvalue), ranks.mean(1)
