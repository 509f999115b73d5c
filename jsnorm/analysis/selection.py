"""Select a method's candidate from its validation scores, and decide when to extend the grid."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jsnorm.core.registries.metrics import MetricDefinition
from jsnorm.schemas.cells import Layout
from jsnorm.statistics.outcomes import Floats


@dataclass
class CandidateResult:
    """One candidate's tuning runs. `seeds` is empty until the grid includes it."""

    label: str
    values: dict[str, Any]
    grid_step: int
    plan: dict[str, Any]
    seeds: list[int] = field(default_factory=list)
    layout: Layout = ()
    scores: dict[tuple[str, str], list[Floats]] = field(default_factory=dict)
    """By adaptation and stored metric, the cells' scores for each seed that did not diverge."""

    def get_mean_scores(self, adapt: str, metric_name: str) -> Floats | None:
        """Return each cell's mean over the seeds, or None if any seed diverged."""
        scores = self.scores.get((adapt, metric_name), [])
        return np.mean(scores, 0) if scores and len(scores) == len(self.seeds) else None


def compute_selection_score(scores: Floats, layout: Layout, corruptions: Sequence[str]) -> float:
    """Return the mean over the clean cell and the cells of the held-out `corruptions`."""
    return float(
        scores[[cell.is_clean or cell.corruption in corruptions for cell in layout]].mean()
    )


def select_candidate(
    candidates: Sequence[CandidateResult],
    adapt: str,
    metric: MetricDefinition,
    corruptions: Sequence[str],
) -> CandidateResult | None:
    """Return the best candidate so far, or None if all diverged. A tie goes to the default rate."""
    sign, ranked = 1 if metric.lower_is_better else -1, []
    for index, candidate in enumerate(candidates):
        if (scores := candidate.get_mean_scores(adapt, metric.name)) is not None:
            score = compute_selection_score(scores, candidate.layout, corruptions)
            ranked.append((sign * round(score, 12), abs(candidate.grid_step), index))
    return candidates[min(ranked)[-1]] if ranked else None


def find_extension(
    candidates: Sequence[CandidateResult], best: CandidateResult | None
) -> list[CandidateResult]:
    """Return the candidates one step past `best` if it is at an edge, or below if all diverged."""
    steps = {candidate.grid_step for candidate in candidates if candidate.seeds}
    neighbors = {best.grid_step - 1, best.grid_step + 1} if best else {min(steps) - 1}
    return [candidate for candidate in candidates if candidate.grid_step in neighbors - steps]
