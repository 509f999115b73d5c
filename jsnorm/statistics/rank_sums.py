"""Mann-Whitney statistics of many methods, without one copy of a baseline for each of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from jsnorm.statistics.outcomes import Floats
from jsnorm.statistics.resampling import TIE_DECIMALS

_MAX_EXACT_COUNT = 8
"""As in SciPy, the p-value is exact if there is no tie and one sample is no larger than this."""


class RankSums(NamedTuple):
    """Each array is (pairs, levels)."""

    win_count: Floats
    """The pairs of seeds in which the method scores higher than its baseline; a tie counts half."""
    tie_term: Floats
    """The sum of `t**3 - t` over the groups of `t` equal scores in both samples together."""


def compute_rank_sums(
    scores: Floats, counts: NDArray[np.intp], methods: NDArray[np.intp], baselines: NDArray[np.intp]
) -> RankSums:
    """Rank `methods[i]` against `baselines[i]`. Method `j` has `counts[j]` adjacent `scores`."""
    starts, row_methods = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
    pair_indices = np.repeat(np.arange(len(methods)), counts[methods])
    pair_starts = np.cumsum(counts[methods]) - counts[methods]
    rows = np.arange(len(pair_indices)) + (starts[methods] - pair_starts)[pair_indices]
    row_baselines = baselines[pair_indices]
    result = RankSums(*np.empty((2, len(methods), scores.shape[1])))
    for level, column in enumerate(scores.T):
        ranks = np.unique(column.round(TIE_DECIMALS), return_inverse=True)[1]
        # Sorted by method and then by score, one array serves the searches in all baselines.
        keys = row_methods * len(ranks) + ranks
        sorted_keys = np.sort(keys)
        own_ties = _search_keys(sorted_keys, keys)[1]
        first, ties = _search_keys(sorted_keys, row_baselines * len(ranks) + ranks[rows])
        wins = first - starts[row_baselines] + ties / 2
        result.win_count[:, level] = np.bincount(pair_indices, wins)
        own_terms = np.bincount(row_methods, own_ties**2 - 1, len(counts))
        cross_terms = np.bincount(pair_indices, 3 * ties * (own_ties[rows] + ties))
        result.tie_term[:, level] = own_terms[methods] + own_terms[baselines] + cross_terms
    return result


def _search_keys(
    sorted_keys: NDArray[np.intp], keys: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return where each key's occurrences start, and their number."""
    first = np.searchsorted(sorted_keys, keys)
    return first, np.searchsorted(sorted_keys, keys, "right") - first


def compute_rank_sum_p(rank_sums: RankSums, count: int, baseline_count: int) -> Floats:
    """Return the two-sided p-value of the rank-sum test, as `scipy.stats.mannwhitneyu` does."""
    product, total = count * baseline_count, count + baseline_count
    statistic = np.minimum(rank_sums.win_count, product - rank_sums.win_count)
    variance = product / 12 * (total + 1 - rank_sums.tie_term / (total * (total - 1)))
    tail: Floats = special.ndtr((statistic + 0.5 - product / 2) / np.sqrt(variance.clip(1e-12)))
    if min(count, baseline_count) <= _MAX_EXACT_COUNT:
        untied = rank_sums.tie_term == 0
        distribution = _compute_exact_cdf(*sorted((count, baseline_count)))
        tail[untied] = distribution[statistic[untied].astype(int)]
    return np.minimum(2 * tail, 1)


def _compute_exact_cdf(small_count: int, large_count: int) -> Floats:
    """Return the lower half of the null distribution, from the Gaussian binomial coefficient."""
    size = small_count * large_count // 2 + 1
    mass = np.zeros(size)
    mass[0] = 1
    for step in range(1, small_count + 1):
        # Multiply the generating function by (1 - q**shift) / (1 - q**step), and normalize.
        shift = large_count + step
        mass[shift:] -= mass[:-shift].copy()
        for offset in range(step):
            mass[offset::step] = mass[offset::step].cumsum()
        mass *= step / shift
    return mass.cumsum()
