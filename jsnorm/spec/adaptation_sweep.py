"""Expand sweeps over adaptation, so that each method appears only at the points that affect it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.adapters import get_adapter_name
from jsnorm.schemas.validation import create_field_error, deduplicate
from jsnorm.spec import adaptation
from jsnorm.spec.adaptation import MAX_ADAPTATIONS, SEEDED_ORDERS, StreamSpec

if TYPE_CHECKING:
    from jsnorm.spec.plan import RunPlan, Variant

OPTION_PREFIX = "evaluate.adapt."
_STREAM_PREFIX = "evaluate.stream."
_TENT_LR_KEY = "evaluate.tent_lr"
EVALUATION_KEYS = (
    "evaluate.adapt_batch_size",
    _TENT_LR_KEY,
    *(_STREAM_PREFIX + name for name in StreamSpec.model_fields),
)
"""The keys under `evaluate` that can be swept, besides the adapters' options."""


def list_option_keys(adaptations: Sequence[str]) -> list[str]:
    """Return the sweep key of each option that one of `adaptations` has."""
    names = [*adaptation.resolve_options(adapt) for adapt in adaptations]
    return [OPTION_PREFIX + name for name in deduplicate(names)]


def expand_options(adaptations: Sequence[str], sweep: Mapping[str, Sequence[Any]]) -> list[str]:
    """Repeat each adaptation for the swept values of its options. They all share one run."""
    expanded: list[str] = []
    for adapt in adaptations:
        name, options = get_adapter_name(adapt), adaptation.parse_options(adapt)
        grid = {key: sweep[OPTION_PREFIX + key] for key in get_swept_names(adapt, sweep)}
        for count, values in enumerate(product(*grid.values()), len(expanded) + 1):
            if count > MAX_ADAPTATIONS:
                message = f"the swept options give more than {MAX_ADAPTATIONS} adaptations"
                raise create_field_error("sweep", message)
            try:
                point = dict(zip(grid, values, strict=True))
                expanded.append(adaptation.create_adaptation(name, options | point))
            except InvalidInputError as error:
                for problem in error.problems:
                    problem["field"] = f"sweep.{OPTION_PREFIX}{problem['field']}"
                raise
    return deduplicate(expanded)


def get_swept_names(adapt: str, sweep: Mapping[str, Sequence[Any]]) -> list[str]:
    return [name for name in adaptation.resolve_options(adapt) if OPTION_PREFIX + name in sweep]


def get_option_point(adapt: str, sweep: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return the values of the options of `adapt` that vary in `sweep`, by sweep key."""
    options = adaptation.resolve_options(adapt)
    keys = {OPTION_PREFIX + name: name for name in get_swept_names(adapt, sweep)}
    return {key: options[name] for key, name in keys.items() if len(sweep[key]) > 1}


def merge_unaffected_points(variants: Sequence[Variant]) -> list[Variant]:
    """Drop from each method's point the keys that cannot affect it, and then the duplicates."""
    merged: dict[str, Variant] = {}
    for variant in variants:
        for adapt in variant.plan.evaluate.adapt:
            sweep = {k: v for k, v in variant.sweep.items() if _affects(k, adapt, variant.plan)}
            reduced = replace(variant, sweep=sweep)
            if (target := merged.get(reduced.label)) is None:
                evaluate = variant.plan.evaluate.model_copy(update={"adapt": []})
                plan = variant.plan.model_copy(update={"evaluate": evaluate})
                target = merged[reduced.label] = replace(reduced, plan=plan)
            target.plan.evaluate.adapt = deduplicate([*target.plan.evaluate.adapt, adapt])
    return list(merged.values())


def _affects(key: str, adapt: str, plan: RunPlan) -> bool:
    if key not in EVALUATION_KEYS:
        return True
    if key == _TENT_LR_KEY:
        return adaptation.uses_tent_lr(adapt)
    name = key.removeprefix(_STREAM_PREFIX)
    if name == "reset":
        return adaptation.keeps_state(adapt, plan.has_user_model)
    is_unused = name != key and name not in plan.evaluate.stream.get_order_settings()
    return adaptation.uses_stream(adapt, plan.has_user_model) and not is_unused


def check_streams(variants: Sequence[Variant], seed_count: int) -> None:
    """Reject stream keys and stream seeds that would have no effect on any method."""
    plans = [variant.plan for variant in variants]
    if all(plan.evaluate.stream.order != "dirichlet" for plan in plans):
        for plan in plans:
            plan.evaluate.stream.check_unused_keys("evaluate.stream")
    is_seeded = any(
        plan.evaluate.stream.order in SEEDED_ORDERS
        and adaptation.uses_stream(adapt, plan.has_user_model)
        for plan in plans
        for adapt in plan.evaluate.adapt
    )
    if seed_count > 1 and plans[0].checkpoint and not is_seeded:
        raise create_field_error(
            "seeds",
            "the seeds of a checkpoint vary only the order of the stream, so they need an adapter "
            f"in evaluate.adapt and the order {' or '.join(SEEDED_ORDERS)}; omit this key",
        )
