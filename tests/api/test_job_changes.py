"""Editing, finding and timing stored jobs, and the defaults of imported ones."""

import pytest
from sqlalchemy import update

from jsnorm.storage.jobs import load_running_seconds
from jsnorm.storage.tables import runs
from tests.dashboard.helpers import build_results_csv, import_job
from tests.support.scored_jobs import create_scored_job


def test_patch_adds_and_removes_tags_within_limit(api):
    path = f"/api/v1/jobs/{import_job(api, ['a'])}"
    api.patch(path, json={"tags": ["a", "b"]})
    assert api.patch(path, json={"add_tags": ["c"], "remove_tags": ["a"]}).json()["tags"] == [
        "b",
        "c",
    ]
    response = api.patch(path, json={"name": "New", "add_tags": list(map(str, range(19)))})
    assert (response.status_code, api.get(path).json()["name"]) == (422, "Imported")


def test_patch_of_import_equals_options_at_import(api):
    options = {"dataset": "CIFAR-10", "origin": "published", "images": 100}
    content = build_results_csv(["a"]) + "a,0,clean,0,0.9\n"
    expected_job = api.post("/api/v1/imports", content=content, params=options).json()["id"]
    job = api.post("/api/v1/imports", content=content).json()["id"]
    assert api.patch(f"/api/v1/jobs/{job}", json=options).json()["dataset"] == "cifar10"

    def list_results(job_id):
        results = api.get(f"/api/v1/results?job={job_id}").json()["results"]
        return [result | dict.fromkeys(["job", "run", "first_job"]) for result in results]

    assert list_results(job) == list_results(expected_job)


def test_patch_rejects_invalid_description_of_data(api, database):
    counted = api.post("/api/v1/imports?images=5", content=build_results_csv(["a"])).json()["id"]
    for job, changes, message in [
        (create_scored_job(database), {"dataset": "cifar10"}, "its data is fixed"),
        (counted, {"dataset": "solids"}, "is for point"),
        (counted, {"images": 6}, "on 5 test images"),
        (counted, {"origin": "published"}, "need their dataset"),
    ]:
        assert message in api.patch(f"/api/v1/jobs/{job}", json=changes).json()["detail"]


def test_import_with_same_key_and_content_is_stored_once(api):
    def import_with_key(methods):
        content, headers = build_results_csv(methods), {"Idempotency-Key": "key"}
        return api.post("/api/v1/imports", content=content, headers=headers).json()["id"]

    assert [import_with_key(methods) for methods in ("a", "a", "b")] == [1, 1, 2]


def test_search_finds_job_by_id(api):
    for name in "first", "second", "table 2":
        import_job(api, ["a"], name=name)
    for search, expected in {"2": [3, 2], "#1": [1], "Job 1": [1], "second #1": []}.items():
        page = api.get("/api/v1/jobs", params={"search": search}).json()
        assert [job["id"] for job in page["jobs"]] == expected


def test_running_seconds_exclude_waits_and_count_overlap_once(database):
    job = create_scored_job(database, seeds=2)
    intervals = [(100, 110), (102, 104), (105, 112), (500, 503)]
    with database.write() as connection:
        for run_id, (start, end) in enumerate(intervals, 1):
            statement = update(runs).where(runs.c.id == run_id)
            connection.execute(statement.values(started_at=start, finished_at=end))
        assert load_running_seconds(connection, [job]) == {job: 15}


def test_leaderboard_gives_tied_methods_one_rank(api):
    scores = {"a": (0.9, 0.9), "b": (0.1, 0.7), "c": (0.3, 0.5), "d": (0.1, 0.1)}
    rows = [f"{m},{seed},fog,1,{s}\n" for m in scores for seed, s in enumerate(scores[m])]
    api.post(
        "/api/v1/imports", content="method,seed,corruption,severity,accuracy\n" + "".join(rows)
    )
    [group] = api.get("/api/v1/leaderboard").json()["groups"]
    assert [method["rank"] for method in group["methods"]] == [1, 2, 2, 4]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_default_baseline_is_conventional_one(api):
    for methods, expected in [
        (["Ours", "BatchNorm"], "BatchNorm"),
        (["GN", "BN"], "BN"),
        (["Tent", "BN", "Source"], "Source"),
        (["Batch Renorm", "GN (baseline)"], "GN (baseline)"),
        (["JSNorm (ours)", "GN", "LN"], "GN"),
    ]:
        assert (
            api.get(f"/api/v1/compare?job={import_job(api, methods)}").json()["baseline"]
            == expected
        )


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_label_denotes_its_sweep_points(api, database):
    norms = ["batch", {"kind": "group", "label": "Ours"}]
    job = create_scored_job(database, norms=norms, seeds=2, sweep={"train.epochs": [1, 2]})
    comparisons = api.get(f"/api/v1/compare?job={job}&baseline=Ours").json()["comparisons"]
    assert [(item["method"], item["baseline"]) for item in comparisons] == [
        (f"batch(epochs={epochs})", f"Ours(epochs={epochs})") for epochs in (1, 2)
    ]
