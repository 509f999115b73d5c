"""Seeded simulations of tuning followed by a comparison. Scores are in units of the seed noise."""

import numpy as np
import pytest

from jsnorm.analysis.selection import CandidateResult, find_extension, select_candidate
from jsnorm.core.registries.metrics import get_metric
from jsnorm.schemas.cells import Cell
from jsnorm.spec.job import DEFAULT_TUNING_SEEDS
from jsnorm.spec.tuning import INITIAL_GRID_STEPS, MAX_GRID_STEPS
from tests.analysis.studies import compare_methods, create_method

SEED_STD = 0.01
SEEDS = list(range(DEFAULT_TUNING_SEEDS))
LAYOUT = tuple(
    Cell(name, 3, 0, 500, "cifar10", "", "generated", None, None, None)
    for name in ("fog", "spatter")
)


def simulate_method(label, generator, best_step, curvature, advantage=0):
    """Tune a method whose accuracy is a parabola of the grid step, and score five seeds."""

    def get_mean(step):
        return 0.7 + SEED_STD * (advantage - curvature * (step - best_step) ** 2)

    candidates = [
        CandidateResult("", {"train.lr": step}, step, {}, layout=LAYOUT)
        for step in range(-MAX_GRID_STEPS, MAX_GRID_STEPS + 1)
    ]
    pending = [c for c in candidates if abs(c.grid_step) <= INITIAL_GRID_STEPS]
    while pending:
        for candidate in pending:
            scores = generator.normal(get_mean(candidate.grid_step), SEED_STD, len(SEEDS))
            # The held-out corruption is an imperfect proxy for the job's.
            proxy_error = generator.normal(0, SEED_STD)
            candidate.seeds = SEEDS
            candidate.scores["none", "accuracy"] = [np.array([s, s + proxy_error]) for s in scores]
        best = select_candidate(candidates, "none", get_metric("accuracy"), ["spatter"])
        pending = find_extension(candidates, best)
    tried = [candidate for candidate in candidates if candidate.seeds]
    tuning = {
        "selected": best.values,
        "candidates": [{"values": c.values, "score": None, "job_score": None} for c in tried],
        "is_at_limit": False,
        "metric": "accuracy",
        "seeds": SEEDS,
        "corruptions": ["spatter"],
        "validation": {},
        "validation_count": 500,
        "validation_digest": "",
        "cells": [("fog", 3)],
        "cell_scores": {"accuracy": [c.get_mean_scores("none", "accuracy")[:1] for c in tried]},
    }
    scores = generator.normal(get_mean(best.grid_step), SEED_STD, 5)
    return create_method(label, scores, tuning=tuning)


def measure_better_rates(study_count, curvature, advantage):
    """Return how often the verdict is `better`, and how often it would be without the check."""
    generator, verdicts = np.random.default_rng(0), []
    for _ in range(study_count):
        baseline = simulate_method("batch", generator, 1, curvature)
        method = simulate_method("new", generator, 0, curvature, advantage)
        [result] = compare_methods(baseline, method).comparisons
        is_significant = result.p_adjusted <= 0.05 and result.difference > 0
        verdicts.append((result.verdict == "better", is_significant))
    return np.mean(verdicts, 0)


@pytest.mark.parametrize(
    "curvature", [1.5, *(pytest.param(c, marks=pytest.mark.slow) for c in (0.5, 1, 3))]
)
def test_methods_that_differ_only_in_best_rate_are_rarely_better(curvature):
    checked_rate, unchecked_rate = measure_better_rates(1000, curvature, advantage=0)
    print(f"curvature {curvature}: {checked_rate:.1%} checked, {unchecked_rate:.1%} unchecked")
    assert checked_rate <= 0.05 < unchecked_rate


def test_true_advantage_is_usually_better():
    checked_rate, unchecked_rate = measure_better_rates(300, curvature=1, advantage=3)
    print(f"power: {checked_rate:.1%} checked, {unchecked_rate:.1%} unchecked")
    assert checked_rate > 0.6
