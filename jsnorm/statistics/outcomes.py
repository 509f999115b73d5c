"""The outputs of tests, as arrays with one entry for each pair of methods and each level."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
ROUNDING_TOLERANCE = 1e-11
"""A smaller difference is floating-point error in the means."""


@dataclass
class Outcomes:
    """NaN marks a value that cannot be computed."""

    difference: Floats
    ci_low: Floats
    ci_high: Floats
    p: Floats
    min_p: Floats
    """The smallest p-value that the test can give."""
    p_equivalence: Floats
    direction: Floats
    """The sign of the test statistic, which in a rank test may differ from the mean's."""
    difference_std: Floats
    """The standard deviation that one more seed of both methods would add to the difference."""
    effect_size: Floats
    probability_higher: Floats
    """The probability that the method scores higher than its baseline."""

    @classmethod
    def create_empty(cls, *shape: int) -> Self:
        return cls(*(np.full(shape, np.nan) for _ in fields(cls)))

    def set_rows(self, rows: Any, source: Outcomes) -> None:
        for field in fields(self):
            target = getattr(self, field.name)
            target[rows] = getattr(source, field.name).reshape(target[rows].shape)


@dataclass
class Estimates:
    """Each array is (methods, levels)."""

    mean: Floats
    sd: Floats
    ci_low: Floats
    ci_high: Floats


def to_nullable_list(values: Floats) -> Any:
    """Return nested lists in which None replaces NaN and infinity."""
    finite = np.isfinite(values)
    if finite.all():
        return values.tolist()
    objects = values.astype(object)
    objects[~finite] = None
    return objects.tolist()
