"""Read jobs. A job's status is derived from its runs, so the two cannot disagree."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, and_, case, exists, func, or_, select

from jsnorm.core.errors import NotFoundError
from jsnorm.schemas.jobs import ACTIVE_STATUSES, Status
from jsnorm.storage.database import now
from jsnorm.storage.tables import IS_VISIBLE_JOB, filter_runs_with_tuning, jobs, methods, runs, tags

_SEARCH_TERM = re.compile(r"(?:^(?=\d+$)|job\s*#?|#)(?P<id>[0-9]{1,9})(?!\S)|\S+", re.IGNORECASE)
"""A job's id, as in `#7`, `job 7` or a search for only `7`, or else a word."""
type JobRow = Row[*tuple[Any, ...]]


class RunTotals(NamedTuple):
    """Aggregates over the runs of one job that have one status."""

    run_count: int
    progress: float
    timed_progress: float
    """The progress of runs that train, and so took `timed_seconds`."""
    timed_seconds: float | None
    finished_at: float | None
    queue: str


@dataclass(frozen=True)
class JobState:
    row: JobRow
    """The job's columns, with the derived `status` and `error`."""
    tags: list[str]
    totals: dict[str, RunTotals]
    """By run status."""
    tuning_totals: dict[str, RunTotals]


def _has_run(*statuses: Status) -> ColumnElement[bool]:
    return exists().where(filter_runs_with_tuning(jobs.c.id), runs.c.status.in_(statuses))


_STATUS = case(
    # For a list of statuses, PostgreSQL scans all jobs' runs until it has analyzed the table.
    (~exists().where(filter_runs_with_tuning(jobs.c.id), runs.c.status != "queued"), "queued"),
    (_has_run(*ACTIVE_STATUSES), "running"),
    (_has_run("cancelled"), "cancelled"),
    (_has_run("failed"), "failed"),
    else_="succeeded",
)
_FIRST_FAILED_RUN_ID = (
    select(func.min(runs.c.id))
    .where(runs.c.job_id == jobs.c.id, runs.c.status == "failed")
    .correlate(jobs)
    .scalar_subquery()
)
_failed_run = runs.alias()
_ERROR = (
    select(_failed_run.c.error).where(_failed_run.c.id == _FIRST_FAILED_RUN_ID).scalar_subquery()
)


def find_job_ids(
    connection: Connection,
    search: str,
    required_tags: Sequence[str],
    status: Status | None,
    limit: int,
    offset: int,
) -> tuple[Sequence[int], int]:
    """Return one page of the matching jobs' ids, newest first, and the number of matches."""
    filters = [IS_VISIBLE_JOB, *map(_build_search_filter, _SEARCH_TERM.finditer(search))]
    filters += [
        exists().where(tags.c.job_id == jobs.c.id, tags.c.tag == tag) for tag in required_tags
    ]
    if status is not None:
        filters.append(_STATUS.in_([status]))
    page = select(jobs.c.id).where(*filters).order_by(jobs.c.id.desc()).limit(limit).offset(offset)
    total = connection.execute(select(func.count()).select_from(jobs).where(*filters)).scalar_one()
    return connection.scalars(page).all(), total


def _build_search_filter(term: re.Match[str]) -> ColumnElement[bool]:
    has_words = and_(*map(_build_word_filter, term[0].split()))
    return has_words | (jobs.c.id == int(term["id"])) if term["id"] else has_words


def _build_word_filter(term: str) -> ColumnElement[bool]:
    def contains_term(column: ColumnElement[str]) -> ColumnElement[bool]:
        return column.icontains(term, autoescape=True)

    return or_(
        contains_term(jobs.c.name),
        contains_term(jobs.c.dataset),
        exists().where(tags.c.job_id == jobs.c.id, contains_term(tags.c.tag)),
        exists().where(
            methods.c.job_id == jobs.c.id,
            contains_term(methods.c.label) | contains_term(methods.c.model),
        ),
    )


def load_job_rows(
    connection: Connection, job_ids: Sequence[int], *extra_columns: ColumnElement[Any]
) -> list[JobRow]:
    """Return the rows in the order of `job_ids`. Raise `NotFoundError` if one is missing."""
    columns = jobs.c["id", "name", "kind", "dataset", "task", "confirms", "created_at"]
    query = select(*columns, *jobs.c["follows", "from_archive"], *extra_columns)
    query = query.where(jobs.c.id.in_(job_ids))
    rows = {row.id: row for row in connection.execute(query)}
    if missing_ids := [job_id for job_id in job_ids if job_id not in rows]:
        raise NotFoundError(f"there is no job {missing_ids[0]}")
    return [rows[job_id] for job_id in job_ids]


def load_job_states(connection: Connection, job_ids: Sequence[int]) -> list[JobState]:
    rows = load_job_rows(connection, job_ids, _STATUS.label("status"), _ERROR.label("error"))
    tags_by_job = defaultdict(list)
    tag_query = select(tags).where(tags.c.job_id.in_(job_ids)).order_by(tags.c.tag)
    for job_id, tag in connection.execute(tag_query):
        tags_by_job[job_id].append(tag)
    totals_by_job = _load_run_totals(connection, [*(job_id, -job_id) for job_id in job_ids])
    return [
        JobState(row, tags_by_job[row.id], totals_by_job[row.id], totals_by_job[-row.id])
        for row in rows
    ]


