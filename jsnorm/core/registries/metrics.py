"""The registries of metrics, and of the published references that normalize them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jsnorm.core.registries import Registry

type SummedStatistics = Mapping[str, Any]
"""Per-sample statistics summed over a cell, by name: numbers or NumPy arrays."""


@dataclass(frozen=True)
class MetricDefinition:
    """A score that methods are compared on.

    A stored metric has `compute`, and is saved for each run and cell. A derived one has none, and
    follows from the task's primary metric when results are compared.
    """

    name: str
    title: str
    """As it reads within a sentence."""
    lower_is_better: bool
    unit: Literal["fraction", "number"]
    """A fraction lies in [0, 1], and is shown in percent."""
    compute: Callable[[SummedStatistics], float] | None = None
    is_mean_correctness: bool = False
    """Whether it is the mean of per-sample correctness, which tests of checkpoints use."""
    subtracts_clean: bool = False
    """For a derived metric: whether each run's own clean error is subtracted from its errors."""
    divides_by_reference: bool = False
    """For a derived metric: whether each corruption's error is divided by a reference's."""
    value_range: tuple[float, float] = (-1e38, 1e38)
    """For the unit `number`: the minimum and maximum that an import accepts."""

    @property
    def is_stored(self) -> bool:
        return self.compute is not None


@dataclass(frozen=True)
class ReferenceDefinition:
    """A model's published errors, by which a metric with `divides_by_reference` is normalized."""

    name: str
    title: str
    task: str
    datasets: tuple[str, ...]
    """The datasets on which it is the default reference, in lowercase without punctuation."""
    clean_error: float
    errors: Mapping[str, tuple[float, ...]]
    """By corruption, one error for each severity from 1."""
    has_only_severity_means: bool = False
    """Whether `errors` repeats each corruption's mean, so is valid only for all severities."""
    class_names: tuple[str, ...] = ()
    """If specified, `errors` holds only for a dataset with this many classes.

    It is then also the default on a dataset of any name that has these classes.
    """
    min_image_size: int = 0
    """For that default, the shortest side of an image."""


_REGISTRY = Registry[MetricDefinition]("metric")
register_metric = _REGISTRY.register_definition
find_metric = _REGISTRY.find_definition
get_metric = _REGISTRY.get_definition
list_metrics = _REGISTRY.list_definitions

_REFERENCES = Registry[ReferenceDefinition]("reference")
register_reference = _REFERENCES.register_definition
list_references = _REFERENCES.list_definitions
