"""The run queue: claim, heartbeat, and completion, failure or requeue.

A claim increments the run's attempt number, and every later write requires that number. A worker
that has lost its lease therefore changes nothing, and every write is idempotent.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    case,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from jsnorm.core.errors import ConflictError
from jsnorm.core.registries.adapters import NO_ADAPTATION, find_adapter
from jsnorm.runs.group_size import can_share_process
from jsnorm.runs.identity import Provenance, describe_component, find_conflicts
from jsnorm.schemas.records import RunOutcome, RunRecord
from jsnorm.storage.database import now
from jsnorm.storage.results import save_results
from jsnorm.storage.runs import get_run_plan
from jsnorm.storage.seeds import record_used_seed
from jsnorm.storage.tables import filter_runs_with_tuning, jobs, methods, run_reports, runs, scores

MAX_CRASHES = 3
MAX_COST_SAMPLES = 15
MAX_WARNINGS = 20
Attempt = tuple[int, int, int]
"""Job id, run id and attempt number."""
_other_run = runs.alias()
# A run waits for a running duplicate, and then reuses its results.
_IS_CLAIMABLE = (
    (runs.c.status == "queued")
    & ~runs.c.is_blocked
    & ~exists().where(
        _other_run.c.status == "running", _other_run.c.fingerprint == runs.c.fingerprint
    )
)


class LeaseState(StrEnum):
    ACTIVE = auto()
    CANCELLED = auto()
    LOST = auto()


@dataclass(frozen=True)
class Claim:
    run_id: int
    job_id: int
    variant: str
    attempt: int
    plan: dict[str, Any] | None
    time_limit: float | None
    is_exclusive: bool = False
    """Whether no other run may share its process."""

    @property
    def is_current(self) -> ColumnElement[bool]:
        same_attempt = (runs.c.id == self.run_id) & (runs.c.attempt == self.attempt)
        return same_attempt & (runs.c.status == "running")

    @property
    def method_filter(self) -> ColumnElement[bool]:
        return (methods.c.job_id == self.job_id) & (methods.c.variant == self.variant)


def count_claimable_runs(connection: Connection) -> dict[str, int]:
    """Count, for each queue, the runs that a worker could start now."""
    query = select(runs.c.queue, func.count()).where(_IS_CLAIMABLE).group_by(runs.c.queue)
    return dict(connection.execute(query).all())


def claim_run(connection: Connection, queue: str, worker: str) -> Claim | None:
    """Claim the next run of the least recently served job, which gives round-robin scheduling."""
    last_served = select(func.max(_other_run.c.started_at)).where(
        _other_run.c.job_id == runs.c.job_id
    )
    next_run_id = (
        select(func.min(runs.c.id))
        .where(_IS_CLAIMABLE, runs.c.queue == queue)
        .group_by(runs.c.job_id)
        .order_by(func.coalesce(last_served.scalar_subquery(), 0), runs.c.job_id)
        .limit(1)
    )
    while (run_id := connection.scalar(next_run_id)) is not None:
        if (claim := _prepare_claim(connection, run_id)) and _start_run(connection, claim, worker):
            return claim
    return None


def claim_companion(
    connection: Connection, first_claim: Claim, worker: str, has_turn: bool
) -> Claim | None:
    """Claim the next run of the same job, if it may share a process with `first_claim`.

    Without `has_turn`, any other job that has a claimable run takes precedence.
    """
    is_same_job = filter_runs_with_tuning(first_claim.job_id)
    is_other_job_waiting = select(exists().where(_IS_CLAIMABLE, ~is_same_job))
    if first_claim.is_exclusive or (not has_turn and connection.scalar(is_other_job_waiting)):
        return None
    next_run_id = select(func.min(runs.c.id)).where(_IS_CLAIMABLE, is_same_job)
    while (run_id := connection.scalar(next_run_id)) is not None:
        if (claim := _prepare_claim(connection, run_id)) and claim.is_exclusive:
            return None
        if claim and _start_run(connection, claim, worker):
            return claim
    return None


def _prepare_claim(connection: Connection, run_id: int) -> Claim | None:
    """Return None if the run's job has just been deleted."""
    query = select(*runs.c["job_id", "variant", "seed", "attempt", "crashes"])
    query = query.add_columns(jobs.c.spec["time_limit"].as_float().label("time_limit"))
    query = query.join(jobs, jobs.c.id == func.abs(runs.c.job_id)).where(runs.c.id == run_id)
    if (run := connection.execute(query).first()) is None:
        return None
    plan = get_run_plan(connection, run.job_id, run.variant, run.seed)
    # Companions would count against a time limit, and be blamed for the next crash.
    is_exclusive = bool(run.time_limit or run.crashes or not (plan and can_share_process(plan)))
    return Claim(
        run_id, run.job_id, run.variant, run.attempt + 1, plan, run.time_limit, is_exclusive
    )


