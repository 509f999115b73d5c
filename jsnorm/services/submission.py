"""Preview and submit jobs. Only the database is written; the reconciler notifies the broker."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from sqlalchemy import Connection

from jsnorm.core.errors import ConflictError, InvalidInputError, JsnormError, Problem
from jsnorm.core.settings import Settings
from jsnorm.data.catalog import get_dataset_info
from jsnorm.data.store import DataStore
from jsnorm.data.suite import Suite
from jsnorm.runs import identity
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.jobs import JobPreview, JobSummary
from jsnorm.schemas.tuning import list_grid
from jsnorm.schemas.validation import combine_problems
from jsnorm.services.confirmation import resolve_confirmation
from jsnorm.services.jobs import load_job_summary
from jsnorm.services.tuning import build_run_identity
from jsnorm.spec import JobSpec, further_datasets
from jsnorm.spec.adaptation_sweep import get_option_point
from jsnorm.spec.plan import (
    JobPlan,
    RunPlan,
    Variant,
    format_method_label,
    plan_job,
)
from jsnorm.spec.tuning import INITIAL_GRID_STEPS, Candidate, list_tuning_seeds
from jsnorm.storage import job_actions
from jsnorm.storage.checkpoints import list_checkpoints
from jsnorm.storage.database import Database
from jsnorm.storage.disk_space import check_database_space
from jsnorm.storage.jobs import find_job_by_idempotency_key
from jsnorm.storage.runs import list_trained_runs
from jsnorm.storage.seeds import find_first_jobs
from jsnorm.storage.tuning import find_selected_plans

logger = logging.getLogger(__name__)


def submit_job(
    database: Database, settings: Settings, spec: JobSpec, idempotency_key: str | None = None
) -> JobSummary:
    dataset = load_job_dataset(spec, settings)
    if database.is_sqlite:  # The rows may still fit in its log, but the job could not run.
        check_database_space(database)
    with database.write() as connection:
        plan = plan_submission(connection, spec, dataset)
        summary = load_job_summary(connection, store_job(connection, plan, idempotency_key))
    logger.info("job=%d accepted with %d runs", summary.id, plan.run_count)
    return summary


def preview_job(database: Database, settings: Settings, spec: JobSpec) -> JobPreview:
    dataset = load_job_dataset(spec, settings)
    with database.read() as connection:
        return build_preview(connection, plan_submission(connection, spec, dataset), settings)


def load_job_dataset(spec: JobSpec, settings: Settings) -> DatasetInfo:
    """Return the spec's dataset, after checking its further test sets against it."""
    dataset = get_dataset_info(spec.dataset, settings)
    try:
        for name in spec.evaluate.datasets:
            further_datasets.check_further_dataset(dataset, get_dataset_info(name, settings))
    except InvalidInputError as error:
        problem = error.problems[0] if error.problems else Problem(field="", message=str(error))
        problem["field"] = further_datasets.FIELD
        raise combine_problems([problem]) from None
    return dataset


def plan_submission(connection: Connection, spec: JobSpec, dataset: DatasetInfo) -> JobPlan:
    """Validate `spec` against `dataset` and the stored checkpoints, and expand it."""
    return plan_job(spec, dataset, list_checkpoints(connection) if spec.checkpoints else {})


def build_preview(connection: Connection, job: JobPlan, settings: Settings) -> JobPreview:
    job, _ = resolve_confirmation(connection, job)
    tuning_seeds = list_tuning_seeds(job.spec, job.seeds)
    initial = list(_iterate_initial_candidates(job))
    tuning_plans = [variant.build_tuning_plan(candidate) for variant, candidate in initial]
    tuning_run_count = len(initial) * len(tuning_seeds)
    trained_tuning_count = _count_runs_to_train(connection, tuning_plans, tuning_seeds, settings)
    trained_count = 0
    if not job.spec.checkpoints:
        plans, undecided_count = _predict_plans(connection, job, trained_tuning_count == 0)
        trained_count = _count_runs_to_train(connection, plans, job.seeds, settings)
        trained_count += undecided_count * len(job.seeds)
    trainings = [c.train for _, c in initial] + [v.plan.train for v in job.variants if v.plan.train]
    # The grid grows on one side only.
    max_candidate_count = sum(
        c.grid_step <= INITIAL_GRID_STEPS for v in job.variants for c in v.candidates
    )
    return JobPreview(
        spec=_dump_spec(job),
        methods=job.method_labels,
        runs=job.run_count,
        reused_runs=0 if job.spec.checkpoints else job.run_count - trained_count,
        trained_runs=trained_count,
        tuning_runs=tuning_run_count,
        reused_tuning_runs=tuning_run_count - trained_tuning_count,
        max_tuning_runs=max_candidate_count * len(tuning_seeds),
        tuning_grid=list_grid(candidate.values for _, candidate in initial),
        optimizers=list(dict.fromkeys(str(train.optimizer) for train in trainings)),
        cells=len(job.spec.evaluate.cells) + len(job.spec.evaluate.datasets),
    )


