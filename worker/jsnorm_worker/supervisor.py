"""Claim runs, monitor their execution in the compute process, and record their outcomes."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy.exc import DBAPIError

from jsnorm.core.artifacts import Artifacts, get_run_key_prefix
from jsnorm.core.errors import UnavailableError
from jsnorm.schemas.records import RunOutcome
from jsnorm.storage import queue
from jsnorm.storage.database import Database, retry_on_outage
from jsnorm.storage.queue import Claim, LeaseState
from jsnorm_worker.child import ComputeProcess, ComputeProcessDiedError
from jsnorm_worker.messages import (
    Done,
    Failed,
    GroupSize,
    Progress,
    Ready,
    Reply,
    Requeue,
    Restart,
    RunRequest,
)

HEARTBEAT_SECONDS = 0.5
MAX_REASON_LENGTH = 2000
MAX_START_ATTEMPTS = 3
logger = logging.getLogger(__name__)


@dataclass
class _ActiveRun:
    claim: Claim
    deadline: float
    log_position: int
    fraction: float = 0
    phase: str = "starting"


@dataclass
class _Group:
    """The runs in the compute process. They belong to one job, so they are cancelled together."""

    first_claim: Claim
    runs: dict[int, _ActiveRun] = field(default_factory=dict)
    size: int = 1
    claim_count: int = 0
    next_claim_time: float = 0


class Supervisor:
    """Reuses one compute process across runs: starting one costs as much as a small run."""

    def __init__(
        self,
        name: str,
        database: Database,
        artifacts: Artifacts,
        compute_process: ComputeProcess,
        start_compute_process: Callable[[], ComputeProcess],
    ) -> None:
        self.name = name
        self.stop_event = threading.Event()
        self.compute_process = compute_process
        self._database = database
        self._artifacts = artifacts
        self._start_compute_process = start_compute_process
        self._ready: Ready | None = None

    def wait_until_ready(self) -> Ready | None:
        """Wait for the compute process to start, with retries: a memory shortage may be brief."""
        exit_count = 0
        while not (self._ready or self.stop_event.is_set()):
            try:
                reply = self.compute_process.receive_reply(HEARTBEAT_SECONDS)
            except ComputeProcessDiedError as error:
                if (exit_count := exit_count + 1) == MAX_START_ATTEMPTS:
                    reason = f"the worker cannot start: {error}\n{self.compute_process.read_log()}"
                    raise UnavailableError(reason) from None
                self._restart_compute_process()
                continue
            if isinstance(reply, Failed):
                raise UnavailableError(reply.reason)
            if isinstance(reply, Ready):
                self._ready = reply
        return self._ready

    def execute_next_run(self, queue_name: str) -> None:
        """Claim and execute one run from `queue_name`, with any that can join it."""
        if not self.compute_process.is_alive:
            self._restart_compute_process()
        # A claim during startup would block other workers, and a startup crash use up an attempt.
        self.wait_until_ready()
        if self.stop_event.is_set():
            return
        if (claim := self._run_transaction(queue.claim_run, queue_name, self.name)) is None:
            return
        group = _Group(claim)
        self._start_run(group, claim)
        try:
            self._monitor_group(group)
        except ComputeProcessDiedError as error:
            self._record_crash(group, str(error))
        except Exception as error:
            self._record_crash(group, f"the worker raised {error!r}")

    def _start_run(self, group: _Group, claim: Claim) -> None:
        self._log_event(claim, "claimed")
        deadline = time.monotonic() + (claim.time_limit or math.inf)
        group.runs[claim.run_id] = _ActiveRun(claim, deadline, self.compute_process.log_position)
        group.claim_count += 1
        self.compute_process.send_request(
            RunRequest(
                job_id=abs(claim.job_id),
                run_id=claim.run_id,
                attempt=claim.attempt,
                plan=claim.plan,
            )
        )

    def _monitor_group(self, group: _Group) -> None:
        next_heartbeat_time = time.monotonic() + HEARTBEAT_SECONDS
        while group.runs and not self.stop_event.is_set():
            reply = self.compute_process.receive_reply(next_heartbeat_time - time.monotonic())
            self._handle_reply(group, reply)
            for run in [run for run in group.runs.values() if time.monotonic() > run.deadline]:
                reason = f"the run exceeded its time_limit of {run.claim.time_limit:g} s"
                self._fail_run(group, run, Failed(reason=reason, is_unexpected=True))
            if time.monotonic() >= next_heartbeat_time:
                states = {run_id: self._send_heartbeat(run) for run_id, run in group.runs.items()}
                if ended := {r: state for r, state in states.items() if state != LeaseState.ACTIVE}:
                    return self._release_group(group, ended)
                next_heartbeat_time = time.monotonic() + HEARTBEAT_SECONDS
            if not isinstance(reply, Progress) or time.monotonic() >= group.next_claim_time:
                self._fill_group(group)
        if group.runs:
            self._release_group(group, {})
        return None

    def _handle_reply(self, group: _Group, reply: Reply | None) -> None:
        match reply:
            case GroupSize(size=size):
                group.size = size
            case Progress(run_id=run_id):
                group.runs[run_id].fraction, group.runs[run_id].phase = reply.fraction, reply.phase
            case Done(run_id=run_id):
                self._complete_run(group.runs[run_id], reply.outcome)
                del group.runs[run_id]
            case Failed(run_id=int(run_id)):
                self._fail_run(group, group.runs[run_id], reply)
            case Requeue(run_id=run_id):
                self._release_run(group.runs[run_id].claim, "released, as memory is short")
                del group.runs[run_id]
            case Restart():
                reasons = dict.fromkeys(group.runs, "released, as a plugin has changed")
                self._release_group(group, reasons)

    def _fill_group(self, group: _Group) -> None:
        group.next_claim_time = time.monotonic() + HEARTBEAT_SECONDS
        while 0 < len(group.runs) < group.size and not self.stop_event.is_set():
            # Once it has been full, a group grows only while no other job waits.
            has_turn = group.claim_count < group.size
            claim = self._run_transaction(
                queue.claim_companion, group.first_claim, self.name, has_turn
            )
            if claim is None:
                return
            self._start_run(group, claim)

    def _send_heartbeat(self, run: _ActiveRun) -> LeaseState:
        try:
            with self._database.write() as connection:
                return queue.record_heartbeat(connection, run.claim, run.fraction, run.phase)
        except DBAPIError as error:  # Continue: leases have a grace period after an outage.
            self._log_event(run.claim, f"missed a heartbeat: {error.orig}", logging.WARNING)
            return LeaseState.ACTIVE

    def _complete_run(self, run: _ActiveRun, outcome: RunOutcome) -> None:
        claim, log = run.claim, self.compute_process.read_log(run.log_position)
        if self._run_transaction(queue.complete_run, claim, outcome, log):
            self._log_event(claim, "succeeded")
            self._remove_artifacts(claim, range(1, claim.attempt))
        else:
            self._log_event(claim, "lost")
            self._remove_artifacts(claim, range(claim.attempt, claim.attempt + 1))

    def _fail_run(self, group: _Group, run: _ActiveRun, failure: Failed) -> None:
        if failure.is_unexpected and group.claim_count > 1:
            # A GPU reports a fault to whichever run calls it next. Each is retried alone.
            self._record_crash(group, failure.reason)
            return
        claim, log = run.claim, self.compute_process.read_log(run.log_position)
        if failure.is_unexpected:
            self._restart_compute_process()
        self._log_event(claim, f"failed: {failure.reason}")
        reason = _sanitize_reason(failure.reason)
        self._run_transaction(queue.fail_run, claim, reason, log, failure.fails_job, failure.record)
        del group.runs[claim.run_id]

    def _record_crash(self, group: _Group, reason: str) -> None:
        logs = [self.compute_process.read_log(run.log_position) for run in group.runs.values()]
        self._restart_compute_process()
        for run, log in zip(group.runs.values(), logs, strict=True):
            self._log_event(run.claim, f"crashed: {reason}", logging.WARNING)
            self._run_transaction(queue.record_crash, run.claim, _sanitize_reason(reason), log)
        group.runs.clear()

    def _release_group(self, group: _Group, reasons: Mapping[int, str]) -> None:
        self._restart_compute_process()
        for run_id, run in list(group.runs.items()):
            self._release_run(run.claim, reasons.get(run_id, "released"))
            del group.runs[run_id]

    def _release_run(self, claim: Claim, reason: str) -> None:
        self._log_event(claim, reason)
        self._run_transaction(queue.release_run, claim)
        if reason == LeaseState.LOST:
            self._remove_artifacts(claim, range(claim.attempt, claim.attempt + 1))

    def _remove_artifacts(self, claim: Claim, attempts: range) -> None:
        try:
            for attempt in attempts:
                self._artifacts.remove(get_run_key_prefix(claim.run_id, attempt))
        except OSError as error:  # Another worker may be removing the same directory.
            self._log_event(claim, f"cannot remove artifacts: {error}", logging.WARNING)

    def _restart_compute_process(self) -> None:
        self.compute_process.kill()
        self._ready = None
        if not self.stop_event.is_set():
            self.compute_process = self._start_compute_process()

    def _run_transaction[T](self, operation: Callable[..., T], *arguments: Any) -> T:
        def run_operation() -> T:
            with self._database.write() as connection:
                return operation(connection, *arguments)

        return retry_on_outage(run_operation, give_up=self.stop_event.is_set)

    def _log_event(self, claim: Claim, event: str, level: int = logging.INFO) -> None:
        logger.log(
            level, "job=%d run=%d attempt=%d %s", claim.job_id, claim.run_id, claim.attempt, event
        )


def _sanitize_reason(reason: str) -> str:
    return reason[:MAX_REASON_LENGTH].replace("\0", "")
