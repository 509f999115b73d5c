"""A run's weights as a checkpoint, unknown model names, and the removal of checkpoint files."""

import json
from hashlib import sha256

import numpy as np
import pytest
import safetensors.torch
import torch
from sqlalchemy import select, update
from torchvision import models

import jsnorm
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import InvalidInputError
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.storage.database import Database
from jsnorm.storage.tables import run_reports
from tests.support.service import Service, create_tiny_spec

pytestmark = pytest.mark.slow

EVALUATE = {"corruptions": ["contrast"], "severities": [3], "images": [0, 8]}
TRAIN = {"epochs": 1, "batch_size": 8, "images": [0, 16]}
PLUGIN = """
from torch import nn

def build(classes, image_size, dropout):
    layers = [nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Flatten()]
    layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(2 * image_size[0] * image_size[1], classes))
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A service with a dataset of 8 px images, a plugin, and a file for pretrained googlenet."""
    root = tmp_path_factory.mktemp("run_weights")
    (root / "sized-1.dist-info").mkdir()
    (root / "sized-1.dist-info" / "METADATA").write_text("Name: sized\nVersion: 1\n")
    (root / "sized-1.dist-info" / "entry_points.txt").write_text(
        "[jsnorm.models]\nsized = sized_model:build\n"
    )
    (root / "sized_model.py").write_text(PLUGIN)
    torch.manual_seed(0)
    (root / "hub" / "checkpoints").mkdir(parents=True)
    file_name = models.GoogLeNet_Weights.DEFAULT.url.rpartition("/")[2]
    published = models.googlenet(init_weights=False).state_dict()
    for weight in published.values():  # Preserve the variance, so that logits depend on the input.
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(published, root / "hub" / "checkpoints" / file_name)
    images = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(24) % 3
    np.savez(root / "small.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    env = {"PYTHONPATH": str(root), "TORCH_HOME": str(root)}
    with pytest.MonkeyPatch.context() as patch, Service(root / "home", env=env) as running:
        patch.syspath_prepend(root)
        running.run_cli("data", "import", root / "small.npz", "--name", "small", check=True)
        yield running


def train_run(service, file, **changes):
    spec = create_tiny_spec(norms=["batch"], seeds=1, train=TRAIN, evaluate=EVALUATE) | changes
    job = service.client.submit(spec).wait(180, False)
    service.client.download_weights(job.detail().runs[0].id, file)
    return job


def evaluate_file(service, file, dataset, **options):
    service.client.add_checkpoint("run", file, replace=True, **options)
    spec = {"dataset": dataset, "checkpoints": ["run"], "evaluate": EVALUATE}
    return sorted(service.client.submit(spec).wait(180, False).results().nll)


def downgrade_file(file):
    """Keep only the metadata that numerics version 1 wrote."""
    with safetensors.safe_open(file, "pt") as opened:
        metadata = json.loads(opened.metadata()["jsnorm"])
    legacy_metadata = {key: metadata[key] for key in ("model", "norm", "mean", "std", "input_size")}
    state = safetensors.torch.load(file.read_bytes())
    file.write_bytes(safetensors.torch.save(state, {"jsnorm": json.dumps(legacy_metadata)}))


def record_digest(service, job, file):
    """Store the digest of `file` as that of the run's weights."""
    database = Database(service.settings.database_url)
    run_filter = run_reports.c.run_id == job.detail().runs[0].id
    with database.write() as connection:
        record = connection.scalar(select(run_reports.c.record).where(run_filter))
        record["details"]["weights_sha256"] = sha256(file.read_bytes()).hexdigest()
        connection.execute(update(run_reports).where(run_filter).values(record=record))
    database.engine.dispose()


@pytest.mark.parametrize(
    "changes",
    [
        {"dataset": "small"},
        {"dataset": "small", "model": "plugin/sized", "train": TRAIN | {"dropout": 0.1}},
        {"dataset": "digits", "model": "torchvision/googlenet", "pretrained": True},
    ],
    ids=["simple_cnn", "plugin", "googlenet"],
)
def test_run_weights_reproduce_run_results(changes, service, tmp_path):
    job = train_run(service, file := tmp_path / "run.safetensors", **changes)
    expected = pytest.approx(sorted(job.results().nll), rel=1e-6)
    assert evaluate_file(service, file, changes["dataset"]) == expected
    downgrade_file(file)
    if changes.get("pretrained"):
        with pytest.raises(InvalidInputError, match="--transform-input"):
            service.client.add_checkpoint("run", file, replace=True)
        assert evaluate_file(service, file, "digits", transform_input=False) != expected
    record_digest(service, job, file)
    assert evaluate_file(service, file, changes["dataset"]) == expected


def test_run_weights_keep_their_resize_filter(service, tmp_path):
    file = tmp_path / "run.safetensors"
    job = train_run(service, file, train=TRAIN | {"input_size": 8})
    antialiased = evaluate_file(service, file, "digits")
    assert antialiased == pytest.approx(sorted(job.results().nll), rel=1e-6)
    downgrade_file(file)
    network = build_model("simple_cnn", ModelOptions(image_size=(8, 8)))
    network.load_state_dict(safetensors.torch.load_file(file))
    resized = torch.nn.Sequential(torch.nn.Upsample(8, mode="bilinear"), network)
    aliased = pytest.approx(sorted(jsnorm.evaluate(resized, "digits", **EVALUATE).nll), rel=1e-6)
    assert evaluate_file(service, file, "digits") == aliased != antialiased


def test_submit_rejects_misspelled_torchvision_model(service):
    for changes in (
        {"model": "torchvision/resnet81"},
        {"sweep": {"model": ["torchvision/resnet81"]}},
    ):
        response = service.http.post("/api/v1/jobs", json=create_tiny_spec(**changes))
        assert response.status_code == 422
        assert "torchvision/resnet18" in response.text


@pytest.mark.parametrize(
    "changes",
    [{"model": "plugin/sizde"}, {"norms": ["plugin/absent"]}, {"model": "timm/resnet81"}],
)
def test_job_with_uninstalled_name_fails_after_one_attempt(changes, service):
    job = service.client.submit(create_tiny_spec(seeds=3, **changes))
    with pytest.raises(jsnorm.JsnormError, match="unknown"):
        job.wait(120, False)
    runs = job.detail().runs
    assert {run.status for run in runs} == {"failed"}
    assert sum(run.attempt for run in runs) == 1


def test_delete_job_removes_file_of_replaced_checkpoint(service, tmp_path):
    client, artifacts, file = service.client, Artifacts(service.settings), tmp_path / "model.pt"

    def add_new_weights():
        torch.save(build_model("resnet20").state_dict(), file)
        return client.add_checkpoint("replaced", file, "resnet20", 0, 1, replace=True)

    first = add_new_weights()
    spec = {"dataset": "digits", "checkpoints": ["replaced"], "device": "gpu"}
    jobs = [client.submit(spec).cancel() for _ in range(2)]
    second = add_new_weights()
    jobs.append(client.submit(spec).cancel())
    remaining = []
    for job in jobs:
        service.http.delete(f"/api/v1/jobs/{job.id}").raise_for_status()
        remaining.append([artifacts.exists(stored.artifact) for stored in (first, second)])
    assert remaining == [[True, True], [False, True], [False, True]]
