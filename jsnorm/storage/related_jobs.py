"""Link a job to the one that it was made from: as a confirmation, a control or a copy."""

from collections.abc import Sequence

from sqlalchemy import Connection, select, update

from jsnorm.storage.jobs import JobRow
from jsnorm.storage.tables import jobs


def set_original_job(connection: Connection, job_id: int, original_id: int) -> None:
    """Ignore an `original_id` that is not earlier: it could be assigned to another job."""
    statement = update(jobs).where(jobs.c.id == job_id, jobs.c.id > original_id)
    connection.execute(statement.values(follows=original_id))


def list_related_jobs(connection: Connection, job_id: int, limit: int) -> Sequence[JobRow]:
    """Return the job, its original and its follow-ups, oldest first. Deleted jobs are omitted."""
    job = jobs.alias()
    is_related = (
        jobs.c.id.in_([job.c.id, job.c.confirms, job.c.follows])
        | (jobs.c.confirms == job_id)
        | (jobs.c.follows == job_id)
    )
    query = select(*jobs.c["id", "dataset", "spec", "confirms"]).join(job, is_related)
    return connection.execute(
        query.where(job.c.id == job_id).order_by(jobs.c.id).limit(limit)
    ).all()
