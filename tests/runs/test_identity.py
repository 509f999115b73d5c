"""Run identity through the API: pinned runs, reuse counts, pooling, and exploratory verdicts."""

import json
import os

import numpy as np
import pytest
from sqlalchemy import delete, select, update

import jsnorm
from jsnorm.runs.identity import compute_variant_key
from jsnorm.spec.plan import RunPlan
from jsnorm.storage import queue
from jsnorm.storage.migrate import open_database
from jsnorm.storage.tables import runs, scores
from tests.support.runner import build_tiny_plan
from tests.support.runs import create_outcome, run_in_transaction
from tests.support.scored_jobs import SPEC, create_scored_job, generate_results
from tests.support.service import Service, create_tiny_spec

pytestmark = pytest.mark.slow

PLUGIN = """
from torch import nn

GAIN = 1

class Norm(nn.BatchNorm2d):
    def forward(self, x):
        return GAIN * super().forward(x)
"""


def fetch_comparison(api, *job_ids, **options):
    response = api.get("/api/v1/compare", params={"job": job_ids, **options})
    assert response.status_code == 200, response.text
    return response.json()


def import_scores(api, accuracies, **options):
    """`accuracies` maps a method to its accuracy by seed."""
    rows = [f'"{m}",{seed},fog,3,{a}' for m in accuracies for seed, a in accuracies[m].items()]
    content = "\n".join(["method,seed,corruption,severity,accuracy", *rows])
    return (
        api.post("/api/v1/imports", content=content, params=options).raise_for_status().json()["id"]
    )


def list_pairs(comparison):
    return [(row["method"], row["baseline"]) for row in comparison["comparisons"]]


def test_compute_variant_key_is_stable():
    """Stored keys depend on it. A changed default or formula needs a migration."""
    plan = build_tiny_plan({"norms": "r_layer"}).model_dump(mode="json")
    assert compute_variant_key(plan) == "29c28b32ea225e80447b0c06"


def test_compute_variant_key_ignores_absent_defaults():
    plan = build_tiny_plan({"norms": "r_layer"}).model_dump(mode="json")
    expected = compute_variant_key(plan)
    del plan["train"]["label_smoothing"], plan["norm"]["lambda_init"]
    assert compute_variant_key(plan) == expected
    plan["train"]["label_smoothing"] = 0.1
    assert compute_variant_key(plan) != expected


@pytest.mark.parametrize(
    ("imports", "expected"),
    [
        ([{"batch": [0, 1, 2], "mine": [0, 1, 2]}, {"mine": [3, 4, 5]}], True),
        ([{"batch": [0, 1, 2], "mine": [0, 1, 2]}, {"batch": [3]}], True),
        ([{"batch": [0, 1]}, {"mine": [0, 1]}, {"batch": [2, 3]}, {"mine": [2, 3]}], True),
        ([{"batch": [0, 1]}, {"batch": [2, 3]}, {"mine": [0, 1, 2, 3]}], False),
        ([{"batch": [0, 1, 2]}, {"mine": [0, 1, 2]}], False),
    ],
)
def test_compare_marks_seeds_added_by_imports(api, imports, expected):
    job_ids = [
        import_scores(api, {m: {s: 0.5 + len(m) * s / 100 for s in seeds[m]} for m in seeds})
        for seeds in imports
    ]
    assert fetch_comparison(api, *job_ids)["exploratory"] is expected
    assert fetch_comparison(api, *reversed(job_ids))["exploratory"] is expected


@pytest.mark.parametrize("delete_first", [False, True])
def test_compare_marks_grown_spec_without_reuse(api, delete_first):
    database = api.app.state.database
    first = create_scored_job(database)
    if delete_first:
        api.delete(f"/api/v1/jobs/{first}").raise_for_status()
    assert fetch_comparison(api, create_scored_job(database, seeds=6, reuse=False))["exploratory"]
    assert not fetch_comparison(api, create_scored_job(database, seeds=[10, 11, 12]))["exploratory"]


