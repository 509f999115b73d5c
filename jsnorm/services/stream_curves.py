"""Average the stored traces of a comparison's methods over their seeds."""

from collections.abc import Sequence

import numpy as np
from sqlalchemy import Connection

from jsnorm.analysis.pooling import PooledMethod
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.schemas.cells import format_cell_name
from jsnorm.schemas.streams import Stream, StreamCurve, StreamCurves
from jsnorm.statistics.outcomes import to_nullable_list
from jsnorm.storage.results import load_trace_scores

MAX_TRACES = 10_000
"""Each is a row of the database. Beyond this number, the curves use fewer seeds."""


def load_stream_curves(
    connection: Connection, matrix: ScoreMatrix, methods: Sequence[PooledMethod]
) -> StreamCurves | None:
    """`matrix` must have the primary metric. Return None if no method has a trace."""
    methods = [method for method in methods if method.samples]
    adapted = [method for method in methods if method.first.stream and method.first.variant_key]
    if not adapted or not matrix.selected_count:
        return None
    # A run stores its cells in the order in which it scored them.
    leading = min(adapted, key=lambda method: (method.first.stream or {})["reset"] != "never")
    leading_runs = next(iter(leading.samples.values()))
    columns = sorted(
        range(matrix.selected_count),
        key=lambda column: matrix.locate_cell(leading_runs, matrix.cells[column])[1],
    )
    cells = [matrix.cells[column] for column in columns]
    seed_count = max(1, MAX_TRACES // (len(adapted) * len(cells)))
    curves, has_trace = [], False
    for method in methods:
        samples = list(method.samples.values())
        means = matrix.values[matrix.rows[method]].mean(0)[columns]
        scores = [[mean] for mean in to_nullable_list(means)]
        if method in adapted:
            samples = samples[:seed_count]
            stored = load_trace_scores(
                connection, [(r.id, r.method_id) for s in samples for r in s]
            )
            for index, cell in enumerate(cells):
                locations = (matrix.locate_cell(runs, cell) for runs in samples)
                traces = [stored.get((run.id, position)) for run, position in locations]
                if all(traces):  # A reused result may be older than traces.
                    scores[index] = to_nullable_list(np.array(traces, float).mean(0))
                    has_trace = True
        stream = Stream(**method.first.stream) if method.first.stream else None
        curves.append(
            StreamCurve(method=method.label, stream=stream, seeds=len(samples), scores=scores)
        )
    names = [format_cell_name(cell.corruption, cell.severity) for cell in cells]
    return StreamCurves(cells=names, methods=curves) if has_trace else None
