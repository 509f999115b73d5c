"""Group stored methods with the same identity, and gather their seeds."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jsnorm.analysis.study import RunScores, StoredMethod, Study
from jsnorm.runs.identity import (
    Provenance,
    find_conflicts,
    get_adaptation_settings,
    get_training_settings,
)
from jsnorm.schemas.cells import Cell
from jsnorm.schemas.tuning import StoredTuning


@dataclass(eq=False)
class PooledMethod:
    """One configuration, in all the jobs that ran it."""

    label: str
    parts: list[StoredMethod]
    samples: dict[int, list[RunScores]] = field(default_factory=dict)
    """By ascending seed. A seed that several jobs have is one sample, with the cells of all."""
    missing: list[RunScores] = field(default_factory=list)

    @property
    def first(self) -> StoredMethod:
        return self.parts[0]

    @cached_property
    def job_ids(self) -> list[int]:
        return [stored_method.job_id for stored_method in self.parts]

    @cached_property
    def training_settings(self) -> dict[str, Any]:
        """Empty where `StoredMethod.plan` is None, and for a checkpoint."""
        settings = get_training_settings(self.first.plan) if self.first.plan else {}
        tuned_keys = self.tuning.selected if self.tuning and settings else {}
        return settings | {key: "tuned" for key in tuned_keys if key.startswith("train.")}

    @cached_property
    def tuning(self) -> StoredTuning | None:
        record = next((stored.tuning for stored in self.parts if stored.tuning), None)
        return StoredTuning.model_validate(record) if record else None

    @cached_property
    def provenance(self) -> Provenance:
        return {**stored_method.provenance for stored_method in self.parts}

    @property
    def has_stream_seeds(self) -> bool:
        """Whether it is one checkpoint with several seeds, which vary only the stream."""
        return bool(self.first.variant_key) and not self.first.trained and len(self.samples) > 1

    @cached_property
    def failed(self) -> list[RunScores]:
        return [run for run in self.missing if run.status == "failed"]

    @cached_property
    def seed_history(self) -> list[tuple[int, int]]:
        """When each seed that has not failed was first run, in ascending order.

        An entry is a job id and, for an import, the id of the job that it was exported from.
        """
        first_seen: dict[int, tuple[int, int]] = {}
        for stored_method in self.parts:
            for run in stored_method.runs:
                if run.status != "failed":
                    origin = run.first_job_id or 0
                    entry = (
                        (origin, 0) if stored_method.variant_key else (stored_method.job_id, origin)
                    )
                    first_seen[run.seed] = min(entry, first_seen.get(run.seed, entry))
        return sorted(first_seen.values())


def pool_methods(study: Study, imports_by_name: bool = True) -> list[PooledMethod]:
    """Merge methods with the same identity (for imports, name) whose shared scores agree."""
    methods: list[PooledMethod] = []
    by_identity: dict[Hashable, list[PooledMethod]] = defaultdict(list)
    for stored in (*_split_by_provenance(method) for method in study.methods):
        poolable = len(study.jobs) > 1 and (imports_by_name or stored.plan is not None)
        candidates = by_identity[_get_identity(stored)] if poolable else []
        for method in candidates:
            if all(_can_merge(study, stored_method, stored) for stored_method in method.parts):
                method.parts.append(stored)
                break
        else:
            methods.append(PooledMethod(stored.label, [stored]))
            candidates.append(methods[-1])
    _disambiguate_labels(methods)
    for method in methods:
        _gather_samples(method)
    return methods


def _split_by_provenance(method: StoredMethod) -> list[StoredMethod]:
    """Jobs stored before provenance was pinned may have runs of several versions of a method."""
    parts: list[StoredMethod] = []
    for run in method.runs:
        for stored_method in parts:
            if run.provenance is None or run.provenance is stored_method.provenance:
                break
            if not find_conflicts(stored_method.provenance, run.provenance):
                stored_method.provenance = stored_method.provenance or run.provenance
                break
        else:
            stored_method = replace(method, runs=[], provenance=run.provenance or {})
            parts.append(stored_method)
        stored_method.runs.append(run)
    return parts or [method]


def _disambiguate_labels(methods: list[PooledMethod]) -> None:
    label_counts = Counter(method.label for method in methods)
    job_counts = Counter((method.label, method.first.job_id) for method in methods)
    versions: Counter[tuple[str, int]] = Counter()
    for method in methods:
        key = method.label, method.first.job_id
        versions[key] += 1
        if job_counts[key] > 1:
            method.label += f" [job {method.first.job_id}, version {versions[key]}]"
        elif label_counts[method.label] > 1:
            method.label += f" [job {method.first.job_id}]"


def _gather_samples(method: PooledMethod) -> None:
    runs = sorted((*stored_method.runs for stored_method in method.parts), key=lambda run: run.seed)
    for run in runs:
        if run.layout is not None and run.values is not None:
            method.samples.setdefault(run.seed, []).append(run)
    scored_seeds = {run.seed for run in runs if run.layout is not None}
    method.missing = list({run.seed: run for run in runs if run.seed not in scored_seeds}.values())


def _get_identity(method: StoredMethod) -> Hashable:
    if method.plan is None:
        return method.label, method.model
    return method.variant_key, method.adapt, get_adaptation_settings(method.plan, method.adapt)


def _can_merge(study: Study, first: StoredMethod, second: StoredMethod) -> bool:
    if first.job_id == second.job_id or find_conflicts(first.provenance, second.provenance):
        return False
    if first.plan is None and _do_descriptions_conflict(first, second):
        return False
    by_seed = {run.seed: run for run in first.runs}
    return all(
        _do_scores_agree(study, by_seed[run.seed], run)
        for run in second.runs
        if run.seed in by_seed
    )


def _do_descriptions_conflict(first: StoredMethod, second: StoredMethod) -> bool:
    """Imports with one name are distinct methods if their files describe them differently."""
    left, right = first.options | first.sweep, second.options | second.sweep
    if first.stream and second.stream and first.stream != second.stream:
        return True
    return any(left[key] != right[key] for key in left.keys() & right.keys() - {"job"})


def _do_scores_agree(study: Study, first: RunScores, second: RunScores) -> bool:
    """One seed of one method has one score in a cell. Otherwise something unrecorded differs."""
    if (first.layout, first.values) == (second.layout, second.values):
        return True
    left, right = _get_scores(study, first), _get_scores(study, second)
    return not any(abs(left[cell] - right[cell]) > 1e-9 for cell in left.keys() & right.keys())


def _get_scores(study: Study, run: RunScores) -> dict[Cell, float]:
    if run.layout is None or run.values is None:
        return {}
    values = np.frombuffer(run.values, "<f8").tolist()
    return dict(zip(study.layouts[run.layout], values, strict=True))
