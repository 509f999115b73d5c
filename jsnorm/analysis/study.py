"""The input of an analysis: stored jobs with one stored metric's scores."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.schemas.cells import UNNAMED_DATASET, Cell, Layout
from jsnorm.schemas.comparisons import ComparedJob
from jsnorm.schemas.datasets import Manifest
from jsnorm.schemas.jobs import Status


def are_images_stated(cells: Iterable[Cell]) -> bool:
    """Return whether equal cells imply equal images. An import may not specify its images."""
    return all(
        cell.dataset != UNNAMED_DATASET
        and cell.images is not None
        and (cell.source or cell.origin in ("clean", "published"))
        for cell in cells
    )


@dataclass(slots=True)
class RunScores:
    """One run's results under one method. `layout` is None if it has no results."""

    id: int
    method_id: int
    seed: int
    status: Status
    error: str | None = None
    first_job_id: int | None = None
    layout: str | None = None
    values: bytes | None = None
    """The requested stored metric, as one little-endian float64 for each cell of the layout."""
    correct: dict[int, bytes] | None = None
    """A single checkpoint's packed per-image correctness, by the cell's position."""
    provenance: dict[str, str] | None = None


@dataclass(slots=True)
class StoredMethod:
    job_id: int
    label: str
    norm: str
    adapt: str = NO_ADAPTATION
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    sweep: dict[str, Any] = field(default_factory=dict)
    kept_layers: int = 0
    variant_key: str | None = None
    trained: bool = False
    warnings: list[str] | None = None
    learning_rate: float | None = None
    cost_samples: list[list[Any]] | None = None
    """The parameter count, training and evaluation seconds, and device of some runs."""
    tuning: dict[str, Any] | None = None
    stream: dict[str, Any] | None = None
    plan: dict[str, Any] | None = None
    """None for an import, and in a study of one job, where labels identify the methods."""
    runs: list[RunScores] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    """The runs' provenance, set when pooling splits the method by it."""


@dataclass
class Study:
    dataset: str
    """The test set that is analyzed. The layouts may also have cells of others."""
    jobs: list[ComparedJob]
    methods: list[StoredMethod]
    layouts: dict[str, Layout]
    task: str = DEFAULT_TASK
    manifest: Manifest | None = None
    """The dataset that is installed under that name. Only a normalized metric needs it."""

    def list_test_sets(self) -> list[str]:
        """Return `dataset`, then the other datasets that have results."""
        names = (cell.dataset for layout in self.layouts.values() for cell in layout)
        return [self.dataset, *sorted(set(names) - {self.dataset})]

    @property
    def finished(self) -> bool:
        return all(job.finished for job in self.jobs)
