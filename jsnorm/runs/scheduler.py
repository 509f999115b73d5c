"""Advance several runs in turn in one process, on any device.

A small model leaves most of a GPU idle. Each training queues its steps on its own stream, so the
GPU executes those of several runs at once.
"""

import time
from collections.abc import Iterator
from contextvars import copy_context
from dataclasses import replace

from jsnorm.core.errors import JsnormError
from jsnorm.runs.execution import RunContext, iterate_run
from jsnorm.runs.group_size import GroupSizer
from jsnorm.schemas.records import RunOutcome
from jsnorm.spec.plan import RunPlan
from jsnorm.training.device import describe_device, is_out_of_memory, release_cached_memory

IDLE_SECONDS = 2e-4


class GroupTooLargeError(Exception):
    """A run was out of memory beside others. It can be retried in a smaller group."""


class _ScheduledRun:
    def __init__(self, plan: RunPlan, context: RunContext) -> None:
        self._steps = iterate_run(plan, replace(context, clock=self._read_clock))
        self._variables = copy_context()
        self._seconds = self._turn_start_time = 0.0
        self.max_group_size = 1

    def _read_clock(self) -> float:
        """Return the time of this run's turns, so that its cost excludes that of the others."""
        return self._seconds + time.perf_counter() - self._turn_start_time

    def take_turn(self, idle_seconds: float) -> int | RunOutcome | None:
        self._turn_start_time = time.perf_counter()
        try:
            if idle_seconds:
                time.sleep(idle_seconds)
            return self._variables.run(next, self._steps)
        except StopIteration as stop:
            outcome: RunOutcome = stop.value
            if self.max_group_size > 1:
                outcome.record.details["max_group_size"] = self.max_group_size
            return outcome
        finally:
            self._seconds = self._read_clock()


class RunScheduler:
    """A run's result and failure do not depend on the others. Use it inside `use_device`."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._runs: dict[int, _ScheduledRun] = {}
        self._is_device_busy = False

    def __len__(self) -> int:
        return len(self._runs)

    def add_run(self, run_id: int, plan: RunPlan, context: RunContext) -> None:
        self._runs[run_id] = _ScheduledRun(plan, context)
        for run in self._runs.values():
            run.max_group_size = max(run.max_group_size, len(self._runs))

    def advance_runs(self, sizer: GroupSizer) -> Iterator[tuple[int, RunOutcome | Exception]]:
        """Give each run one turn, and yield those that ended."""
        step_counts: dict[int, int | None] = {}
        start_time, idle_seconds = time.perf_counter(), self._is_device_busy * IDLE_SECONDS
        for run_id in list(self._runs):
            result = self._take_turn(run_id, idle_seconds, sizer)
            if isinstance(result, RunOutcome | Exception):
                step_counts[run_id] = None
                del self._runs[run_id]
                # Emptying the cache waits for all streams, so it is not done routinely in a group.
                if not self._runs or isinstance(result, GroupTooLargeError):
                    release_cached_memory(self._device)
                yield run_id, result
            else:
                step_counts[run_id] = result
        self._is_device_busy = set(step_counts.values()) == {0}
        sizer.record_round(step_counts, time.perf_counter() - start_time)

    def _take_turn(
        self, run_id: int, idle_seconds: float, sizer: GroupSizer
    ) -> int | RunOutcome | Exception | None:
        try:
            return self._runs[run_id].take_turn(idle_seconds)
        except Exception as error:
            if not (isinstance(error, RuntimeError | MemoryError) and is_out_of_memory(error)):
                return error
        # A new error has no traceback that references the failed run's tensors.
        if len(self._runs) > 1:
            sizer.limit_size(len(self._runs) - 1)
            return GroupTooLargeError()
        return JsnormError(
            f"out of memory on {describe_device(self._device)}; lower train.batch_size or "
            "evaluate.adapt_batch_size, or run fewer workers on this device"
        )
