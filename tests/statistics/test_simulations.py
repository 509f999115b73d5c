"""Error rates over simulated studies, through the whole comparison."""

import numpy as np
import pytest
from scipy import stats

from jsnorm.statistics.power import estimate_required_seed_count
from tests.analysis.studies import compare_methods, create_benchmark_cells, create_method

pytestmark = pytest.mark.slow

LAYOUT = create_benchmark_cells()


def draw_scores(generator, *shape, gain=0.0, noise=0.02):
    """Half of each cell's variance comes from the trained model, which all cells share."""
    shared = generator.normal(size=(*shape, 1)) + generator.normal(size=(*shape, len(LAYOUT)))
    return 0.6 + gain + np.linspace(-0.2, 0.2, len(LAYOUT)) + noise * shared / 2**0.5


def compare_independent_studies(base, new, **query):
    """Each sweep point is a study of its own; only unadjusted figures may be read."""
    methods = [
        create_method(f"{norm}({point})", values, norm=norm, sweep={"point": point})
        for point, pair in enumerate(zip(base, new, strict=True))
        for norm, values in zip(("batch", "new"), pair, strict=True)
    ]
    return compare_methods(*methods, layout=LAYOUT, **query)


def compute_allowance(trial_count):
    return 3 * (0.05 * 0.95 / trial_count) ** 0.5


@pytest.mark.parametrize(
    ("seed_count", "candidate_count", "test"),
    [(5, 5, "paired_t"), (3, 3, "paired_t"), (6, 4, "banerjee")],
)
def test_default_tests_hold_level_and_coverage(seed_count, candidate_count, test):
    generator, trial_count = np.random.default_rng(seed_count), 3000
    base, new = (
        draw_scores(generator, trial_count, seed_count),
        draw_scores(generator, trial_count, candidate_count),
    )
    result = compare_independent_studies(base, new)
    assert {actual.test for actual in result.comparisons} == {test}
    false_positives = np.mean([actual.p_value <= 0.05 for actual in result.comparisons])
    coverage = np.mean([actual.ci_low <= 0 <= actual.ci_high for actual in result.comparisons])
    covered_means = np.mean([m.ci_low <= 0.6 <= m.ci_high for m in result.methods])
    assert 0.02 < false_positives <= 0.05 + compute_allowance(trial_count)
    assert coverage == pytest.approx(1 - false_positives)
    assert covered_means == pytest.approx(0.95, abs=compute_allowance(trial_count))
    # Treating corruptions as independent observations inflates the rate on the same studies.
    across_corruptions = stats.ttest_rel(new.mean(1), base.mean(1), axis=1).pvalue
    assert np.mean(across_corruptions <= 0.05) > 0.5


@pytest.mark.parametrize(
    ("test", "seed_count"), [("wilcoxon", 8), ("permutation", 8), ("bootstrap", 5)]
)
def test_resampling_and_rank_tests_hold_level(test, seed_count):
    generator, trial_count = np.random.default_rng(1), 1000
    base, new = draw_scores(generator, 2, trial_count, seed_count)
    actual = compare_independent_studies(base, new, test=test).comparisons
    assert (
        0.01
        < np.mean([comparison.p_value <= 0.05 for comparison in actual])
        <= 0.05 + compute_allowance(trial_count)
    )


def test_family_holds_familywise_error_rate():
    generator, trial_count = np.random.default_rng(2), 400
    error_counts = np.zeros(2)
    for study in draw_scores(generator, trial_count, 4, 5):
        methods = (create_method(f"m{i}", values) for i, values in enumerate(study))
        result = compare_methods(*methods, layout=LAYOUT, by="group")
        families = result.comparisons, [c for part in result.breakdowns for c in part.comparisons]
        error_counts += [
            any(actual.verdict in ("better", "worse") for actual in f) for f in families
        ]
    assert (error_counts > 0).all()
    assert (error_counts / trial_count <= 0.05 + compute_allowance(trial_count)).all()


def test_equivalence_holds_level_at_margin():
    generator, trial_count = np.random.default_rng(3), 400
    base = draw_scores(generator, trial_count, 5, noise=0.003)
    new = draw_scores(generator, trial_count, 5, gain=0.005, noise=0.003)
    p_values = [
        compare_methods(create_method("batch", b), create_method("new", n), layout=LAYOUT)
        .comparisons[0]
        .p_equivalence
        for b, n in zip(base, new, strict=True)
    ]
    assert 0 < np.mean(np.array(p_values) <= 0.05) <= 0.05 + compute_allowance(trial_count)


@pytest.mark.parametrize(("gain", "std"), [(0.01, 0.01), (0.004, 0.015), (0, 0.008)])
def test_estimate_required_seed_count_achieves_power(gain, std):
    seed_count = estimate_required_seed_count(gain, std, margin=0.005, level=0.05)
    gains = np.random.default_rng(4).normal(gain, std, (3000, seed_count))
    differs = stats.ttest_1samp(gains, 0, axis=1).pvalue <= 0.05
    low, high = stats.ttest_1samp(gains, 0, axis=1).confidence_interval(0.9)
    is_decided = differs if gain else (low > -0.005) & (high < 0.005)
    assert 0.76 < is_decided.mean() < 0.9