def store_job(connection: Connection, job: JobPlan, idempotency_key: str | None = None) -> int:
    """Store a job with its runs queued, or return the one that has `idempotency_key`."""
    job_actions.lock_submissions(connection)
    if idempotency_key and (existing_id := _find_existing_job(connection, idempotency_key, job)):
        return existing_id
    job, inherited_tuning = resolve_confirmation(connection, job)
    job_id = job_actions.insert_job(
        connection,
        job.spec.tags,
        name=job.spec.name or format_default_name(job),
        kind="evaluate" if job.spec.checkpoints else "train",
        dataset=job.spec.dataset,
        task=job.task,
        spec=_dump_spec(job),
        confirms=job.spec.confirms,
        idempotency_key=idempotency_key or None,
    )
    run_rows = _build_run_rows(connection, job, job_id)
    method_rows = [
        row
        | {"tuning_key": _compute_tuning_key(job, variant)}
        | {"tuning": inherited_tuning.get(row["label"])}
        for variant in job.variants
        for row in _build_method_rows(variant, job.spec.sweep)
    ]
    job_actions.insert_methods(connection, job_id, method_rows)
    job_actions.insert_queued_runs(connection, job_id, job.spec.device, run_rows)
    if any(variant.candidates for variant in job.variants):
        _store_tuning_job(connection, job, -job_id)
    return job_id


def _store_tuning_job(connection: Connection, job: JobPlan, tuning_job_id: int) -> None:
    job_actions.insert_job(
        connection,
        [],
        id=tuning_job_id,
        name="",
        kind="tuning",
        dataset=job.spec.dataset,
        task=job.task,
    )
    method_rows, initial_plans = [], {}
    for variant in job.variants:
        for candidate in variant.candidates:
            plan = variant.build_tuning_plan(candidate)
            rows = _build_method_rows(Variant(variant.label, {}, candidate.values, plan), {})
            columns = {"tuned_variant": variant.label, "grid_step": candidate.grid_step}
            method_rows += [row | columns for row in rows]
            if abs(candidate.grid_step) <= INITIAL_GRID_STEPS:
                initial_plans[rows[0]["variant"]] = rows[0]["plan"]
    job_actions.insert_methods(connection, tuning_job_id, method_rows)
    # Variant by variant, so that the first selections are made while other variants still tune.
    run_rows = [
        build_run_identity(plan, seed) | {"variant": label}
        for label, plan in initial_plans.items()
        for seed in list_tuning_seeds(job.spec, job.seeds)
    ]
    job_actions.insert_queued_runs(connection, tuning_job_id, job.spec.device, run_rows)


def _iterate_initial_candidates(job: JobPlan) -> Iterator[tuple[Variant, Candidate]]:
    for variant in job.variants:
        for candidate in variant.candidates:
            if abs(candidate.grid_step) <= INITIAL_GRID_STEPS:
                yield variant, candidate


def _compute_tuning_key(job: JobPlan, variant: Variant) -> str | None:
    if not variant.candidates:
        return None
    plan = variant.plan
    values = [candidate.values for candidate in variant.candidates]
    seeds = list_tuning_seeds(job.spec, job.seeds)
    evaluate = plan.evaluate.model_dump(exclude={"images", "datasets"})
    return identity.compute_digest(
        [_compute_variant_key(variant), values, seeds, evaluate, plan.data]
    )


def _predict_plans(
    connection: Connection, job: JobPlan, is_tuning_reused: bool
) -> tuple[list[RunPlan], int]:
    """Return the plans that are known before tuning, and the number of those that are not."""
    keys = [key for variant in job.variants if (key := _compute_tuning_key(job, variant))]
    selected = find_selected_plans(connection, keys) if keys and is_tuning_reused else {}
    plans = [variant.plan for variant in job.variants if not variant.candidates]
    plans += [RunPlan.model_validate(selected[k] | {"reuse": True}) for k in keys if k in selected]
    return plans, sum(key not in selected for key in keys)


