"""Account for discrete scores: on few images, seeds tie by chance, which hides their variance."""

import numpy as np
from scipy import special

from jsnorm.schemas.queries import SIGNIFICANCE_LEVEL
from jsnorm.statistics.outcomes import Floats

_DENOMINATORS = np.arange(1, 1001)
_DEFAULT_RESOLUTION = 1e-4
_ROUNDING_ERROR = 5.1e-5
"""Of a fraction that was exported with four decimals."""
_MAX_PROBES = 64


def infer_grid_spacing(values: Floats) -> float:
    """Return the spacing of the coarsest grid that contains `values`."""
    # A subset of the values can only give a coarser grid, which is conservative.
    scores = np.unique(values.flat[:: values.size // _MAX_PROBES**2 + 1])
    denominators = _DENOMINATORS
    for score in scores[:: len(scores) // _MAX_PROBES + 1]:
        multiples = score * denominators
        errors = np.abs(multiples - multiples.round()) / denominators
        denominators = denominators[errors <= _ROUNDING_ERROR]
        if not len(denominators):
            return _DEFAULT_RESOLUTION
    return 1 / int(denominators[0])


def compute_tie_half_width(resolution: Floats, seed_count: int) -> Floats:
    """Return the 95% Poisson bound on a mean difference, after no change in `seed_count` seeds."""
    half_width: Floats = -np.log(SIGNIFICANCE_LEVEL / 2) * resolution / seed_count
    return half_width


def guard_equivalence(
    p_equivalence: Floats, difference: Floats, variance: Floats, step: Floats, margin: float
) -> Floats:
    """Check a significant `p_equivalence` against a count of changed predictions.

    One changed prediction moves `difference` by `step`. Where `margin` is only a few steps, a
    sample with few changes has both a small difference and a small estimated `variance`.
    """
    magnitude = np.abs(difference)
    p_poisson = special.pdtr(np.floor(magnitude / step + 1e-6), margin / step)
    # The score test adds the variance of the further changes that the margin implies.
    distance = np.maximum(margin - magnitude, np.finfo(float).eps)
    p_score = special.ndtr(-distance / np.sqrt(variance + distance * step))
    p_count = np.where(p_score > SIGNIFICANCE_LEVEL, np.maximum(p_poisson, p_score), p_poisson)
    return np.where(
        p_equivalence <= SIGNIFICANCE_LEVEL, np.maximum(p_equivalence, p_count), p_equivalence
    )
