"""Tuning through the API, with a simulated worker whose scores are a known function of the rate."""

import math
from io import BytesIO
from zipfile import ZipFile

import pytest
import yaml
from bs4 import BeautifulSoup

from jsnorm.schemas.records import CellResult, DataIdentity, RunOutcome, RunRecord
from jsnorm.services.tuning import advance_tuning
from jsnorm.spec.plan import RunPlan
from jsnorm.storage import queue
from tests.support.runs import run_in_transaction

SPEC = {
    "dataset": "digits",
    "model": "simple_cnn",
    "norms": ["batch", "instance"],
    "seeds": 5,
    "evaluate": {"corruptions": ["fog", "spatter"], "severities": [3]},
}
BEST_LR = {"batch": 0.01, "instance": 0.001}


def score_by_distance(plan, corruption):
    """Accuracy falls by 10 points for each decade from the norm's best rate."""
    return 0.8 - 0.1 * abs(math.log10(plan.train.lr / BEST_LR[plan.norm.kind]))


def build_outcome(plan, get_score):
    record = RunRecord(
        details={"parameters": 1234}, seconds={"train": 2.0}, seconds_per_sample={"none": 0.001}
    )
    if get_score(plan, "clean") is None:
        return RunOutcome(cells=[], record=RunRecord(), training_key="key", weights=None)
    # Over seeds 0 to 4, each norm gets the same zero-mean noise in another order.
    noise = 0.0005 * (plan.seed * (len(plan.norm.kind) + 1) % 5 - 2)
    data = DataIdentity(dataset="digits", source=str(bool(plan.validation)), origin="generated")
    cells = [
        CellResult(
            corruption=corruption,
            severity=severity,
            data=data,
            images=500,
            metrics={"accuracy": get_score(plan, corruption) + noise},
        )
        for corruption, severity in plan.evaluate.cells
    ]
    return RunOutcome(cells=cells, record=record, training_key="key", weights="weights")


def work(api, get_score=score_by_distance, max_count=1000):
    """Execute runs until none is left, and return their plans. A string score is a failure."""
    database, plans = api.app.state.database, []
    while len(plans) < max_count:
        advance_tuning(database)
        if (claim := run_in_transaction(database, queue.claim_run, "any", "worker")) is None:
            break
        plans.append(plan := RunPlan.model_validate(claim.plan))
        run_in_transaction(database, queue.pin_provenance, claim.run_id, claim.attempt, {})
        if isinstance(reason := get_score(plan, "clean"), str):
            run_in_transaction(database, queue.fail_run, claim, reason, "", False)
        else:
            outcome = build_outcome(plan, get_score)
            run_in_transaction(database, queue.complete_run, claim, outcome, "")
    return plans


def submit(api, **changes):
    response = api.post("/api/v1/jobs", json=SPEC | changes)
    assert response.status_code == 201, response.text
    return response.json()["id"]


def get_json(api, path, **params):
    response = api.get(f"/api/v1/{path}", params=params)
    assert response.status_code == 200, response.text
    return response.json()


def list_rates(plans, kind, is_tuning=True):
    selected = [p for p in plans if p.norm.kind == kind and bool(p.validation) == is_tuning]
    return sorted({plan.train.lr for plan in selected})


def test_tuning_extends_grid_and_selects_each_best_rate(api):
    job_id = submit(api)
    plans = work(api)
    assert list_rates(plans, "batch") == [0.0003, 0.001, 0.003, 0.01, 0.03]
    assert list_rates(plans, "instance") == [0.0003, 0.001, 0.003]
    assert {kind: list_rates(plans, kind, False) for kind in BEST_LR} == {
        kind: [lr] for kind, lr in BEST_LR.items()
    }
    assert {plan.train.optimizer for plan in plans} == {"adam"}
    assert {plan.seed for plan in plans if plan.validation}.isdisjoint(range(5))
    comparison = get_json(api, "compare", job=job_id)
    assert comparison["comparisons"][0]["verdict"] == "equivalent"
    expected = "(lr 0.0003, 0.001, 0.003, 0.01 and 0.03): "
    for text in comparison["summary"], comparison["protocol"]["description"]:
        assert expected in text
        assert "batch at lr=0.01" in text
    tuning = comparison["methods"][0]["tuning"]
    assert tuning["corruptions"] == ["speckle_noise", "gaussian_blur", "saturate"]
    assert comparison["methods"][0]["cost"] == {
        "parameters": 1234,
        "train_seconds": 2.0,
        "evaluate_seconds": 1.5,
        "devices": [],
    }
    for table_format in "markdown", "latex", "csv":
        text = api.get("/api/v1/compare", params={"job": job_id, "format": table_format}).text
        assert "0.0003" in text
        assert "1,234" in text or "1234" in text


