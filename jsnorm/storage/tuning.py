"""Store and read the tuning runs of a job.

They belong to a hidden job whose id is the negated id of the job that they tune, with a method for
each candidate. So they get leases, resume and reuse from the queue, take no visible job id, and
appear in no query by job. The compared runs of a variant are blocked until its selection.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, exists, select, update

from jsnorm.analysis.selection import CandidateResult
from jsnorm.schemas.jobs import ACTIVE_STATUSES
from jsnorm.storage.database import now
from jsnorm.storage.result_rows import load_layout
from jsnorm.storage.results import unpack_scores
from jsnorm.storage.tables import RUN_METHOD_JOIN, jobs, methods, metric_values, runs, scores

type _AnyRow = Row[*tuple[Any, ...]]
_IS_BLOCKED = runs.c.is_blocked & (runs.c.status == "queued")


def list_decidable_variants(connection: Connection, job_id: int | None = None) -> list[Any]:
    """Return the job id and label of each variant that is blocked and has no active tuning run."""
    blocked = select(*runs.c["job_id", "variant"]).where(_IS_BLOCKED).distinct()
    if job_id is not None:
        blocked = blocked.where(runs.c.job_id == job_id)
    if not (variants := connection.execute(blocked).all()):
        return []
    active = select(-methods.c.job_id, methods.c.tuned_variant).join(runs, RUN_METHOD_JOIN)
    active = active.where(runs.c.job_id < 0, runs.c.status.in_(ACTIVE_STATUSES)).distinct()
    return sorted({*map(tuple, variants)} - {*map(tuple, connection.execute(active))})


def _filter_candidates(job_id: int, variant: str) -> ColumnElement[bool]:
    return (methods.c.job_id == -job_id) & (methods.c.tuned_variant == variant)


def find_unsuccessful_run(connection: Connection, job_id: int, variant: str) -> _AnyRow | None:
    """Return `variant`, `status` and `error` of the first tuning run that did not succeed."""
    query = select(*runs.c["variant", "status", "error"]).join(methods, RUN_METHOD_JOIN)
    query = query.where(_filter_candidates(job_id, variant), runs.c.status != "succeeded")
    return connection.execute(query.order_by(runs.c.id).limit(1)).first()


def load_candidates(connection: Connection, job_id: int, variant: str) -> list[CandidateResult]:
    is_candidate, candidates = _filter_candidates(job_id, variant), {}
    query = select(*methods.c["variant", "sweep", "grid_step", "plan"]).where(is_candidate)
    for row in connection.execute(query.order_by(methods.c.id)):
        candidates[row.variant] = CandidateResult(*row)
    seed_query = select(*runs.c["variant", "seed"]).join(methods, RUN_METHOD_JOIN).distinct()
    for label, seed in connection.execute(seed_query.where(is_candidate).order_by(runs.c.seed)):
        candidates[label].seeds.append(seed)
    score_query = select(
        *methods.c["variant", "adapt"], scores.c.layout, *metric_values.c["metric", "packed"]
    )
    score_query = score_query.select_from(methods.join(scores).join(metric_values))
    rows = connection.execute(score_query.where(is_candidate).order_by(scores.c.run_id)).all()
    layouts = {key: load_layout(connection, -job_id, key) for key in {row.layout for row in rows}}
    for row in rows:
        candidate = candidates[row.variant]
        candidate.layout = layouts[row.layout]
        candidate.scores.setdefault((row.adapt, row.metric), []).append(unpack_scores(row.packed))
    return list(candidates.values())


def load_variant_methods(
    connection: Connection, job_id: int, variant: str | None = None
) -> Sequence[_AnyRow]:
    """Return the methods of one variant or of all, with the job's `task`, in their order."""
    query = select(methods, jobs.c.task).join(jobs).where(methods.c.job_id == job_id)
    if variant is not None:
        query = query.where(methods.c.variant == variant)
    return connection.execute(query.order_by(methods.c.id)).all()


def list_blocked_runs(connection: Connection, job_id: int, variant: str) -> Sequence[_AnyRow]:
    query = select(*runs.c["id", "seed", "queue"]).where(_filter_blocked(job_id, variant))
    return connection.execute(query).all()


def is_tuning_unfinished(connection: Connection, job_id: int) -> bool:
    query = select(exists().where(runs.c.job_id == job_id, runs.c.is_blocked))
    return bool(connection.scalar(query))


def _filter_blocked(job_id: int, variant: str) -> ColumnElement[bool]:
    return _IS_BLOCKED & (runs.c.job_id == job_id) & (runs.c.variant == variant)


def fail_blocked_runs(connection: Connection, job_id: int, variant: str, reason: str) -> None:
    statement = update(runs).where(_filter_blocked(job_id, variant))
    connection.execute(statement.values(status="failed", error=reason, finished_at=now()))


def unblock_variant(
    connection: Connection,
    method_columns: Mapping[int, Mapping[str, Any]],
    run_columns: Mapping[int, Mapping[str, Any]],
) -> None:
    """Update a variant's methods and runs, by id, and make the runs claimable."""
    for method_id, columns in method_columns.items():
        connection.execute(update(methods).where(methods.c.id == method_id).values(columns))
    for run_id, columns in run_columns.items():
        statement = update(runs).where(runs.c.id == run_id)
        connection.execute(statement.values(is_blocked=False, **columns))


def find_selected_plans(
    connection: Connection, tuning_keys: Collection[str]
) -> dict[str, dict[str, Any]]:
    """Return the plan that the latest finished tuning with each key selected."""
    query = select(*methods.c["tuning_key", "plan"]).order_by(methods.c.id)
    query = query.where(methods.c.tuning_key.in_(tuning_keys), methods.c.tuning.is_not(None))
    return {row.tuning_key: row.plan for row in connection.execute(query)}