def test_compare_ignores_job_cancelled_before_any_result(api):
    database = api.app.state.database
    api.post(f"/api/v1/jobs/{create_scored_job(database, runs=0)}/cancel").raise_for_status()
    assert not fetch_comparison(api, create_scored_job(database, seeds=6))["exploratory"]


def test_submit_assigns_unused_seeds_to_each_confirmation(api):
    first = create_scored_job(api.app.state.database)

    def submit_confirmation(**headers):
        job = api.post("/api/v1/jobs", json=SPEC | {"confirms": first}, headers=headers).json()
        return api.get(f"/api/v1/jobs/{job['id']}").json()["spec"]["seeds"]

    assert [submit_confirmation(), submit_confirmation()] == [[3, 4, 5], [6, 7, 8]]
    key = {"Idempotency-Key": "once"}
    assert [submit_confirmation(**key), submit_confirmation(**key)] == [[9, 10, 11]] * 2


@pytest.mark.parametrize("delete_first", [False, True])
def test_submit_rejects_confirmation_on_seeds_of_any_earlier_job(api, delete_first):
    database = api.app.state.database
    first, second = create_scored_job(database), create_scored_job(database, seeds=[3, 4, 5])
    if delete_first:
        api.delete(f"/api/v1/jobs/{first}").raise_for_status()
    response = api.post("/api/v1/jobs", json=SPEC | {"confirms": second, "seeds": [1, 2, 9]})
    assert response.status_code == 422
    assert f"job {first} has 1" in response.text


def test_compare_separates_numerics_versions(api):
    database = api.app.state.database
    old = create_scored_job(database, provenance={"numerics": "1"})
    new = create_scored_job(database, seeds=[3, 4, 5], provenance={"numerics": "2"})
    assert list_pairs(fetch_comparison(api, old, new)) == [
        ("instance [job 1]", "batch [job 1]"),
        ("instance [job 2]", "batch [job 2]"),
    ]


def test_compare_separates_versions_within_stored_job(api):
    database = api.app.state.database
    job_id = create_scored_job(database, seeds=5, provenance={"code:norm": "before"})
    edited = (runs.c.seed > 2) & (runs.c.variant == "instance")
    with database.write() as connection:
        connection.execute(update(runs).where(edited).values(provenance='{"code:norm": "after"}'))
    assert {
        method["method"]: method["seeds"] for method in fetch_comparison(api, job_id)["methods"]
    } == {
        "batch": [0, 1, 2, 3, 4],
        "instance [job 1, version 1]": [0, 1, 2],
        "instance [job 1, version 2]": [3, 4],
    }


def test_compare_pairs_sweep_point_with_its_own_baseline(api):
    database = api.app.state.database
    swept = create_scored_job(database, sweep={"model": ["simple_cnn", "resnet20"]})
    others = [create_scored_job(database, norms=["batch"], train={"epochs": n}) for n in (1, 2)]
    comparison = fetch_comparison(api, swept, *others)
    assert list_pairs(comparison) == [
        ("instance(model=simple_cnn)", "batch(model=simple_cnn)"),
        ("instance(model=resnet20)", "batch(model=resnet20)"),
    ]
    assert comparison["comparisons"] == fetch_comparison(api, swept)["comparisons"]


def test_leaderboard_ranks_imports_together_only_on_stated_images(api):
    for name in "a", "b":
        import_scores(api, {name: {0: 0.5}}, dataset="cifar10")
    for name in "c", "d":
        import_scores(api, {name: {0: 0.5}}, dataset="cifar10", origin="published", images=10000)
    groups = api.get("/api/v1/leaderboard").json()["groups"]
    assert [([m["method"] for m in g["methods"]], g["images_stated"]) for g in groups] == [
        (["c", "d"], True),
        (["a"], False),
        (["b"], False),
    ]
    assert api.get("/leaderboard").text.count("does not specify its test images") == 2


