"""Suggest follow-up jobs, each with a complete spec, and find those that exist."""

import math
from typing import Any, NamedTuple

from sqlalchemy import Connection

from jsnorm.core.registries.norms import find_norm
from jsnorm.core.wording import format_list, pluralize
from jsnorm.schemas.comparisons import Comparison
from jsnorm.storage.jobs import JobRow
from jsnorm.storage.related_jobs import list_related_jobs

CONTROL_NORM = "instance"
MIN_SEED_COUNT = 5
MAX_SEED_COUNT = 30
"""The limit on a confirmation's seeds, unless the original job has more."""
MAX_RELATED_JOBS = 50
_MAX_NAME_LENGTH = 160


class FollowUp(NamedTuple):
    action: str
    reason: str
    spec: dict[str, Any]
    new_method: str | None = None


class RelatedJob(NamedTuple):
    id: int
    description: str
    is_control: bool
    comparison_url: str | None
    """None if the two jobs have different datasets."""


def load_related_jobs(connection: Connection, job_id: int) -> list[RelatedJob]:
    """Return the job that `job_id` was made from, and those that were made from it."""
    rows = {row.id: row for row in list_related_jobs(connection, job_id, MAX_RELATED_JOBS)}
    job, related = rows.pop(job_id), []
    for other in rows.values():
        first, second = (other, job) if other.id < job_id else (job, other)
        is_control = _is_control(second, first)
        if second.confirms == first.id:
            descriptions = "Confirms job", "Confirmation: job"
        elif is_control:
            descriptions = f"Adds the {CONTROL_NORM} control to job", "Control: job"
        else:
            descriptions = "Made from job", "Follow-up: job"
        is_later = other is second
        url = f"/compare?job={first.id},{second.id}" if first.dataset == second.dataset else None
        description = f"{descriptions[is_later]} {other.id}"
        related.append(RelatedJob(other.id, description, is_control and is_later, url))
    return related


def _is_control(job: JobRow, original: JobRow) -> bool:
    """Return whether the specs differ only in that `job` also has `CONTROL_NORM`."""
    if not (job.spec and original.spec and job.spec.get("norms")):
        return False
    other_norms = [norm for norm in job.spec["norms"] if norm["kind"] != CONTROL_NORM]
    ignored = dict.fromkeys(["name", "tags", "confirms"])
    is_equal = job.spec | ignored | {"norms": other_norms} == original.spec | ignored
    return bool(is_equal and other_norms != job.spec["norms"])


def suggest_follow_ups(
    job_id: int, spec: dict[str, Any], comparison: Comparison, has_control: bool
) -> list[FollowUp]:
    if "norms" not in spec or comparison.partial or not any(m.n for m in comparison.methods):
        return []
    suggestions = (
        _suggest_confirmation(job_id, spec, comparison),
        None if has_control else _suggest_control(spec),
    )
    return [follow_up for follow_up in suggestions if follow_up]


def _suggest_confirmation(
    job_id: int, spec: dict[str, Any], comparison: Comparison
) -> FollowUp | None:
    if not comparison.comparisons:
        return None
    required_counts = [
        n
        for difference in comparison.comparisons
        if (n := difference.seeds_needed) and n <= MAX_SEED_COUNT
    ]
    seed_count = max(len(spec["seeds"]), MIN_SEED_COUNT, *required_counts)
    name = f"Confirmation: {spec['name'].removeprefix('Confirmation: ')[:_MAX_NAME_LENGTH]}"
    run_count = seed_count * len(spec["norms"]) * math.prod(map(len, spec["sweep"].values()))
    return FollowUp(
        f"Confirm on {seed_count:,} fresh seeds",
        f"A new job of {pluralize(run_count, 'run')}, tested on its own.",
        spec | {"name": name, "seeds": seed_count, "confirms": job_id},
    )


def _suggest_control(spec: dict[str, Any]) -> FollowUp | None:
    kinds = dict.fromkeys(norm["kind"] for norm in spec["norms"])
    per_sample_kinds = [kind for kind in kinds if (norm := find_norm(kind)) and norm.is_per_sample]
    if CONTROL_NORM in kinds or not per_sample_kinds:
        return None
    name = f"{spec['name'][:_MAX_NAME_LENGTH]}, with the {CONTROL_NORM} control"
    return FollowUp(
        f"Add the {CONTROL_NORM} control",
        f"Per-sample statistics alone could explain a gain of {format_list(per_sample_kinds)}.",
        spec | {"name": name, "norms": [*spec["norms"], CONTROL_NORM], "confirms": None},
        CONTROL_NORM,
    )