def _load_run_totals(
    connection: Connection, job_ids: Sequence[int]
) -> dict[int, dict[str, RunTotals]]:
    # The duration of a reused run does not predict that of the others.
    is_timed = runs.c.reused_from.is_(None) & (runs.c.progress > 0)
    seconds = func.coalesce(runs.c.finished_at, now()) - runs.c.started_at
    query = select(
        runs.c.job_id,
        runs.c.status,
        func.count(),
        func.sum(runs.c.progress),
        func.sum(case((is_timed, runs.c.progress), else_=0)),
        func.sum(case((is_timed, seconds), else_=0)),
        func.max(runs.c.finished_at),
        func.max(runs.c.queue),
    )
    query = query.where(runs.c.job_id.in_(job_ids)).group_by(runs.c.job_id, runs.c.status)
    totals: dict[int, dict[str, RunTotals]] = defaultdict(dict)
    for job_id, status, *aggregates in connection.execute(query):
        totals[job_id][status] = RunTotals._make(aggregates)
    return totals


def load_running_seconds(connection: Connection, job_ids: Sequence[int]) -> dict[int, float]:
    """Return, by job id, the time during which at least one finished run was in progress."""
    job_id = func.abs(runs.c.job_id)
    earlier_end = func.max(runs.c.finished_at).over(
        partition_by=job_id, order_by=runs.c.started_at, rows=(None, -1)
    )
    intervals = (
        select(job_id.label("job_id"), *runs.c["started_at", "finished_at"])
        .add_columns(earlier_end.label("earlier_end"))
        .where(runs.c.job_id.in_([*(i, -i) for i in job_ids]))
        .subquery()
    )
    owner_id, start, end, covered_end = intervals.c
    new_seconds = case(
        (covered_end >= end, 0), (covered_end > start, end - covered_end), else_=end - start
    )
    query = select(owner_id, func.coalesce(func.sum(new_seconds), 0)).group_by(owner_id)
    return dict(connection.execute(query).all())


def get_submitted_spec(connection: Connection, job_id: int) -> dict[str, Any] | None:
    spec: dict[str, Any] | None = load_job_rows(connection, [job_id], jobs.c.spec)[0].spec
    return spec


def get_stored_spec(connection: Connection, job_id: int) -> dict[str, Any] | None:
    """Return the spec with the job's current name and tags, or None for an import."""
    [job] = load_job_rows(connection, [job_id], jobs.c.spec)
    if job.spec is None:
        return None
    job_tags = list_job_tags(connection, job_id)
    kept_tags = [tag for tag in job.spec.get("tags", []) if tag in job_tags]
    return dict(job.spec, name=job.name, tags=list(dict.fromkeys([*kept_tags, *job_tags])))


def list_job_tags(connection: Connection, job_id: int) -> Sequence[str]:
    query = select(tags.c.tag).where(tags.c.job_id == job_id)
    return connection.scalars(query.order_by(tags.c.tag)).all()


def find_job_by_idempotency_key(connection: Connection, key: str) -> JobRow | None:
    """Return the `id` and `spec` of the job that was submitted with `key`."""
    query = select(*jobs.c["id", "spec"]).where(jobs.c.idempotency_key == key)
    return connection.execute(query).first()


def has_stored_weights(connection: Connection, job_id: int) -> bool:
    has_weights = exists().where(filter_runs_with_tuning(job_id), runs.c.weights.is_not(None))
    return bool(connection.scalar(select(has_weights)))


def is_run_stored(connection: Connection, run_id: int) -> bool:
    return bool(connection.scalar(select(exists().where(runs.c.id == run_id))))


def get_job_names(connection: Connection, job_ids: Sequence[int]) -> dict[int, str]:
    query = select(*jobs.c["id", "name"]).where(jobs.c.id.in_(job_ids))
    return {job.id: job.name for job in connection.execute(query)}


def list_recent_jobs_with_spec(connection: Connection, limit: int) -> dict[int, str]:
    """Return the names of the newest jobs that are not imports, by id."""
    query = select(*jobs.c["id", "name"]).where(jobs.c.spec.is_not(None)).order_by(jobs.c.id.desc())
    return {job.id: job.name for job in connection.execute(query.limit(limit))}


def get_method_norms(connection: Connection, job_ids: Sequence[int]) -> dict[str, str]:
    """Return the norm of each method, by label."""
    query = select(*methods.c["label", "norm"]).where(methods.c.job_id.in_(job_ids))
    return {row.label: row.norm for row in connection.execute(query)}


def list_method_labels(connection: Connection, job_ids: Sequence[int]) -> list[str]:
    query = select(methods.c.label).where(methods.c.job_id.in_(job_ids)).order_by(methods.c.id)
    return list(dict.fromkeys(connection.scalars(query)))


def map_variants_to_norms(connection: Connection, job_ids: Sequence[int]) -> dict[str, str]:
    """Map each variant's label to its norm, where the two differ."""
    query = select(*methods.c["variant", "norm"]).where(methods.c.job_id.in_(job_ids))
    query = query.where(methods.c.variant != methods.c.norm).order_by(methods.c.id)
    return dict(connection.execute(query).all())


def list_common_tags(connection: Connection, limit: int) -> list[str]:
    query = select(tags.c.tag).group_by(tags.c.tag).order_by(func.count().desc(), tags.c.tag)
    return sorted(connection.scalars(query.limit(limit)))


def list_dataset_tasks(connection: Connection) -> dict[str, str]:
    """Map each dataset that has jobs to the task of its newest job, newest dataset first."""
    newest_ids = select(func.max(jobs.c.id)).group_by(jobs.c.dataset).correlate(None)
    query = select(*jobs.c["dataset", "task"]).where(jobs.c.id.in_(newest_ids))
    return {row.dataset: row.task for row in connection.execute(query.order_by(jobs.c.id.desc()))}
