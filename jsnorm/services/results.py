"""Filter, count, page and export results, with only a few runs in memory at a time."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from sqlalchemy import Connection

from jsnorm.analysis.pooling import pool_methods
from jsnorm.core.errors import InvalidInputError, create_unknown_name_error
from jsnorm.core.registries.corruptions import get_corruption_groups, list_corruption_names
from jsnorm.core.registries.metrics import get_metric
from jsnorm.core.registries.tasks import find_task
from jsnorm.reporting import parquet
from jsnorm.reporting.export import ResultBlock, build_results, generate_csv
from jsnorm.schemas.cells import Layout
from jsnorm.schemas.queries import ResultsQuery
from jsnorm.schemas.records import CLEAN
from jsnorm.schemas.results import ResultPage
from jsnorm.services.comparisons import load_comparable_jobs
from jsnorm.statistics.outcomes import to_nullable_list
from jsnorm.storage import result_rows
from jsnorm.storage.class_columns import list_class_columns, load_packed_metrics
from jsnorm.storage.database import Database
from jsnorm.storage.jobs import load_job_rows
from jsnorm.storage.results import unpack_scores
from jsnorm.storage.run_setups import iterate_method_plans, load_run_costs

DEFAULT_PAGE_SIZE = 1000
MAX_PAGE_SIZE = 10_000


def load_result_page(database: Database, query: ResultsQuery) -> ResultPage:
    if (limit := query.limit or DEFAULT_PAGE_SIZE) > MAX_PAGE_SIZE:
        raise InvalidInputError(
            f"limit: {limit:,} exceeds the maximum page size {MAX_PAGE_SIZE:,}; CSV has no limit"
        )
    with database.read() as connection:
        reader = ResultReader(connection, query)
        results = build_results(reader.iterate_blocks(limit))
        total = reader.count_results()
    return ResultPage(results=results, total=total, limit=limit, offset=query.offset)


def export_csv(database: Database, query: ResultsQuery) -> Generator[str]:
    """Yield the file in chunks, from one snapshot: a concurrent delete does not truncate it."""
    with database.read() as connection:
        yield from generate_result_csv(connection, query)


def generate_result_csv(connection: Connection, query: ResultsQuery) -> Generator[str]:
    reader = ResultReader(connection, query)
    with closing(reader.iterate_blocks(query.limit)) as blocks:
        yield from generate_csv(blocks, reader.metric_names + reader.class_columns)


def export_parquet(database: Database, query: ResultsQuery) -> Generator[bytes]:
    """Like `export_csv`, with each run's hyperparameters and cost."""
    with database.read() as connection:
        reader = ResultReader(connection, query)
        hyperparameters, checkpoint_names = {}, {}
        for method_id, plan in iterate_method_plans(connection, query):
            hyperparameters[method_id] = parquet.list_hyperparameters(plan)
            checkpoint_names[method_id] = parquet.map_seeds_to_checkpoints(plan)
        get_costs = lru_cache(4)(partial(load_run_costs, connection))

        def add_columns(block: ResultBlock) -> ResultBlock:
            columns = dict(block.shared_columns)
            cost = get_costs(columns["job"]).get(columns["run"], {})
            seconds = (cost.get("seconds_per_sample") or {}).get(columns["adapt"])
            method_id = columns["id"]
            columns |= hyperparameters[method_id] | cost
            if name := checkpoint_names[method_id].get(columns["seed"]):
                columns["checkpoint"] = name
            cell_seconds = [
                seconds and cell.images and seconds * cell.images for cell in block.cells
            ]
            scores = {**block.scores, "evaluate_seconds": cell_seconds}
            return replace(block, shared_columns=columns, scores=scores)

        types = parquet.infer_column_types(hyperparameters.values()) | parquet.COST_TYPES
        metric_names = reader.metric_names + reader.class_columns
        with closing(reader.iterate_blocks(query.limit)) as blocks:
            yield from parquet.generate_parquet(map(add_columns, blocks), metric_names, types)


