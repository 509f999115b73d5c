"""A task whose primary metric is an unbounded error, from import to comparison and export."""

import csv
import io

import numpy as np
import pytest
from scipy import stats

from jsnorm.analysis.study import Study
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries import metrics, tasks
from jsnorm.reporting.export import ResultBlock, build_results, generate_csv
from jsnorm.reporting.importers.long_form import read_results
from jsnorm.reporting.leaderboard import build_leaderboard_groups
from jsnorm.schemas.comparisons import resolve_metric
from jsnorm.schemas.results import ImportOptions
from tests.analysis.studies import compare_methods, create_cells, create_method

TASK = "depth_estimation"
LAYOUT = create_cells(clean=True, dataset="rooms")
BASELINE = np.array([[1.0, 4.0], [1.2, 4.5], [0.9, 4.2], [1.1, 3.9]])
CANDIDATE = np.array([[1.5, 3.0], [1.6, 3.4], [1.5, 3.3], [1.4, 2.8]])


@pytest.fixture(autouse=True)
def register_task(monkeypatch):
    metric = metrics.MetricDefinition("rmse", "RMSE", True, "number", float, value_range=(0, 1e6))
    task = tasks.TaskDefinition(TASK, "depth estimation", "image", ("rmse", "drop"), "")
    tasks.list_tasks()  # the built-in definitions must come first
    monkeypatch.setitem(metrics._REGISTRY._definitions, metric.name, metric)
    monkeypatch.setitem(tasks._REGISTRY._definitions, task.name, task)


def create_methods():
    return [create_method("batch", BASELINE), create_method("new", CANDIDATE)]


def read_file(text, find_dataset_task=None, **options):
    return read_results(text.encode(), ImportOptions(**options), find_dataset_task)


@pytest.mark.parametrize(("metric", "weights"), [(None, [0, 1]), ("drop", [-1, 1])])
def test_comparison_uses_direction_and_unit_of_primary_metric(metric, weights):
    result = compare_methods(*create_methods(), layout=LAYOUT, task=TASK, metric=metric)
    [actual] = result.comparisons
    assert (result.metric.name, result.metric.percent) == (metric or "rmse", False)
    assert result.methods[1].values == pytest.approx(CANDIDATE @ weights)
    assert result.methods[1].clean == pytest.approx(1.5)
    expected = stats.ttest_rel(CANDIDATE @ weights, BASELINE @ weights)
    assert (actual.verdict, actual.p_value) == ("better", pytest.approx(expected.pvalue))


def test_comparison_rejects_metric_of_other_task():
    with pytest.raises(InvalidInputError, match="valid values are 'rmse', 'drop'"):
        compare_methods(*create_methods(), layout=LAYOUT, task=TASK, metric="accuracy")


def test_leaderboard_ranks_lowest_error_first():
    study = Study("rooms", [], create_methods(), {"cells": LAYOUT}, TASK)
    [group] = build_leaderboard_groups(study, resolve_metric(TASK, None), limit=10)
    assert [(entry.rank, entry.method) for entry in group.methods] == [(1, "new"), (2, "batch")]


def test_export_appends_metric_and_import_reads_it():
    columns = dict.fromkeys(["job", "run", "seed", "first_job", "kept_layers"], 1) | {
        "method": "batch",
        "norm": "batch",
        "adapt": "none",
        "model": None,
        "options": {},
        "sweep": {},
        "missing_seeds": [],
        "trained": True,
        "pooled_as": None,
        "learning_rate": None,
        "stream": None,
        "tuning": None,
    }
    block = ResultBlock(columns, LAYOUT, {"rmse": [1.25, 40.5]}, [(None, None)] * 2)
    assert [(r.accuracy, r.rmse) for r in build_results([block])] == [(None, 1.25), (None, 40.5)]
    text = "".join(generate_csv([block]))
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [(row["accuracy"], row["rmse"]) for row in rows] == [("", "1.25"), ("", "40.5")]
    parsed = read_file(text)
    [run] = parsed.runs
    assert (parsed.task, parsed.notes, run.layout) == (TASK, [], LAYOUT)
    assert {name: list(values) for name, values in run.scores.items()} == {"rmse": [1.25, 40.5]}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("method,corruption,severity,RMSE\na,fog,3,4.5", {}),
        ("method,corruption,severity,accuracy,rmse\na,fog,3,.5,4.5", {"dataset": "rooms"}),
        ("method,corruption,severity,accuracy,rmse\na,fog,3,.5,4.5", {"metric": "rmse"}),
        ("RMSE,fog\n,3\na,4.5", {}),
        ("method,fog\na,4.5", {"severity": 3, "metric": "rmse"}),
    ],
)
def test_import_takes_task_from_dataset_or_columns(text, options):
    parsed = read_file(text, {"rooms": TASK}.get, **options)
    assert (parsed.task, list(parsed.runs[0].scores["rmse"])) == (TASK, [4.5])
    assert list(parsed.runs[0].scores) == ["rmse"]


@pytest.mark.parametrize(
    ("score", "options", "message"),
    [
        ("4.5", {"dataset": "cifar10"}, "lacks its primary metric accuracy"),
        ("-1", {}, "row 2: the rmse '-1' is not between 0 and"),
        ("45%", {}, "cannot be a percentage"),
    ],
)
def test_import_rejects_score_that_does_not_fit_task(score, options, message):
    with pytest.raises(InvalidInputError, match=message):
        read_file(f"method,corruption,severity,rmse\na,fog,3,{score}", **options)
