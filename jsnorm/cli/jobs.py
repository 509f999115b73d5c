"""Commands that list and manage stored jobs."""

import time
from collections.abc import Callable
from typing import Annotated

import typer

from jsnorm.cli.connection import connect_or_start_service, open_client
from jsnorm.cli.output import JsonFlag, console, show_json, show_table
from jsnorm.schemas.jobs import ACTIVE_STATUSES, JobDetail, JobSummary, Status
lazy from jsnorm.client.client import Client
lazy from jsnorm.client.job import Job

MAX_DISPLAYED_RUNS = 100
STOP_TIMEOUT_SECONDS = 20
"""Longer than the expiry of a dead worker's registration and of its run's lease."""
JobId = Annotated[int, typer.Argument(help="The job's id.", min=0)]


def list_jobs(
    job: Annotated[int | None, typer.Argument(help="Show this job and its runs.", min=0)] = None,
    search: Annotated[str, typer.Option(help="Words in a name, tag, model or method.")] = "",
    tag: Annotated[list[str] | None, typer.Option(help="Repeatable.")] = None,
    status: Status | None = None,
    limit: Annotated[int, typer.Option(min=1, max=500)] = 50,
    offset: Annotated[int, typer.Option(min=0)] = 0,
    as_json: JsonFlag = False,
) -> None:
    """List jobs, newest first."""
    with open_client() as client:
        if job is not None:
            detail = client.job(job).detail()
            return show_json(detail) if as_json else _show_job(detail)
        page = client.job_page(search, tag or (), status, limit, offset)
    if as_json:
        return show_json(page.jobs)
    show_table([_build_job_row(summary) for summary in page.jobs])
    if (next_offset := offset + len(page.jobs)) < page.total:
        console.print(f"{page.total - next_offset} more with --offset {next_offset}")
    return None


def _build_job_row(job: JobSummary) -> dict[str, object]:
    return {
        "id": job.id,
        "name": job.name,
        "status": f"running, {job.progress:.0%}" if job.status == "running" else job.status,
        "runs": f"{job.run_counts['succeeded']}/{sum(job.run_counts.values())}",
        "dataset": job.dataset,
        "tags": ", ".join(job.tags),
        "created": f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
    }


def _show_job(job: JobDetail) -> None:
    show_table([_build_job_row(job)])
    if job.waiting:
        console.print(job.waiting)
    prioritized_runs = sorted(job.runs, key=lambda run: run.status not in ("failed", "running"))
    displayed_runs = sorted(prioritized_runs[:MAX_DISPLAYED_RUNS], key=lambda run: run.id)
    columns = ("id", "variant", "seed", "status", "phase", "reused_from", "error")
    show_table([{name: getattr(run, name) for name in columns} for run in displayed_runs])
    if len(job.runs) > len(displayed_runs):
        console.print(f"{len(job.runs) - len(displayed_runs):,} more runs with --json")


def cancel_job(job: JobId) -> None:
    """Stop a job. Finished runs keep their results."""
    with connect_or_start_service(workers=0) as connection:
        handle = connection.client.job(job).cancel()
        if connection.owns_service:  # No service remains afterwards to end a dead worker's run.
            _wait_until(lambda: handle.status not in ACTIVE_STATUSES)
        status = handle.status
    console.print(f"Job {job} is {'stopping' if status == 'running' else status}.")


def tag_job(
    job: JobId,
    names: Annotated[list[str], typer.Argument(metavar="TAG...")],
    remove: Annotated[bool, typer.Option("--remove", help="Remove these tags.")] = False,
) -> None:
    """Add tags to a job."""
    with open_client() as client:
        current_tags = set(client.job(job).summary().tags)
        tags = sorted(current_tags - set(names) if remove else current_tags | set(names))
        client.job(job).amend(tags=tags)
    console.print(f"Job {job} has the tags: {', '.join(tags) or 'none'}")


def delete_job(
    job: JobId,
    weights: Annotated[
        bool, typer.Option("--weights", help="Delete only the weights, and keep the results.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Skip the confirmation.")] = False,
) -> None:
    """Delete a finished or interrupted job with its results and weights."""
    with connect_or_start_service(workers=0) as connection:
        handle = connection.client.job(job)
        name = handle.summary().name
        subject = f"the weights of job {job}" if weights else f"job {job}"
        if not yes:
            typer.confirm(f"Delete {subject}, {name!r}?", abort=True)
        if connection.owns_service:
            _cancel_if_interrupted(connection.client, handle)
        handle.delete_weights() if weights else handle.delete()
    console.print(f"Deleted {subject}.")


def _cancel_if_interrupted(client: Client, job: Job) -> None:
    """Cancel an unfinished job if there is no worker that could finish it."""
    if job.status in ACTIVE_STATUSES and _wait_until(lambda: not client.workers()):
        job.cancel()
        _wait_until(lambda: job.status not in ACTIVE_STATUSES)


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_met


def list_workers(as_json: JsonFlag = False) -> None:
    """List the live workers."""
    with open_client() as client:
        show_table([dict(worker) for worker in client.workers()], as_json)
