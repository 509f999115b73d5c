"""The queries behind the per-class columns of an export, such as `iou_3`."""

from sqlalchemy import Connection, select

from jsnorm.schemas.queries import ResultsQuery
from jsnorm.storage.tables import jobs, metric_values, runs


def list_class_columns(connection: Connection, query: ResultsQuery, metric_name: str) -> list[str]:
    """Return the stored `METRIC_LABEL` of the jobs and datasets of `query`, ordered by label."""
    statement = (
        select(metric_values.c.metric)
        .select_from(metric_values.join(runs, runs.c.id == metric_values.c.run_id).join(jobs))
        .where(metric_values.c.metric.startswith(f"{metric_name}_", autoescape=True))
        .where(jobs.c.id.in_(query.job) if query.job else jobs.c.id > 0)
    )
    if query.dataset:
        statement = statement.where(jobs.c.dataset.in_(query.dataset))
    return sorted(connection.scalars(statement.distinct()), key=lambda name: (len(name), name))


def load_packed_metrics(connection: Connection, run_id: int, method_id: int) -> dict[str, bytes]:
    """Return all of a run's metrics by name. A join for each class would exceed SQLite's limit."""
    query = select(*metric_values.c["metric", "packed"]).where(
        metric_values.c.run_id == run_id, metric_values.c.method_id == method_id
    )
    return {row.metric: row.packed for row in connection.execute(query)}
