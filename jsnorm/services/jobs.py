"""Summarize, search, cancel, retry and delete jobs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from sqlalchemy import Connection

from jsnorm.core.artifacts import Artifacts, get_run_key_prefix
from jsnorm.schemas.jobs import ACTIVE_STATUSES, JobDetail, JobPage, JobSummary, Status, WorkerView
from jsnorm.services.checkpoints import remove_unused_files
from jsnorm.storage import job_actions
from jsnorm.storage.checkpoints import get_job_digests
from jsnorm.storage.database import Database
from jsnorm.storage.disk_space import reclaim_space, write_with_reserve
from jsnorm.storage.jobs import (
    JobState,
    RunTotals,
    find_job_ids,
    get_submitted_spec,
    list_method_labels,
    load_job_states,
)
from jsnorm.storage.runs import list_job_runs
from jsnorm.storage.workers import list_live_workers

_MIN_PROGRESS_FOR_ESTIMATE = 0.02


def find_jobs(
    connection: Connection,
    *,
    search: str = "",
    tag: Sequence[str] = (),
    status: Status | None = None,
    limit: int = 50,
    offset: int = 0,
) -> JobPage:
    """List jobs, newest first. Each term of `search` is an id, or in a name, tag or label."""
    job_ids, total = find_job_ids(connection, search, tag, status, limit, offset)
    return JobPage(jobs=load_job_summaries(connection, job_ids), total=total)


def load_job_summaries(connection: Connection, job_ids: Sequence[int]) -> list[JobSummary]:
    """Return summaries in the order of `job_ids`. Raise `NotFoundError` if a job is missing."""
    states = load_job_states(connection, job_ids)
    is_any_active = any(state.row.status in ACTIVE_STATUSES for state in states)
    workers = list_live_workers(connection) if is_any_active else []
    return [_build_summary(state, workers) for state in states]


def load_job_summary(connection: Connection, job_id: int) -> JobSummary:
    return load_job_summaries(connection, [job_id])[0]


def load_job_detail(connection: Connection, job_id: int) -> JobDetail:
    return JobDetail(
        **dict(load_job_summary(connection, job_id)),
        spec=get_submitted_spec(connection, job_id),
        methods=list_method_labels(connection, [job_id]),
        runs=list_job_runs(connection, job_id),
    )


def cancel_job(database: Database, job_id: int) -> JobSummary:
    def cancel_and_summarize(connection: Connection) -> JobSummary:
        job_actions.cancel_job(connection, job_id)
        return load_job_summary(connection, job_id)

    return write_with_reserve(database, cancel_and_summarize)


def retry_job(database: Database, job_id: int) -> JobSummary:
    with database.write() as connection:
        job_actions.retry_job(connection, job_id)
        return load_job_summary(connection, job_id)


def delete_job(database: Database, artifacts: Artifacts, job_id: int) -> None:
    """Delete a finished job's rows and files, also on a full disk."""

    def remove_run_files(run_ids: Iterable[int]) -> None:
        for run_id in run_ids:
            artifacts.remove(get_run_key_prefix(run_id))

    with database.read() as connection:
        checkpoint_digests = get_job_digests(connection, job_id)
    job_actions.delete_job(database, job_id, remove_run_files)
    remove_unused_files(database, artifacts, checkpoint_digests)
    reclaim_space(database)


def _count_runs(totals: Mapping[str, RunTotals]) -> dict[str, int]:
    return dict.fromkeys(get_args(Status), 0) | {s: total.run_count for s, total in totals.items()}


def _build_summary(state: JobState, workers: Sequence[WorkerView]) -> JobSummary:
    totals = [*state.totals.items(), *state.tuning_totals.items()]
    active = [total for status, total in totals if status in ACTIVE_STATUSES]
    remaining_runs = sum(total.run_count - total.progress for total in active)
    is_active = state.row.status in ACTIVE_STATUSES
    finish_times = [total.finished_at for _, total in totals if total.finished_at is not None]
    return JobSummary(
        **state.row._mapping,
        tags=state.tags,
        run_counts=_count_runs(state.totals),
        tuning_run_counts=_count_runs(state.tuning_totals) if state.tuning_totals else {},
        progress=1 - remaining_runs / max(1, sum(total.run_count for _, total in totals)),
        seconds_left=_estimate_remaining_seconds(totals, remaining_runs) if is_active else None,
        waiting=_describe_wait_reason(dict(totals), workers),
        finished_at=None if is_active else max(finish_times, default=state.row.created_at),
    )


def _estimate_remaining_seconds(
    totals: Sequence[tuple[str, RunTotals]], remaining_runs: float
) -> float | None:
    timed_totals = [total for status, total in totals if status in ("succeeded", "running")]
    progress = sum(total.timed_progress for total in timed_totals)
    if progress < _MIN_PROGRESS_FOR_ESTIMATE:
        return None
    concurrency = sum(total.run_count for status, total in totals if status == "running") or 1
    seconds_per_run = sum(total.timed_seconds or 0 for total in timed_totals) / progress
    return seconds_per_run * remaining_runs / concurrency


def _describe_wait_reason(
    totals: Mapping[str, RunTotals], workers: Sequence[WorkerView]
) -> str | None:
    if "queued" not in totals or "running" in totals:
        return None
    eligible = [worker for worker in workers if worker.gpu or totals["queued"].queue != "gpu"]
    if not workers:
        return "No worker is ready yet. If none is starting, run `jsnorm worker`."
    if not eligible:
        return "The job needs a GPU, and no GPU worker is running."
    if all(worker.run_id is not None for worker in eligible):
        return "Every worker is busy; jobs are scheduled round-robin."
    return "Waiting for the broker to notify an idle worker."
