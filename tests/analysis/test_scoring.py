"""Derived metrics, against direct implementations of their definitions."""

import numpy as np
import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.tasks.image_classification.alexnet import ALEXNET
from tests.analysis.studies import (
    compare_methods,
    create_benchmark_cells,
    create_cells,
    create_method,
)

LAYOUT = create_cells(["snow", "fog"], [1, 2, 3], clean=True)
BASE, NEW = np.random.default_rng(0).uniform([0.9] + [0.3] * 6, [0.95] + [0.8] * 6, (2, 4, 7))


def sum_corruption_errors(accuracies, relative):
    errors = 1 - accuracies
    return (errors[1:] - errors[0] * relative).reshape(2, 3).sum(1)


def compute_expected_metric(metric, seed):
    if metric in ("mce", "relative_mce"):
        relative = metric == "relative_mce"
        return np.mean(
            sum_corruption_errors(seed, relative) / sum_corruption_errors(BASE.mean(0), relative)
        )
    return {"error": 1, "drop": seed[0]}[metric] - seed[1:].mean()


@pytest.mark.parametrize("metric", ["error", "drop", "mce", "relative_mce"])
def test_scorer_matches_metric_definition(metric):
    methods = create_method("batch", BASE), create_method("new", NEW)
    result = compare_methods(*methods, layout=LAYOUT, metric=metric, baseline="batch")
    assert result.methods[1].values == pytest.approx(
        [compute_expected_metric(metric, seed) for seed in NEW]
    )
    if "mce" in metric:
        assert (result.reference, result.methods[0].mean) == ("batch", pytest.approx(1))


def test_mce_reference_can_differ_from_baseline():
    methods = create_method("batch", BASE), create_method("new", NEW)
    result = compare_methods(*methods, layout=LAYOUT, metric="mce", reference="new")
    assert (result.comparisons[0].baseline, result.methods[1].mean) == ("batch", pytest.approx(1))


def test_mce_on_imagenet_is_normalized_by_alexnet():
    layout = create_benchmark_cells(severities=[1, 2, 3, 4, 5], clean=True, dataset="ImageNet-C")
    errors = [ALEXNET.errors[cell.corruption][cell.severity - 1] for cell in layout[1:]]
    halved = [1 - error / 2 for error in (0.435, *errors)]
    for metric in ("mce", "relative_mce"):
        result = compare_methods(create_method("mine", [halved]), layout=layout, metric=metric)
        assert (result.reference, result.methods[0].mean) == ("alexnet", pytest.approx(0.5))


def test_alexnet_errors_match_published_averages():
    published = {"gaussian_noise": 0.886428, "elastic_transform": 0.646056, "saturate": 0.658248}
    assert {name: np.mean(ALEXNET.errors[name]) for name in published} == pytest.approx(published)


def test_relative_mce_rejects_reference_that_improves_under_corruption():
    gains = BASE.copy()
    gains[:, 1:4] = 0.99
    methods = create_method("batch", gains), create_method("new", NEW)
    with pytest.raises(InvalidInputError, match="undefined"):
        compare_methods(*methods, layout=LAYOUT, metric="relative_mce", baseline="batch")


def test_mce_is_null_at_level_without_reference_error():
    perfect = BASE.copy()
    perfect[:, 1] = 1
    methods = create_method("batch", perfect), create_method("new", NEW)
    for test in ("auto", "permutation"):
        query = {"metric": "mce", "baseline": "batch", "by": "severity", "test": test}
        result = compare_methods(*methods, layout=LAYOUT, evidence=True, **query)
        assert [p.comparisons[0].p_value is None for p in result.breakdowns] == [True, False, False]
        assert result.evidence.grid.means["new"][0][0] is None
