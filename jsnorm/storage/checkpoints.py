"""Queries on users' checkpoints and on the runs that reference them."""

from typing import Any

from sqlalchemy import Connection, Text, cast, delete, func, insert, select

from jsnorm.schemas.records import Checkpoint
from jsnorm.storage.database import acquire_advisory_lock, now
from jsnorm.storage.tables import RUN_METHOD_JOIN, checkpoints, methods, run_reports, runs


def list_checkpoints(connection: Connection) -> dict[str, Checkpoint]:
    rows = connection.execute(select(checkpoints).order_by(checkpoints.c.name))
    return {row.name: Checkpoint.model_validate(row.description) for row in rows}


def save_checkpoint(connection: Connection, checkpoint: Checkpoint) -> Checkpoint | None:
    """Store a checkpoint, and return the one that it replaces."""
    replaced = remove_checkpoint(connection, checkpoint.name)
    description = checkpoint.model_dump(mode="json")
    row = {"name": checkpoint.name, "description": description, "created_at": now()}
    connection.execute(insert(checkpoints).values(row))
    return replaced


def remove_checkpoint(connection: Connection, name: str) -> Checkpoint | None:
    removal = delete(checkpoints).where(checkpoints.c.name == name)
    description = connection.scalar(removal.returning(checkpoints.c.description))
    return None if description is None else Checkpoint.model_validate(description)


def find_plan_by_weights(
    connection: Connection, model: str, weights_sha256: str
) -> dict[str, Any] | None:
    """Return the stored plan of the run that wrote the weights file with this digest.

    The run's own copy of the file may have been deleted.
    """
    recorded_digest = run_reports.c.record["details"]["weights_sha256"].as_string()
    plans = (
        select(methods.c.plan)
        .join(runs, RUN_METHOD_JOIN)
        .join(run_reports, run_reports.c.run_id == runs.c.id)
        .where(methods.c.model == model, methods.c.plan["train"]["epochs"].as_integer() > 0)
        .where(recorded_digest == weights_sha256)
    )
    plan: dict[str, Any] | None = connection.scalar(plans.limit(1))
    return plan


def get_job_digests(connection: Connection, job_id: int) -> set[str]:
    """Return the digests of the checkpoints that a job evaluates."""
    query = select(methods.c.plan["checkpoint"], methods.c.plan["group"])
    return {
        checkpoint["digest"]
        for first, group in connection.execute(query.where(methods.c.job_id == job_id))
        for checkpoint in (first, *(group or {}).values())
        if checkpoint
    }


def lock_files(connection: Connection) -> None:
    """Serialize the transactions that reference or remove checkpoint files."""
    acquire_advisory_lock(connection, func.hashtext("checkpoint files"))


def has_pending_run(connection: Connection, digest: str) -> bool:
    """Return whether an unfinished or retryable run evaluates the checkpoint `digest`."""
    pending_runs = (
        select(runs.c.id)
        .join(methods, RUN_METHOD_JOIN)
        .where(runs.c.status != "succeeded", cast(methods.c.plan, Text).contains(digest))
    )
    return connection.scalar(pending_runs.limit(1)) is not None
