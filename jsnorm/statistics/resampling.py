"""Rank, permutation and bootstrap tests over whole seeds. All are seeded, so repeatable."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from scipy import stats

from jsnorm.core.errors import InvalidInputError
from jsnorm.schemas.comparisons import AppliedTest
from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL
from jsnorm.statistics.outcomes import Floats

MAX_EXACT_ARRANGEMENTS = 20_000
"""The limit for an exact test: 14 paired seeds, or 8 against 8."""
RESAMPLE_COUNT = 9999
TIE_DECIMALS = 11
"""Means that differ only beyond this are ties."""
_UNBOUNDED = 1e100
_MAX_DRAWS = 500_000_000
_DRAWS_PER_BATCH = 2_000_000
_MIN_DRAWS_PER_ROW = 25
_MIN_DRAWS_PER_CALL = 200
"""The fixed costs of one resample, as numbers of draws."""
Shape = tuple[AppliedTest, bool, int, int]
"""A test, whether it is paired, and the seed counts of the method and the baseline."""


@lru_cache(1024)
def count_arrangements(paired: bool, seed_count: int, baseline_count: int) -> int:
    return 1 << seed_count if paired else math.comb(seed_count + baseline_count, seed_count)


def count_resamples(test: AppliedTest, paired: bool, seed_count: int, baseline_count: int) -> int:
    """Return the resamples that a test takes, or 0 if it has a closed form."""
    if test == "bootstrap":
        return RESAMPLE_COUNT
    if test not in ("permutation", "wilcoxon", "mann_whitney"):
        return 0
    if (count := count_arrangements(paired, seed_count, baseline_count)) <= MAX_EXACT_ARRANGEMENTS:
        return count
    return RESAMPLE_COUNT if test == "permutation" else 0


def check_cost(row_counts: Mapping[Shape, int]) -> None:
    """Reject a family that would take minutes, given its number of hypotheses of each shape."""
    draw_count = 0
    for (test, paired, seed_count, baseline_count), row_count in row_counts.items():
        row_draws = max(seed_count if paired else seed_count + baseline_count, _MIN_DRAWS_PER_ROW)
        call_draws = max(row_count * row_draws, _MIN_DRAWS_PER_CALL)
        draw_count += count_resamples(test, paired, seed_count, baseline_count) * call_draws
    if draw_count > _MAX_DRAWS:
        raise InvalidInputError(
            f"{sum(row_counts.values()):,} comparisons are too many to resample at once: they "
            f"need {draw_count:,} draws, and the limit is {_MAX_DRAWS:,}; "
            "choose fewer methods or corruptions, or the t-test"
        )


def compute_min_p(test: AppliedTest, paired: bool, seed_count: int, baseline_count: int) -> float:
    """Return the smallest p that a test can give with these seed counts."""
    if test == "bootstrap":
        # A resample of one seed alone has zero variance, so its statistic is unbounded.
        constant_probability = math.pow(seed_count, 1 - seed_count) * (
            1 if paired else math.pow(baseline_count, 1 - baseline_count)
        )
        return max(constant_probability, 1 / (RESAMPLE_COUNT + 1))
    if test not in ("permutation", "wilcoxon", "mann_whitney"):
        return 0.0
    count = count_arrangements(paired, seed_count, baseline_count)
    return 2 / (
        RESAMPLE_COUNT + 1 if test == "permutation" and count > MAX_EXACT_ARRANGEMENTS else count
    )


def run_permutation_test(candidate: Floats, baseline: Floats, paired: bool) -> Floats:
    count = count_arrangements(paired, candidate.shape[1], baseline.shape[1])
    resamples = count_resamples("permutation", paired, candidate.shape[1], baseline.shape[1])
    # Integers, so that arrangements with equal sums are exact ties.
    samples = [
        (sample * 10**TIE_DECIMALS).round()
        for sample in ([candidate - baseline] if paired else [candidate, baseline])
    ]
    result = stats.permutation_test(
        samples,
        _sum_first_sample,
        permutation_type="samples" if paired else "independent",
        vectorized=True,
        n_resamples=resamples,
        batch=_choose_batch_size(samples),
        axis=-1,
        rng=np.random.default_rng(0),
    )
    # Rounding moves a sum by less than one for each seed.
    tolerance = sum(sample.shape[1] for sample in samples)
    gaps = result.null_distribution - result.statistic
    extreme = np.minimum((gaps >= -tolerance).sum(0), (gaps <= tolerance).sum(0))
    observed = resamples < count  # a random draw may miss the observed arrangement
    p: Floats = np.minimum(2 * (extreme + observed) / (resamples + observed), 1)
    return p


def _sum_first_sample(first: Floats, *_: Floats, axis: int) -> Floats:
    total: Floats = first.sum(axis)
    return total


def run_signed_rank_test(candidate: Floats, baseline: Floats) -> tuple[Floats, Floats]:
    """Return the p-value and the direction of Wilcoxon's signed-rank test."""
    differences, seed_count = (candidate - baseline).round(TIE_DECIMALS), candidate.shape[1]
    magnitudes = np.where(differences == 0, np.inf, np.abs(differences))
    ranks = stats.rankdata(magnitudes, axis=1) * np.sign(differences)
    direction = np.sign(ranks.sum(1))
    # Permuting the ranks is exact even with ties, which SciPy's tables are not.
    if count_resamples("wilcoxon", True, seed_count, seed_count):
        return run_permutation_test(ranks, np.zeros_like(ranks), paired=True), direction
    tied = (np.sort(np.abs(ranks), axis=1) != np.arange(1, seed_count + 1)).any(1)
    p = np.empty(len(ranks))
    for rows in (tied, ~tied):  # SciPy picks one method for all the rows of a call
        if rows.any():
            p[rows] = stats.wilcoxon(differences[rows], axis=1).pvalue
    return p, direction


