"""Write runs' results in packed form, and find them by cache key for reuse."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched, zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sqlalchemy import Connection, func, select

from jsnorm.schemas.cells import Cell, Layout
from jsnorm.schemas.records import CalibrationBins, CellResult, StreamTrace
from jsnorm.storage.database import insert_if_missing
from jsnorm.storage.tables import (
    RUN_METHOD_JOIN,
    cell_details,
    layouts,
    methods,
    metric_values,
    runs,
    scores,
)

_KEYS_PER_QUERY = 2000


def pack_scores(values: ArrayLike) -> bytes | None:
    """Encode `values` as little-endian float64. Return None if all are NaN or None."""
    array = np.asarray(values, "<f8")
    return None if np.isnan(array).all() else array.tobytes()


def unpack_scores(packed: bytes) -> NDArray[np.float64]:
    return np.frombuffer(packed, "<f8")


def compute_layout_digest(layout: Layout) -> str:
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:24]


def read_layout(stored: Iterable[Sequence[object]]) -> Layout:
    return tuple(map(Cell._make, stored))


def pack_bins(bins: CalibrationBins | None) -> bytes | None:
    return pack_scores([*bins.counts, *bins.confidence, *bins.accuracy]) if bins else None


def unpack_bins(packed: bytes | None) -> CalibrationBins | None:
    if packed is None:
        return None
    counts, confidence, accuracy = unpack_scores(packed).reshape(3, -1).tolist()
    return CalibrationBins(counts=counts, confidence=confidence, accuracy=accuracy)


def sum_bins(packed_bins: Sequence[bytes], is_clean: Sequence[bool]) -> NDArray[np.float64]:
    """Sum cells' calibration bins into an array of shape (2, 3, bin_count).

    Axis 0 is clean, corrupted. Axis 1 is sample count, summed confidence, correct count.
    """
    sums = np.nan_to_num(unpack_scores(b"".join(packed_bins)).reshape(len(packed_bins), 3, -1))
    sums[:, 1:] *= sums[:, :1]
    clean_mask = np.asarray(is_clean)
    return np.stack([sums[clean_mask].sum(0), sums[~clean_mask].sum(0)])


class ScoreWriter:
    """Buffers one job's scores for a bulk insert."""

    def __init__(self, job_id: int) -> None:
        self._job_id = job_id
        self._layout_digests: dict[Layout, str] = {}
        self._score_rows: list[dict[str, Any]] = []
        self._metric_rows: list[dict[str, Any]] = []
        self._detail_rows: list[dict[str, Any]] = []

    def add_scores(
        self,
        run_id: int,
        method_id: int,
        layout: Layout,
        metrics: Mapping[str, ArrayLike],
        details: Sequence[tuple[str | None, bytes | None, bytes | None]] = (),
        traces: Sequence[StreamTrace | None] = (),
    ) -> None:
        """`details` has each cell's cache key, packed bins and per-sample correctness."""
        digest = self._layout_digests.get(layout) or self._layout_digests.setdefault(
            layout, compute_layout_digest(layout)
        )
        ids = {"run_id": run_id, "method_id": method_id}
        packed_bins = [bins for _, bins, _ in details if bins]
        reliability = None
        if len(packed_bins) == len(layout) and len(set(map(len, packed_bins))) == 1:
            reliability = pack_scores(sum_bins(packed_bins, [cell.is_clean for cell in layout]))
        self._score_rows.append(ids | {"layout": digest, "reliability": reliability})
        self._metric_rows += [
            ids | {"metric": name, "packed": packed}
            for name, values in metrics.items()
            if (packed := pack_scores(values))
        ]
        self._detail_rows += [
            ids
            | {"position": position, "key": key, "bins": bins, "correct": correct}
            | {"trace": trace and trace.model_dump(exclude_defaults=True)}
            for position, ((key, bins, correct), trace) in enumerate(zip_longest(details, traces))
            if key or bins or correct
        ]

    def write_scores(self, connection: Connection) -> None:
        layout_rows = [
            {"job_id": self._job_id, "digest": digest, "cells": layout}
            for layout, digest in self._layout_digests.items()
        ]
        for statement, rows in (
            (insert_if_missing(connection, layouts), layout_rows),
            (scores.insert(), self._score_rows),
            (metric_values.insert(), self._metric_rows),
            (cell_details.insert(), self._detail_rows),
        ):
            if rows:
                connection.execute(statement, rows)


