"""Sweeps, stream seeds and plugin adapters, through a real service."""

import json

import numpy as np
import pytest
from scipy import stats

from tests.dashboard.helpers import fetch_page, read_charts
from tests.support.service import create_tiny_spec

pytestmark = pytest.mark.slow
TRAIN = {"epochs": 3, "batch_size": 16, "images": [0, 256]}
CELLS = {"corruptions": ["contrast", "gaussian_noise"], "severities": [3], "images": [0, 40]}
PLUGIN = """
import jsnorm

@jsnorm.register_adapter("train_mode")
def build(model, sign=1):
    model.train()
    return lambda inputs: sign * {} * model(inputs)
"""


@pytest.fixture(scope="module")
def swept_job(service):
    evaluate = CELLS | {"adapt": ["none", "batch_stats", "tent"], "stream": "shuffled"}
    sweep = {
        "train.epochs": [1, 3],
        "evaluate.adapt_batch_size": [4, 20],
        "evaluate.adapt.prior": [0, 16],
    }
    spec = create_tiny_spec(norms="batch", train=TRAIN, evaluate=evaluate, sweep=sweep)
    return service.client.submit(spec).wait()


@pytest.fixture(scope="module")
def checkpoint_spec(service, swept_job, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "source.safetensors"
    service.client.download_weights(swept_job.detail().runs[-1].id, path)
    service.client.add_checkpoint("source", path)
    return {"dataset": "digits", "checkpoints": "source", "evaluate": CELLS}


def test_sweep_pairs_each_method_with_its_own_unadapted_model(swept_job):
    comparison = swept_job.compare()
    assert len(comparison.methods) == 2 * (1 + 2 * 3)
    for difference in comparison.comparisons:
        assert difference.baseline == f"{difference.method[: len('batch(epochs=1')]})"
    for difference in swept_job.compare("batch+tent").comparisons:
        if "+" in difference.method:
            assert difference.baseline == f"{difference.method.partition('+')[0]}+tent"


def test_results_state_their_stream_also_after_a_round_trip(service, swept_job):
    exported = service.http.get(f"/api/v1/results?job={swept_job.id}&format=csv").text
    job_id = service.http.post("/api/v1/imports", content=exported).json()["id"]
    assert str(service.client.compare(job_id)) == str(swept_job.compare())
    for job in swept_job, service.client.job(job_id):
        streams = job.results().groupby("method").stream.first()
        assert streams.isna().sum() == 2
        stream = json.loads(streams["batch(epochs=3, adapt_batch_size=4)+batch_stats(prior=16)"])
        assert stream == {"order": "shuffled", "reset": "cell", "batch_size": 4}


def test_charts_follow_the_swept_option_and_the_stream(service, swept_job):
    figures = read_charts(fetch_page(service.http, f"/jobs/{swept_job.id}"))
    label = "batch(epochs=3, adapt_batch_size=4)+batch_stats"
    means = {method.method: 100 * method.mean for method in swept_job.compare().methods}
    [line] = [
        t for t in figures["sweep"]["evaluate.adapt.prior"]["data"] if t["legendgroup"] == label
    ]
    assert line["x"] == [0, 16]
    assert line["y"] == pytest.approx([means[label], means[f"{label}(prior=16)"]], abs=1e-3)
    for trace in figures["stream"][""]["data"]:
        scores = [score for score in trace["y"] if score is not None]
        assert np.mean(scores) == pytest.approx(means[trace["legendgroup"]], abs=1e-3)


def test_stream_seeds_give_a_verdict_that_names_its_noise(service, checkpoint_spec):
    evaluate = CELLS | {"adapt": ["none", "batch_stats"], "adapt_batch_size": 4}
    sweep = {"evaluate.stream.order": ["shuffled", "by_class"]}
    spec = checkpoint_spec | {"seeds": 4, "evaluate": evaluate, "sweep": sweep}
    comparison = service.client.submit(spec).wait().compare()
    unadapted, shuffled, by_class = (method.values for method in comparison.methods)
    assert len(set(unadapted)) == len(set(by_class)) == 1 < len(set(shuffled))
    seeded, fixed = comparison.comparisons
    assert seeded.p_value == pytest.approx(stats.ttest_rel(shuffled, unadapted).pvalue)
    assert "the stream's order, not test-set or training noise" in seeded.sentence
    assert fixed.test == "image_bootstrap"
    assert any("too narrow" in note for note in comparison.notes)


def test_continual_jobs_with_other_histories_are_not_pooled(service, checkpoint_spec):
    def run_job(*corruptions):
        adapt = ["none", {"kind": "tent", "lr": 0.03}]
        stream = {"adapt": adapt, "adapt_batch_size": 4, "stream": {"reset": "never"}}
        evaluate = CELLS | stream | {"corruptions": corruptions}
        return service.client.submit(checkpoint_spec | {"evaluate": evaluate}).wait()

    first, second = run_job("gaussian_noise", "contrast"), run_job("brightness", "contrast")
    assert len(service.client.compare([first.id, second.id]).methods) == 3
    evidence = service.http.get(f"/api/v1/compare?job={first.id}&evidence=true").json()["evidence"]
    assert evidence["streams"]["cells"] == ["gaussian_noise 3", "contrast 3"]
    for curve in evidence["streams"]["methods"]:
        expected = first.results(method=curve["method"]).query("severity > 0")
        expected = expected[expected.method == curve["method"]].accuracy
        assert np.shape(curve["scores"]) == (2, 10 if curve["stream"] else 1)
        np.testing.assert_allclose(np.mean(curve["scores"], 1), expected)


def test_editing_a_plugin_adapter_recomputes_only_its_cells(service, swept_job, tmp_path, request):
    # Other tests share the service, and list its plugins.
    request.addfinalizer(lambda: service.run_cli("plugins", "remove", "my_adapter.py", check=True))

    def run_job(factor):
        (path := tmp_path / "my_adapter.py").write_text(PLUGIN.format(factor))
        added = service.run_cli("plugins", "add", path)
        assert added.returncode == 0, added.stderr
        adapt = ["batch_stats", "plugin/train_mode", {"kind": "plugin/train_mode", "sign": -1}]
        spec = create_tiny_spec(norms="batch", seeds=1, train=TRAIN, evaluate=CELLS)
        job = service.client.submit(spec, {"evaluate.adapt": adapt}).wait()
        return job, job.results().pivot(index="corruption", columns="adapt", values="nll")

    (_, before), (job, after) = run_job(1), run_job(-1)
    np.testing.assert_allclose(before["plugin/train_mode"], before.batch_stats, 1e-4)
    np.testing.assert_allclose(after["plugin/train_mode(sign=-1)"], after.batch_stats, 1e-4)
    assert (after["plugin/train_mode"] > after.batch_stats).all()
    [run] = job.detail().runs
    details = service.client.run(run.id).record.details
    assert run.reused_from
    assert (details["cells_reused"], details["cells_computed"]) == (3, 6)
