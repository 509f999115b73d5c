"""Each test as a comparison runs it, against SciPy or an exhaustive enumeration."""

from fractions import Fraction
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from statsmodels.stats.multitest import multipletests

from jsnorm.core.errors import InvalidInputError
from jsnorm.statistics.seed_tests import adjust_p_values
from tests.analysis.studies import (
    compare_methods,
    compare_scores,
    create_benchmark_cells,
    create_method,
)


def draw_scores(*shape, mean=0.7, seed=0):
    return np.random.default_rng(seed).normal(mean, 0.01, shape)


def test_default_is_paired_t_test_on_seed_means():
    base, new = draw_scores(5, 15), draw_scores(5, 15, mean=0.704, seed=1)
    result = compare_methods(
        create_method("batch", base), create_method("new", new), layout=create_benchmark_cells()
    )
    [actual], expected = result.comparisons, stats.ttest_rel(new.mean(1), base.mean(1))
    assert (actual.test, actual.paired, actual.n) == ("paired_t", True, 5)
    assert actual.difference == pytest.approx(new.mean() - base.mean())
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert (actual.ci_low, actual.ci_high) == pytest.approx(expected.confidence_interval())
    assert actual.effect_size == pytest.approx(expected.statistic / 5**0.5)
    wins = [a > b for a in new.mean(1) for b in base.mean(1)]
    assert actual.probability_of_improvement == pytest.approx(np.mean(wins))
    summary = result.methods[1]
    interval = stats.ttest_1samp(new.mean(1), 0).confidence_interval()
    assert (summary.ci_low, summary.ci_high) == pytest.approx(interval)
    assert summary.values == pytest.approx(new.mean(1))


def test_pairing_matches_seeds_regardless_of_order():
    base, new = draw_scores(4), draw_scores(4, seed=1)
    result = compare_methods(
        create_method("batch", base, [9, 1, 5, 3]), create_method("new", new[::-1], [3, 5, 1, 9])
    )
    assert result.comparisons[0].p_value == pytest.approx(stats.ttest_rel(new, base).pvalue)


@pytest.mark.parametrize("seeds", [[5, 6, 7, 8, 9], [0, 1, 2, 3, 9], [0, 1], [0, 1, 2, 3, 4, 5]])
def test_welch_on_request_matches_scipy(seeds):
    baseline, candidate = draw_scores(6), draw_scores(len(seeds), seed=1)
    result = compare_methods(
        create_method("batch", baseline), create_method("new", candidate, seeds), test="welch"
    )
    [actual], expected = result.comparisons, stats.ttest_ind(candidate, baseline, equal_var=False)
    assert (actual.test, actual.paired, actual.n_baseline) == ("welch", False, 6)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert (actual.ci_low, actual.ci_high) == pytest.approx(expected.confidence_interval())
    shifted = candidate - np.copysign(0.005, actual.difference)
    alternative = "less" if actual.difference > 0 else "greater"
    assert actual.p_equivalence == pytest.approx(
        stats.ttest_ind(shifted, baseline, equal_var=False, alternative=alternative).pvalue
    )


@pytest.mark.parametrize(("count", "baseline_count"), [(2, 30), (5, 5), (9, 4)])
@pytest.mark.parametrize("gain", [0, 0.02, 0.2])
def test_default_on_disjoint_seeds_inverts_banerjee_interval(count, baseline_count, gain):
    baseline, candidate = draw_scores(baseline_count), draw_scores(count, mean=0.7 + gain, seed=1)
    result = compare_methods(
        create_method("batch", baseline), create_method("new", candidate, range(50, 50 + count))
    )
    [actual], mean_difference = result.comparisons, candidate.mean() - baseline.mean()

    def compute_half_width(level):
        terms = [stats.t.isf(level / 2, len(x) - 1) * stats.sem(x) for x in (candidate, baseline)]
        return np.hypot(*terms)

    log_p = optimize.brentq(lambda x: compute_half_width(np.exp(x)) - abs(mean_difference), -60, 0)
    assert (actual.test, actual.paired, actual.n) == ("banerjee", False, count)
    assert actual.p_value == pytest.approx(np.exp(log_p), rel=1e-6, abs=0)
    assert actual.ci_high - mean_difference == pytest.approx(compute_half_width(0.05))
    wins = np.greater.outer(candidate, baseline)
    assert actual.probability_of_improvement == pytest.approx(wins.mean())
    assert "Banerjee" in actual.sentence
    assert "Banerjee" in result.notes[0]