def save_results(connection: Connection, run_id: int, cells: Sequence[CellResult]) -> None:
    """Store all of a run's results. A second call with this `run_id` raises `IntegrityError`."""
    query = select(*methods.c["job_id", "adapt", "id"]).join(runs, RUN_METHOD_JOIN)
    method_rows = connection.execute(query.where(runs.c.id == run_id)).all()
    method_ids = {method.adapt: method.id for method in method_rows}
    results_by_adapter = defaultdict(list)
    for cell in cells:
        results_by_adapter[cell.adapt].append(cell)
    writer = ScoreWriter(method_rows[0].job_id)
    for adapter_name, results in results_by_adapter.items():
        metric_names = dict.fromkeys(name for result in results for name in result.metrics)
        writer.add_scores(
            run_id,
            method_ids[adapter_name],
            tuple(map(Cell.from_result, results)),
            {
                name: [result.metrics.get(name, math.nan) for result in results]
                for name in metric_names
            },
            [(result.key, pack_bins(result.bins), result.correct) for result in results],
            [result.trace for result in results],
        )
    writer.write_scores(connection)


def find_results(connection: Connection, keys: Iterable[str]) -> dict[str, CellResult]:
    """Return the stored result of each cache key that has one."""
    results: dict[str, CellResult] = {}
    for key_batch in batched(keys, _KEYS_PER_QUERY, strict=False):
        results |= _find_result_batch(connection, key_batch)
    return results


def _find_result_batch(connection: Connection, keys: Sequence[str]) -> dict[str, CellResult]:
    # Every run that reuses a result stores a copy. Only the first is read.
    rank = func.row_number().over(partition_by=cell_details.c.key, order_by=cell_details.c.run_id)
    copies = select(cell_details, rank.label("rank")).where(cell_details.c.key.in_(keys)).subquery()
    grouped_details = defaultdict(list)
    for detail in connection.execute(select(copies).where(copies.c.rank == 1)):
        grouped_details[detail.run_id, detail.method_id].append(detail)
    layout_join = (layouts.c.job_id == methods.c.job_id) & (layouts.c.digest == scores.c.layout)
    query = select(methods.c.adapt, layouts.c.cells, *metric_values.c["metric", "packed"])
    query = query.select_from(scores.join(metric_values).join(methods).join(layouts, layout_join))
    results = {}
    for (run_id, method_id), details in grouped_details.items():
        rows = connection.execute(
            query.where(scores.c.run_id == run_id, scores.c.method_id == method_id)
        ).all()
        if not rows:  # The job was deleted concurrently.
            continue
        layout = read_layout(rows[0].cells)
        arrays = {row.metric: unpack_scores(row.packed) for row in rows}
        for detail in details:
            cell = layout[detail.position]
            values = {name: float(array[detail.position]) for name, array in arrays.items()}
            results[detail.key] = CellResult(
                adapt=rows[0].adapt,
                corruption=cell.corruption,
                severity=cell.severity,
                data=cell.data,
                first_image=cell.first_image,
                images=cell.images,
                bins=unpack_bins(detail.bins),
                correct=detail.correct,
                trace=detail.trace,
                key=detail.key,
                metrics={name: value for name, value in values.items() if not math.isnan(value)},
            )
    return results


def load_trace_scores(
    connection: Connection, ids: Sequence[tuple[int, int]]
) -> dict[tuple[int, int], list[float | None]]:
    """Take the run ids and method ids of one method. Return scores by run id and position."""
    query = select(*cell_details.c["run_id", "position", "trace"]).where(
        cell_details.c.run_id.in_({run_id for run_id, _ in ids}),
        cell_details.c.method_id.in_({method_id for _, method_id in ids}),
        cell_details.c.trace.is_not(None),
    )
    return {(row.run_id, row.position): row.trace["scores"] for row in connection.execute(query)}
