"""An imported export gives the verdicts and exploratory marks of the exported jobs."""

import csv
import io
import json
from pathlib import Path

import pytest

from tests.reporting.conftest import Importer
from tests.support.scored_jobs import create_scored_job

NEW_COLUMNS = ("trained", "first_job", "pooled_as", "learning_rate", "stream", "tuning")
FIXED_RATE_CLAUSE = "; at one fixed learning rate, 0.001"


def export_results(api, job_ids, format):
    query = {"job": job_ids, "details": True, "format": "json" if "json" in format else "csv"}
    response = api.get("/api/v1/results", params=query)
    if format == "json array":
        return json.dumps(response.json()["results"])
    if format == "0.1 csv":
        rows = list(csv.reader(io.StringIO(response.text)))
        assert tuple(rows[0][-len(NEW_COLUMNS) :]) == NEW_COLUMNS
        file = io.StringIO()
        csv.writer(file).writerows(row[: -len(NEW_COLUMNS)] for row in rows)
        return file.getvalue()
    return response.content


def assert_round_trip(api, job_ids, format="csv"):
    """Import the export, and the export of that import. Return the original comparisons."""
    importer = Importer(api)
    expected = importer.compare(*({"id": job_id} for job_id in job_ids))
    if format == "0.1 csv":  # It has no learning_rate column.
        for comparison in expected["comparisons"]:
            comparison["sentence"] = comparison["sentence"].replace(FIXED_RATE_CLAUSE, "")
    for _ in range(2):
        job = importer.import_file(export_results(api, job_ids, format))
        actual = importer.compare(job)
        assert actual["comparisons"] == expected["comparisons"]
        assert actual["exploratory"] == expected["exploratory"]
        job_ids = [job["id"]]
    return expected["comparisons"]


@pytest.mark.parametrize("format", ["csv", "json", "json array", "0.1 csv"])
def test_round_trip_leaves_single_training_seed_untested(api, format):
    job_id = create_scored_job(api.app.state.database, seeds=1)
    [comparison] = assert_round_trip(api, [job_id], format)
    assert (comparison["verdict"], comparison["p_value"]) == ("inconclusive", None)


@pytest.mark.parametrize("format", ["csv", "json"])
def test_round_trip_keeps_exploratory_mark_of_grown_job(api, format):
    create_scored_job(api.app.state.database, seeds=3)
    [comparison] = assert_round_trip(
        api, [create_scored_job(api.app.state.database, seeds=5)], format
    )
    assert comparison["exploratory"]


@pytest.mark.parametrize("added_seeds", [[3, 4], [2, 3]])
def test_round_trip_pools_jobs_as_their_comparison_does(api, added_seeds):
    job_ids = [create_scored_job(api.app.state.database, seeds=seeds) for seeds in (3, added_seeds)]
    [comparison] = assert_round_trip(api, job_ids)
    assert (comparison["exploratory"], comparison["n"]) == (True, added_seeds[-1] + 1)


def test_round_trip_pools_imports(api):
    importer = Importer(api)
    header = "method,seed,corruption,severity,accuracy\n"
    files = [
        "batch,0,fog,3,.50\nbatch,1,fog,3,.52\nmine,0,fog,3,.53\nmine,1,fog,3,.57\n",
        "mine,2,fog,3,.56\nmine,3,fog,3,.58\n",
    ]
    job_ids = [importer.import_file(header + rows)["id"] for rows in files]
    assert assert_round_trip(api, job_ids)[0]["exploratory"]


def test_round_trip_keeps_baseline_of_each_job(api):
    database = api.app.state.database
    job_ids = [
        create_scored_job(database, norms=["batch"], train={"epochs": 1}),
        create_scored_job(database, norms=["batch", "instance"], train={"epochs": 2}),
    ]
    comparisons = assert_round_trip(api, job_ids)
    assert [actual["baseline"] for actual in comparisons] == ["batch [job 2]"]


def test_round_trip_keeps_default_baseline_whose_first_seed_failed(api):
    job_id = create_scored_job(
        api.app.state.database, norms=["group", "instance"], fail=[("group", 0)]
    )
    assert assert_round_trip(api, [job_id])[0]["baseline"] == "group"


def test_import_reads_export_of_first_release(api):
    text = (Path(__file__).parents[1] / "storage" / "dumps" / "0002" / "export.csv").read_text()
    job = Importer(api).import_file(text)
    exported = api.get("/api/v1/results", params={"job": job["id"], "format": "csv"}).text

    def list_rows(text):
        return sorted(row[2:27] for row in csv.reader(io.StringIO(text)))

    assert list_rows(exported) == list_rows(text)
    assert all(result["trained"] for result in Importer(api).list_results(job))
