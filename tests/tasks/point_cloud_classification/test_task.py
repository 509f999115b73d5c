import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.metrics import balanced_accuracy_score
from torch import nn

import jsnorm
from jsnorm.adaptation.base import SourceModel, create_adapter
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.corruptions import list_corruption_names
from jsnorm.data.catalog import get_dataset_info
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.presets import read_preset
from jsnorm.schemas.records import Checkpoint
from jsnorm.spec.documents import apply_overrides, read_document
from jsnorm.spec.evaluate import EvaluateSpec
from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.base import compute_metrics, create_task
from jsnorm.tasks.point_cloud_classification.task import PointCloudClassification
from tests.analysis.studies import compare_methods, create_cells, create_method
from tests.support.runner import build_plans

pytestmark = pytest.mark.slow

SPEC = {
    "dataset": "solids",
    "model": "pointnet",
    "norms": ["batch", "r_layer"],
    "seeds": 1,
    "train": {"epochs": 2, "batch_size": 16, "lr": 0.003, "augment": ["scale", "shift"]},
    "evaluate": {"corruptions": ["add_local", "dropout_global"], "severities": [5]},
}


def test_class_accuracy_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 3], 50, p=[0.7, 0.2, 0.1])
    logits = rng.normal(size=(50, 4)) + np.eye(4)[labels] - [0, 0, 99, 0]
    evaluator = PointCloudClassification((8, 3), 4).create_evaluator()
    for rows in slice(7), slice(7, None):
        evaluator.update(torch.tensor(logits[rows]).float(), labels[rows])
    metrics = compute_metrics("point_cloud_classification", evaluator.compute().statistics)
    expected = balanced_accuracy_score(labels, logits.argmax(1))
    assert metrics["class_accuracy"] == pytest.approx(expected)
    assert metrics["accuracy"] != pytest.approx(expected)


@pytest.mark.parametrize(
    ("augment", "expected"),
    [([], [3, 3, 3]), (["scale"], [2, 4.5, 3.25]), (["scale", "shift"], [2.2, 4.5, 3.05])],
)
def test_augment_batch_scales_and_shifts_each_axis(augment, expected):
    random_values = torch.tensor([[0, 1, 0.5, 1, 0.5, 0]])
    points, _ = PointCloudClassification((2, 3), 2).augment_batch(
        torch.full((1, 2, 3), 3.0), torch.zeros(1), random_values, TrainSpec(augment=augment)
    )
    np.testing.assert_allclose(points[0], [expected] * 2, rtol=1e-6)


class LongestAxis(nn.Module):
    def forward(self, points):
        return points.std(1)


def test_evaluate_exchanges_up_axis(home, tmp_path):
    labels = np.array([0, 1, 2, 0])
    points = np.random.default_rng(0).normal(size=(4, 32, 3)) * (1 + 9 * np.eye(3)[labels, None])
    np.savez(tmp_path / "rods.npz", test_points=points, test_labels=labels)
    jsnorm.import_data(tmp_path / "rods.npz", up_axis="z")
    for up_axis, expected in (None, 1), ("z", 1), ("y", 0.5):
        table = jsnorm.evaluate(LongestAxis(), "rods", "dropout_global", 1, up_axis=up_axis)
        assert table["accuracy"].tolist() == [expected] * 2


def test_preset_runs_when_scaled_down(run):
    overrides = {"dataset": "solids", "seeds": 1, "train.epochs": 1, "train.images": [0, 2]}
    overrides |= {"train.lr": 0.001, "evaluate.images": [0, 2], "evaluate.severities": [5]}
    overrides |= {"evaluate.corruptions": "dropout_global", "evaluate.adapt": ["none", "tent"]}
    plan = build_plans(apply_overrides(read_document(read_preset("modelnet40")), overrides))[0]
    assert len(run(plan).cells) == 4


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model": "resnet20"}, "'pointnet', 'pointnet2', 'dgcnn'"),
        ({"evaluate.corruptions": ["fog"]}, "'dropout_global'"),
        ({"evaluate.corruptions": ["noise"]}, "'jitter'"),
        ({"train.augment": ["flip"]}, "'scale', 'shift'"),
        ({"train.corruptions": ["add_local"]}, "'scale', 'jitter', 'rotate'"),
        ({"train.input_size": 32}, "applies to images"),
        ({"dataset": "digits", "evaluate": {}, "train.augment": []}, "'simple_cnn'"),
    ],
)
def test_submit_rejects_mixed_tasks(changes, expected, service):
    response = service.http.post("/api/v1/jobs", json=apply_overrides(SPEC, changes))
    assert response.status_code == 422
    assert expected in response.text


def test_job_learns_and_its_weights_load_as_checkpoint(service, tmp_path):
    job = service.client.submit(SPEC).wait()
    results = job.results().set_index(["method", "corruption"])
    assert len(results) == 2 * 3
    assert results.xs("clean", level=1)["class_accuracy"].min() > 0.5
    run = next(run for run in job.detail().runs if run.variant == "r_layer")
    file = tmp_path / "weights.safetensors"
    file.write_bytes(service.http.get(f"/api/v1/runs/{run.id}/weights").content)
    assert service.client.add_checkpoint("solids-r-layer", file).up_axis == "y"
    spec = {"dataset": "solids", "checkpoints": ["solids-r-layer"], "evaluate": SPEC["evaluate"]}
    actual = service.client.submit(spec).wait().results().set_index("corruption")
    assert actual["nll"].to_dict() == pytest.approx(results.loc["r_layer", "nll"].to_dict())