def _start_run(connection: Connection, claim: Claim, worker: str) -> bool:
    """Return False if another worker has claimed the run since `claim` was prepared."""
    statement = update(runs).where(
        runs.c.id == claim.run_id, runs.c.status == "queued", runs.c.attempt == claim.attempt - 1
    )
    statement = statement.values(
        status="running",
        attempt=claim.attempt,
        worker=worker,
        provenance=None,
        started_at=now(),
        heartbeat_at=now(),
    )
    return connection.execute(statement).rowcount == 1


def pin_provenance(
    connection: Connection, run_id: int, attempt: int, provenance: Provenance
) -> None:
    """Record an attempt's provenance. Raise `ConflictError` if the job's other runs differ.

    Only runs that are running or have succeeded count, so a job whose runs all failed may be
    retried with corrected code.
    """
    is_current = (runs.c.id == run_id) & (runs.c.attempt == attempt) & (runs.c.status == "running")
    run = connection.execute(select(*runs.c["job_id", "variant"]).where(is_current)).first()
    if run is None:
        raise ConflictError(f"attempt {attempt} of run {run_id} has lost its lease")
    # The row lock serializes runs that start concurrently.
    job = select(jobs.c.id).where(jobs.c.id == abs(run.job_id))
    connection.execute(job.with_for_update(key_share=True))
    pinned = select(runs.c.provenance, runs.c.variant == run.variant).where(
        filter_runs_with_tuning(run.job_id),
        runs.c.status.in_(["running", "succeeded"]),
        runs.c.provenance.is_not(None),
    )
    for other_json, same_variant in connection.execute(pinned.distinct()).all():
        if conflicts := find_conflicts(provenance, json.loads(other_json), same_variant):
            raise ConflictError(
                f"{describe_component(conflicts[0])} changed after job {abs(run.job_id)} started, "
                "so this run would not be comparable with its others; undo the change and retry "
                "the job, or submit its spec as a new job"
            )
    stored = json.dumps(provenance, sort_keys=True)
    connection.execute(update(runs).where(is_current).values(provenance=stored))


def record_heartbeat(
    connection: Connection, claim: Claim, progress: float, phase: str
) -> LeaseState:
    statement = update(runs).where(claim.is_current)
    statement = statement.values(heartbeat_at=now(), progress=progress, phase=phase)
    cancel_requested = connection.scalar(statement.returning(runs.c.cancel_requested))
    if cancel_requested is None:
        return LeaseState.LOST
    return LeaseState.CANCELLED if cancel_requested else LeaseState.ACTIVE


def complete_run(connection: Connection, claim: Claim, outcome: RunOutcome, log: str) -> bool:
    """Store `outcome`, and return whether the run succeeded with this attempt's results."""
    if outcome.cells and not _reconcile_methods(connection, claim, outcome):
        reason = "the model has batch statistics with some seeds and none with others"
        fail_run(connection, claim, reason, log, whole_job=False)
        return False
    columns = outcome.model_dump(include={"training_key", "weights", "reused_from"})
    if not _finish_run(
        connection, claim, log, outcome.record, status="succeeded", progress=1, **columns
    ):
        is_this_attempt = (runs.c.id == claim.run_id) & (runs.c.attempt == claim.attempt)
        return bool(connection.scalar(select(runs.c.status == "succeeded").where(is_this_attempt)))
    _record_caveats(connection, claim, outcome.record)
    if claim.job_id > 0:
        record_used_seed(connection, claim.run_id)
        _record_cost(connection, claim, outcome)
    save_results(connection, claim.run_id, outcome.cells)
    return True


def _record_caveats(connection: Connection, claim: Claim, record: RunRecord) -> None:
    """Add a run's warnings to those of its methods' earlier runs."""
    if not (record.kept or record.warnings or record.adaptation_warnings):
        return
    query = select(*methods.c["id", "adapt", "warnings"]).where(claim.method_filter)
    query = query.order_by(methods.c.id).with_for_update(key_share=True)
    for method_id, adapt, earlier in connection.execute(query).all():
        warnings = [*(earlier or []), *record.warnings, *record.adaptation_warnings.get(adapt, [])]
        warnings = list(dict.fromkeys(warnings))[:MAX_WARNINGS]
        statement = update(methods).where(methods.c.id == method_id)
        connection.execute(
            statement.values(kept_layers=len(record.kept), warnings=warnings or None)
        )


def _record_cost(connection: Connection, claim: Claim, outcome: RunOutcome) -> None:
    record = outcome.record
    query = select(*methods.c["id", "adapt", "cost_samples"]).where(claim.method_filter)
    query = query.order_by(methods.c.id).with_for_update(key_share=True)
    for method_id, adapt, samples in connection.execute(query).all():
        if len(samples or []) < MAX_COST_SAMPLES:
            sample_count = sum(cell.images or 0 for cell in outcome.cells if cell.adapt == adapt)
            evaluate_seconds = record.seconds_per_sample.get(adapt, 0) * sample_count or None
            parameters, train_seconds = (
                record.details.get("parameters"),
                record.seconds.get("train"),
            )
            samples = [
                *(samples or []),
                [parameters, train_seconds, evaluate_seconds, record.device],
            ]
            statement = update(methods).where(methods.c.id == method_id)
            connection.execute(statement.values(cost_samples=samples))


