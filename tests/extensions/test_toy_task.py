"""A task that only an extension defines runs from submission to the comparison page."""

import io
import os
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import ttest_rel

from tests.support.service import Service

pytestmark = pytest.mark.slow

BATCH_SIZE = 20
SPEC = {
    "dataset": "sines",
    "model": "signal_cnn",
    "norms": ["batch", "group"],
    "seeds": 3,
    "train": {"epochs": 6, "batch_size": 16, "lr": 0.02},
    "evaluate": {
        "severities": [1, 3],
        "adapt": ["none", "batch_stats", "center"],
        "adapt_batch_size": BATCH_SIZE,
    },
}
METHODS = {"batch", "batch+batch_stats", "batch+center", "group", "group+center"}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory in which a copy of the extension is installed."""
    directory = tmp_path_factory.mktemp("site")
    shutil.copytree(Path(__file__).with_name("toy_signal"), directory / "toy_signal")
    metadata = directory / "toy_signal-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: toy-signal\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[jsnorm.extensions]\ntoy = toy_signal\n")
    return directory


@pytest.fixture(scope="module")
def service(site_directory, tmp_path_factory):
    path = os.pathsep.join(filter(None, [str(site_directory), os.environ.get("PYTHONPATH")]))
    with Service(tmp_path_factory.mktemp("service"), env={"PYTHONPATH": path}) as service:
        yield service


def run_job(service, spec):
    """Submit over HTTP: `Client.submit` validates locally, where the extension is not installed."""
    response = service.http.post("/api/v1/jobs", json=spec)
    assert response.is_success, response.text
    job = service.client.job(response.json()["id"]).wait()
    assert job.summary().status == "succeeded", job.summary().error
    return job


@pytest.fixture(scope="module")
def job(service):
    return run_job(service, SPEC)


def fetch_response(service, path, **params):
    response = service.http.get(path, params=params)
    assert response.status_code == 200, response.text
    return response


def load_test_split(site_directory):
    return runpy.run_path(str(site_directory / "toy_signal" / "data.py"))["generate_splits"]()[
        "test"
    ]


def predict_amplitudes(weights, signals, adapt):
    """The BatchNorm network and its adapters, in NumPy and float64."""
    predictions = []
    for start in range(0, len(signals), BATCH_SIZE):
        x = signals[start : start + BATCH_SIZE].astype(np.float64)
        if adapt == "center":
            x = x - signals[: start + BATCH_SIZE].mean(0)
        x = np.einsum("nclk,ock->nlo", sliding_window_view(x, 5, 2), weights["0.weight"])
        x += weights["0.bias"]
        mean, variance = weights["1.running_mean"], weights["1.running_var"]
        if adapt == "batch_stats":
            mean, variance = x.mean((0, 1)), x.var((0, 1))
        x = (x - mean) / np.sqrt(variance + 1e-5) * weights["1.weight"] + weights["1.bias"]
        predictions.append(x.clip(0).mean(1) @ weights["5.weight"][0] + weights["5.bias"])
    return np.concatenate(predictions)


def test_results_match_independent_mae(service, job, site_directory, tmp_path):
    run = next(run for run in job.detail().runs if run.variant == "batch")
    weights = safetensors.numpy.load_file(
        service.client.download_weights(run.id, tmp_path / "weights.safetensors")
    )
    signals, amplitudes = load_test_split(site_directory)
    results = job.results()
    rows = results[results.method.str.startswith("batch") & (results.seed == run.seed)]
    assert set(zip(rows.corruption, rows.severity, strict=True)) == {
        ("clean", 0),
        ("drift", 1),
        ("drift", 3),
    }
    assert len(rows) == 9
    for row in rows.itertuples():
        corrupted = signals + np.linspace(0, row.severity, signals.shape[-1])
        predictions = predict_amplitudes(weights, corrupted, row.adapt)
        assert row.mae == pytest.approx(np.abs(predictions - amplitudes).mean(), rel=1e-4)
    constant_mae = np.abs(amplitudes - np.median(amplitudes)).mean()
    assert rows.query("adapt == 'none' and severity == 0").mae.item() < constant_mae / 2


def test_run_records_extension_code_and_no_accuracy(service, job):
    record = fetch_response(service, f"/api/v1/runs/{job.detail().runs[0].id}").json()["record"]
    assert [epoch["accuracy"] for epoch in record["curves"]] == [None] * 6
    assert {key for key in record["provenance"] if key.startswith("code:")} == {
        "code:task signal_regression",
        "code:model signal_cnn",
        "code:adapter center",
    }


def test_compare_uses_primary_metric(service, job):
    comparison = fetch_response(service, "/api/v1/compare", job=job.id).json()
    expected = job.results().query("severity > 0").groupby("method").mae.mean()
    assert comparison["metric"]["name"] == "mae"
    assert {m["method"]: m["mean"] for m in comparison["methods"]} == pytest.approx(dict(expected))
    by_seed = job.results().query("severity > 0").pivot_table("mae", "seed", "method")
    assert {row["method"] for row in comparison["comparisons"]} == METHODS - {"batch"}
    for row in comparison["comparisons"]:
        candidate, baseline = by_seed[row["method"]].values, by_seed["batch"].values
        assert row["p_value"] == pytest.approx(ttest_rel(candidate, baseline).pvalue, rel=1e-3)
        lower_fraction = np.less.outer(candidate, baseline).mean()
        assert row["probability_of_improvement"] == pytest.approx(lower_fraction)


def test_leaderboard_ranks_lowest_mae_first(service, job):
    groups = fetch_response(service, "/api/v1/leaderboard", dataset="sines").json()["groups"]
    expected = job.results().query("severity > 0").groupby("method").mae.mean().sort_values()
    assert [method["method"] for method in groups[0]["methods"]] == list(expected.index)


def test_pages_render_with_extension(service, job):
    run_id = job.detail().runs[0].id
    for path in f"/jobs/{job.id}", "/leaderboard":
        assert re.search(r"\bMAE\b", fetch_response(service, path).text), path
    assert "code of model signal" in fetch_response(service, f"/runs/{run_id}").text
    page = fetch_response(service, "/compare", job=job.id).text
    assert all(method in page for method in METHODS)
    assert "MAE" in page
    assert "digits" in fetch_response(service, "/new").text
    assert "sines" in fetch_response(service, "/data").text


def test_csv_export_imports_with_same_mae(service, job):
    content = fetch_response(service, "/api/v1/results", job=job.id, format="csv").text
    exported = pd.read_csv(io.StringIO(content))
    response = service.http.post("/api/v1/imports", content=content)
    assert response.is_success, response.text
    imported = service.client.job(response.json()["id"]).results()
    index = ["method", "seed", "corruption", "severity"]
    expected = dict(job.results().set_index(index).mae)
    assert set(exported.method) == METHODS
    for table in exported, imported:
        assert dict(table.set_index(index).mae) == pytest.approx(expected, rel=1e-6)


def test_submit_reuses_runs_until_extension_changes(service, job, site_directory):
    spec = SPEC | {"norms": ["batch"], "seeds": 1}
    reused = run_job(service, spec)
    assert reused.detail().runs[0].reused_from is not None
    path = site_directory / "toy_signal" / "task.py"
    source = path.read_text()
    path.write_text(source.replace("mse_loss", "l1_loss"))
    try:
        edited = run_job(service, spec)
    finally:
        path.write_text(source)
    assert edited.detail().runs[0].reused_from is None
    assert edited.results().mae[0] != reused.results().mae[0]
