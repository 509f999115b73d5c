import json

import pytest

from jsnorm.storage import queue
from tests.support.runs import create_outcome, run_in_transaction
from tests.support.service import create_tiny_spec


def submit_job(api, **changes):
    response = api.post("/api/v1/jobs", json=create_tiny_spec(**changes))
    assert response.status_code == 201, response.text
    return response.json()["id"]


def list_job_ids(api, **query):
    return [job["id"] for job in api.get("/api/v1/jobs", params=query).json()["jobs"]]


def test_submit_job_stores_defaults(api):
    job = api.get(f"/api/v1/jobs/{submit_job(api, train={}, evaluate={})}").json()
    assert (job["status"], job["methods"]) == ("queued", ["batch", "instance"])
    assert [(run["variant"], run["seed"]) for run in job["runs"]] == [
        ("batch", 0),
        ("instance", 0),
        ("batch", 1),
        ("instance", 1),
    ]
    assert job["spec"]["train"]["epochs"] == 30
    assert job["spec"]["evaluate"]["images"] == [0, 500]
    assert api.get("/api/v1/runs/3").json()["plan"]["seed"] == 1
    assert api.post("/api/v1/jobs/preview", json=job["spec"]).json()["spec"] == job["spec"]


@pytest.mark.parametrize(
    ("changes", "field", "nearest"),
    [
        ({"evaluate": {"severities": [6]}}, "evaluate.severities.0", 5),
        ({"evaluate": {"images": [0, 501]}}, "evaluate.images.1", 500),
        ({"nroms": []}, "nroms", "norms"),
        ({"dataset": "cifar-10"}, "dataset", "cifar10"),
    ],
)
def test_submit_job_rejects_invalid_spec(api, changes, field, nearest):
    response = api.post("/api/v1/jobs", json=create_tiny_spec(**changes))
    [problem] = response.json()["problems"]
    assert (response.status_code, problem["field"], problem["nearest"]) == (422, field, nearest)
    assert list_job_ids(api) == []


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"\\ud800": 1}',
        b'{"dataset": "\\ud800"}',
        b'{"dataset": "digits", "model": "simple_cnn", "norms": ["\\ud800"]}',
        b'{"dataset": "digits", "model": "simple_cnn", "norms": ["batch"], "train": {"lr": NaN}}',
        b'{"dataset": "digits", "model": "simple_cnn", "norms": ["batch"], "sweep": {"train.lr": '
        + b"[" * 600
        + b"]" * 600
        + b"}}",
    ],
    ids=range(10),
)
def test_submit_job_rejects_malformed_body(api, body):
    response = api.post("/api/v1/jobs", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code in (400, 422)
    assert response.json()["detail"]
    assert list_job_ids(api) == []


@pytest.mark.parametrize("path", ["/api/v1/jobs", "/api/v1/jobs/preview"])
@pytest.mark.parametrize("key", ["seeds", "epochs"])
def test_spec_routes_reject_duplicate_key(api, path, key):
    body = json.dumps(create_tiny_spec()).replace(f'"{key}"', f'"{key}": 3, "{key}"')
    response = api.post(path, content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 422
    assert f"key {key!r}" in response.json()["detail"]
    assert list_job_ids(api) == []


def test_list_jobs_filters_and_paginates(api):
    first = submit_job(api, name="100% of the Paper", tags=["paper", "v1"])
    second = submit_job(api, name="1000 of it", norms=["r_layer"], tags=["v1"])
    api.post(f"/api/v1/jobs/{second}/cancel")
    assert list_job_ids(api) == [second, first]
    assert list_job_ids(api, limit=1, offset=1) == [first]
    assert list_job_ids(api, search="100%") == list_job_ids(api, search="PAPER of") == [first]
    assert list_job_ids(api, search="r_layer") == list_job_ids(api, status="cancelled") == [second]
    assert list_job_ids(api, tag=["v1", "paper"]) == list_job_ids(api, status="queued") == [first]
    amended = api.patch(f"/api/v1/jobs/{first}", json={"name": "Final", "tags": ["v2"]}).json()
    assert (amended["name"], amended["tags"]) == ("Final", ["v2"])
    assert list_job_ids(api, tag="v1") == [second]


def test_list_jobs_search_ignores_unicode_case(api):
    job_id = submit_job(api, name="Étude über Rauschen")
    assert list_job_ids(api, search="étude ÜBER") == [job_id]


def test_delete_job_removes_data_and_retires_id(api):
    job_id = submit_job(api, norms=["batch"], seeds=1)
    assert api.delete(f"/api/v1/jobs/{job_id}").status_code == 409
    database = api.app.state.database
    run_in_transaction(
        database,
        queue.complete_run,
        run_in_transaction(database, queue.claim_run, "any", "w"),
        create_outcome(),
        "",
    )
    api.app.state.artifacts.write("runs/1/1/weights.safetensors", b"weights")
    assert api.post(f"/api/v1/jobs/{job_id}/retry").status_code == 409
    assert api.delete(f"/api/v1/jobs/{job_id}").status_code == 204
    assert api.get(f"/api/v1/jobs/{job_id}").status_code == 404
    assert api.get("/api/v1/runs/1").status_code == 404
    assert not api.app.state.artifacts.exists("runs/1")
    assert submit_job(api) != job_id


def test_submit_job_requires_unused_confirmation_seeds(api):
    first = submit_job(api)
    response = api.post("/api/v1/jobs", json=create_tiny_spec(confirms=first, seeds=[1, 2]))
    assert (response.status_code, response.json()["problems"][0]["nearest"]) == (422, 2)
    assert (
        api.post("/api/v1/jobs", json=create_tiny_spec(confirms=99, seeds=[5])).status_code == 422
    )
    second = submit_job(api, confirms=first, seeds=[2, 3])
    assert api.get(f"/api/v1/jobs/{second}").json()["confirms"] == first


def test_submit_job_honors_idempotency_key(api):
    key = {"Idempotency-Key": "abc"}
    ids = {
        api.post("/api/v1/jobs", json=create_tiny_spec(), headers=key).json()["id"]
        for _ in range(2)
    }
    assert list(ids) == list_job_ids(api)
    assert api.post("/api/v1/jobs", json=create_tiny_spec(seeds=9), headers=key).status_code == 409


def test_metrics_count_runs_and_requests(api):
    submit_job(api)
    metrics = api.get("/api/v1/metrics").text
    assert 'jsnorm_runs{status="queued"} 4.0' in metrics
    assert 'jsnorm_request_seconds_count{handler="submit_job",status="201"}' in metrics
