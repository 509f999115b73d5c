"""What is recorded about a method's tuning and its cost."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_CANDIDATES = 100
"""For one method, counting each learning rate that an extension of the grid could add."""


def list_grid(candidates: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return the distinct values of each key, in order of first appearance."""
    grid: dict[str, list[Any]] = {}
    for candidate in candidates:
        for key, value in candidate.items():
            if value not in grid.setdefault(key, []):
                grid[key].append(value)
    return grid


class ValidationSplit(BaseModel):
    """Holds out a stratified part of the training samples. A tuning run is scored on it."""

    fraction: float = 0.2
    max_count: int = 2000
    seed: int = 0


class CandidateScore(BaseModel):
    """Scores are in the tuning metric, on the validation samples, and null after a divergence."""

    model_config = ConfigDict(allow_inf_nan=False)

    values: dict[str, Any]
    score: float | None = Field(description="The score that selection uses.")
    job_score: float | None = Field(
        description="Under the job's own corruptions. It can only weaken a verdict."
    )


class Tuning(BaseModel):
    selected: dict[str, Any]
    candidates: Annotated[list[CandidateScore], Field(max_length=MAX_CANDIDATES)]
    is_at_limit: bool = Field(description="The best rate is at the edge of the largest grid.")
    metric: str
    seeds: Annotated[list[int], Field(min_length=1)]
    corruptions: list[str] = Field(description="Selection uses these and the clean samples.")
    validation: ValidationSplit
    validation_count: int
    validation_digest: str

    @property
    def selected_index(self) -> int:
        return [candidate.values for candidate in self.candidates].index(self.selected)


class StoredTuning(Tuning):
    """Adds what the check of a verdict needs for any metric and any subset of cells."""

    model_config = ConfigDict(allow_inf_nan=False)

    cells: list[tuple[str, int]]
    """The corruption and severity of each of the job's cells."""
    cell_scores: dict[str, list[list[float] | None]]
    """By stored metric, each candidate's mean over the tuning seeds in each cell."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        index = self.selected_index
        for rows in self.cell_scores.values():
            lengths = {len(row) for row in rows if row is not None}
            if len(rows) != len(self.candidates) or lengths != {len(self.cells)} or not rows[index]:
                raise ValueError("cell_scores must have a row for each candidate and cell")
        return self


class MethodCost(BaseModel):
    """Times are medians for one run. A reused run has the times of the run that did the work."""

    parameters: int | None = None
    train_seconds: float | None = None
    evaluate_seconds: float | None = Field(default=None, description="For all cells.")
    devices: list[str] = []
