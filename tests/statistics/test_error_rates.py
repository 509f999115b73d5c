"""Level and power of the default tests, over seed counts, variances and image counts."""

import numpy as np
import pytest
from scipy import stats

from tests.statistics.simulation import (
    MARGIN,
    compute_allowance,
    compute_rates,
    draw_seed_scores,
    simulate_checkpoints,
    simulate_seeds,
)

TRIAL_COUNT = 2000
MAX_RATE = 0.05 + compute_allowance(TRIAL_COUNT)
DISJOINT = [(2, 2, 0), (2, 15, 0), (30, 2, 0), (3, 30, 0), (5, 5, 0), (10, 4, 0), (15, 30, 0)]
PARTLY_SHARED = [(2, 15, 1), (3, 3, 2), (4, 30, 3), (10, 10, 2), (10, 10, 8)]
NESTED = [(2, 15, 2), (2, 30, 2), (30, 3, 3), (9, 10, 9)]
"""The method's seeds, the baseline's seeds, and the shared seeds."""


@pytest.mark.parametrize("counts", DISJOINT + PARTLY_SHARED + NESTED, ids=str)
def test_default_seed_test_holds_level(counts):
    generator = np.random.default_rng(counts)
    scenarios = [((1, 1), -0.9), ((1, 1), 0.9), ((1, 0.1), 0.5), ((0.1, 1), 0.5)]
    for deviations, correlation in scenarios:
        # The noise is about a third of the margin, at which false equivalence is most likely.
        scale = np.sqrt(min(counts[:2])) * MARGIN / (3 if min(counts[:2]) > 3 else 8)
        candidate, baseline = draw_seed_scores(
            generator, TRIAL_COUNT, counts, np.multiply(deviations, scale), correlation
        )
        outcomes = simulate_seeds(candidate + MARGIN, baseline, counts[2])
        rates = compute_rates(outcomes, MARGIN)
        # The test is shift-invariant, so a missed difference is a false positive at zero.
        assert 1 - rates.coverage <= MAX_RATE
        assert np.mean(outcomes.p_equivalence <= 0.05) <= MAX_RATE
        excludes_zero = (outcomes.ci_low > 0) | (outcomes.ci_high < 0)
        assert (excludes_zero == (outcomes.p <= 0.05)).all()


@pytest.mark.parametrize("counts", [(2, 15, 0), (2, 30, 0), (2, 15, 2), (2, 30, 2)], ids=str)
def test_default_seed_test_holds_level_where_welch_does_not(counts):
    scores = draw_seed_scores(np.random.default_rng(0), TRIAL_COUNT, counts, (0.01, 0.01))
    default, welch = (simulate_seeds(*scores, counts[2], test) for test in ("auto", "welch"))
    assert 0 < compute_rates(default, 0).significant <= 0.05
    assert compute_rates(welch, 0).significant > 0.09


@pytest.mark.parametrize("counts", DISJOINT + PARTLY_SHARED + NESTED, ids=str)
def test_default_seed_test_has_power(counts):
    """The effect is one that a t-test with the smaller sample's degrees of freedom would find."""
    standard_error = 0.0002 * np.sqrt(1 / counts[0] + 1 / counts[1])
    effect = 1.6 * (stats.t.isf(0.025, min(counts[:2]) - 1) + 0.5) * standard_error
    generator = np.random.default_rng(counts)
    candidate, baseline = draw_seed_scores(generator, 400, counts, (0.0002, 0.0002), 0.5)
    shifted = simulate_seeds(candidate + effect, baseline, counts[2])
    assert compute_rates(shifted, effect).significant > 0.8
    assert compute_rates(simulate_seeds(candidate, baseline, counts[2]), 0).equivalent > 0.85


@pytest.mark.parametrize("image_count", [30, 128, 200, 500])
@pytest.mark.parametrize("seed_count", [2, 3, 5, 10])
def test_paired_seeds_with_few_changed_predictions_hold_level(image_count, seed_count):
    generator, shape = np.random.default_rng(image_count), (TRIAL_COUNT, seed_count)
    baseline = generator.binomial(image_count, 0.7, shape)
    candidate = baseline + generator.binomial(image_count, MARGIN, shape)
    outcomes = simulate_seeds(
        candidate / image_count, baseline / image_count, seed_count, resolution=1 / image_count
    )
    assert compute_rates(outcomes, MARGIN).equivalent <= MAX_RATE
    assert not (outcomes.ci_low == outcomes.ci_high).any()


@pytest.mark.parametrize(("image_count", "accuracy"), [(30, 0.7), (30, 0.95), (128, 0.99)])
@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_unpaired_seeds_with_tied_scores_hold_level(image_count, accuracy, seed_count):
    generator = np.random.default_rng(seed_count)
    scores = (generator.binomial(image_count, accuracy, (TRIAL_COUNT, n)) for n in (seed_count, 30))
    outcomes = simulate_seeds(*(x / image_count for x in scores), 0, resolution=1 / image_count)
    assert compute_rates(outcomes, 0).significant <= MAX_RATE


def build_distribution(kind, mean):
    """Return the values and probabilities of an image's difference, averaged over its cells."""
    if kind in ("low_discordance", "high_discordance"):
        discordance = 0.01 if kind == "low_discordance" else 0.4
        loss, gain = (discordance - mean) / 2, (discordance + mean) / 2
        return np.array([-1.0, 0, 1]), [loss, 1 - discordance, gain]
    if kind == "independent_cells":
        return np.linspace(-1, 1, 31), stats.binom.pmf(range(31), 30, (1 + mean) / 2)
    # Most images lose in at most one of 15 cells, and a few gain in all.
    gain = (mean + 0.02) / 1.02
    return np.array([-1 / 15, 0, 1]), [0.3 * (1 - gain), 0.7 * (1 - gain), gain]


@pytest.mark.parametrize("image_count", [30, 128, 200, 1000, 10_000])
@pytest.mark.parametrize(
    "kind", ["low_discordance", "high_discordance", "independent_cells", "skewed_cells"]
)
def test_checkpoint_test_holds_level(kind, image_count):
    generator, trial_count = np.random.default_rng(image_count), 1000
    max_rate = 0.05 + compute_allowance(trial_count)
    for mean in (0, MARGIN):
        distribution = build_distribution(kind, mean)
        outcomes = simulate_checkpoints(generator, trial_count, image_count, *distribution)
        rates = compute_rates(outcomes, mean)
        assert (rates.equivalent if mean else rates.significant) <= max_rate
        assert 1 - rates.coverage <= max_rate
        assert (outcomes.ci_high - outcomes.ci_low > 1 / image_count).all()
        excludes_zero = (outcomes.ci_low > 0) | (outcomes.ci_high < 0)
        assert (excludes_zero == (outcomes.p <= 0.05)).all()


@pytest.mark.parametrize(
    ("kind", "image_count", "mean"),
    [
        ("high_discordance", 30, 0.37),
        ("high_discordance", 200, 0.14),
        ("high_discordance", 10_000, 0.02),
        ("low_discordance", 1000, 0.01),
        ("low_discordance", 10_000, 0),
        ("independent_cells", 128, 0.07),
        ("independent_cells", 10_000, 0.006),
        ("skewed_cells", 10_000, 0),
    ],
)
def test_checkpoint_test_has_power(kind, image_count, mean):
    distribution = build_distribution(kind, mean)
    outcomes = simulate_checkpoints(np.random.default_rng(0), 400, image_count, *distribution)
    rates = compute_rates(outcomes, mean)
    assert (rates.significant if mean else rates.equivalent) > 0.8