def test_default_on_nested_seeds_uses_their_correlation():
    baseline = draw_scores(10)
    candidate = baseline[:9] + draw_scores(9, mean=0, seed=1) / 20 + 0.004
    assert compare_scores(baseline, candidate).verdict == "better"
    assert compare_scores(baseline, candidate, test="welch").verdict == "inconclusive"


@pytest.mark.parametrize("counts", [(2, 300), (8, 40), (40, 5), (9, 12), (8, 3000)])
@pytest.mark.parametrize("digits", [2, 9])
def test_rank_sum_test_on_many_seeds_matches_scipy(counts, digits):
    baseline = draw_scores(counts[1]).round(digits)
    candidates = [draw_scores(counts[0], mean=0.705, seed=seed).round(digits) for seed in (1, 2)]
    methods = [create_method(f"m{index}", scores) for index, scores in enumerate(candidates)]
    result = compare_methods(
        methods[0], create_method("batch", baseline), methods[1], test="wilcoxon"
    )
    for actual, candidate in zip(result.comparisons, candidates, strict=True):
        expected = stats.mannwhitneyu(candidate, baseline)
        assert actual.p_value == pytest.approx(expected.pvalue)
        assert actual.probability_of_improvement == pytest.approx(
            expected.statistic / np.prod(counts)
        )


def test_paired_t_test_on_request_uses_shared_seeds():
    base, new = draw_scores(6), draw_scores(4, seed=1)
    result = compare_methods(
        create_method("batch", base), create_method("new", new, [1, 2, 3, 9]), test="paired_t"
    )
    assert result.comparisons[0].p_value == pytest.approx(
        stats.ttest_rel(new[:3], base[1:4]).pvalue
    )
    assert "only the seeds" in result.notes[0]


@pytest.mark.parametrize("n", [6, 12, 20, 60])
def test_wilcoxon_matches_scipy(n):
    base, new = draw_scores(n), draw_scores(n, mean=0.705, seed=1)
    assert compare_scores(base, new, test="wilcoxon").p_value == pytest.approx(
        stats.wilcoxon(new, base).pvalue
    )
    unpaired = compare_scores(base, new[1:], test="wilcoxon")
    assert unpaired.test == "mann_whitney"
    assert unpaired.p_value == pytest.approx(stats.mannwhitneyu(new[1:], base).pvalue)


def test_wilcoxon_detects_ties_and_zeros_despite_rounding():
    base, gains = np.array([310, 290, 335, 301, 277, 350, 322]), np.array([2, 2, -2, 0, 5, 7, 5])
    actual = compare_scores(base / 500, (base + gains) / 500, test="wilcoxon")
    assert actual.p_value == pytest.approx(stats.wilcoxon(gains).pvalue)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=7))
def test_paired_permutation_test_is_exact(pairs):
    gains = [Fraction(b - a, 30) for a, b in pairs]
    base, new = (np.array(pairs).T + 10) / 30
    sums = [
        sum(s * g for s, g in zip(signs, gains, strict=True))
        for signs in product([1, -1], repeat=len(gains))
    ]
    if len(set(gains)) > 1:
        exact = np.mean([abs(total) >= abs(sum(gains)) for total in sums])
        assert compare_scores(base, new, test="permutation").p_value == pytest.approx(exact)


def test_unpaired_permutation_test_is_exact():
    base, new = draw_scores(5), draw_scores(4, mean=0.71, seed=1)
    sums = np.array([sum(chosen) for chosen in combinations([*new, *base], 4)])
    tail = min(np.mean(sums >= sum(new) - 1e-12), np.mean(sums <= sum(new) + 1e-12))
    assert compare_scores(base, new, test="permutation").p_value == pytest.approx(2 * tail)


def test_permutation_test_on_many_seeds_samples_and_adds_note():
    base, new = draw_scores(30), draw_scores(30, mean=0.703, seed=1)
    result = compare_methods(
        create_method("batch", base), create_method("new", new), test="permutation"
    )
    assert result.comparisons[0].p_value == pytest.approx(
        stats.ttest_rel(new, base).pvalue, abs=0.02
    )
    assert "random permutations" in result.notes[0]


