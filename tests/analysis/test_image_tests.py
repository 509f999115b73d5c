"""Single checkpoints, compared on per-image correctness."""

import numpy as np
import pytest
from scipy import stats

from tests.analysis.studies import compare_methods, create_cells, create_method

IMAGE_COUNT = 403
LAYOUT = create_cells(["snow", "fog"], [1, 2, 3, 4], clean=True, images=IMAGE_COUNT)


def create_checkpoint(label, correct):
    stored = create_method(label, [correct.mean(1)])
    stored.runs[0].correct = {i: np.packbits(cell).tobytes() for i, cell in enumerate(correct)}
    return stored


def draw_correctness(generator, mean_easiness=0.5):
    """Return correctness that is correlated across the cells of each image."""
    easiness = generator.normal(mean_easiness, size=IMAGE_COUNT)
    return easiness + generator.normal(size=(len(LAYOUT), IMAGE_COUNT)) / 3 > 0


@pytest.mark.parametrize("metric", ["accuracy", "drop"])
def test_checkpoint_interval_treats_image_as_unit(metric):
    generator = np.random.default_rng(0)
    base, new = draw_correctness(generator), draw_correctness(generator, 0.8)
    result = compare_methods(
        create_checkpoint("a", base), create_checkpoint("b", new), layout=LAYOUT, metric=metric
    )
    [actual] = result.comparisons
    candidate_scores, baseline_scores = (
        c[1:].mean(0) if metric == "accuracy" else c[0] - c[1:].mean(0) for c in (new, base)
    )
    assert actual.test == "image_bootstrap"
    assert actual.difference == pytest.approx((candidate_scores - baseline_scores).mean())
    # The pseudo-observation widens the normal interval by a few images at most.
    for interval, values in (
        (actual, candidate_scores - baseline_scores),
        (result.methods[1], candidate_scores),
    ):
        excess = (interval.ci_high - interval.ci_low) / 2 - 1.96 * stats.sem(values)
        assert 0 < excess < 4 / IMAGE_COUNT
    assert "test-set noise, not training noise" in actual.sentence


@pytest.mark.slow
def test_checkpoint_comparison_holds_false_positive_rate():
    generator, trials = np.random.default_rng(1), 300
    verdicts, by_cell = [], []
    for _ in range(trials):
        base, new = draw_correctness(generator), draw_correctness(generator)
        result = compare_methods(
            create_checkpoint("a", base), create_checkpoint("b", new), layout=LAYOUT
        )
        verdicts.append(result.comparisons[0].verdict in ("better", "worse"))
        by_cell.append(stats.ttest_rel(*(1.0 * c[1:].ravel() for c in (new, base))).pvalue <= 0.05)
    assert np.mean(verdicts) <= 0.05 + 3 * (0.05 * 0.95 / trials) ** 0.5
    assert np.mean(by_cell) > 0.3


def test_checkpoint_copy_is_equivalent_and_one_without_bits_is_untested():
    correct = draw_correctness(np.random.default_rng(2))
    methods = (
        create_checkpoint("a", correct),
        create_checkpoint("copy", correct),
        create_method("bare", [correct.mean(1)]),
    )
    copy, bare = compare_methods(*methods, layout=LAYOUT, evidence=True, margin=0.01).comparisons
    assert (copy.verdict, copy.p_value) == ("equivalent", 1)
    assert (bare.verdict, bare.test) == ("inconclusive", None)


@pytest.mark.parametrize(
    ("win_count", "loss_count", "image_count"),
    [(5, 0, 30), (6, 0, 30), (30, 0, 30), (3, 3, 30), (2, 9, 128), (400, 100, 10_000)],
)
def test_single_cell_matches_exact_mcnemar_and_clopper_pearson(win_count, loss_count, image_count):
    baseline, candidate = np.zeros((2, 1, image_count), bool)
    candidate[0, :win_count] = baseline[0, win_count : win_count + loss_count] = True
    methods = create_checkpoint("a", baseline), create_checkpoint("b", candidate)
    result = compare_methods(*methods, layout=create_cells(images=image_count))
    [actual], summary = result.comparisons, result.methods[1]
    expected_p = stats.binomtest(win_count, win_count + loss_count).pvalue
    assert expected_p <= actual.p_value <= 1.06 * expected_p
    assert (actual.ci_low > 0 or actual.ci_high < 0) == (expected_p <= 0.05)
    expected_interval = stats.binomtest(win_count, image_count).proportion_ci()
    assert (summary.ci_low, summary.ci_high) == pytest.approx(expected_interval, abs=1e-3)


@pytest.mark.parametrize("metric", ["accuracy", "error", "drop", "mce"])
def test_checkpoint_interval_matches_sampled_dirichlet_weights(metric):
    generator = np.random.default_rng(3)
    baseline, candidate = generator.random((2, len(LAYOUT), IMAGE_COUNT)) < 0.7
    methods = create_checkpoint("a", baseline), create_checkpoint("b", candidate)
    [actual] = compare_methods(*methods, layout=LAYOUT, metric=metric, baseline="a").comparisons
    baseline_errors = np.repeat((1 - baseline[1:].mean(1)).reshape(2, 4).sum(1), 4)
    weights = {
        "accuracy": np.r_[0, [1 / 8] * 8],
        "error": np.r_[0, [-1 / 8] * 8],
        "drop": np.r_[1, [-1 / 8] * 8],
        "mce": np.r_[0, -0.5 / baseline_errors],
    }[metric]
    differences, bound = weights @ (1.0 * candidate - baseline), np.abs(weights).sum()
    resamples = generator.dirichlet(np.ones(IMAGE_COUNT + 1), 10_000)
    low = np.quantile(resamples @ np.r_[differences, -bound], 0.025)
    high = np.quantile(resamples @ np.r_[differences, bound], 0.975)
    assert (actual.ci_low, actual.ci_high) == pytest.approx((low, high), abs=(high - low) / 40)