def test_tuning_runs_are_hidden_but_count_as_progress(api):
    job_id = submit(api)
    work(api, max_count=3)
    job = get_json(api, f"jobs/{job_id}")
    assert (job["status"], len(job["runs"]), job["run_counts"]["queued"]) == ("running", 10, 10)
    assert job["tuning_run_counts"]["succeeded"] == 3
    assert job["progress"] == pytest.approx(3 / 22)
    assert "3 of 12 tuning runs" in api.get("/").text
    work(api)
    assert get_json(api, "jobs")["total"] == 1
    assert {row["seed"] for row in get_json(api, "results")["results"]} == set(range(5))
    [group] = get_json(api, "leaderboard")["groups"]
    assert [method["n"] for method in group["methods"]] == [5, 5]
    assert submit(api) == job_id + 1


def test_selection_ignores_job_corruptions_which_weaken_verdict(api):
    def get_score(plan, corruption):
        if plan.norm.kind == "instance":
            return score_by_distance(plan, corruption) + 0.05
        if corruption in ("fog", "spatter") and plan.train.lr == 0.003:
            return 0.86
        return score_by_distance(plan, corruption)

    job_id = submit(api)
    assert list_rates(work(api, get_score), "batch", False) == [0.01]
    comparison = get_json(api, "compare", job=job_id, by="corruption")
    [difference] = comparison["comparisons"]
    assert difference["p_adjusted"] < 0.001
    assert difference["verdict"] == "inconclusive"
    assert "batch at lr=0.003 could change the verdict (+6.00 points" in difference["sentence"]
    assert {part["comparisons"][0]["verdict"] for part in comparison["breakdowns"]} == {
        "inconclusive"
    }
    for options, expected in [
        ({"baseline": "instance", "metric": "error"}, "inconclusive"),
        ({"corruption": "clean"}, "better"),
    ]:
        assert (
            get_json(api, "compare", job=job_id, **options)["comparisons"][0]["verdict"] == expected
        )
    for export_format in {"format": "csv"}, {}:
        export = api.get("/api/v1/results", params={"job": job_id, **export_format}).content
        imported_id = api.post("/api/v1/imports", content=export).raise_for_status().json()["id"]
        assert get_json(api, "compare", job=imported_id)["summary"] == comparison["summary"]


def test_diverged_candidates_lose(api):
    job_id = submit(api, norms=["batch"])
    plans = work(api, lambda plan, _: None if plan.train.lr > 0.0002 else plan.train.lr * 1000)
    assert list_rates(plans, "batch", False) == [0.0001]
    assert get_json(api, f"jobs/{job_id}")["status"] == "succeeded"
    job_id = submit(api, norms=["batch"])
    work(api, lambda *_: None)
    assert "diverged with each of the 5" in get_json(api, f"jobs/{job_id}")["error"]


def test_best_rate_at_limit_is_noted(api):
    job_id = submit(api, norms=["batch"])
    work(api, lambda plan, _: 0.5 + plan.train.lr)
    assert (
        "best at the limit of the grid, lr=0.03" in get_json(api, "compare", job=job_id)["notes"][0]
    )


