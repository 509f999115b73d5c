"""Comparisons and leaderboards of stored jobs.

The statistics are imported on first use, since SciPy takes a third of the API's startup time.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection

from jsnorm.analysis.pooling import PooledMethod
from jsnorm.analysis.score_matrix import ScoreMatrix
from jsnorm.analysis.study import RunScores, Study
from jsnorm.core.errors import InvalidInputError, NotFoundError, create_unknown_name_error
from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.core.wording import format_list
from jsnorm.data.store import DataStore
from jsnorm.schemas.comparisons import Comparison, Leaderboard, Reliability, resolve_metric
from jsnorm.schemas.queries import CompareQuery, LeaderboardQuery
from jsnorm.statistics.outcomes import Floats
from jsnorm.storage import studies
from jsnorm.storage.jobs import list_dataset_tasks, load_job_rows
from jsnorm.storage.results import sum_bins
lazy from jsnorm.analysis.evidence import pool_reliability
lazy from jsnorm.reporting.comparison import MethodSelector, build_comparison
lazy from jsnorm.reporting.further_results import build_further_results, select_test_set
lazy from jsnorm.reporting.leaderboard import build_leaderboard_groups
lazy from jsnorm.services.stream_curves import load_stream_curves

MAX_METHODS = 10_000
# A reliability diagram of a subset of cells reads one row for each cell, so it uses fewer seeds.
_MAX_RUNS_READ_BY_CELL = 100


def compare_jobs(
    connection: Connection,
    query: CompareQuery,
    evidence: bool = False,
    draw: MethodSelector | None = None,
) -> Comparison:
    """Compare the methods of `query.job`.

    `evidence` adds the chart data of all methods, or of those that `draw` selects. The correction
    for multiple tests always covers all methods.
    """
    study = load_comparable_jobs(connection, query.job, query.metric)
    comparison, matrix = build_comparison(select_test_set(study, query), query, evidence, draw)
    comparison.test_sets = study.list_test_sets()
    if query.dataset in (None, study.dataset):
        comparison.further_results = build_further_results(study, query)
    if comparison.evidence:
        labels = comparison.evidence.grid.means
        plotted = [method for method in matrix.methods if method.label in labels]
        comparison.evidence.reliability = _load_reliability(connection, study, matrix, plotted)
        if comparison.metric.stored_metric == resolve_metric(study.task, None).name:
            comparison.evidence.streams = load_stream_curves(connection, matrix, plotted)
    return comparison


def load_comparable_jobs(
    connection: Connection, job_ids: Sequence[int], metric_name: str | None = None
) -> Study:
    """Load what a comparison on `metric_name` needs. Raise `InvalidInputError` if there is none."""
    if not job_ids:
        raise InvalidInputError("job: specify at least one job to compare")
    job_rows = load_job_rows(connection, job_ids)
    for column in ("dataset", "task"):
        if len(names := sorted({getattr(row, column) for row in job_rows})) > 1:
            raise InvalidInputError(f"these jobs have different {column}s: {format_list(names)}")
    dataset, task = job_rows[0].dataset, job_rows[0].task
    metric = resolve_metric(task, metric_name)
    study = studies.load_study(connection, dataset, task, metric.stored_metric, job_ids)
    if len(study.methods) > MAX_METHODS:
        raise InvalidInputError(
            f"a comparison spans at most {MAX_METHODS:,} methods, not {len(study.methods):,}; "
            "specify fewer jobs"
        )
    if metric.is_normalized:
        study.manifest = DataStore().get_manifest(dataset)
    if metric.is_mean_correctness:
        # Per-sample tests apply to checkpoints only: they ignore the variance between trainings.
        checkpoint_runs = [
            min(m.runs, key=lambda run: run.seed)
            for m in study.methods
            if not m.trained and len({run.values for run in m.runs}) == 1
        ]
        studies.load_correctness(connection, checkpoint_runs)
    return study


def build_leaderboard(connection: Connection, query: LeaderboardQuery) -> Leaderboard:
    dataset_tasks = list_dataset_tasks(connection)
    if (dataset := query.dataset or next(iter(dataset_tasks), None)) is None:
        metric = resolve_metric(DEFAULT_TASK, query.metric, allow_normalized=False)
        return Leaderboard(dataset=None, datasets=[], metric=metric, groups=[])
    if dataset not in dataset_tasks:
        error = create_unknown_name_error("dataset", dataset, dataset_tasks)
        raise NotFoundError(f"no job uses this dataset: {error}", error.problems)
    task = dataset_tasks[dataset]
    metric = resolve_metric(task, query.metric, allow_normalized=False)
    study = studies.load_study(connection, dataset, task, metric.stored_metric)
    groups = build_leaderboard_groups(study, metric, query.limit)
    return Leaderboard(
        dataset=dataset, datasets=sorted(dataset_tasks), task=task, metric=metric, groups=groups
    )


def _load_reliability(
    connection: Connection, study: Study, matrix: ScoreMatrix, methods: list[PooledMethod]
) -> list[Reliability]:
    method_ids = {runs[0].method_id for method in methods for runs in method.samples.values()}
    if not (summed_bins := studies.load_summed_bins(connection, method_ids)):
        return []
    selected_cells = set(matrix.cells)
    fully_selected_layouts = {
        digest
        for digest, layout in matrix.positions.items()
        if layout.keys() == selected_cells and len(layout) == len(study.layouts[digest])
    }
    sums: dict[str, list[bytes]] = defaultdict(list)
    partial_samples: list[tuple[str, list[RunScores]]] = []
    for method in methods:
        samples = [s for s in method.samples.values() if (s[0].id, s[0].method_id) in summed_bins]
        if all(sample[0].layout in fully_selected_layouts for sample in samples):
            sums[method.label] = [summed_bins[runs[0].id, runs[0].method_id] for runs in samples]
        else:
            seed_count = max(1, _MAX_RUNS_READ_BY_CELL // len(methods))
            partial_samples += [(method.label, sample) for sample in samples[:seed_count]]
    for label, total in _sum_selected_cells(connection, matrix, partial_samples):
        sums[label].append(total.tobytes())
    return [*pool_reliability(method.label, sums[method.label]) for method in methods]


def _sum_selected_cells(
    connection: Connection, matrix: ScoreMatrix, samples: list[tuple[str, list[RunScores]]]
) -> list[tuple[str, Floats]]:
    if not samples:
        return []
    locations = [[matrix.locate_cell(runs, cell) for cell in matrix.cells] for _, runs in samples]
    stored = studies.load_cell_bins(
        connection,
        {run.id for _, runs in samples for run in runs},
        {position for row in locations for _, position in row},
    )
    is_clean = [cell.is_clean for cell in matrix.cells]
    sums = []
    for (label, _), row in zip(samples, locations, strict=True):
        bins = [stored.get((run.id, run.method_id, position)) or b"" for run, position in row]
        if all(bins) and len(set(map(len, bins))) == 1:
            sums.append((label, sum_bins(bins, is_clean)))
    return sums
