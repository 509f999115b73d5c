"""Segmentation through the service, `jsnorm.evaluate` and the training sampler."""

import subprocess
import sys
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
import safetensors.torch
import torch
from bs4 import BeautifulSoup
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score
from torch.nn import functional

import jsnorm
from jsnorm.core.input_statistics import IMAGENET_STATISTICS
from jsnorm.core.registries.corruptions import list_corruption_names
from jsnorm.core.registries.norms import list_norms
from jsnorm.data.store import DataStore
from jsnorm.data.suite import Suite
from jsnorm.evaluation import scorer
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.runs.assembly import build_sampler
from jsnorm.schemas.datasets import Manifest
from jsnorm.tasks.base import create_task
from jsnorm_dashboard.pages.segmentation import LABEL_COLORS
from tests.support.runner import build_plans

pytestmark = pytest.mark.slow

SPEC = {
    "dataset": "toy-scenes",
    "model": "unet",
    "norms": ["batch", "instance"],
    "seeds": 2,
    "train": {"epochs": 3, "batch_size": 8, "lr": 0.01, "images": [0, 64], "augment": ["flip"]},
    "evaluate": {"corruptions": ["elastic_transform"], "severities": [5], "images": [4, 20]},
}
CELLS = ("clean", 0), ("elastic_transform", 5)


@pytest.fixture(scope="module")
def job(service):
    job = service.client.submit(SPEC).wait()
    assert job.summary().status == "succeeded", job.summary().error
    return job


@pytest.fixture(scope="module")
def weights_paths(service, job, tmp_path_factory):
    """The weights of `batch`, by seed."""
    directory = tmp_path_factory.mktemp("weights")
    return {
        run.seed: service.client.download_weights(run.id, directory / f"{run.id}.safetensors")
        for run in job.detail().runs
        if run.variant == "batch"
    }


def load_network(path):
    network = build_model("unet", ModelOptions(4))
    network.load_state_dict(safetensors.torch.load_file(path))
    return network.eval()


def predict_cell(path, corruption, severity):
    """Return the true and the predicted masks, without the task or the scorer."""
    suite, (mean, std) = Suite("toy-scenes"), np.array(IMAGENET_STATISTICS)
    images = (suite.images("test", corruption, severity, 4, 20) / 255 - mean) / std
    with torch.no_grad():
        logits = load_network(path)(torch.tensor(images).float().permute(0, 3, 1, 2))
    predictions = functional.interpolate(logits, (32, 48), mode="bilinear").argmax(1).numpy()
    return suite.generate_targets("test", corruption, severity, 4, 20), predictions


def select_labeled_pixels(masks, predictions):
    return masks[masks != 255], predictions[masks != 255]


def get_scores(results, method):
    rows = results[(results.method == method) & (results.seed == 0)].sort_values("severity")
    return rows[["miou", "pixel_accuracy"]].to_numpy(float)


def test_job_results_match_scikit_learn(job, weights_paths):
    cells = [select_labeled_pixels(*predict_cell(weights_paths[0], *cell)) for cell in CELLS]
    expected = [[jaccard_score(*p, average="macro"), accuracy_score(*p)] for p in cells]
    assert get_scores(job.results(), "batch") == pytest.approx(np.array(expected), abs=5e-4)
    assert expected[0][0] > 0.5


def test_compare_reports_miou_and_mce(service, job):
    corrupted = job.results().query("severity > 0").groupby("method").miou.mean()
    errors = 1 - corrupted
    for metric, expected in ("miou", corrupted), ("mce", errors / errors["batch"]):
        params = {"job": job.id, "metric": metric, "baseline": "batch"}
        response = service.http.get("/api/v1/compare", params=params)
        means = {method["method"]: method["mean"] for method in response.json()["methods"]}
        assert means == pytest.approx(dict(expected))


def test_checkpoint_and_evaluate_reproduce_run(service, job, weights_paths, tmp_path, monkeypatch):
    expected = pytest.approx(get_scores(job.results(), "batch"), abs=5e-4)
    network = load_network(weights_paths[0])
    torch.save(network.state_dict(), tmp_path / "unet.pt")
    mean, std = IMAGENET_STATISTICS
    service.client.add_checkpoint("scenes-unet", tmp_path / "unet.pt", "unet", mean, std)
    spec = {"dataset": "toy-scenes", "checkpoints": ["scenes-unet"], "evaluate": SPEC["evaluate"]}
    assert get_scores(service.client.submit(spec).wait().results(), "scenes-unet") == expected
    monkeypatch.setattr(scorer, "MAX_CHUNK_ELEMENTS", 5 * 4 * 32 * 48)
    table = jsnorm.evaluate(network, "toy-scenes", *CELLS[1], images=(4, 20), mean=mean, std=std)
    assert get_scores(table, "UNet") == expected
    assert table.filter(like="iou_").mean(axis=1).tolist() == pytest.approx(table.miou.tolist())
    imported = service.client.job(service.client.import_results(table).id)
    assert get_scores(imported.results(), "UNet") == expected


