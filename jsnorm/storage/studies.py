"""Load jobs' scores for analysis, in a number of queries that is independent of the run count."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache

from sqlalchemy import ColumnElement, Connection, func, null, select, tuple_

from jsnorm.analysis.study import RunScores, StoredMethod, Study
from jsnorm.runs.identity import omit_test_data
from jsnorm.schemas.cells import Layout
from jsnorm.schemas.comparisons import ComparedJob
from jsnorm.storage.results import read_layout
from jsnorm.storage.tables import (
    IS_VISIBLE_JOB,
    build_metric_join,
    cell_details,
    jobs,
    layouts,
    methods,
    metric_values,
    runs,
    scores,
)


def load_study(
    connection: Connection,
    dataset: str,
    task: str,
    metric_name: str,
    job_ids: Sequence[int] | None = None,
) -> Study:
    """Load one stored metric of `job_ids`, in that order, or of all jobs on `dataset`."""
    is_on_dataset = (jobs.c.dataset == dataset) & (jobs.c.task == task) & IS_VISIBLE_JOB
    job_filter = is_on_dataset if job_ids is None else jobs.c.id.in_(job_ids)
    job_rows = connection.execute(
        select(*jobs.c["id", "name", "kind", "confirms"]).where(job_filter)
    ).all()
    selected_ids = select(jobs.c.id).where(job_filter)
    methods_by_id = {}
    variant_method_ids = defaultdict(list)
    for method_id, variant, *fields in connection.execute(
        select(
            *methods.c["id", "variant", "job_id", "label", "norm", "adapt", "model"],
            *methods.c["options", "sweep", "kept_layers", "variant_key", "trained", "warnings"],
            *methods.c["learning_rate", "cost_samples", "tuning", "stream"],
            methods.c.plan if len(job_rows) > 1 else null(),
        )
        .where(methods.c.job_id.in_(selected_ids))
        .order_by(methods.c.id)
    ):
        methods_by_id[method_id] = method = StoredMethod(*fields)
        variant_method_ids[method.job_id, variant].append(method_id)
    run_rows = connection.execute(
        select(
            *runs.c["job_id", "variant", "provenance"],
            scores.c.method_id,
            *runs.c["id", "seed", "status", "error", "first_job_id"],
            scores.c.layout,
            metric_values.c.packed,
        )
        .select_from(
            runs.outerjoin(scores).outerjoin(metric_values, build_metric_join(metric_name))
        )
        .where(runs.c.job_id.in_(selected_ids))
    ).all()
    parse_provenance = cache(lambda text: omit_test_data(json.loads(text)))
    unfinished_job_ids = set()
    for row in run_rows:
        job_id, variant, provenance_json, scored_method_id, run_id, seed, status = row[:7]
        error, first_job_id, layout, values = row[7:]
        if status not in ("succeeded", "failed"):
            unfinished_job_ids.add(job_id)
        provenance = parse_provenance(provenance_json) if provenance_json and layout else None
        # A run without scores is missing from every method of its variant.
        for method_id in [scored_method_id] if layout else variant_method_ids[job_id, variant]:
            run = RunScores(run_id, method_id, seed, status, error, first_job_id, layout, values)
            run.provenance = provenance
            methods_by_id[method_id].runs.append(run)
    study = Study(
        dataset=dataset,
        task=task,
        jobs=[
            ComparedJob(**row._mapping, finished=row.id not in unfinished_job_ids)
            for row in job_rows
        ],
        methods=list(methods_by_id.values()),
        layouts=_load_layouts(connection, job_filter),
    )
    if job_ids is not None:
        study.jobs.sort(key=lambda job: job_ids.index(job.id))
        study.methods.sort(key=lambda method: job_ids.index(method.job_id))
    return study


def _load_layouts(connection: Connection, job_filter: ColumnElement[bool]) -> dict[str, Layout]:
    # Each job stores its own copy of a layout. Only the first is read.
    first_copies = (
        select(func.min(layouts.c.job_id), layouts.c.digest)
        .where(layouts.c.job_id.in_(select(jobs.c.id).where(job_filter)))
        .group_by(layouts.c.digest)
        .correlate(None)
    )
    rows = connection.execute(
        select(layouts.c.digest, layouts.c.cells).where(
            tuple_(layouts.c.job_id, layouts.c.digest).in_(first_copies)
        )
    )
    return {row.digest: read_layout(row.cells) for row in rows}


def load_correctness(connection: Connection, run_scores: Collection[RunScores]) -> None:
    """Set `correct` on each of `run_scores` that has stored per-sample correctness."""
    if not (runs_by_id := {(run.id, run.method_id): run for run in run_scores}):
        return
    rows = connection.execute(
        select(*cell_details.c["run_id", "method_id", "position", "correct"]).where(
            cell_details.c.run_id.in_({run.id for run in run_scores}),
            cell_details.c.correct.is_not(None),
        )
    )
    for run_id, method_id, position, correct in rows:
        run = runs_by_id[run_id, method_id]
        run.correct = run.correct or {}
        run.correct[position] = correct


def load_summed_bins(
    connection: Connection, method_ids: Collection[int]
) -> dict[tuple[int, int], bytes]:
    """Return the packed output of `sum_bins`, by run id and method id."""
    query = select(*scores.c["run_id", "method_id", "reliability"]).where(
        scores.c.method_id.in_(method_ids), scores.c.reliability.is_not(None)
    )
    rows = connection.execute(query).all()
    return {(run_id, method_id): packed for run_id, method_id, packed in rows}


def load_cell_bins(
    connection: Connection, run_ids: Collection[int], positions: Collection[int]
) -> dict[tuple[int, int, int], bytes | None]:
    """Return packed calibration bins, by run id, method id and position in the layout."""
    query = select(*cell_details.c["run_id", "method_id", "position", "bins"]).where(
        cell_details.c.run_id.in_(run_ids), cell_details.c.position.in_(positions)
    )
    rows = connection.execute(query)
    return {(run_id, method_id, position): bins for run_id, method_id, position, bins in rows}