def test_checkpoint_uses_its_up_axis_and_class_names(service, tmp_path):
    names = ["torus", "teapot", "box", "sphere", "cylinder", "cone"]
    torch.manual_seed(0)
    network, suite = build_model("pointnet", ModelOptions(6)), jsnorm.Suite("solids")
    points = torch.tensor(suite.images("test", "clean", 0)[..., [0, 2, 1]])
    jsnorm.recalibrate(network, [points])
    safetensors.torch.save_file(network.state_dict(), file := tmp_path / "weights.safetensors")
    with pytest.raises(InvalidInputError, match="up_axis is required"):
        service.client.add_checkpoint("z-up", file, "pointnet")
    spec = {"dataset": "solids", "checkpoints": ["z-up"], "evaluate": SPEC["evaluate"]}
    service.client.add_checkpoint("z-up", file, "pointnet", up_axis="z")
    with pytest.raises(InvalidInputError, match="--class-names"):
        service.client.submit(spec)
    service.client.add_checkpoint(
        "z-up", file, "pointnet", up_axis="z", class_names=names, replace=True
    )
    with pytest.raises(InvalidInputError, match="not a checkpoint for image classification"):
        service.client.submit(spec | {"dataset": "digits", "evaluate": {}})
    actual = service.client.submit(spec).wait().results().set_index("corruption").loc["clean"]
    targets = torch.tensor([names.index(suite.info.class_names[i]) for i in suite.labels("test")])
    logits = network.eval()(points).detach()
    expected_nll = nn.functional.cross_entropy(logits, targets).item()
    assert actual["nll"] == pytest.approx(expected_nll, rel=1e-4)
    assert actual["accuracy"] == (logits.argmax(1) == targets).double().mean().item()


def test_mce_on_modelnet40_matches_published_pointnet_totals():
    published = [0.881, 0.797, 0.591, 0.876, 0.778, 0.121, 0.562]
    layout = create_cells(
        list_corruption_names("point_cloud"), range(1, 6), clean=True, dataset="modelnet40"
    )
    accuracies = np.add.outer(published, [0.04, 0.02, 0, -0.02, -0.04]).ravel()
    method = create_method("pointnet", [[0.907, *accuracies]])
    query = {"layout": layout, "task": "point_cloud_classification"}
    for metric, expected in ("mce", 1.422), ("relative_mce", 1.488):
        result = compare_methods(method, metric=metric, evidence=True, **query)
        assert result.reference == "dgcnn"
        assert result.methods[0].mean == pytest.approx(expected, abs=0.001)
        assert result.evidence.grid.means["pointnet"] == [[None] * 5] * 7
    with pytest.raises(InvalidInputError, match="all five"):
        compare_methods(method, metric="mce", severity=[3], **query)


def test_job_tunes_learning_rate(service):
    changes = {"norms": ["batch"], "tune": {"train.lr": [1e-7, 0.003]}}
    train = {"epochs": 1, "batch_size": 16, "images": [0, 200]}
    job = service.client.submit(SPEC | changes | {"train": train}).wait()
    run = service.http.get(f"/api/v1/runs/{job.detail().runs[-1].id}").json()
    assert (job.status, run["plan"]["train"]["lr"] > 1e-7) == ("succeeded", True)


def test_importing_task_package_keeps_registration_order():
    code = (
        "import sys, jsnorm.tasks.point_cloud_classification;"
        "from jsnorm.core.registries import datasets, tasks;"
        "print(tasks.list_tasks()[0].name, datasets.list_datasets()[0].name);"
        "print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["image_classification", "cifar10", "False"]


@pytest.mark.parametrize("kind", ["eta", "sar"])
def test_adapter_counts_the_outputs_of_a_checkpoint_with_more_classes(kind):
    """Every entropy is near ln(40), and so above any limit for the dataset's own classes."""
    dataset = get_dataset_info("solids")
    names = (*dataset.class_names, *map(str, range(40 - dataset.classes)))
    fields = {"mean": (0, 0, 0), "std": (1, 1, 1), "batch_statistics": True, "digest": "a"}
    checkpoint = Checkpoint(
        name="a", model="pointnet", classes=40, class_names=names, up_axis="y", **fields
    )
    task, spec = create_task(dataset), EvaluateSpec(adapt={"kind": kind, "entropy_limit": 1})
    source = SourceModel(task.build_checkpoint_model(checkpoint).eval(), task)
    adapter = create_adapter(spec.adapt[0], source, spec)
    adapter.reset_state()
    points = torch.rand(4, 16, 3, generator=torch.Generator().manual_seed(0))
    before, after = (adapter.predict_and_update(points) for _ in range(2))
    assert before.shape == (4, 40)
    assert task.compute_entropy(after) != task.compute_entropy(before)
