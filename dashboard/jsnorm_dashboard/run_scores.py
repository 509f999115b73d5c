"""Arrange one run's scores as tables of corruption by severity."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from jsnorm.schemas.cells import Cell, sort_cell_keys
from jsnorm.schemas.comparisons import Metric


@dataclass(frozen=True)
class ScoreTable:
    method: str
    clean: dict[str, float]
    """By dataset: the job's own, and its further test sets."""
    corrupted: dict[str, dict[int, float]]
    """By corruption, then by severity."""

    @property
    def severities(self) -> list[int]:
        return sorted({*row for row in self.corrupted.values()})

    @property
    def corruption_means(self) -> dict[str, float]:
        return {name: fmean(row.values()) for name, row in self.corrupted.items()}

    @property
    def mean(self) -> float | None:
        scores = [*row.values() for row in self.corrupted.values()]
        return fmean(scores) if scores else None


def build_score_table(method: str, stored: Mapping[Cell, float], metric: Metric) -> ScoreTable:
    """`stored` has the values of `metric.stored_metric`."""
    scores = {
        cell: 1 - value if metric.is_complement else value
        for cell, value in stored.items()
        if not math.isnan(value)
    }
    by_key = {(c.corruption, c.severity): score for c, score in scores.items() if not c.is_clean}
    corrupted: dict[str, dict[int, float]] = defaultdict(dict)
    for corruption, severity in sort_cell_keys(by_key):
        corrupted[corruption][severity] = by_key[corruption, severity]
    clean = {cell.dataset: score for cell, score in scores.items() if cell.is_clean}
    return ScoreTable(method, clean, dict(corrupted))
