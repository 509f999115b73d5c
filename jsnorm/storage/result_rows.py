"""The queries behind filtered, paged and streamed results."""

import json
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, Text, cast, func, or_, select

from jsnorm.schemas.cells import Layout
from jsnorm.schemas.queries import ResultsQuery
from jsnorm.schemas.records import CalibrationBins
from jsnorm.storage.results import read_layout, unpack_bins
from jsnorm.storage.tables import (
    build_metric_join,
    cell_details,
    jobs,
    layouts,
    methods,
    metric_values,
    runs,
    scores,
)

_FETCH_ROW_COUNT = 200
type _AnySelect = Select[*tuple[Any, ...]]


def stream_score_rows(
    connection: Connection, query: ResultsQuery, metric_names: Sequence[str]
) -> Generator[Row[*tuple[Any, ...]]]:
    """Yield a row for each matching run and method, ordered by both.

    Its last columns are the packed values of `metric_names`, None where there are none.
    """
    statement = select(
        *runs.c["job_id", "seed", "first_job_id"], *scores.c["run_id", "method_id", "layout"]
    )
    statement = _apply_filters(statement, query).order_by(scores.c.run_id, scores.c.method_id)
    for name in metric_names:
        values = metric_values.alias()
        statement = statement.outerjoin(values, build_metric_join(name, values))
        statement = statement.add_columns(values.c.packed)
    with connection.execute(statement.execution_options(yield_per=_FETCH_ROW_COUNT)) as rows:
        yield from rows


def count_scores_by_layout(
    connection: Connection, query: ResultsQuery
) -> dict[tuple[int, str], int]:
    """Count the matching rows of `scores`. A key is the arguments of `load_layout`."""
    statement = select(func.min(runs.c.job_id), scores.c.layout, func.count())
    rows = connection.execute(_apply_filters(statement, query).group_by(scores.c.layout))
    return {(job_id, digest): count for job_id, digest, count in rows}


def list_task_names(connection: Connection, query: ResultsQuery) -> Sequence[str]:
    """Return the tasks of the jobs that `query.job` and `query.dataset` select."""
    statement = select(jobs.c.task).distinct()
    if query.job:
        statement = statement.where(jobs.c.id.in_(query.job))
    if query.dataset:
        statement = statement.where(_filter_jobs_by_dataset(query.dataset))
    return connection.scalars(statement.order_by(jobs.c.task)).all()


def list_metric_names(connection: Connection, task_name: str) -> Sequence[str]:
    """Return the metrics that jobs of this task have stored. This scans all their rows."""
    source = metric_values.join(runs, runs.c.id == metric_values.c.run_id).join(jobs)
    query = select(metric_values.c.metric).select_from(source).where(jobs.c.task == task_name)
    return connection.scalars(query.distinct().order_by(metric_values.c.metric)).all()


def _filter_jobs_by_dataset(names: Sequence[str]) -> ColumnElement[bool]:
    """Select the jobs that may have cells on these datasets, also as further test sets."""
    cells = cast(layouts.c.cells, Text)
    has_name = or_(*(cells.contains(json.dumps(name), autoescape=True) for name in names))
    return jobs.c.dataset.in_(names) | jobs.c.id.in_(select(layouts.c.job_id).where(has_name))


def _apply_filters(statement: _AnySelect, query: ResultsQuery) -> _AnySelect:
    statement = statement.select_from(runs.join(scores))
    is_selected = runs.c.job_id.in_(query.job) if query.job else runs.c.job_id > 0
    statement = statement.where(is_selected)
    if query.dataset:
        statement = statement.join(jobs, jobs.c.id == runs.c.job_id)
        statement = statement.where(_filter_jobs_by_dataset(query.dataset))
    if query.seed:
        statement = statement.where(runs.c.seed.in_(query.seed))
    if query.model or query.method:
        statement = statement.join(methods, methods.c.id == scores.c.method_id)
    if query.model:
        statement = statement.where(methods.c.model.in_(query.model))
    if query.method:
        # An unescaped + in a URL is decoded as a space.
        names = {*query.method, *("+".join(name.rsplit(" ", 1)) for name in query.method)}
        statement = statement.where(methods.c.label.in_(names) | methods.c.norm.in_(names))
    return statement


def load_layout(connection: Connection, job_id: int, digest: str) -> Layout:
    query = select(layouts.c.cells).where(layouts.c.job_id == job_id, layouts.c.digest == digest)
    return read_layout(connection.execute(query).scalar_one())


def load_method_columns(connection: Connection, job_id: int) -> dict[int, dict[str, Any]]:
    """Return the result columns that depend only on the method, by method id."""
    missing_seeds = defaultdict(list)
    is_unscored = (runs.c.job_id == job_id) & (runs.c.status != "succeeded")
    for variant, seed in connection.execute(
        select(*runs.c["variant", "seed"]).where(is_unscored).order_by(runs.c.seed)
    ):
        missing_seeds[variant].append(seed)
    query = select(
        *methods.c["id", "variant"],
        methods.c.label.label("method"),
        *methods.c["model", "norm", "adapt", "options", "sweep", "kept_layers", "trained"],
        *methods.c["learning_rate", "tuning", "stream"],
    )
    rows = connection.execute(query.where(methods.c.job_id == job_id))
    return {row.id: row._asdict() | {"missing_seeds": missing_seeds[row.variant]} for row in rows}


def has_cell_details(connection: Connection, job_id: int) -> bool:
    query = select(runs.c.id).join(cell_details, cell_details.c.run_id == runs.c.id)
    return connection.scalar(query.where(runs.c.job_id == job_id).limit(1)) is not None


def load_cell_details(
    connection: Connection, run_id: int, method_id: int
) -> dict[int, tuple[CalibrationBins | None, bytes | None]]:
    """Return calibration bins and per-sample correctness, by position in the layout."""
    rows = connection.execute(
        select(*cell_details.c["position", "bins", "correct"]).where(
            cell_details.c.run_id == run_id, cell_details.c.method_id == method_id
        )
    )
    return {position: (unpack_bins(bins), correct) for position, bins, correct in rows}


def has_mixed_provenance(connection: Connection, job_ids: Sequence[int]) -> bool:
    """Return whether the succeeded runs of any one variant differ in provenance."""
    query = (
        select(runs.c.variant)
        .where(runs.c.job_id.in_(job_ids), runs.c.status == "succeeded")
        .group_by(runs.c.variant)
        .having(func.count(runs.c.provenance.distinct()) > 1)
    )
    return connection.scalar(query.limit(1)) is not None
