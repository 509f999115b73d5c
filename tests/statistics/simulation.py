"""Many simulated studies at once, through the array code that a comparison runs."""

from dataclasses import dataclass

import numpy as np

from jsnorm.analysis.design import create_design
from jsnorm.analysis.family import compare_seeds
from jsnorm.analysis.pooling import pool_methods
from jsnorm.analysis.score_matrix import build_score_matrix
from jsnorm.analysis.study import Study
from jsnorm.schemas.comparisons import ComparedJob, resolve_metric
from jsnorm.statistics.bounded_mean import SampleHistogram, compare_histograms
from jsnorm.statistics.seed_tests import estimate_means
from tests.analysis.studies import create_cells, create_method

MARGIN = 0.005
PAIR_COUNT = 40


@dataclass
class Rates:
    """The fraction of studies with each outcome, before any correction."""

    significant: float
    equivalent: float
    coverage: float


def compute_rates(outcomes, true_difference):
    """A study without a test has no interval, and so none that misses."""
    missed = (outcomes.ci_low > true_difference) | (outcomes.ci_high < true_difference)
    significant = outcomes.p <= 0.05
    equivalent = (outcomes.p_equivalence <= 0.05) & ~significant
    return Rates(significant.mean(), equivalent.mean(), 1 - missed.mean())


def compute_allowance(trial_count):
    """Return 3.5 standard errors of a rate of 5%, as a test file checks hundreds of rates."""
    return 3.5 * (0.05 * 0.95 / trial_count) ** 0.5


def draw_seed_scores(generator, trial_count, counts, deviations, correlation=0.0):
    """Return two arrays of (trials, seeds). `counts` ends with the number of shared seeds."""
    count, baseline_count, shared_count = counts
    candidate = generator.normal(size=(trial_count, count))
    baseline = generator.normal(size=(trial_count, baseline_count))
    baseline[:, :shared_count] *= (1 - correlation**2) ** 0.5
    baseline[:, :shared_count] += correlation * candidate[:, :shared_count]
    return 0.6 + deviations[0] * candidate, 0.6 + deviations[1] * baseline


def simulate_seeds(candidate, baseline, shared_count, test="auto", resolution=1e-9):
    """Test each row of (trials, seeds). The first `shared_count` seeds of both are the same."""
    seed_lists = (
        [*range(shared_count), *range(start, start + scores.shape[1] - shared_count)]
        for start, scores in ((1000, candidate), (2000, baseline))
    )
    stored = [
        create_method(f"{side}/{index}", np.zeros(len(seeds)), seeds)
        for side, seeds in enumerate(seed_lists)
        for index in range(PAIR_COUNT)
    ]
    job = ComparedJob(id=1, name="", kind="import", finished=True, confirms=None)
    study = Study("cifar10", [job], stored, {"cells": create_cells()})
    methods = pool_methods(study)
    matrix = build_score_matrix(study, methods, resolve_metric(study.task, None))
    pairs = zip(methods[:PAIR_COUNT], methods[PAIR_COUNT:], strict=True)
    designs = [create_design(matrix, *pair, test, (), [job]) for pair in pairs]
    level_count = len(candidate) // PAIR_COUNT
    scores = np.vstack(
        [block.T for side in (candidate, baseline) for block in np.split(side, PAIR_COUNT)]
    )
    estimates = estimate_means(scores, [len(m.samples) for m in methods])
    resolutions = np.full(level_count, resolution)
    return compare_seeds(matrix, designs, scores, estimates, resolutions, MARGIN)


def simulate_checkpoints(generator, trial_count, image_count, differences, probabilities):
    """Test studies in which an image's mean difference over its cells has this distribution."""
    counts = generator.multinomial(image_count, probabilities, trial_count)
    histograms = [SampleHistogram(differences[row > 0], row[row > 0]) for row in counts]
    means = counts @ differences / image_count
    return compare_histograms(histograms, means, np.ones(trial_count), MARGIN)
