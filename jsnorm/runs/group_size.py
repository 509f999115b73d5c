"""Decide which runs may share a process, and how many."""

from collections import Counter
from collections.abc import Callable, Mapping
from statistics import fmean

from jsnorm.runs.identity import StoredPlan, get_code_entries

MAX_GROUP_SIZE = 8
MIN_SPEEDUP = 1.1
MEASUREMENT_SECONDS = 0.5
WARM_UP_STEPS = 50
"""The first steps of a run include compilation, autotuning and graph capture."""


def can_share_process(plan: StoredPlan) -> bool:
    """Only built-in trainings do: other code may have global state, or crash the process."""
    if not plan.get("train"):
        return False
    names = plan["model"], plan["norm"]["kind"], *plan["evaluate"]["adapt"]
    return not (any("/" in name for name in names) or get_code_entries(plan))


class GroupSizer:
    """Doubles `size` from `initial_size` while that raises the throughput, up to `max_size`."""

    def __init__(
        self,
        initial_size: int,
        max_size: int,
        has_memory_to_double: Callable[[], bool] = lambda: True,
    ) -> None:
        self.size, self._max_size = initial_size, max_size
        self._has_memory_to_double = has_memory_to_double
        self._total_steps, self._measured_steps = Counter[int](), Counter[int]()
        self._measured_seconds = 0.0
        self._previous_rates: dict[int, float] = {}

    def limit_size(self, max_size: int) -> None:
        self.size = self._max_size = min(self.size, max_size)
        self._previous_rates = {}

    def record_round(self, step_counts: Mapping[int, int | None], seconds: float) -> None:
        """`step_counts` has each run's training steps in one round, or None for other work."""
        if self.size == self._max_size and not self._previous_rates:
            return
        steps = {run_id: count for run_id, count in step_counts.items() if count is not None}
        is_steady = all(self._total_steps[run_id] >= WARM_UP_STEPS for run_id in steps)
        self._total_steps.update(steps)
        if not (is_steady and len(steps) == len(step_counts) == self.size):
            self._measured_steps, self._measured_seconds = Counter(), 0.0
            return
        self._measured_steps.update(steps)
        self._measured_seconds += seconds
        if self._measured_seconds >= MEASUREMENT_SECONDS and all(self._measured_steps.values()):
            self._resize({r: n / self._measured_seconds for r, n in self._measured_steps.items()})

    def _resize(self, rates: dict[int, float]) -> None:
        if self._previous_rates and _estimate_speedup(self._previous_rates, rates) < MIN_SPEEDUP:
            self.limit_size(len(self._previous_rates))
        elif self.size < self._max_size and self._has_memory_to_double():
            self.size, self._previous_rates = min(2 * self.size, self._max_size), rates
        else:
            self.limit_size(self.size)


def _estimate_speedup(before: Mapping[int, float], after: Mapping[int, float]) -> float:
    """Compare the steps per second of the same runs if possible, since norms differ in cost."""
    if run_ids := before.keys() & after.keys():
        return fmean(after[r] / before[r] for r in run_ids) * len(after) / len(before)
    return sum(after.values()) / sum(before.values())
