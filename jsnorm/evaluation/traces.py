"""Record how the primary metric changes along a cell's stream."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.tasks import TaskDefinition
from jsnorm.data.arrays import Targets
from jsnorm.schemas.records import CellResult
from jsnorm.spec.adaptation import has_class_labels
from jsnorm.tasks.base import Evaluator, Task, compute_metrics

SEGMENT_COUNT = 10


class SegmentScorer:
    """Scores equal consecutive segments of a stream."""

    def __init__(self, task: Task, definition: TaskDefinition, sample_count: int) -> None:
        segment_count = min(SEGMENT_COUNT, sample_count)
        self._boundaries = np.arange(segment_count + 1) * sample_count // segment_count
        self._definition, self._position = definition, 0
        # Per-sample correctness makes further evaluators unnecessary.
        evaluator_count = 0 if has_class_labels(definition) else segment_count
        self._evaluators = [task.create_evaluator() for _ in range(evaluator_count)]

    def update(self, logits: Tensor, targets: Targets) -> None:
        boundaries = (self._boundaries - self._position).clip(0, len(logits))
        for evaluator, start, stop in zip(
            self._evaluators, boundaries, boundaries[1:], strict=False
        ):
            if start < stop:
                evaluator.update(logits[start:stop], targets[start:stop])
        self._position += len(logits)

    def compute_scores(self, correct: NDArray[np.bool_] | None) -> list[float | None]:
        """`correct` is in the order of the stream."""
        if self._evaluators or correct is None:
            return list(map(self._compute_score, self._evaluators))
        return [float(segment.mean()) for segment in np.split(correct, self._boundaries[1:-1])]

    def _compute_score(self, evaluator: Evaluator) -> float | None:
        with suppress(InvalidInputError):  # For example, the segment has no labeled pixel.
            metrics = compute_metrics(self._definition.name, evaluator.compute().statistics)
            return score if np.isfinite(score := metrics[self._definition.primary_metric]) else None
        return None


def list_stream_warnings(cells: list[CellResult]) -> dict[str, list[str]]:
    """Return warnings by adaptation. They have no counts, so that seeds share them."""
    warnings: dict[str, set[str]] = {}
    for cell in cells:
        if cell.trace and cell.trace.non_finite_count:
            warnings.setdefault(cell.adapt, set()).add(
                "The adaptation collapsed to outputs that are not finite, which are scored as "
                "uniform predictions."
            )
        if cell.trace and cell.trace.reset_count:
            warnings.setdefault(cell.adapt, set()).add(
                "The adapter restored the source weights within the stream, so part of it "
                "is scored with batch statistics alone."
            )
    return {adapt: sorted(messages) for adapt, messages in warnings.items()}


def count_stream_events(cells: list[CellResult]) -> dict[str, int]:
    """Return the counts that are not zero, as entries of a run's details."""
    counts: dict[str, int] = {}
    for cell in cells:
        if cell.trace:
            for event, count in (
                ("resets", cell.trace.reset_count),
                ("non-finite outputs", cell.trace.non_finite_count),
            ):
                key = f"{event} of {cell.adapt}"
                counts[key] = counts.get(key, 0) + count
    return {key: count for key, count in counts.items() if count}
