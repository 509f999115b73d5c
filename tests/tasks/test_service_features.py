"""Resume, reuse, the leaderboard and exports, for the tasks besides image classification."""

from io import BytesIO

import pandas as pd
import pytest

from jsnorm.training import resume
from tests.support.runner import build_plans

SPECS = {
    "toy-scenes": {"model": "unet", "augment": ["flip", "scale"], "corruption": "contrast"},
    "solids": {"model": "pointnet", "augment": ["scale", "shift"], "corruption": "add_local"},
}
PRIMARY_METRICS = {"toy-scenes": "miou", "solids": "accuracy"}


@pytest.fixture(scope="module", params=SPECS)
def spec(request):
    settings = SPECS[request.param]
    train = {"epochs": 3, "batch_size": 8, "lr": 0.004, "images": [8, 24], "dropout": 0.1}
    return {
        "dataset": request.param,
        "model": settings["model"],
        "norms": ["js_batch", "r_layer"],
        "seeds": 2,
        "train": train | {"augment": settings["augment"]},
        "evaluate": {"corruptions": [settings["corruption"]], "severities": [2], "images": [1, 41]},
    }


@pytest.fixture(scope="module")
def job(service, spec):
    return service.client.submit(spec).wait()


@pytest.mark.slow
def test_run_resumes_with_identical_weights(spec, run, monkeypatch):
    def interrupt(_, phase):
        if phase == "Epoch 3 of 3":
            raise KeyboardInterrupt

    monkeypatch.setattr(resume, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(resume, "MAX_TIME_FRACTION", 1e9)
    plan = build_plans(spec | {"reuse": False})[0]
    with pytest.raises(KeyboardInterrupt):
        run(plan, interrupt)
    actual, expected = run(plan, earlier_key_prefixes=["runs/1"]), run(plan)
    assert actual.record.details["resumed_after_epoch"] == 2
    assert run.read_weights(actual) == run.read_weights(expected)
    assert [cell.metrics for cell in actual.cells] == [cell.metrics for cell in expected.cells]


@pytest.mark.slow
def test_job_reuses_training_and_cells(service, spec, job):
    evaluate = spec["evaluate"] | {"severities": [2, 4]}
    changes = {"norms": ["r_layer"], "evaluate": evaluate}
    extended = service.client.submit(spec | changes).wait()
    for run in extended.detail().runs:
        detail = service.client.run(run.id)
        assert detail.reused_from in [run.id for run in job.detail().runs]
        assert [detail.record.details[f"cells_{k}"] for k in ("reused", "computed")] == [2, 1]
    actual = extended.results().query("severity < 4").reset_index(drop=True)
    expected = job.results().query("method == 'r_layer'").reset_index(drop=True)
    columns = ["seed", "severity", PRIMARY_METRICS[spec["dataset"]], *actual.filter(like="iou_")]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])


@pytest.mark.slow
def test_leaderboard_ranks_by_primary_metric(service, spec, job):
    metric = PRIMARY_METRICS[spec["dataset"]]
    expected = job.results().query("severity > 0").groupby("method")[metric].mean()
    board = service.http.get("/api/v1/leaderboard", params={"dataset": spec["dataset"]}).json()
    assert board["metric"]["name"] == metric
    rankings = [{e["method"]: e["mean"] for e in g["methods"]} for g in board["groups"]]
    [ranking] = [ranking for ranking in rankings if ranking == pytest.approx(dict(expected))]
    assert list(ranking.values()) == sorted(ranking.values(), reverse=True)
    assert service.http.get("/leaderboard", params={"dataset": spec["dataset"]}).is_success


@pytest.mark.slow
def test_export_has_class_ious_and_imports_again(service, spec, job):
    params, metric = {"job": job.id}, PRIMARY_METRICS[spec["dataset"]]
    content = service.http.get("/api/v1/results", params=params | {"format": "csv"}).content
    table = pd.read_csv(BytesIO(content))
    rows = pd.DataFrame(service.http.get("/api/v1/results", params=params).json()["results"])
    for exported in table, rows:
        ious = exported.filter(like="iou_")
        assert list(ious) == [f"iou_{label}" for label in range(4 if metric == "miou" else 0)]
        assert ious.empty or list(ious.mean(axis=1)) == pytest.approx(list(exported.miou))
    imported = service.client.job(service.client.import_results(table).id)
    actual, expected = ([m.mean for m in j.compare().methods] for j in (imported, job))
    assert actual == pytest.approx(expected)
    pd.testing.assert_frame_equal(imported.results().filter(like="iou_"), table.filter(like="iou_"))
    imported.delete()
