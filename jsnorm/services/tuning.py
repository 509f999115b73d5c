"""Advance each variant's tuning once its runs have ended: extend the grid, select, or fail."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sqlalchemy import Connection

from jsnorm.analysis.selection import (
    CandidateResult,
    compute_selection_score,
    find_extension,
    select_candidate,
)
from jsnorm.core.errors import JsnormError, NotFoundError
from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.core.registries.metrics import get_metric
from jsnorm.core.registries.tasks import get_task
from jsnorm.runs.identity import compute_variant_key
from jsnorm.schemas.tuning import CandidateScore, StoredTuning
from jsnorm.spec.tuning import MAX_GRID_STEPS
from jsnorm.storage import job_actions, tuning
from jsnorm.storage.database import Database
from jsnorm.storage.seeds import find_first_jobs

SCORE_DECIMALS = 5
logger = logging.getLogger(__name__)


def advance_tuning(database: Database) -> None:
    """Idempotent, and safe to call from several API processes at once."""
    with database.read() as connection:
        variants = tuning.list_decidable_variants(connection)
    for job_id, variant in variants:
        with database.write() as connection:
            try:
                job_actions.lock_job(connection, job_id)
                if (job_id, variant) in tuning.list_decidable_variants(connection, job_id):
                    _advance_variant(connection, job_id, variant)
            except NotFoundError:  # The job was deleted since the read.
                continue
            except JsnormError as error:
                tuning.fail_blocked_runs(connection, job_id, variant, str(error))


def build_run_identity(plan: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Return the columns of `runs` by which a duplicate of this run is detected."""
    fingerprint = f"{compute_variant_key(plan)}-{seed}" if plan["reuse"] else None
    return {"seed": seed, "fingerprint": fingerprint}


def _advance_variant(connection: Connection, job_id: int, variant: str) -> None:
    # Only a divergence may make a candidate lose: any other failure would bias the selection.
    if run := tuning.find_unsuccessful_run(connection, job_id, variant):
        raise JsnormError(f"tuning {run.variant}: {run.error or run.status}")
    methods = tuning.load_variant_methods(connection, job_id, variant)
    blocked_runs = tuning.list_blocked_runs(connection, job_id, variant)
    candidates = tuning.load_candidates(connection, job_id, variant)
    tried = [candidate for candidate in candidates if candidate.seeds]
    plan, metric = methods[0].plan, get_metric(get_task(methods[0].task).primary_metric)
    evaluated = plan["evaluate"]["corruptions"]
    corruptions = [c for c in tried[0].plan["evaluate"]["corruptions"] if c not in evaluated]
    # A variant's methods share its weights, so its first adaptation decides for all.
    best = select_candidate(
        tried, _resolve_adaptation(tried, methods[0].adapt), metric, corruptions
    )
    if extension := find_extension(candidates, best):
        rows = [
            build_run_identity(candidate.plan, seed) | {"variant": candidate.label}
            for seed in tried[0].seeds
            for candidate in extension
        ]
        job_actions.insert_queued_runs(connection, -job_id, blocked_runs[0].queue, rows)
        return
    if best is None:
        raise JsnormError(
            f"training diverged with each of the {len(tried)} tuning candidates; "
            "list others under tune, or raise train.warmup"
        )
    plan = plan | {"train": best.plan["train"], "norm": best.plan["norm"]}
    key = compute_variant_key(plan)
    shared_columns = {"plan": plan, "variant_key": key, "learning_rate": plan["train"]["lr"]}
    first_jobs = find_first_jobs(connection, [key])
    records = {
        method.id: _build_record(tried, best, method.adapt, metric.name, corruptions)
        for method in methods
    }
    tuning.unblock_variant(
        connection,
        {id_: shared_columns | {"tuning": r.model_dump(mode="json")} for id_, r in records.items()},
        {
            run.id: build_run_identity(plan, run.seed)
            | {"first_job_id": first_jobs.get((key, run.seed), job_id)}
            for run in blocked_runs
        },
    )
    logger.info("job=%d selected %s", job_id, best.label)


def _resolve_adaptation(candidates: Sequence[CandidateResult], adapt: str) -> str:
    """An adapter that has no effect on a plugin is scored as `none`."""
    is_scored = any(key[0] == adapt for candidate in candidates for key in candidate.scores)
    return adapt if is_scored else NO_ADAPTATION


def _build_record(
    candidates: Sequence[CandidateResult],
    best: CandidateResult,
    adapt: str,
    metric_name: str,
    corruptions: list[str],
) -> StoredTuning:
    layout, adapt = best.layout, _resolve_adaptation(candidates, adapt)
    is_job_cell = np.array([cell.corruption not in corruptions for cell in layout])
    is_corrupted = is_job_cell & [not cell.is_clean for cell in layout]

    def summarize_candidate(candidate: CandidateResult) -> CandidateScore:
        if (scores := candidate.get_mean_scores(adapt, metric_name)) is None:
            return CandidateScore(values=candidate.values, score=None, job_score=None)
        return CandidateScore(
            values=candidate.values,
            score=compute_selection_score(scores, layout, corruptions),
            job_score=scores[is_corrupted if is_corrupted.any() else is_job_cell].mean(),
        )

    def list_cell_scores(candidate: CandidateResult, name: str) -> list[float] | None:
        scores = candidate.get_mean_scores(adapt, name)
        return None if scores is None else scores[is_job_cell].round(SCORE_DECIMALS).tolist()

    return StoredTuning(
        selected=best.values,
        candidates=list(map(summarize_candidate, candidates)),
        is_at_limit=abs(best.grid_step) == MAX_GRID_STEPS,
        metric=metric_name,
        seeds=best.seeds,
        corruptions=corruptions,
        validation=best.plan["validation"],
        validation_count=layout[0].images or 0,
        validation_digest=layout[0].source,
        cells=[cell[:2] for cell, is_used in zip(layout, is_job_cell, strict=True) if is_used],
        cell_scores={
            name: [list_cell_scores(candidate, name) for candidate in candidates]
            for scored_adapt, name in best.scores
            if scored_adapt == adapt and np.isfinite(best.scores[adapt, name]).all()
        },
    )