def _compute_variant_key(variant: Variant) -> str:
    return identity.compute_variant_key(variant.plan.model_dump(mode="json"))


def _dump_spec(job: JobPlan) -> dict[str, Any]:
    return job.spec.model_dump(mode="json", exclude_none=True)


def _find_existing_job(connection: Connection, idempotency_key: str, job: JobPlan) -> int | None:
    if (existing := find_job_by_idempotency_key(connection, idempotency_key)) is None:
        return None
    spec = _dump_spec(job)
    if spec.get("seeds") == len(existing.spec.get("seeds", [])):  # A resolved seed count.
        spec["seeds"] = existing.spec["seeds"]
    if existing.spec != spec:
        raise ConflictError(
            f"job {existing.id} was submitted with this Idempotency-Key and another spec"
        )
    return int(existing.id)


def _count_runs_to_train(
    connection: Connection, run_plans: Sequence[RunPlan], seeds: Sequence[int], settings: Settings
) -> int:
    if not all(plan.reuse for plan in run_plans):
        return len(run_plans) * len(seeds)
    # Plans that differ only in their evaluation train once.
    plans = {identity.compute_variant_key(plan.model_dump(mode="json")): plan for plan in run_plans}
    stored = defaultdict(list)
    for key, seed, provenance in list_trained_runs(connection, plans):
        stored[key].append((seed, provenance))
    count = len(plans) * len(seeds)
    for key, candidates in stored.items():
        if expected := _predict_provenance(plans[key], settings):
            reusable = {seed for seed, other in candidates if identity.is_reusable(other, expected)}
            count -= len(reusable.intersection(seeds))
    return count


def _predict_provenance(plan: RunPlan, settings: Settings) -> identity.Provenance | None:
    """Return None if the data is not installed yet; only a worker installs it."""
    assert plan.train
    data, published = plan.data, get_dataset_info(plan.dataset, settings).published
    needs_files = data.origin == "published" and plan.train.split == "test"
    if DataStore(settings).get_manifest(plan.dataset) is None or (
        needs_files and not set(plan.train.corruptions) <= set(published)
    ):
        return None
    try:
        suite = Suite(plan.dataset, data.origin, data.constants, data.seed, settings)
        return identity.compute_provenance(plan.model_dump(mode="json"), suite)
    except JsnormError:  # The run will report it.
        return None


def format_default_name(job: JobPlan) -> str:
    names = list(dict.fromkeys(variant.custom_label or variant.norm for variant in job.variants))
    summary = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    return f"{summary} on {job.spec.dataset}"


def _build_method_rows(variant: Variant, sweep: dict[str, Any]) -> list[dict[str, Any]]:
    shared_columns = {
        "variant": variant.label,
        "norm": variant.norm,
        "model": variant.plan.model,
        "options": variant.options,
        "variant_key": _compute_variant_key(variant),
        "trained": bool(variant.plan.train or len(variant.plan.group or ()) > 1),
        "learning_rate": variant.plan.train.lr
        if variant.plan.train and not variant.candidates
        else None,
        "plan": variant.plan.model_dump(mode="json", exclude={"seed"}),
    }
    return [
        shared_columns
        | {"label": format_method_label(variant.label, adapt), "adapt": adapt}
        | {"sweep": variant.sweep | get_option_point(adapt, sweep)}
        | {"stream": variant.plan.evaluate.describe_stream(adapt, variant.plan.has_user_model)}
        for adapt in variant.plan.evaluate.adapt
    ]


def _build_run_rows(connection: Connection, job: JobPlan, job_id: int) -> list[dict[str, Any]]:
    keys = {variant.label: _compute_variant_key(variant) for variant in job.variants}
    tuned_labels = {variant.label for variant in job.variants if variant.candidates}
    first_jobs = find_first_jobs(connection, set(keys.values()))
    # Seed by seed, so that the partial results of a running job are already paired.
    runs = zip_longest(*([(v.label, seed) for seed in job.list_seeds(v)] for v in job.variants))
    return [
        {
            "variant": label,
            "seed": seed,
            "is_blocked": label in tuned_labels,
            "fingerprint": f"{keys[label]}-{seed}" if job.spec.reuse else None,
            "first_job_id": first_jobs.get((keys[label], seed), job_id),
        }
        for label, seed in filter(None, (*seed_runs for seed_runs in runs))
    ]