@pytest.mark.parametrize("adapt", [["none", "batch_stats"], ["batch_stats"]])
def test_complete_run_never_changes_stored_results(api, adapt):
    database = api.app.state.database
    job_id = create_scored_job(database, runs=1, norms=["plugin/mine"], evaluate={"adapt": adapt})
    before = api.get("/api/v1/results").json()
    claim = run_in_transaction(database, queue.claim_run, "any", "worker")
    plan = RunPlan.model_validate(claim.plan)
    plan.evaluate.adapt = ["none"]
    unadapted = create_outcome().model_copy(update={"cells": list(generate_results(plan))})
    assert not run_in_transaction(database, queue.complete_run, claim, unadapted, "")
    assert api.get("/api/v1/results").json() == before
    assert "batch statistics" in api.get(f"/api/v1/jobs/{job_id}").json()["error"]


@pytest.fixture(scope="module")
def plugin_service(tmp_path_factory):
    """A service whose worker has the plugins in `service.plugin_path`."""
    directory = tmp_path_factory.mktemp("plugin")
    metadata = directory / "lab-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[jsnorm.norms]\nmine = pinned_lab:Norm\n")
    (directory / "pinned_lab.py").write_text(PLUGIN)
    path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    with Service(tmp_path_factory.mktemp("service"), env={"PYTHONPATH": path}) as service:
        service.plugin_path = directory / "pinned_lab.py"
        yield service


def run_then_cancel(service, spec):
    """Return a job of two seeds whose first has succeeded and whose second is cancelled."""
    job = service.client.submit(spec | {"seeds": 2}).wait()
    database = open_database(service.settings.database_url)
    with database.write() as connection:
        second = select(runs.c.id).where(runs.c.job_id == job.id, runs.c.seed == 1)
        connection.execute(delete(scores).where(scores.c.run_id.in_(second)))
        connection.execute(
            update(runs).where(runs.c.id.in_(second)).values(status="cancelled", weights=None)
        )
    database.engine.dispose()
    return job


def test_retry_rejects_edited_plugin_until_it_is_restored(plugin_service):
    client, spec = plugin_service.client, create_tiny_spec(norms=["plugin/mine"])
    job = run_then_cancel(plugin_service, spec)
    assert client.preview(spec).reused_runs == 1
    plugin_service.plugin_path.write_text(PLUGIN.replace("GAIN = 1", "GAIN = 2"))
    assert client.preview(spec).reused_runs == 0
    summary = job.retry().wait().summary()
    assert (summary.run_counts["succeeded"], summary.run_counts["failed"]) == (1, 1)
    assert "the code of norm plugin/mine changed" in summary.error
    edited = client.submit(spec).wait()
    assert edited.results().nll[0] != job.results().nll[0]
    plugin_service.plugin_path.write_text(PLUGIN)
    assert job.retry().wait().summary().status == "succeeded"


def test_retry_rejects_replaced_training_images(plugin_service, tmp_path):
    def install_dataset(training_seed):
        x_test, x_train = (
            np.random.default_rng(seed).integers(0, 255, (64, 8, 8, 3), np.uint8)
            for seed in (0, training_seed)
        )
        labels = np.arange(64) % 2
        path = tmp_path / "noise.npz"
        np.savez(path, x_train=x_train, y_train=labels, x_test=x_test, y_test=labels)
        jsnorm.import_data(path, "noise", replace=True, settings=plugin_service.settings)

    install_dataset(1)
    job = run_then_cancel(plugin_service, create_tiny_spec(dataset="noise"))
    install_dataset(2)
    summary = job.retry().wait().summary()
    assert (summary.run_counts["succeeded"], summary.run_counts["failed"]) == (2, 2)
    assert "the training images changed" in summary.error


def test_run_prints_reused_and_trained_counts(plugin_service, tmp_path):
    spec = create_tiny_spec(norms=["group"], sweep={"evaluate.adapt_batch_size": [4, 8]})
    spec["evaluate"]["adapt"] = "tent"
    plugin_service.client.submit(spec | {"seeds": 1}).wait()
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    result = plugin_service.run_cli("run", tmp_path / "spec.json", "--json")
    assert "Runs: 3 reused, 1 to train." in result.stderr
    job = plugin_service.client.job(json.loads(result.stdout)["jobs"][0]["id"])
    assert sum(run.reused_from is not None for run in job.detail().runs) == 3