class ResultReader:
    """The results that match one query."""

    def __init__(self, connection: Connection, query: ResultsQuery) -> None:
        load_job_rows(connection, query.job)  # Raises if a job is missing.
        self._connection, self._query = connection, query
        groups = get_corruption_groups()
        self._corruptions = {*(name, *groups.get(name, ())) for name in query.corruption}
        self._get_layout = lru_cache(256)(self._load_layout)
        self._get_job = lru_cache(4)(self._load_job)
        self._check_corruptions()
        self.metric_names = list(dict.fromkeys(self._iterate_metric_names()))
        tasks = filter(None, map(find_task, result_rows.list_task_names(connection, query)))
        self.class_columns = [
            *list_class_columns(connection, query, name)
            for name in sorted({task.class_metric for task in tasks if task.class_metric})
        ]
        """The scores of single classes, such as `iou_3`."""

    def count_results(self) -> int:
        counts = result_rows.count_scores_by_layout(self._connection, self._query)
        return sum(len(self._get_layout(*key)[1]) * count for key, count in counts.items())

    def iterate_blocks(self, limit: int | None) -> Generator[ResultBlock]:
        """Yield up to `limit` results from the query's offset, ordered by run, method and cell."""
        offset = self._query.offset
        pooling = _load_pooling(self._connection, self._query.job)
        stream = result_rows.stream_score_rows(self._connection, self._query, self.metric_names)
        with closing(stream) as rows:
            for job_id, seed, first_job_id, run_id, method_id, digest, *packed_metrics in rows:
                layout, matches = self._get_layout(job_id, digest)
                positions, offset = matches[offset:][:limit], max(0, offset - len(matches))
                if not positions:
                    continue
                history = pooling.get((run_id, method_id)) or {
                    "first_job": first_job_id or job_id,
                    "pooled_as": None,
                }
                with_details, method_columns = self._get_job(job_id)
                details = {}
                if with_details:
                    details = result_rows.load_cell_details(self._connection, run_id, method_id)
                run_columns = {"job": job_id, "run": run_id, "seed": seed}
                packed_by_name = dict(zip(self.metric_names, packed_metrics, strict=True))
                if self.class_columns:
                    stored = load_packed_metrics(self._connection, run_id, method_id)
                    packed_by_name |= {name: stored.get(name) for name in self.class_columns}
                yield ResultBlock(
                    shared_columns=method_columns[method_id] | history | run_columns,
                    cells=[layout[position] for position in positions],
                    scores={
                        name: to_nullable_list(unpack_scores(packed)[positions])
                        for name, packed in packed_by_name.items()
                        if packed
                    },
                    details=[details.get(position, (None, None)) for position in positions],
                )
                limit = limit and limit - len(positions)
                if limit == 0:
                    return

    def _check_corruptions(self) -> None:
        """Reject a name that is neither registered nor in the matching results."""
        names = [CLEAN, *list_corruption_names(), *get_corruption_groups()]
        if self._corruptions.issubset(names):
            return
        for key in result_rows.count_scores_by_layout(self._connection, self._query):
            names += [cell.corruption for cell in self._get_layout(*key)[0]]
        if unknown_names := self._corruptions.difference(names):
            raise create_unknown_name_error("corruption", min(unknown_names), names)

    def _iterate_metric_names(self) -> Iterator[str]:
        for task_name in result_rows.list_task_names(self._connection, self._query):
            if task := find_task(task_name):
                yield from (name for name in task.metrics if get_metric(name).is_stored)
            else:  # Its extension is no longer installed.
                yield from result_rows.list_metric_names(self._connection, task_name)

    def _load_layout(self, job_id: int, digest: str) -> tuple[Layout, list[int]]:
        """Return the cells, and the positions of those that match the filters."""
        layout = result_rows.load_layout(self._connection, job_id, digest)
        return layout, [
            position
            for position, cell in enumerate(layout)
            if (not self._corruptions or cell.corruption in self._corruptions)
            and (not self._query.dataset or cell.dataset in self._query.dataset)
            and (not self._query.severity or cell.severity in self._query.severity)
        ]

    def _load_job(self, job_id: int) -> tuple[bool, dict[int, dict[str, Any]]]:
        """Return whether to add details, and each method's columns."""
        # Checkpoints cannot be tested without their per-sample correctness.
        needs_details = (
            self._query.details or load_job_rows(self._connection, [job_id])[0].kind != "train"
        )
        return (
            needs_details and result_rows.has_cell_details(self._connection, job_id),
            result_rows.load_method_columns(self._connection, job_id),
        )


def _load_pooling(
    connection: Connection, job_ids: Sequence[int]
) -> dict[tuple[int, int], dict[str, Any]]:
    """Return the columns `pooled_as` and `first_job` by run id and method id.

    The result is empty if comparing `job_ids` would neither merge nor split a stored method.
    """
    job_ids = list(dict.fromkeys(job_ids))
    if len(job_ids) < 2 and not result_rows.has_mixed_provenance(connection, job_ids):
        return {}
    try:
        study = load_comparable_jobs(connection, job_ids)
    except InvalidInputError:  # They are not comparable, for example on different datasets.
        return {}
    origins = {
        (run.id, run.method_id): (
            method.label,
            (run.first_job_id or 0, 0)
            if stored.variant_key
            else (stored.job_id, run.first_job_id or 0),
        )
        for method in pool_methods(study)
        for stored in method.parts
        for run in stored.runs
    }
    order = sorted({origin for _, origin in origins.values()})
    # An imported export has job ids of its own. Ranks preserve the order of both.
    is_nested = any(inner_id for _, inner_id in order)
    numbers = {origin: rank if is_nested else origin[0] for rank, origin in enumerate(order, 1)}
    return {
        key: {"first_job": numbers[origin], "pooled_as": label}
        for key, (label, origin) in origins.items()
    }
