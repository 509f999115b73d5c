"""Read the scores of one run."""

from sqlalchemy import Connection, select

from jsnorm.schemas.cells import Cell
from jsnorm.storage.results import read_layout, unpack_scores
from jsnorm.storage.tables import build_metric_join, layouts, methods, metric_values, scores


def load_run_scores(
    connection: Connection, run_id: int, metric_name: str
) -> dict[str, dict[Cell, float]]:
    """Return one stored metric by method label and cell. An unknown score is NaN."""
    layout_join = (layouts.c.job_id == methods.c.job_id) & (layouts.c.digest == scores.c.layout)
    source = scores.join(metric_values, build_metric_join(metric_name)).join(methods)
    query = select(methods.c.label, layouts.c.cells, metric_values.c.packed)
    query = query.select_from(source.join(layouts, layout_join)).where(scores.c.run_id == run_id)
    return {
        label: dict(zip(read_layout(cells), unpack_scores(packed).tolist(), strict=True))
        for label, cells, packed in connection.execute(query.order_by(methods.c.id))
    }
