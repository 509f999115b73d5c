"""Expand a spec's `tune` into the candidates of each norm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, islice, product
from typing import Any

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import list_corruptions
from jsnorm.core.registries.norms import get_norm
from jsnorm.core.registries.tasks import TaskDefinition
from jsnorm.schemas.tuning import MAX_CANDIDATES
from jsnorm.schemas.validation import MAX_ID, create_field_error, validate_model
from jsnorm.spec.job import LR_KEY, JobSpec
from jsnorm.spec.norm import NormSpec
from jsnorm.spec.train import TrainSpec

INITIAL_GRID_STEPS = 1
MAX_GRID_STEPS = 3
"""The automatic grid reaches this many half decades to either side of the default rate."""
MIN_TRAINING_SAMPLES = 10


@dataclass(frozen=True)
class Candidate:
    values: dict[str, Any]
    """By spec key, after validation."""
    grid_step: int
    """Half decades from the default rate; 0 if the rate is not chosen automatically."""
    train: TrainSpec
    norm: NormSpec


def list_candidates(spec: JobSpec, norm: NormSpec) -> list[Candidate]:
    """Return all that tuning could try for `norm`, by ascending rate."""
    assert spec.train
    grids = {
        key: values for key, values in spec.tuned_values.items() if _applies_to_norm(key, norm)
    }
    steps = range(-MAX_GRID_STEPS, MAX_GRID_STEPS + 1) if spec.has_automatic_lr else [0]
    if not (grids or spec.has_automatic_lr):
        return []
    if (candidate_count := math.prod(map(len, grids.values())) * len(steps)) > MAX_CANDIDATES:
        message = (
            f"{candidate_count:,} candidates exceed the limit of {MAX_CANDIDATES} for a method"
        )
        if spec.has_automatic_lr:
            message += f"; the automatic {LR_KEY} counts as {len(steps)} values"
        raise create_field_error("tune", message)
    start, stop = spec.train.images or (0, MAX_ID)
    if stop - start < MIN_TRAINING_SAMPLES:
        message = f"tuning needs {MIN_TRAINING_SAMPLES} training images, not {stop - start}"
        raise create_field_error("tune", f"{message}; set {LR_KEY}, or tune: false")
    candidates = [
        build_candidate(spec, norm, dict(zip(grids, point, strict=True)), step)
        for step in steps
        for point in product(*grids.values())
    ]
    return list({repr(candidate.values): candidate for candidate in candidates}.values())


def check_norm_keys(spec: JobSpec) -> None:
    for key in spec.tuned_values:
        if not any(_applies_to_norm(key, norm) for norm in spec.norms or []):
            message = f"none of the norms has {key}; a plugin must list the option under norms"
            raise create_field_error("tune", message)


def _applies_to_norm(key: str, norm: NormSpec) -> bool:
    section, _, option = key.partition(".")
    if section == "train" or option in norm.options:
        return True
    if option == "strength":
        return norm.penalty != "none"
    return option in get_norm(norm.kind).options.model_fields


def build_candidate(
    spec: JobSpec, norm: NormSpec, values: Mapping[str, Any], grid_step: int = 0
) -> Candidate:
    assert spec.train
    assert spec.model
    documents = {"train": spec.train.model_dump(), "norm": norm.model_dump()}
    for key, value in values.items():
        section, _, name = key.partition(".")
        documents[section][name] = value
    section = "train"
    try:
        train = validate_model(TrainSpec, documents[section])
        section = "norm"
        norm = validate_model(NormSpec, documents[section])
    except InvalidInputError as error:
        for problem in error.problems:
            problem["field"] = f"tune.{section}.{problem['field']}"
        raise
    keys, is_automatic = list(values), train.lr is None
    train.fill_defaults(spec.model, bool(spec.pretrained))
    if is_automatic:
        assert train.lr
        train.lr = compute_grid_lr(train.lr, grid_step)
        keys.insert(0, LR_KEY)
    documents = {"train": train.model_dump(mode="json"), "norm": norm.model_dump(mode="json")}
    return Candidate({key: get_value(documents, key) for key in keys}, grid_step, train, norm)


def get_value(plan: Mapping[str, Any], key: str) -> Any:
    """Return the value of a tunable `key` in a stored plan."""
    section, _, name = key.partition(".")
    return plan[section].get(name)


def compute_grid_lr(default_lr: float, grid_step: int) -> float:
    """Return a rate of the sequence 0.001, 0.003, 0.01, ..., `grid_step` from `default_lr`."""
    exponent, is_half_decade = divmod(round(2 * math.log10(default_lr)) + grid_step, 2)
    return float(f"{3 if is_half_decade else 1}e{exponent}")


def list_tuning_seeds(spec: JobSpec, compared_seeds: list[int]) -> list[int]:
    """Return the highest seeds that are not compared, so that most jobs share them."""
    excluded = set(compared_seeds)
    return list(islice((s for s in count(MAX_ID, -1) if s not in excluded), spec.tuning_seed_count))


def list_selection_corruptions(task: TaskDefinition, evaluated: list[str]) -> list[str]:
    """Return the corruptions that the benchmark holds out, except those that are `evaluated`.

    A job without corruptions selects on the clean cell, which is all that it compares.
    """
    if not evaluated:
        return []
    held_out = list_corruptions(lambda d: d.modality == task.modality and not d.is_benchmark)
    return [definition.name for definition in held_out if definition.name not in evaluated]
