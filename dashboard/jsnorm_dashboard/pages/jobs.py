"""The home page: jobs and workers."""

from typing import Annotated, get_args

from fastapi import APIRouter, Request, Response
from pydantic import Field

from jsnorm.schemas.jobs import ACTIVE_STATUSES, Status
from jsnorm.schemas.queries import Jobs
from jsnorm.schemas.validation import EnsureList, SpecModel, Tag, Text
from jsnorm.services.jobs import find_jobs
from jsnorm.storage.jobs import get_job_names, list_common_tags, load_running_seconds
from jsnorm.storage.workers import list_live_workers
from jsnorm_dashboard.rendering import open_read_transaction, parse_query, render_page

router = APIRouter()
PAGE_SIZE = 25
MAX_TAG_FILTERS = 12


class JobsPageQuery(SpecModel):
    search: Text = ""
    tag: Annotated[list[Tag], Field(max_length=20), EnsureList] = []
    status: Status | None = None
    job: Jobs = []
    """The jobs that are selected for a comparison."""
    page: int = Field(default=1, ge=1, le=1_000_000)


@router.get("/")
def show_jobs(request: Request) -> Response:
    query = parse_query(request, JobsPageQuery)
    offset = (query.page - 1) * PAGE_SIZE
    with open_read_transaction(request) as connection:
        filters = query.model_dump(exclude={"job", "page"})
        job_page = find_jobs(connection, **filters, limit=PAGE_SIZE, offset=offset)
        workers = list_live_workers(connection)
        tags = list_common_tags(connection, MAX_TAG_FILTERS)
        selected_jobs = dict(sorted(get_job_names(connection, query.job).items()))
        succeeded_ids = [job.id for job in job_page.jobs if job.status == "succeeded"]
        running_seconds = load_running_seconds(connection, succeeded_ids)
    return render_page(
        request,
        "jobs.html",
        query=query,
        is_filtered=any(filters.values()),
        job_page=job_page,
        selected_jobs=selected_jobs,
        running_seconds=running_seconds,
        offset=offset,
        workers=workers,
        tags=sorted({*tags, *query.tag}),
        statuses=get_args(Status),
        is_active=any(job.status in ACTIVE_STATUSES for job in job_page.jobs),
    )