def test_failed_tuning_run_fails_its_method_until_retry(api):
    def get_score(plan, corruption):
        is_failing = (plan.norm.kind, plan.train.lr) == ("batch", 0.003)
        return "out of memory" if is_failing else score_by_distance(plan, corruption)

    job_id = submit(api)
    work(api, get_score)
    job = get_json(api, f"jobs/{job_id}")
    assert (job["run_counts"]["failed"], job["run_counts"]["succeeded"]) == (5, 5)
    assert job["error"] == "tuning batch(lr=0.003): out of memory"
    api.post(f"/api/v1/jobs/{job_id}/retry").raise_for_status()
    assert list_rates(work(api), "batch", False) == [0.01]
    assert get_json(api, f"jobs/{job_id}")["status"] == "succeeded"


def test_cancel_retry_and_delete_cover_tuning_runs(api):
    job_id = submit(api)
    work(api, max_count=2)
    assert api.post(f"/api/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    assert work(api) == []
    api.post(f"/api/v1/jobs/{job_id}/retry").raise_for_status()
    assert len(work(api)) == 16 + 10 - 2
    api.delete(f"/api/v1/jobs/{job_id}").raise_for_status()
    assert get_json(api, "leaderboard")["datasets"] == []


@pytest.mark.parametrize(
    ("first_changes", "expected"), [({}, BEST_LR), ({"train": {"lr": 0.002}}, {"batch": 0.002})]
)
def test_confirmation_keeps_values_of_first_job(api, first_changes, expected):
    first_id = submit(api, **first_changes)
    work(api)
    second_id = submit(api, confirms=first_id)
    plans = work(api)
    assert not any(plan.validation for plan in plans)
    assert all(list_rates(plans, kind, False) == [lr] for kind, lr in expected.items())
    first, second = (get_json(api, "compare", job=job_id) for job_id in (first_id, second_id))
    assert second["protocol"]["tuning"] == first["protocol"]["tuning"]
    assert not second["exploratory"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "file_count"),
    [
        ({}, 2),
        ({"norms": ["batch", {"kind": "instance", "label": "Ours"}]}, 2),
        ({"norms": [{"kind": "batch", "label": "A"}], "sweep": {"train.epochs": [1, 2]}}, 2),
        ({"norms": ["batch", {"kind": "batch", "penalty": "ridge"}]}, 1),
    ],
)
def test_archived_specs_of_confirmation_rerun_its_plans_without_tuning(api, changes, file_count):
    first_id = submit(api, seeds=2, **changes)
    work(api)
    job_id = submit(api, seeds=2, confirms=first_id, **changes)
    expected = sorted(plan.model_dump_json() for plan in work(api))
    with ZipFile(BytesIO(api.get(f"/api/v1/jobs/{job_id}/archive").content)) as archive:
        specs = [yaml.safe_load(archive.read(n)) for n in archive.namelist() if n.endswith(".yaml")]
    assert len(specs) == file_count
    rerun_ids = [api.post("/api/v1/jobs", json=s).raise_for_status().json()["id"] for s in specs]
    assert sorted(plan.model_dump_json() for plan in work(api)) == expected
    original, rerun = (get_json(api, "compare", job=ids) for ids in (job_id, rerun_ids))
    assert [(m["method"], m["mean"]) for m in rerun["methods"]] == [
        (m["method"], m["mean"]) for m in original["methods"]
    ]


def test_confirmation_rejects_unfinished_tuning(api):
    response = api.post("/api/v1/jobs", json=SPEC | {"confirms": submit(api)})
    assert response.status_code == 422
    assert "has not finished tuning" in response.text


def test_grown_tuned_spec_is_exploratory(api):
    submit(api, seeds=3)
    work(api)
    job_id = submit(api)
    work(api)
    assert get_json(api, "compare", job=job_id)["exploratory"]


def test_tune_selects_train_keys_and_norm_options(api):
    tune = {"train.dropout": [0, 0.2], "norm.lambda_init": [0.01, 0.1]}
    job_id = submit(api, norms=["batch", "r_layer"], train={"lr": 0.001}, tune=tune)
    work(api, lambda p, _: 0.5 + p.train.dropout - p.norm.options.get("lambda_init", 0))
    comparison = get_json(api, "compare", job=job_id)
    assert [method["tuning"]["selected"] for method in comparison["methods"]] == [
        {"train.dropout": 0.2},
        {"train.dropout": 0.2, "norm.lambda_init": 0.01},
    ]
    assert "at one fixed learning rate, 0.001" in comparison["summary"]
    assert "norm.lambda_init: selection score" in api.get(f"/jobs/{job_id}").text


