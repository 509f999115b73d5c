"""Read the scores that a task stores for each class."""

from collections import defaultdict
from statistics import fmean

import numpy as np
from sqlalchemy import Connection, select

from jsnorm.storage.result_rows import load_layout
from jsnorm.storage.results import unpack_scores
from jsnorm.storage.tables import jobs, methods, metric_values, scores

type ClassScores = dict[str, dict[int, float]]
"""By method, then by label."""


def load_class_scores(
    connection: Connection, job_id: int, metric_name: str
) -> tuple[ClassScores, ClassScores]:
    """Return the means over seeds and cells, clean then corrupted, where a score is defined."""
    prefix = f"{metric_name}_"
    query = (
        select(methods.c.label, scores.c.layout, *metric_values.c["metric", "packed"])
        .select_from(methods.join(scores).join(metric_values))
        .where(
            methods.c.job_id == job_id, metric_values.c.metric.startswith(prefix, autoescape=True)
        )
        .order_by(methods.c.id)
    )
    rows = connection.execute(query).all()
    layouts = {digest: load_layout(connection, job_id, digest) for digest in {r[1] for r in rows}}
    dataset = connection.scalar(select(jobs.c.dataset).where(jobs.c.id == job_id))
    values: dict[tuple[bool, str, int], list[float]] = defaultdict(list)
    for method, digest, metric, packed in rows:
        for cell, value in zip(layouts[digest], unpack_scores(packed), strict=True):
            if cell.dataset == dataset and not np.isnan(value):
                values[cell.is_clean, method, int(metric.removeprefix(prefix))].append(value)
    clean: ClassScores = {}
    corrupted: ClassScores = {}
    for (is_clean, method, label), class_values in values.items():
        (clean if is_clean else corrupted).setdefault(method, {})[label] = fmean(class_values)
    return clean, corrupted
