"""Give a confirmation the tuned values of the job that it confirms, and unused seeds."""

from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from jsnorm.core.errors import InvalidInputError
from jsnorm.runs.identity import compute_variant_key
from jsnorm.schemas.validation import combine_problems, create_field_error
from jsnorm.spec.plan import JobPlan, Variant
from jsnorm.spec.tuning import Candidate, get_value
from jsnorm.storage.seeds import find_first_jobs, find_unused_seeds, list_job_seeds
from jsnorm.storage.tuning import is_tuning_unfinished, load_variant_methods


def resolve_confirmation(connection: Connection, job: JobPlan) -> tuple[JobPlan, dict[str, Any]]:
    """Return the plan to store, and the tuning record that each method inherits, by label."""
    if (confirmed_id := job.spec.confirms) is None:
        return job, {}
    try:
        if not (confirmed_seeds := list_job_seeds(connection, confirmed_id)):
            raise create_field_error("confirms", f"there is no job {confirmed_id}")
        job, records = _inherit_values(connection, job, confirmed_id)
        return _resolve_seeds(
            connection, job, dict.fromkeys(confirmed_seeds, confirmed_id)
        ), records
    except InvalidInputError as error:
        raise combine_problems(error.problems) from None


def _compute_key(variant: Variant) -> str:
    return compute_variant_key(variant.plan.model_dump(mode="json"))


def _inherit_values(
    connection: Connection, job: JobPlan, confirmed_id: int
) -> tuple[JobPlan, dict[str, Any]]:
    if is_tuning_unfinished(connection, confirmed_id):
        message = f"job {confirmed_id} has not finished tuning, so it has no values to confirm"
        raise create_field_error("confirms", message)
    methods = [method for method in load_variant_methods(connection, confirmed_id) if method.plan]
    plans = {method.variant: method.plan for method in methods if method.plan["train"]}
    variants = [
        _copy_tuned_values(variant, plans[variant.label])
        if variant.candidates and variant.label in plans
        else variant
        for variant in job.variants
    ]
    keys = {variant.label: _compute_key(variant) for variant in variants if not variant.candidates}
    records = {m.label: m.tuning for m in methods if keys.get(m.variant) == m.variant_key}
    return replace(job, variants=variants), records


def _copy_tuned_values(variant: Variant, plan: dict[str, Any]) -> Variant:
    values = {key: get_value(plan, key) for key in variant.candidates[0].values}
    # The values may lie outside the grid: the first job may have had a fixed rate.
    base = max(variant.candidates, key=lambda c: sum(c.values[k] == v for k, v in values.items()))
    documents = {"train": base.train.model_dump(), "norm": base.norm.model_dump()}
    for key, value in values.items():
        section, _, name = key.partition(".")
        documents[section][name] = value
    train, norm = (getattr(base, name).model_validate(d) for name, d in documents.items())
    return replace(variant.apply_candidate(Candidate(values, 0, train, norm)), candidates=())


def _resolve_seeds(connection: Connection, job: JobPlan, seed_jobs: dict[int, int]) -> JobPlan:
    """Assign unused seeds for a count, or validate a list. `seed_jobs` maps a seed to its job."""
    if isinstance(job.spec.seeds, int):
        seeds = find_unused_seeds(connection, job.spec.dataset, job.spec.seeds, seed_jobs)
        return replace(job, spec=job.spec.model_copy(update={"seeds": seeds}), seeds=seeds)
    first_jobs = find_first_jobs(connection, set(map(_compute_key, job.variants)))
    seed_jobs = {seed: job_id for (_, seed), job_id in first_jobs.items()} | seed_jobs
    if repeated := seed_jobs.keys() & {*job.list_seeds(variant) for variant in job.variants}:
        seed = min(repeated)
        owner = f"job {seed_jobs[seed]}" if seed_jobs[seed] else "a deleted job"
        message = (
            f"a confirmation needs unused seeds, and {owner} has {seed}; specify a count, "
            f"such as seeds: {len(job.seeds)}, to have unused ones assigned"
        )
        raise create_field_error("seeds", message, max(seed_jobs) + 1)
    return job
