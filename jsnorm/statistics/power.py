"""Estimate the seed count that a verdict requires."""

from functools import lru_cache

import numpy as np
from scipy import stats

from jsnorm.schemas.comparisons import AppliedTest
from jsnorm.statistics.outcomes import Floats
from jsnorm.statistics.resampling import compute_min_p

POWER = 0.8
MIN_SEEDS = 5
"""The minimum recommendation: a standard deviation from two or three seeds is unreliable."""
MAX_SEEDS = 1000
_SEED_COUNTS = np.unique(np.r_[2:30, 30:100:5, 100:300:10, 300 : MAX_SEEDS + 1 : 50])


def estimate_required_seed_count(
    difference: float, std: float, margin: float, level: float
) -> int | None:
    """Return the seed count that detects `difference`, or equivalence, with `POWER`."""
    difference_effects, equivalence_effects = _compute_min_effects(level)
    magnitude = abs(difference)
    is_sufficient = (difference_effects * std <= magnitude) | (
        equivalence_effects * std <= margin - magnitude
    )
    return int(_SEED_COUNTS[is_sufficient.argmax()]) if is_sufficient.any() else None


@lru_cache(64)
def _compute_min_effects(level: float) -> tuple[Floats, Floats]:
    """Return, for each count, the standardized effects that the t-test and TOST detect."""
    t, sqrt_counts = stats.t(_SEED_COUNTS - 1), np.sqrt(_SEED_COUNTS)
    # Equivalence can be missed on either side.
    return (t.isf(level / 2) + t.ppf(POWER)) / sqrt_counts, (
        t.isf(level) + t.ppf((1 + POWER) / 2)
    ) / sqrt_counts


@lru_cache(64)
def compute_min_seed_count(test: AppliedTest, paired: bool, level: float) -> int | None:
    """Return the fewest seeds with which a test could be significant at all."""
    return next((n for n in range(2, 64) if compute_min_p(test, paired, n, n) <= level), None)
