"""Tests of methods whose seeds differ from their baseline's.

They work from each method's summary statistics, so a baseline is read once however many methods
are compared with it.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

from jsnorm.analysis.design import ComparisonDesign
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL
from jsnorm.statistics import resampling
from jsnorm.statistics.outcomes import ROUNDING_TOLERANCE, Estimates, Floats, Outcomes
from jsnorm.statistics.rank_sums import RankSums, compute_rank_sum_p, compute_rank_sums
from jsnorm.statistics.resolution import guard_equivalence
from jsnorm.statistics.seed_tests import estimate_means
from jsnorm.statistics.t_tests import run_banerjee_test, run_welch_test


def compare_unpaired(
    matrix: ScoreMatrix,
    designs: Sequence[ComparisonDesign],
    scores: Floats,
    estimates: Estimates,
    resolution: Floats,
    margin: float,
) -> Outcomes:
    """Test `designs`, all unpaired and of one test, at each level of `scores`."""
    test = designs[0].test
    assert test is not None
    method_indices = {method: index for index, method in enumerate(matrix.methods)}
    # (method or baseline, designs)
    pairs = np.array([(method_indices[d.method], method_indices[d.baseline]) for d in designs]).T
    all_counts = np.array([len(method.samples) for method in matrix.methods])
    counts, variances = all_counts[pairs][..., None], estimates.sd[pairs] ** 2
    outcomes = Outcomes.create_empty(len(designs), scores.shape[1])
    difference = estimates.mean[pairs[0]] - estimates.mean[pairs[1]]
    outcomes.difference = difference = np.where(
        np.abs(difference) < ROUNDING_TOLERANCE, 0, difference
    )
    outcomes.direction = np.sign(difference)
    rank_sums = compute_rank_sums(scores, all_counts, pairs[0], pairs[1])
    outcomes.probability_higher = np.where(
        np.isnan(difference), np.nan, rank_sums.win_count / counts.prod(0)
    )
    std = np.sqrt(variances.sum(0))
    testable = std >= ROUNDING_TOLERANCE
    if not testable.any():
        return outcomes
    outcomes.difference_std[testable] = std[testable]
    outcomes.effect_size = difference / outcomes.difference_std * 2**0.5

    if test == "welch":
        run_test, terms, df = run_welch_test, variances / counts, counts - 1.0
    else:
        run_test = run_banerjee_test
        terms, df = _decompose_variance(matrix, designs, scores, variances, counts, resolution)
    result = run_test(
        difference[testable],
        terms[:, testable],
        np.broadcast_to(df, terms.shape)[:, testable],
        margin,
    )
    outcomes.p[testable], outcomes.p_equivalence[testable] = result.p, result.p_equivalence
    outcomes.ci_low[testable] = difference[testable] - result.half_width
    outcomes.ci_high[testable] = difference[testable] + result.half_width
    if test != "welch":
        outcomes.p_equivalence = guard_equivalence(
            outcomes.p_equivalence, difference, terms.sum(0), resolution / counts.min(0), margin
        )
    if test in ("welch", "banerjee"):
        outcomes.min_p[testable] = 0
    else:
        _run_nonparametric_test(designs, scores, rank_sums, testable, outcomes)
    return outcomes


def _decompose_variance(
    matrix: ScoreMatrix,
    designs: Sequence[ComparisonDesign],
    scores: Floats,
    variances: Floats,
    counts: NDArray[np.intp],
    resolution: Floats,
) -> tuple[Floats, Floats]:
    """Return the three terms of each difference's variance, and their degrees of freedom.

    With `n` and `m` seeds of which `k` are shared, and whatever a shared seed's correlation, it is
    `((m - k) * var(method) + (n - k) * var(baseline) + k * var(method - baseline)) / (n * m)`.
    """
    shared_counts, shared_variance = _estimate_shared_seeds(matrix, designs, scores)
    sample_counts = np.array([*counts, shared_counts])
    df = np.maximum(sample_counts - 1.0, 1)
    # A few shared seeds cost more than the bound 2 * (var(method) + var(baseline)) on their term.
    # Only the counts decide, as a choice by the scores would change the level.
    cost = special.stdtrit(df, SIGNIFICANCE_LEVEL / 2) ** 2
    use_shared = (shared_counts >= 2) & (cost[2] <= cost[0] + cost[1])
    weights = counts[::-1] + np.where(use_shared, -shared_counts, shared_counts)
    weights = np.array([*weights, shared_counts * use_shared]) / counts.prod(0)
    variances = np.array([*variances, np.nan_to_num(shared_variance)])
    # Scores that tie are given the minimum variance that discrete scores can otherwise have.
    variances = np.where(variances < ROUNDING_TOLERANCE**2, resolution**2 / (df + 1), variances)
    return weights * variances, df


def _estimate_shared_seeds(
    matrix: ScoreMatrix, designs: Sequence[ComparisonDesign], scores: Floats
) -> tuple[NDArray[np.intp], Floats]:
    """Return each design's number of shared seeds, and the variance of their differences."""
    rows, baseline_rows, counts = [], [], []
    for design in designs:
        seed_rows, baseline_seed_rows = (
            matrix.seed_rows[m] for m in (design.method, design.baseline)
        )
        shared_seeds = [seed for seed in seed_rows if seed in baseline_seed_rows]
        rows += [seed_rows[seed] for seed in shared_seeds]
        baseline_rows += [baseline_seed_rows[seed] for seed in shared_seeds]
        counts.append(len(shared_seeds))
    return np.array(counts)[:, None], estimate_means(
        scores[rows] - scores[baseline_rows], counts
    ).sd ** 2


def _run_nonparametric_test(
    designs: Sequence[ComparisonDesign],
    scores: Floats,
    rank_sums: RankSums,
    testable: NDArray[np.bool_],
    outcomes: Outcomes,
) -> None:
    """Replace the t-test's p-values in `outcomes`, and for the bootstrap its intervals too."""
    test = designs[0].test
    assert test is not None
    groups = defaultdict(list)
    for index, design in enumerate(designs):
        groups[len(design.rows), len(design.baseline_rows)].append(index)
    for (count, baseline_count), indices in groups.items():
        group_rows, levels = np.nonzero(testable[indices])
        if not len(levels):
            continue
        target = np.array(indices)[group_rows], levels
        outcomes.min_p[target] = resampling.compute_min_p(test, False, count, baseline_count)
        if test == "mann_whitney":
            outcomes.direction[target] = np.sign(outcomes.probability_higher[target] - 0.5)
        if not resampling.count_resamples(test, False, count, baseline_count):
            selected = RankSums(*(values[target] for values in rank_sums))
            outcomes.p[target] = compute_rank_sum_p(selected, count, baseline_count)
            continue
        # Only resampling copies a baseline for each method, and `check_cost` bounds that.
        starts = np.array([(designs[i].rows[0], designs[i].baseline_rows[0]) for i in indices])
        candidate, baseline = (
            scores[starts[group_rows, side, None] + np.arange(size), levels[:, None]]
            for side, size in enumerate((count, baseline_count))
        )
        if test == "bootstrap":
            outcomes.p[target], interval = resampling.run_bootstrap_test(candidate, baseline, False)
            outcomes.ci_low[target], outcomes.ci_high[target] = interval
        elif test == "permutation":
            outcomes.p[target] = resampling.run_permutation_test(candidate, baseline, False)
        else:
            outcomes.p[target] = resampling.run_exact_rank_sum_test(candidate, baseline)
