"""Read runs."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, Row, Select, func, select

from jsnorm.core.errors import NotFoundError
from jsnorm.runs.identity import Provenance, is_reusable
from jsnorm.schemas.jobs import ACTIVE_STATUSES, RunDetail, RunSummary
from jsnorm.schemas.records import StoredTraining
from jsnorm.storage.tables import RUN_METHOD_JOIN, methods, run_reports, runs

_SUMMARY_COLUMNS = [runs.c[name] for name in RunSummary.model_fields]


def get_run_detail(connection: Connection, run_id: int) -> RunDetail:
    query = select(*_SUMMARY_COLUMNS, runs.c.weights, run_reports.c.record, run_reports.c.log)
    row = connection.execute(query.outerjoin(run_reports).where(runs.c.id == run_id)).first()
    if row is None:
        raise NotFoundError(f"there is no run {run_id}")
    return RunDetail.model_validate(
        dict(row._mapping)
        | {
            "job_id": abs(row.job_id),
            "plan": get_run_plan(connection, row.job_id, row.variant, row.seed),
            "log": row.log or "",
            "has_weights": row.weights is not None,
        }
    )


def list_job_runs(connection: Connection, job_id: int) -> list[RunSummary]:
    query = select(*_SUMMARY_COLUMNS).where(runs.c.job_id == job_id).order_by(runs.c.id)
    return [RunSummary(**row) for row in connection.execute(query).mappings()]


def list_running_runs(
    connection: Connection, job_ids: Sequence[int], limit: int
) -> list[RunSummary]:
    query = select(*_SUMMARY_COLUMNS).where(runs.c.job_id.in_(job_ids), runs.c.status == "running")
    rows = connection.execute(query.order_by(runs.c.id).limit(limit))
    return [RunSummary(**row) for row in rows.mappings()]


def list_seed_runs(
    connection: Connection, job_id: int, seed: int
) -> Sequence[Row[*tuple[Any, ...]]]:
    """Return `id`, `variant`, `status`, `norm` and `sweep` of the job's runs with `seed`."""
    query = select(*runs.c["id", "variant", "status"], *methods.c["norm", "sweep"])
    query = query.join(methods, RUN_METHOD_JOIN).where(runs.c.job_id == job_id, runs.c.seed == seed)
    return connection.execute(query.order_by(runs.c.id)).all()


def get_run_plan(
    connection: Connection, job_id: int, variant: str, seed: int
) -> dict[str, Any] | None:
    """Return a run's `RunPlan` as stored. An imported run has none."""
    is_variant_method = (methods.c.job_id == job_id) & (methods.c.variant == variant)
    plan = connection.scalar(select(methods.c.plan).where(is_variant_method).limit(1))
    if plan is None:
        return None
    if group := plan.pop("group", None):
        plan["checkpoint"] = group[str(seed)]
    return {**plan, "seed": seed}


def get_weights_key(connection: Connection, run_id: int) -> str:
    key: str | None = connection.scalar(select(runs.c.weights).where(runs.c.id == run_id))
    if key is None:
        raise NotFoundError(f"run {run_id} has no stored weights")
    return key


def _select_trained_runs(variant_keys: Collection[str]) -> Select[*tuple[Any, ...]]:
    query = select(methods.c.variant_key, *runs.c["seed", "provenance"]).join(runs, RUN_METHOD_JOIN)
    # A run that was imported from an archive has no training key.
    is_reusable_run = runs.c.weights.is_not(None) & runs.c.training_key.is_not(None)
    return query.where(methods.c.variant_key.in_(variant_keys), is_reusable_run)


def list_trained_runs(
    connection: Connection, variant_keys: Collection[str]
) -> list[tuple[str, int, Provenance]]:
    """Return the variant key, seed and provenance of each stored set of weights."""
    rows = connection.execute(_select_trained_runs(variant_keys).distinct())
    return [(key, seed, json.loads(provenance)) for key, seed, provenance in rows]


def find_training(
    connection: Connection, variant_key: str, seed: int, provenance: Provenance
) -> StoredTraining | None:
    """Find the latest stored weights that a run with `provenance` can reuse."""
    query = _select_trained_runs([variant_key]).where(runs.c.seed == seed).distinct()
    query = query.add_columns(*runs.c["id", "reused_from", "weights", "training_key"])
    for run in connection.execute(query.order_by(runs.c.id.desc())).all():
        report = select(run_reports.c.record).where(run_reports.c.run_id == run.id)
        if is_reusable(json.loads(run.provenance), provenance) and (
            record := connection.scalar(report)
        ):
            return StoredTraining(
                run_id=run.reused_from or run.id,
                weights=run.weights,
                training_key=run.training_key,
                record=record,
            )
    return None


def has_active_runs(connection: Connection) -> bool:
    query = select(runs.c.id).where(runs.c.status.in_(ACTIVE_STATUSES))
    return connection.scalar(query.limit(1)) is not None


def count_runs_by_status(connection: Connection) -> dict[str, int]:
    query = select(runs.c.status, func.count()).group_by(runs.c.status)
    return dict(connection.execute(query).all())