def fail_run(
    connection: Connection,
    claim: Claim,
    reason: str,
    log: str,
    whole_job: bool,
    record: RunRecord | None = None,
) -> bool:
    """Fail a run and, with `whole_job`, the job's queued runs. Return False for a lost lease."""
    is_finished = _finish_run(connection, claim, log, record, status="failed", error=reason)
    if is_finished and whole_job:
        # Rows locked by another transaction are skipped: waiting for them could deadlock.
        queued = select(runs.c.id).where(
            filter_runs_with_tuning(claim.job_id), runs.c.status == "queued"
        )
        statement = update(runs).where(runs.c.id.in_(queued.with_for_update(skip_locked=True)))
        connection.execute(statement.values(status="failed", error=reason, finished_at=now()))
    return is_finished


def release_run(connection: Connection, claim: Claim) -> None:
    """Requeue a run without counting a crash. A run flagged for cancellation is cancelled."""
    requeue_runs(connection, claim.is_current, crash_reason=None)


def record_crash(connection: Connection, claim: Claim, reason: str, log: str) -> None:
    if requeue_runs(connection, claim.is_current, reason):
        _save_report(connection, claim.run_id, None, log)


def expire_leases(connection: Connection, lease_seconds: float) -> Sequence[Attempt]:
    """Requeue the runs whose last heartbeat is older than `lease_seconds`."""
    is_expired = (runs.c.status == "running") & (runs.c.heartbeat_at < now() - lease_seconds)
    return requeue_runs(connection, is_expired, "its worker's lease expired")


def requeue_runs(
    connection: Connection, condition: ColumnElement[bool], crash_reason: str | None
) -> Sequence[Attempt]:
    crashes = runs.c.crashes + int(crash_reason is not None)
    is_exhausted = ~runs.c.cancel_requested & (crashes >= MAX_CRASHES)
    changes = {
        "crashes": crashes,
        "status": case(
            (runs.c.cancel_requested, "cancelled"), (is_exhausted, "failed"), else_="queued"
        ),
        "error": case(
            (is_exhausted, f"crashed {MAX_CRASHES} times; the last time, {crash_reason}")
        ),
        "finished_at": case((runs.c.cancel_requested | is_exhausted, now())),
        "progress": 0,
        "phase": None,
    }
    statement = update(runs).where(condition).values(changes)
    return connection.execute(statement.returning(runs.c.job_id, runs.c.id, runs.c.attempt)).all()


def _finish_run(
    connection: Connection, claim: Claim, log: str, record: RunRecord | None, **changes: Any
) -> bool:
    statement = (
        update(runs).where(claim.is_current).values(finished_at=now(), phase=None, **changes)
    )
    if is_finished := connection.execute(statement).rowcount == 1:
        _save_report(connection, claim.run_id, record, log)
    return is_finished


def _save_report(connection: Connection, run_id: int, record: RunRecord | None, log: str) -> None:
    connection.execute(delete(run_reports).where(run_reports.c.run_id == run_id))
    stored = record.model_dump(mode="json") if record else None
    connection.execute(insert(run_reports).values(run_id=run_id, record=stored, log=log))


def _reconcile_methods(connection: Connection, claim: Claim, outcome: RunOutcome) -> bool:
    """Update the variant's methods to match `outcome`, and return whether they now do.

    Only a worker can detect that a plugin has no batch statistics, which makes an adapter that
    requires them redundant. The variant's first result decides; a method with results is immutable.
    """
    query = select(methods.c.adapt).where(claim.method_filter).order_by(methods.c.id)
    planned, scored = set(connection.scalars(query)), {cell.adapt for cell in outcome.cells}
    if planned == scored or not connection.scalar(select(exists().where(claim.is_current))):
        return True
    # Locking makes the results of concurrent runs visible before the check.
    planned = set(connection.scalars(query.with_for_update()))
    redundant = {
        name
        for name in planned
        if (adapter := find_adapter(name)) and adapter.requires_batch_statistics
    }
    if scored == planned - redundant | {NO_ADAPTATION}:
        is_unscored = claim.method_filter & ~exists().where(scores.c.method_id == methods.c.id)
        if NO_ADAPTATION not in planned and redundant:
            relabel = update(methods).where(is_unscored, methods.c.adapt == min(redundant))
            connection.execute(
                relabel.values(adapt=NO_ADAPTATION, label=claim.variant, stream=None)
            )
        connection.execute(delete(methods).where(is_unscored, methods.c.adapt.in_(redundant)))
    return set(connection.scalars(query)) == scored
