"""Describe how the methods' hyperparameters were chosen, and what each method costs."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from jsnorm.analysis.pooling import PooledMethod
from jsnorm.core.wording import format_list
from jsnorm.schemas.tuning import MethodCost, list_grid
from jsnorm.spec.job import LR_KEY
from jsnorm.spec.plan import format_value


def format_values(values: Mapping[str, Any]) -> str:
    """For example `lr=0.003, dropout=0.1`."""
    return ", ".join(f"{_strip_section(key)}={format_value(v)}" for key, v in values.items())


def format_grid(grid: Mapping[str, Sequence[Any]]) -> str:
    """For example `lr 0.001, 0.003 and 0.01`."""
    return "; ".join(
        f"{_strip_section(key)} {format_list(map(format_value, _sort_numbers(values)), 10)}"
        for key, values in grid.items()
    )


def _sort_numbers(values: Sequence[Any]) -> Sequence[Any]:
    return sorted(values) if all(isinstance(v, int | float) for v in values) else values


def _strip_section(key: str) -> str:
    return key.rpartition(".")[2]


def describe_tuning(methods: Sequence[PooledMethod]) -> str:
    """Return a clause on the rates of `methods`. It is empty if none is known."""
    tuned = {method.label: method.tuning for method in methods if method.tuning}
    fixed = [m for m in methods if m.first.learning_rate and LR_KEY not in _get_selected(m)]
    clauses = []
    if tuned:
        grid = list_grid(c.values for tuning in tuned.values() for c in tuning.candidates)
        selected = (f"{label} at {format_values(t.selected)}" for label, t in tuned.items())
        clauses.append(
            f"tuned on a validation split ({format_grid(grid)}): {format_list(selected, 8)}"
        )
    if rates := sorted({method.first.learning_rate or 0 for method in fixed}):
        text = format_list(map(format_value, rates))
        text = (
            f"at one fixed learning rate, {text}"
            if len(rates) == 1
            else f"at the fixed learning rates {text}"
        )
        is_partial = len(fixed) < len(methods)
        clauses.append(f"{format_list(m.label for m in fixed)} {text}" if is_partial else text)
    return "; ".join(clauses)


def _get_selected(method: PooledMethod) -> dict[str, Any]:
    return method.tuning.selected if method.tuning else {}


def summarize_cost(method: PooledMethod) -> MethodCost | None:
    if not (samples := [*(stored.cost_samples or []) for stored in method.parts]):
        return None
    parameters, train_seconds, evaluate_seconds, devices = (
        [value for value in column if value] for column in zip(*samples, strict=True)
    )
    return MethodCost(
        parameters=max(parameters, default=None),
        train_seconds=median(train_seconds) if train_seconds else None,
        evaluate_seconds=median(evaluate_seconds) if evaluate_seconds else None,
        devices=sorted(set(devices)),
    )