@pytest.mark.parametrize("changes", [{"tune": False}, {"train": {"lr": 0.001}}])
def test_fixed_rate_is_not_tuned_and_is_stated(api, changes):
    job_id = submit(api, **changes)
    assert len(work(api)) == 10
    assert "at one fixed learning rate, 0.001" in get_json(api, "compare", job=job_id)["summary"]


def test_picking_best_sweep_point_is_exploratory(api):
    job_id = submit(api, sweep={"train.lr": [0.001, 0.01]})
    assert len(work(api)) == 20
    for options, expected in [
        ({}, False),
        ({"baseline": "batch", "method": "instance"}, False),
        ({"method": "instance(lr=0.01)"}, False),
        ({"method": "instance(lr=0.001)"}, True),
        ({"baseline": "batch(lr=0.01)"}, True),
    ]:
        assert get_json(api, "compare", job=job_id, **options)["exploratory"] is expected, options


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tune": {"train.rl": [1]}}, "nearest valid value is 'train.lr'"),
        ({"tune": {"train.images": [[0, 10]]}}, "cannot be tuned"),
        ({"tune": {"norm.lambda_init": [0.1]}}, "none of the norms has"),
        ({"tune": {"train.lr": [0.1, -1]}}, "tune.train.lr"),
        ({"tune": {"train.lr": [0.1]}, "train": {"lr": 0.1}}, "set it to null"),
        ({"tune": {"train.epochs": [1]}, "sweep": {"train.epochs": [1]}}, "also under sweep"),
        ({"tune": {"train.epochs": list(range(1, 20))}}, "133 candidates"),
        ({"tune": [0.1]}, "expected true, false"),
        ({"train": {"images": [0, 4]}}, "tuning needs 10 training images"),
    ],
)
def test_preview_rejects_invalid_tuning(api, changes, message):
    response = api.post("/api/v1/jobs/preview", json=SPEC | changes)
    assert response.status_code == 422
    assert message in response.text


@pytest.mark.parametrize(
    ("changes", "optimizers", "rates"),
    [
        ({}, ["adam"], [0.0003, 0.001, 0.003]),
        ({"model": "timm/resnet18", "pretrained": True}, ["adamw"], [0.00003, 0.0001, 0.0003]),
        ({"tune": {"train.lr": [0.01, 0.1]}}, ["sgd"], [0.01, 0.1]),
        (
            {"tune": {"train.optimizer": ["adam", "sgd"]}},
            ["adam", "sgd"],
            [0.0003, 0.001, 0.003, 0.03, 0.1, 0.3],
        ),
    ],
)
def test_preview_shows_grid_and_optimizers(api, changes, optimizers, rates):
    preview = api.post("/api/v1/jobs/preview", json=SPEC | changes).raise_for_status().json()
    assert (preview["optimizers"], sorted(preview["tuning_grid"]["train.lr"])) == (
        optimizers,
        rates,
    )
    assert (preview["runs"], preview["tuning_runs"]) == (10, 2 * 2 * len(rates))
    extension_count = 0 if "train.lr" in changes.get("tune", {}) else 2 * len(optimizers)
    assert preview["max_tuning_runs"] == 2 * 2 * (len(rates) + extension_count)


def test_form_copy_keeps_optimizer_and_tuning(api):
    job_id = submit(api, train={"lr": 0.1}, tune={"train.dropout": [0, 0.1]})
    page = BeautifulSoup(api.get(f"/new?job={job_id}").text, "html.parser")
    assert page.select_one("[name='train.optimizer'] [selected]")["value"] == "sgd"
    assert page.select_one("[name=tune]").text == "train.dropout: [0, 0.1]"
    assert page.select_one("#optimizer-preview").text == "Optimizer: sgd"
