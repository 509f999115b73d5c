"""Queries for the accounting and removal of runs' weights."""

from sqlalchemy import Connection, func, select, update

from jsnorm.storage.tables import filter_runs_with_tuning, jobs, runs


def map_runs_to_jobs(connection: Connection) -> dict[int, tuple[int, str]]:
    """Return the id and name of each run's job. A tuning run belongs to the job that it tunes."""
    query = select(runs.c.id, *jobs.c["id", "name"])
    rows = connection.execute(query.join(jobs, jobs.c.id == func.abs(runs.c.job_id)))
    return {run_id: (job_id, name) for run_id, job_id, name in rows}


def list_run_ids(connection: Connection, job_id: int) -> list[int]:
    return list(connection.scalars(select(runs.c.id).where(filter_runs_with_tuning(job_id))))


def clear_weights(connection: Connection, job_id: int) -> None:
    connection.execute(update(runs).where(filter_runs_with_tuning(job_id)).values(weights=None))