@pytest.mark.parametrize("candidate_count", [40, 35])
def test_bootstrap_approximates_t_test_and_is_repeatable(candidate_count):
    base, new = draw_scores(40), draw_scores(candidate_count, mean=0.704, seed=1)
    actual, t = compare_scores(base, new, test="bootstrap"), compare_scores(base, new)
    assert actual.p_value == pytest.approx(t.p_value, abs=0.02)
    assert (actual.ci_low, actual.ci_high) == pytest.approx((t.ci_low, t.ci_high), abs=4e-4)
    assert actual == compare_scores(base, new, test="bootstrap")


@pytest.mark.parametrize(("test", "n"), [("wilcoxon", 5), ("permutation", 5), ("bootstrap", 3)])
def test_comparison_reports_unreachable_significance_level(test, n):
    result = compare_methods(
        create_method("batch", draw_scores(n)),
        create_method("new", draw_scores(n, mean=0.9, seed=1)),
        test=test,
    )
    [actual] = result.comparisons
    assert (actual.verdict, actual.can_reach_level) == ("inconclusive", False)
    assert actual.seeds_needed == max(n + 1, 5)
    assert "cannot reach 0.05" in actual.sentence
    assert "cannot reach 0.05" in result.notes[0]
    assert compare_scores(
        draw_scores(n + 1), draw_scores(n + 1, mean=0.9, seed=1), test=test
    ).can_reach_level


def test_required_seed_count_accounts_for_correction():
    methods = [create_method(f"m{i}", draw_scores(6, mean=0.7 + i / 20, seed=i)) for i in range(4)]
    actual = compare_methods(*methods, test="wilcoxon").comparisons[0]
    assert actual.p_value == pytest.approx(2 / 64)
    assert (actual.can_reach_level, actual.seeds_needed) == (False, 7)


def test_friedman_gates_verdicts():
    scores = [draw_scores(8, mean=0.7 + i / 20, seed=i) for i in range(3)]
    result = compare_methods(
        *(create_method(f"m{i}", s) for i, s in enumerate(scores)), test="friedman"
    )
    expected = stats.friedmanchisquare(*scores)
    assert (result.omnibus.statistic, result.omnibus.p_value) == pytest.approx(tuple(expected))
    assert result.omnibus.mean_ranks == {"m0": 3, "m1": 2, "m2": 1}
    assert [actual.verdict for actual in result.comparisons] == ["better", "better"]

    base = draw_scores(8)
    noisy = base + np.array([0.1, -0.1] * 4)
    methods = (
        create_method("batch", base),
        create_method("new", base + draw_scores(8, mean=0.04, seed=1) / 4),
    )
    gated = compare_methods(*methods, create_method("noisy", noisy), test="friedman")
    assert gated.comparisons[0].p_adjusted < 0.05 < gated.omnibus.p_value
    assert gated.comparisons[0].verdict == "inconclusive"
    with pytest.raises(InvalidInputError, match="three methods"):
        compare_methods(*methods, test="friedman")


@pytest.mark.parametrize(("correction", "statsmodels_method"), [("holm", "holm"), ("bh", "fdr_bh")])
def test_adjust_p_values_matches_statsmodels(correction, statsmodels_method):
    p = np.r_[np.random.default_rng(0).random(20) ** 4, 0.01, 0.01, 0, 1]
    adjusted = adjust_p_values(np.r_[p, np.nan], correction)
    assert adjusted[:-1] == pytest.approx(multipletests(p, method=statsmodels_method)[1])
    assert np.isnan(adjusted[-1])
    assert np.isnan(adjust_p_values(np.array([np.nan]), correction)).all()


def test_equivalence_matches_two_one_sided_tests():
    base = draw_scores(6)
    new = base + draw_scores(6, mean=0, seed=1) / 5
    above = stats.ttest_1samp(new - base, -0.005, alternative="greater").pvalue
    below = stats.ttest_1samp(new - base, 0.005, alternative="less").pvalue
    actual = compare_scores(base, new)
    assert actual.p_equivalence == pytest.approx(max(above, below))
    assert actual.verdict == "equivalent"
    assert "within 0.50 points" in actual.sentence
    assert compare_scores(base, new, margin=0.0005).verdict == "inconclusive"
