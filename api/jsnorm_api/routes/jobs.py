"""Submit, list and manage jobs."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from jsnorm.schemas.job_changes import JobChanges
from jsnorm.schemas.jobs import JobDetail, JobPage, JobPreview, JobSummary, Status
from jsnorm.schemas.validation import MAX_ID, Tag, Text
from jsnorm.services import job_changes, jobs, submission
from jsnorm.spec import JobSpec
from jsnorm.spec.documents import read_document
from jsnorm_api.dependencies import (
    ArtifactsDep,
    DatabaseDep,
    Id,
    IdempotencyKey,
    ReconcilerDep,
    SettingsDep,
)

router = APIRouter(prefix="/jobs", tags=["jobs"])


async def _check_spec_document(request: Request) -> None:
    """Apply the rules for spec files. FastAPI's parser keeps the last of duplicate keys."""
    read_document(await request.body(), is_json=True)


@router.post("", status_code=201, dependencies=[Depends(_check_spec_document)])
def submit_job(
    spec: JobSpec,
    response: Response,
    settings: SettingsDep,
    database: DatabaseDep,
    reconciler: ReconcilerDep,
    idempotency_key: IdempotencyKey = None,
    follows: Annotated[
        int | None, Query(ge=1, le=MAX_ID, description="The job that this one was made from.")
    ] = None,
) -> JobSummary:
    """Queue a job. On success it is stored, even while the broker is down."""
    job = submission.submit_job(database, settings, spec, idempotency_key)
    reconciler.notify()
    if follows:
        job = job_changes.link_to_original(database, job.id, follows)
    response.headers["Location"] = f"/api/v1/jobs/{job.id}"
    return job


@router.post("/preview", dependencies=[Depends(_check_spec_document)])
def preview_job(spec: JobSpec, settings: SettingsDep, database: DatabaseDep) -> JobPreview:
    """Validate a spec and show what it expands into, without storing anything."""
    return submission.preview_job(database, settings, spec)


@router.get("")
def list_jobs(
    database: DatabaseDep,
    search: Annotated[
        Text, Query(description="A job's id, or words in its name, tags, model or methods.")
    ] = "",
    tag: Annotated[tuple[Tag, ...], Query(max_length=20)] = (),
    status: Status | None = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    offset: Annotated[int, Query(ge=0, le=MAX_ID)] = 0,
) -> JobPage:
    """List jobs, newest first."""
    with database.read() as connection:
        return jobs.find_jobs(
            connection, search=search, tag=tag, status=status, limit=limit, offset=offset
        )


@router.get("/{job_id}")
def get_job(job_id: Id, database: DatabaseDep) -> JobDetail:
    with database.read() as connection:
        return jobs.load_job_detail(connection, job_id)


@router.get("/{job_id}/summary")
def get_job_summary(job_id: Id, database: DatabaseDep) -> JobSummary:
    """Status and progress without the spec and the runs, for polling."""
    with database.read() as connection:
        return jobs.load_job_summary(connection, job_id)


@router.patch("/{job_id}")
def amend_job(
    job_id: Id, changes: JobChanges, settings: SettingsDep, database: DatabaseDep
) -> JobSummary:
    """Rename or tag a job, or describe the data of an import."""
    return job_changes.update_job(database, settings, job_id, changes)


@router.post("/{job_id}/cancel")
def cancel_job(job_id: Id, database: DatabaseDep) -> JobSummary:
    """Cancel the unfinished runs. Finished runs keep their results."""
    return jobs.cancel_job(database, job_id)


@router.post("/{job_id}/retry")
def retry_job(job_id: Id, database: DatabaseDep, reconciler: ReconcilerDep) -> JobSummary:
    """Requeue the failed and cancelled runs, and revoke a pending cancellation."""
    job = jobs.retry_job(database, job_id)
    reconciler.notify()
    return job


@router.delete("/{job_id}", status_code=204)
def delete_job(job_id: Id, database: DatabaseDep, artifacts: ArtifactsDep) -> None:
    """Delete a finished job with its results and weights. Jobs that reused them keep theirs."""
    jobs.delete_job(database, artifacts, job_id)
