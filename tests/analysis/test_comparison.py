"""Verdicts, families, baselines, and degenerate inputs."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from jsnorm.analysis.study import RunScores
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.tasks import DEFAULT_TASK
from jsnorm.schemas.comparisons import list_task_metrics
from tests.analysis.studies import compare_methods, compare_scores, create_cells, create_method

BASE = np.array([0.70, 0.72, 0.69, 0.71, 0.73])
JITTER = np.array([0.0002, -0.0003, 0.0001, 0.0004, -0.0004])
TESTS = ["auto", "paired_t", "welch", "wilcoxon", "permutation", "bootstrap", "friedman"]


@pytest.mark.parametrize(
    ("gain", "metric", "verdict"),
    [
        (0.02, "accuracy", "better"),
        (-0.02, "accuracy", "worse"),
        (0.02, "error", "better"),
        (0.02, "nll", "worse"),
        (-0.02, "ece", "better"),
        (0.02, "brier", "worse"),
        (0, "accuracy", "equivalent"),
        (0.002, "accuracy", "better"),  # though also within the margin
    ],
)
def test_verdict_follows_gain_and_metric_direction(gain, metric, verdict):
    actual = compare_scores(BASE, BASE + gain + JITTER, metric=metric)
    assert actual.verdict == verdict
    assert actual.sentence.startswith(f"new is {verdict}")
    assert actual.seeds_needed is None
    if verdict != "equivalent":
        assert (actual.probability_of_improvement > 0.5) == (verdict == "better")


def test_verdict_uses_adjusted_p_value():
    noise = np.array([0.011, -0.012, 0.003, 0.006, -0.008])
    others = [create_method(f"other{i}", BASE + np.roll(noise, i)) for i in range(4)]
    alone = compare_scores(BASE, BASE + 0.015 + noise)
    in_family = compare_methods(
        create_method("batch", BASE), create_method("new", BASE + 0.015 + noise), *others
    )
    assert (alone.verdict, in_family.comparisons[0].verdict) == ("better", "inconclusive")
    assert in_family.comparisons[0].p_adjusted == pytest.approx(5 * alone.p_value)
    assert in_family.comparisons[0].ci_low == alone.ci_low
    assert (
        f"about {in_family.comparisons[0].seeds_needed} fresh" in in_family.comparisons[0].sentence
    )


@pytest.mark.parametrize(
    ("by", "levels"),
    [
        ("corruption", {"shot_noise": [0, 1], "snow": [2, 3], "fog": [4, 5], "own": [6, 7]}),
        ("group", {"noise": [0, 1], "weather": [2, 3, 4, 5], "other": [6, 7]}),
        ("severity", {"1": [0, 2, 4, 6], "5": [1, 3, 5, 7]}),
    ],
)
def test_breakdown_is_corrected_as_one_family(by, levels):
    scores = np.random.default_rng(0).normal([[[0.7]], [[0.71]], [[0.72]]], 0.01, (3, 5, 8))
    result = compare_methods(
        *(create_method(name, s) for name, s in zip(["batch", "a", "b"], scores, strict=True)),
        layout=create_cells(["shot_noise", "snow", "fog", "own"], [1, 5]),
        by=["corruption", "group", "severity"],
        evidence=True,
    )
    breakdowns = [breakdown for breakdown in result.breakdowns if breakdown.by == by]
    means = np.array([scores[..., columns].mean(2) for columns in levels.values()])
    p = [stats.ttest_rel(level[i], level[0]).pvalue for level in means for i in (1, 2)]
    adjusted = multipletests(p, method="holm")[1]
    assert [breakdown.level for breakdown in breakdowns] == list(levels)
    assert [
        actual.p_adjusted for breakdown in breakdowns for actual in breakdown.comparisons
    ] == pytest.approx(adjusted)
    profile = result.evidence.profiles[by]
    assert profile.comparisons[1].p_adjusted == pytest.approx(adjusted[1::2])
    assert profile.methods[2].mean == pytest.approx(means[:, 2].mean(1))
    assert profile.methods[2].ci_low == [breakdown.methods[2].ci_low for breakdown in breakdowns]
    assert result.evidence.grid.means["a"] == pytest.approx(scores[1].mean(0).reshape(4, 2))


@pytest.mark.parametrize(
    ("query", "columns"),
    [
        ({}, [1, 2, 3, 4]),
        ({"corruption": "noise"}, [1, 2]),
        ({"corruption": "fog,shot_noise", "severity": 5}, [2, 4]),
        ({"corruption": "clean"}, [0]),
        ({"severity": 0}, [0]),
    ],
)
def test_comparison_averages_selected_cells(query, columns):
    scores = np.random.default_rng(0).random((3, 5))
    layout = create_cells(["shot_noise", "fog"], [1, 5], clean=True)
    [summary] = compare_methods(create_method("batch", scores), layout=layout, **query).methods
    assert (summary.mean, summary.clean) == pytest.approx(
        (scores[:, columns].mean(), scores[:, 0].mean())
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"corruption": "fogg"}, "nearest valid value is 'fog'"),
        ({"corruption": "snow"}, "no result has corruption 'snow'"),
        ({"severity": 1}, "no result has severity 1"),
        ({"severity": [1, 3]}, "no result has severity 1"),
        ({"baseline": "btach"}, "nearest valid value is 'batch'"),
        ({"method": "nwe"}, "nearest valid value is 'new'"),
        ({"metric": "drop"}, "needs clean"),
        ({"metric": "mce"}, "no standard reference"),
        ({"metric": "mae"}, "'mae' is not available .* the valid values are 'accuracy', 'error'"),
    ],
)
def test_comparison_rejects_invalid_query(query, message):
    with pytest.raises(InvalidInputError, match=message):
        compare_scores(BASE, BASE + JITTER, **query)


@pytest.mark.parametrize(
    ("gain", "failing_method", "verdict"),
    [
        (0.1, "new", "inconclusive"),
        (0, "new", "inconclusive"),
        (-0.1, "new", "worse"),
        (-0.1, "batch", "inconclusive"),
        (0.1, "batch", "better"),
    ],
)
def test_verdict_guards_against_survivorship_bias(gain, failing_method, verdict):
    scores = {"batch": BASE, "new": BASE + gain + JITTER}
    methods = [
        create_method(name, s, failed=[7] * (name == failing_method)) for name, s in scores.items()
    ]
    result = compare_methods(*methods, by="corruption")
    assert result.comparisons[0].verdict == result.breakdowns[0].comparisons[0].verdict == verdict
    assert result.notes == [f"{failing_method} failed on seed 7: the loss became NaN."]
    if verdict == "inconclusive":
        assert f"{failing_method} has 1 failed run" in result.summary


def test_comparison_of_unfinished_job_has_estimates_but_no_verdict():
    new = create_method("new", BASE + 0.1 + JITTER)
    new.runs.append(RunScores(9, 0, 9, "running"))
    result = compare_methods(
        create_method("batch", BASE), new, finished=False, by="severity", evidence=True
    )
    assert result.partial
    assert result.comparisons[0].difference == pytest.approx(0.1)
    assert result.comparisons[0].verdict is result.breakdowns[0].comparisons[0].verdict is None
    assert result.evidence.profiles["group"].comparisons[0].verdict == [None]
    assert result.summary.startswith("No verdict yet")
    assert [(run.seed, run.status) for run in result.methods[1].missing] == [(9, "running")]


def test_verdict_is_inconclusive_with_one_seed():
    actual = compare_scores([0.5], [0.9])
    assert (actual.difference, actual.p_value, actual.test) == (pytest.approx(0.4), None, None)
    assert actual.verdict == "inconclusive"
    assert "one seed" in actual.sentence


@pytest.mark.parametrize(
    ("base", "new", "verdict"),
    [
        ([0.5] * 5, [0.6] * 5, "inconclusive"),
        (BASE, BASE + 0.02, "inconclusive"),
        ([0.1] * 5, [0.1] * 5, "inconclusive"),
        (BASE, BASE, "equivalent"),
    ],
)
def test_verdict_without_variance_is_never_significant(base, new, verdict):
    actual = compare_scores(base, new)
    assert actual.verdict == verdict
    assert actual.p_value == (1 if verdict == "equivalent" else None)


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("finished", [True, False])
def test_comparison_of_degenerate_methods_is_valid_json(test, finished):
    varied = np.c_[BASE + 0.2, BASE, BASE - 0.1]
    methods = [
        create_method("batch", varied[:3]),
        create_method("same", varied[:3]),
        create_method("flat", np.ones((3, 3))),
        create_method("one", varied[:1]),
        create_method("apart", varied[:2], seeds=[8, 9]),
        create_method("none", [], failed=[0, 1]),
    ]
    query = {
        "layout": create_cells(severities=[1, 2], clean=True),
        "finished": finished,
        "test": test,
    }
    metrics = [metric.name for metric in list_task_metrics(DEFAULT_TASK)]
    for metric in metrics if test == "auto" else ["accuracy"]:
        result = compare_methods(
            *methods, metric=metric, baseline="batch", evidence=True, by="group", **query
        )
        assert [m.n for m in result.methods] == [3, 3, 3, 1, 2, 0]
        assert result.comparisons[-1].difference is None
    failed_methods = [create_method(name, [], failed=[0]) for name in ("batch", "a", "b")]
    result = compare_methods(
        *failed_methods, metric="relative_mce", baseline="batch", evidence=True, **query
    )
    assert {actual.verdict for actual in result.comparisons} == {
        "inconclusive" if finished else None
    }


def test_summary_of_single_method_states_its_mean():
    result = compare_methods(create_method("mine", BASE))
    assert result.comparisons == []
    assert "71.00% on 5 seeds" in result.summary


def create_swept_methods(norms, sizes, adapt="none"):
    suffix = "" if adapt == "none" else f"+{adapt}"
    return [
        create_method(
            f"{norm}(size={size}){suffix}", BASE, norm=norm, sweep={"size": size}, adapt=adapt
        )
        for size in sizes
        for norm in norms
    ]


@pytest.mark.parametrize(
    ("methods", "query", "pairs"),
    [
        (
            create_swept_methods(["group", "batch"], [2, 8]),
            {},
            [("group(size=2)", "batch(size=2)"), ("group(size=8)", "batch(size=8)")],
        ),
        (
            create_swept_methods(["batch", "group"], [2, 8]),
            {"baseline": "batch(size=8)", "method": "group"},
            [("group(size=2)", "batch(size=8)"), ("group(size=8)", "batch(size=8)")],
        ),
        (
            [
                create_method(m.label, BASE, norm=m.norm)
                for m in create_swept_methods(["batch", "group"], [2, 8])
            ],
            {"method": "group"},
            [("group(size=2)", "batch(size=2)"), ("group(size=8)", "batch(size=8)")],
        ),
        (
            [create_method("batch(eps=1)", BASE, norm="batch"), create_method("batch", BASE)],
            {},
            [("batch(eps=1)", "batch")],
        ),
        (create_swept_methods(["batch"], [2, 8]), {}, [("batch(size=8)", "batch(size=2)")]),
        (
            create_swept_methods(["batch"], [2, 8], "tent")
            + create_swept_methods(["batch"], [2, 8]),
            {"baseline": "BATCH"},
            [("batch(size=2)+tent", "batch(size=2)"), ("batch(size=8)+tent", "batch(size=8)")],
        ),
        (
            create_swept_methods(["batch"], [2]) + create_swept_methods(["batch"], [2], "tent"),
            {"baseline": "batch tent"},
            [("batch(size=2)", "batch(size=2)+tent")],
        ),
    ],
)
def test_baseline_norm_resolves_at_same_sweep_point(methods, query, pairs):
    assert [(c.method, c.baseline) for c in compare_methods(*methods, **query).comparisons] == pairs