def test_segmentation_page_shows_class_ious_and_predictions(service, job, weights_paths):
    assert f"/jobs/{job.id}/segmentation" in service.http.get(f"/jobs/{job.id}").text
    page = BeautifulSoup(service.http.get(f"/jobs/{job.id}/segmentation").text, "html.parser")
    for cell, condition, figures in zip(
        CELLS, ("clean", "corrupted"), page.select(".image-row"), strict=False
    ):
        masks = [predict_cell(weights_paths[seed], *cell) for seed in (0, 1)]
        ious = [jaccard_score(*select_labeled_pixels(*pair), average=None) for pair in masks]
        rows = page.select(f"#iou-{condition} tbody tr")
        assert [row.th.text.split()[-1] for row in rows] == ["sky", "ground", "disk", "box"]
        actual = [float(row.td.text) for row in rows]
        assert actual == pytest.approx(100 * np.mean(ious, 0), abs=0.15)
        _, truth, batch, _ = figures.select("img")
        for image, expected in zip((truth, batch), masks[0], strict=True):
            pixels = np.asarray(Image.open(BytesIO(b64decode(image["src"].split(",")[1]))))
            assert (pixels == LABEL_COLORS[expected[0]]).mean() > 0.998
    assert len(page.select(".image-row")) == 6


def test_tuned_job_selects_higher_validation_miou(service):
    train = {"epochs": 2, "batch_size": 8, "images": [0, 40]}
    tuning = {"tune": {"train.lr": [1e-7, 0.01]}, "tune_seeds": 1}
    job = service.client.submit(SPEC | {"norms": ["instance"], "seeds": 1, "train": train} | tuning)
    [method] = job.wait().compare().methods
    assert method.tuning.selected == {"train.lr": 0.01}


@pytest.mark.parametrize("norm", [norm.name for norm in list_norms()])
def test_run_trains_and_adapts_with_each_norm(run, norm):
    train = {"epochs": 1, "batch_size": 4, "lr": 0.01, "images": [0, 4], "augment": ["scale"]}
    evaluate = SPEC["evaluate"] | {"images": [0, 4], "adapt": ["none", "tent"]}
    outcome = run(build_plans(SPEC | {"norms": [norm], "train": train, "evaluate": evaluate})[0])
    assert norm == "batch" or len(outcome.record.swapped) == 14
    assert [0 < cell.metrics["pixel_accuracy"] < 1 for cell in outcome.cells] == [True] * 4


def test_evaluate_applies_all_corruptions(shared, home):
    jsnorm.import_data(shared / "data" / "frost")
    table = jsnorm.evaluate(torch.nn.Conv2d(3, 4, 1), "toy-scenes", "all", 5, images=(0, 2))
    assert list(table.corruption) == ["clean", *list_corruption_names("image")]
    assert table.miou.between(0, 1).all()


def test_sampler_pairs_warped_images_with_warped_masks():
    train = SPEC["train"] | {"corruptions": ["elastic_transform"], "include_clean": True}
    plan, suite = build_plans(SPEC | {"train": train})[0], Suite("toy-scenes")
    expected = {
        image.tobytes(): mask
        for cell in [("train", "clean", 0, 0, 64), ("train", "elastic_transform", 3, 0, 64)]
        for image, mask in zip(suite.images(*cell), suite.generate_targets(*cell), strict=True)
    }
    sampler = build_sampler(plan, create_task(suite.info), suite)
    for batch in sampler.iterate_epoch(1, torch.device("cpu")):
        masks = [expected[image.numpy().tobytes()] for image in batch.samples]
        assert np.array_equal(batch.targets, masks)


def test_evaluate_memory_is_independent_of_image_count(home):
    """The last 24 of 28 images and masks of 2048 x 1024 have 200 MB."""
    store, image = DataStore(), np.random.default_rng(0).integers(256, size=(1, 1024, 2048, 3))
    masks = (image[..., 0] % 9).astype(np.uint8).repeat(28, 0)
    files = store.put_split("large", masks, image.shape[1:], [image.astype(np.uint8)] * 28)
    fields = {"task": "semantic_segmentation", "height": 1024, "width": 2048}
    store.put_manifest(
        Manifest(name="large", class_names=tuple("012345678"), splits={"test": files}, **fields)
    )
    script = """
import resource, sys, torch, jsnorm
model = torch.nn.Conv2d(3, 9, 1, stride=8)
jsnorm.evaluate(model, "large", "clean", images=(0, int(sys.argv[1])))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    few, many = (
        int(subprocess.check_output([sys.executable, "-c", script, n])) for n in ("4", "28")
    )
    assert many - few < 40e6 / (1 if sys.platform == "darwin" else 1024)
