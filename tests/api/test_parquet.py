import io

import pandas as pd
import pytest
from pyarrow import parquet

from tests.support.scored_jobs import create_scored_job

RECORD = {
    "seconds": {"train": 12.5},
    "seconds_per_sample": {"none": 0.01},
    "details": {"parameters": 1234},
    "device": "CPU",
}


def fetch_results(api, format, **query):
    response = api.get("/api/v1/results", params=query | {"format": format})
    return io.BytesIO(response.raise_for_status().content)


def test_parquet_has_csv_columns_hyperparameters_and_cost(api, monkeypatch):
    monkeypatch.setattr("jsnorm.reporting.parquet._ROW_GROUP_SIZE", 20)
    norms = ["batch", {"kind": "group", "groups": 4}]
    sweep = {"train.batch_size": [16, 32]}
    create_scored_job(api.app.state.database, norms=norms, sweep=sweep, record=RECORD)
    rows = "method,corruption,severity,accuracy\n=1+1,fog,1,0.5\n"
    api.post("/api/v1/imports", content=rows).raise_for_status()

    file = fetch_results(api, "parquet")
    assert parquet.ParquetFile(file).num_row_groups > 2
    actual = pd.read_parquet(file)
    expected = pd.read_csv(fetch_results(api, "csv"))
    assert list(actual.columns[: len(expected.columns)]) == list(expected.columns)
    for column in "job", "run", "seed", "corruption", "severity", "accuracy", "nll", "images":
        pd.testing.assert_series_equal(actual[column], expected[column], check_exact=True)
    trained, imported = actual[:-1], actual.iloc[-1]
    assert list(trained["train.batch_size"]) == [int(label[-3:-1]) for label in trained.method]
    assert set(trained["norm.groups"][trained.norm == "group"]) == {4}
    costs = trained[["parameters", "train_seconds", "evaluate_seconds", "device"]]
    assert costs.drop_duplicates().to_numpy().tolist() == [[1234, 12.5, pytest.approx(0.5), "CPU"]]
    assert imported.method == "=1+1"
    assert imported[["train.batch_size", "parameters"]].isna().all()


def test_parquet_without_results_has_columns(api):
    frame = pd.read_parquet(fetch_results(api, "parquet"))
    assert (len(frame), frame.accuracy.dtype) == (0, float)


def test_import_of_parquet_frame_keeps_methods_whose_runs_differ_in_annotations(api):
    create_scored_job(api.app.state.database, seeds=4, record=RECORD)
    file = fetch_results(api, "parquet")
    assert "a Parquet file" in api.post("/api/v1/imports", content=file.getvalue()).json()["detail"]
    frame = pd.read_parquet(file)
    frame["device"] = frame.seed.map(lambda seed: ["GPU A", "GPU B"][seed % 2])
    frame["checkpoint"] = frame.method + frame.seed.astype(str)
    response = api.post("/api/v1/imports", content=frame.to_csv(index=False))
    assert response.raise_for_status().json()["methods"] == ["batch", "instance"]
