"""The queries behind the hyperparameter and cost columns of an export."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, select

from jsnorm.schemas.queries import ResultsQuery
from jsnorm.storage.tables import methods, run_reports, runs


def iterate_method_plans(
    connection: Connection, query: ResultsQuery
) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield the id and plan of each method of the jobs that `query.job` selects."""
    is_selected = methods.c.job_id.in_(query.job) if query.job else methods.c.job_id > 0
    statement = select(*methods.c["id", "plan"]).where(is_selected).order_by(methods.c.id)
    yield from map(tuple, connection.execute(statement))


def load_run_costs(connection: Connection, job_id: int) -> dict[int, dict[str, Any]]:
    """Return by run id the parts of its record that measure cost."""
    record = run_reports.c.record
    query = select(
        runs.c.id,
        record["details"]["parameters"].label("parameters"),
        record["seconds"]["train"].label("train_seconds"),
        record["seconds_per_sample"].label("seconds_per_sample"),
        record["device"].label("device"),
    )
    rows = connection.execute(query.join(run_reports).where(runs.c.job_id == job_id))
    return {row.id: row._asdict() for row in rows}
