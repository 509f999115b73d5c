"""Write jobs: insert, cancel, retry, rename, tag and delete."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update
from sqlalchemy.exc import DBAPIError

from jsnorm.core.errors import ConflictError, NotFoundError
from jsnorm.schemas.jobs import ACTIVE_STATUSES
from jsnorm.storage.database import Database, acquire_advisory_lock, is_disk_full, now
from jsnorm.storage.disk_space import truncate_log, use_reserve
from jsnorm.storage.tables import filter_runs_with_tuning, jobs, methods, run_reports, runs, tags
from jsnorm.storage.weights import list_run_ids

_MAX_DELETE_BATCH_SIZE = 10_000  # Within the limit on a statement's parameters.
_SUBMISSION_LOCK_ID = int.from_bytes(b"submit")
type Rows = Sequence[Mapping[str, Any]]


def lock_submissions(connection: Connection) -> None:
    """Serialize submissions, so that each sees the keys and seeds of all earlier ones."""
    acquire_advisory_lock(connection, _SUBMISSION_LOCK_ID)


def insert_job(connection: Connection, job_tags: Collection[str], **columns: Any) -> int:
    statement = insert(jobs).values(created_at=now(), **columns).returning(jobs.c.id)
    job_id: int = connection.execute(statement).scalar_one()
    _insert_tags(connection, job_id, job_tags)
    return job_id


def insert_methods(connection: Connection, job_id: int, rows: Rows) -> dict[str, int]:
    """Return the new ids by label."""
    connection.execute(insert(methods).values(job_id=job_id), rows)
    query = select(*methods.c["label", "id"]).where(methods.c.job_id == job_id)
    return {row.label: row.id for row in connection.execute(query)}


def insert_queued_runs(connection: Connection, job_id: int, queue: str, rows: Rows) -> None:
    connection.execute(insert(runs).values(job_id=job_id, status="queued", queue=queue), rows)


def insert_finished_runs(
    connection: Connection, job_id: int, rows: Rows
) -> dict[tuple[str, int], int]:
    """Return the new ids by variant and seed."""
    finished_at = connection.scalar(select(now()))
    statement = insert(runs).values(job_id=job_id, progress=1, finished_at=finished_at)
    connection.execute(statement, rows)
    query = select(*runs.c["variant", "seed", "id"]).where(runs.c.job_id == job_id)
    return {(row.variant, row.seed): row.id for row in connection.execute(query)}


def cancel_job(connection: Connection, job_id: int) -> None:
    """Cancel queued runs now, and flag running ones for their next heartbeat."""
    lock_job(connection, job_id)
    job_runs = update(runs).where(filter_runs_with_tuning(job_id))
    # Flagging first locks the rows, so that none is claimed or requeued in between.
    connection.execute(
        job_runs.where(runs.c.status.in_(ACTIVE_STATUSES)).values(cancel_requested=True)
    )
    queued_runs = job_runs.where(runs.c.status == "queued")
    connection.execute(queued_runs.values(status="cancelled", finished_at=now()))


def retry_job(connection: Connection, job_id: int) -> None:
    """Requeue the failed and cancelled runs, and revoke a pending cancellation."""
    lock_job(connection, job_id)
    if connection.scalar(select(jobs.c.from_archive).where(jobs.c.id == job_id)):
        raise ConflictError(f"job {job_id} was imported from an archive; run its spec as a new job")
    # Clearing the flag first locks the rows, so that no run becomes cancelled after the requeue.
    # A worker that has already read the flag releases its run, which is then queued.
    is_resumable = runs.c.cancel_requested | (runs.c.status != "succeeded")
    resumable_runs = update(runs).where(filter_runs_with_tuning(job_id), is_resumable)
    if connection.execute(resumable_runs.values(cancel_requested=False)).rowcount == 0:
        raise ConflictError(f"job {job_id} has no failed or cancelled run to retry")
    is_retried = filter_runs_with_tuning(job_id) & runs.c.status.in_(["failed", "cancelled"])
    retried_ids = select(runs.c.id).where(is_retried)
    connection.execute(delete(run_reports).where(run_reports.c.run_id.in_(retried_ids)))
    initial_values = {"crashes": 0, "progress": 0} | dict.fromkeys(
        ["error", "phase", "finished_at"]
    )
    connection.execute(update(runs).where(is_retried).values(status="queued", **initial_values))


def update_job(
    connection: Connection, job_id: int, name: str | None, new_tags: Sequence[str] | None
) -> None:
    """Replace the name and the tags. None leaves either unchanged."""
    lock_job(connection, job_id)
    if name:
        connection.execute(update(jobs).where(jobs.c.id == job_id).values(name=name))
    if new_tags is not None:
        connection.execute(delete(tags).where(tags.c.job_id == job_id))
        _insert_tags(connection, job_id, set(new_tags))


def delete_job(database: Database, job_id: int, remove_files: Callable[[list[int]], None]) -> None:
    """Delete a finished job's rows, also on a full disk.

    `remove_files` receives the ids of the runs that may have artifacts. It is called after the
    commit, or before it if the disk is full.
    """
    try:
        with database.write() as connection:
            run_ids = lock_finished_job(connection, job_id)
            connection.execute(delete(jobs).where(jobs.c.id.in_([job_id, -job_id])))
    except DBAPIError as error:
        if not is_disk_full(error):
            raise
        with use_reserve(database):
            with database.write() as connection:
                run_ids = lock_finished_job(connection, job_id)
            remove_files(run_ids)
            _delete_in_batches(database, job_id)
    else:
        remove_files(run_ids)


def _delete_in_batches(database: Database, job_id: int) -> None:
    """Delete the rows in transactions whose log fits in the free space."""
    with database.read() as connection:
        remaining_ids = list_run_ids(connection, job_id)
    batch_size = len(remaining_ids)
    while True:
        truncate_log(database)
        try:
            with database.write() as connection:
                lock_finished_job(connection, job_id)
                if len(remaining_ids) <= batch_size:
                    connection.execute(delete(jobs).where(jobs.c.id.in_([job_id, -job_id])))
                    return
                connection.execute(delete(runs).where(runs.c.id.in_(remaining_ids[:batch_size])))
            remaining_ids = remaining_ids[batch_size:]
        except DBAPIError as error:
            batch_size = min(batch_size // 2, _MAX_DELETE_BATCH_SIZE)
            if batch_size == 0 or not is_disk_full(error):
                raise


def _insert_tags(connection: Connection, job_id: int, job_tags: Collection[str]) -> None:
    if job_tags:
        connection.execute(insert(tags), [{"job_id": job_id, "tag": tag} for tag in job_tags])


def lock_finished_job(connection: Connection, job_id: int) -> list[int]:
    """Return the ids of the runs that have started. Raise `ConflictError` if one is active."""
    lock_job(connection, job_id)
    query = select(*runs.c["id", "status", "attempt"]).where(filter_runs_with_tuning(job_id))
    job_runs = connection.execute(query).all()
    if any(run.status in ACTIVE_STATUSES for run in job_runs):
        raise ConflictError(f"job {job_id} has not finished; cancel it first")
    return [run.id for run in job_runs if run.attempt > 0]


def lock_job(connection: Connection, job_id: int) -> None:
    query = select(jobs.c.id).where(jobs.c.id == job_id).with_for_update(key_share=True)
    if connection.scalar(query) is None:
        raise NotFoundError(f"there is no job {job_id}")