def run_exact_rank_sum_test(candidate: Floats, baseline: Floats) -> Floats:
    """Return the p-value over all arrangements of the ranks, which is exact even with ties."""
    ranks = stats.rankdata(np.hstack([candidate, baseline]).round(TIE_DECIMALS), axis=1)
    seed_count = candidate.shape[1]
    return run_permutation_test(ranks[:, :seed_count], ranks[:, seed_count:], paired=False)


def run_bootstrap_test(
    candidate: Floats, baseline: Floats, paired: bool
) -> tuple[Floats, tuple[Floats, Floats]]:
    """Return the studentized bootstrap's p and interval.

    With five seeds, the plain percentile bootstrap would find an effect in one null case in six.
    """
    samples = [candidate - baseline] if paired else [candidate, baseline]
    difference = candidate.mean(1) - baseline.mean(1)
    error = _compute_standard_error(samples, -1)
    with np.errstate(invalid="ignore"):
        null = stats.bootstrap(
            [sample - sample.mean(1, keepdims=True) for sample in samples],
            _compute_absolute_t,
            n_resamples=RESAMPLE_COUNT,
            batch=_choose_batch_size(samples),
            vectorized=True,
            axis=-1,
            method="percentile",
            rng=np.random.default_rng(0),
        ).bootstrap_distribution
    p = (1 + (null >= (np.abs(difference) / error)[:, None]).sum(1)) / (RESAMPLE_COUNT + 1)
    critical = np.quantile(null, 1 - SIGNIFICANCE_LEVEL, axis=1, method="higher")
    half_width = np.where(critical < _UNBOUNDED, critical * error, np.nan)
    return p, (difference - half_width, difference + half_width)


def _compute_absolute_t(*samples: Floats, axis: int) -> Floats:
    shift = samples[0].mean(axis) - sum(sample.mean(axis) for sample in samples[1:])
    error = _compute_standard_error(list(samples), axis)
    t = np.full(error.shape, _UNBOUNDED)
    np.divide(np.abs(shift), error, t, where=error > 1e-14)
    return t


def _compute_standard_error(samples: list[Floats], axis: int) -> Floats:
    error: Floats = np.sqrt(sum(x.var(axis, ddof=1) / x.shape[axis] for x in samples))
    return error


def _choose_batch_size(samples: list[Floats]) -> int:
    return max(1, _DRAWS_PER_BATCH // sum(sample.size for sample in samples))
