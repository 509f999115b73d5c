import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_data_config
from torch import nn
from torchvision import models
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import normalize, resize

import jsnorm
from jsnorm.checkpoints.weights import serialize_state_dict
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import DataMissingError, InvalidInputError, NotInstalledError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES
from jsnorm.data.importers.labels import SHUFFLE_SEED, create_permutation
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.schemas.records import Checkpoint
from tests.support.runner import build_plans
from tests.support.service import Service

INDICES = [3, 400, 999]
CLEAN_ONLY = {"corruptions": "clean"}


def import_subset(directory, indices=INDICES, size=224):
    """Import random images of these ImageNet classes as `subset`."""
    images = np.random.default_rng(0).integers(0, 256, (6, 4, 4, 3), np.uint8)
    np.savez(
        directory / "subset.npz",
        images=images.repeat(size // 4, 1).repeat(size // 4, 2),
        labels=np.arange(6) % 3,
        class_names=[IMAGENET_CLASSES[index] for index in indices],
    )
    jsnorm.import_data(directory / "subset.npz", test_fraction=1, replace=True)


def compute_nll(logits, indices=INDICES):
    labels = torch.tensor(jsnorm.Suite("subset").labels("test"))
    return nn.functional.cross_entropy(logits[:, indices], labels).item()


def read_subset():
    images = torch.tensor(jsnorm.Suite("subset").images("test", "clean", 0))
    return images.permute(0, 3, 1, 2) / 255


def plan_checkpoint(name, dataset="subset", **evaluate):
    spec = {"dataset": dataset, "checkpoints": [name], "evaluate": CLEAN_ONLY | evaluate}
    return build_plans(spec)[0]


@pytest.fixture
def save_squeezenet(home, tmp_path, monkeypatch):
    """Puts random weights where torchvision caches the published ones."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    directory = Path(torch.hub.get_dir(), "checkpoints")
    directory.mkdir(parents=True)

    def save_weights(seed):
        torch.manual_seed(seed)
        network = models.squeezenet1_1().eval()
        name = Path(models.SqueezeNet1_1_Weights.DEFAULT.url).name
        torch.save(network.state_dict(), directory / name)
        return network

    return save_weights


def test_imagenet_classes_match_timm():
    assert list(IMAGENET_CLASSES) == ImageNetInfo().label_names()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torchvision/resnet5", "nearest valid value is 'torchvision/resnet50'"),
        ("torchvision/resnet50.V9", "unknown weights.*IMAGENET1K_V1"),
        ("torchvision/resnet50.", "unknown weights"),
        ("timm/hf-hub:someone/model", "unknown model"),
        ("timm/../weights", "unknown model"),
        ("plugin/mine", "has no published weights"),
        ("resnet18.a1_in1k", "published weights are timm/NAME"),
        ("timm/resnet18.a1_in1k", "10 classes of digits are not WordNet ids"),
    ],
)
def test_plan_job_rejects_unusable_published_name(name, message):
    with pytest.raises(InvalidInputError, match=message):
        plan_checkpoint(name, "digits")


@pytest.mark.parametrize(
    ("name", "error_type", "message"),
    [
        ("timm/resnet18.a1_in1kk", NotInstalledError, "nearest.*timm/resnet18.a1_in1k"),
        ("timm/vit_small_patch14_dinov2", NotInstalledError, "no published weights with a class"),
        ("torchvision/alexnet.imagenet1k_v2", NotInstalledError, "it has IMAGENET1K_V1"),
        ("torchvision/resnet50.IMAGENET1K_V1", DataMissingError, "OFFLINE.*resnet50-0676ba61"),
        ("torchvision/resnet50", DataMissingError, "OFFLINE.*resnet50-11ad3fa6"),
    ],
)
def test_run_names_unavailable_weights(name, error_type, message, save_squeezenet, run, tmp_path):
    import_subset(tmp_path, size=8)
    run.settings.artifact_url = str(tmp_path / "home" / "artifacts")
    with pytest.raises(error_type, match=message):
        run(plan_checkpoint(name))


@pytest.mark.slow
def test_torchvision_run_follows_weights_and_class_names(save_squeezenet, run, tmp_path):
    import_subset(tmp_path)
    run.settings.artifact_url = str(tmp_path / "home" / "artifacts")
    plan = plan_checkpoint("torchvision/squeezenet1_1", adapt=["none", "batch_stats"])
    transform = models.SqueezeNet1_1_Weights.DEFAULT.transforms(resize_size=224)
    for seed, indices, computed_count in (
        (0, INDICES, 1),
        (0, INDICES, 0),
        (1, INDICES, 1),
        (1, [900, 7, 20], 1),
    ):
        import_subset(tmp_path, indices)
        with torch.no_grad():
            expected = compute_nll(save_squeezenet(seed)(transform(read_subset())), indices)
        outcome = run(plan)
        [cell] = outcome.cells  # SqueezeNet has no batch statistics.
        assert cell.metrics["nll"] == pytest.approx(expected, rel=1e-5)
        assert outcome.record.details["cells_computed"] == computed_count


@pytest.mark.slow
def test_timm_run_selects_among_imagenet_12k_outputs(home, run, tmp_path, monkeypatch):
    name, file = "mobilenetv4_conv_medium.e250_r384_in12k", tmp_path / "model.safetensors"
    network = timm.create_model(name).eval()
    nn.init.normal_(network.get_classifier().bias)
    file.write_bytes(serialize_state_dict(network.state_dict()))
    monkeypatch.setattr("jsnorm.models.published.get_cached_timm_weights", lambda _: str(file))
    import_subset(tmp_path, size=8)
    run.settings.artifact_url = str(home / "artifacts")
    outcome = run(plan_checkpoint(f"timm/{name}"))
    config, names = network.pretrained_cfg, ImageNetInfo("imagenet-12k").label_names()
    inputs = normalize(resize(read_subset(), [384, 384]), config["mean"], config["std"])
    with torch.no_grad():
        expected = compute_nll(network(inputs), [names.index(IMAGENET_CLASSES[i]) for i in INDICES])
    assert outcome.cells[0].metrics["nll"] == pytest.approx(expected, rel=1e-4)
    assert outcome.record.details["scored_classes"] == "3 of 11,821"


def test_stored_checkpoint_is_restricted_to_subset(home, run, tmp_path):
    import_subset(tmp_path, size=8)
    run.settings.artifact_url = str(home / "artifacts")
    network = build_model("simple_cnn", ModelOptions(1000, (8, 8))).eval()
    fields = {"mean": (0, 0, 0), "std": (1, 1, 1), "batch_statistics": True, "digest": "0" * 64}
    checkpoint = Checkpoint(name="mine", model="simple_cnn", classes=1000, **fields)
    Artifacts(run.settings).write(checkpoint.artifact, serialize_state_dict(network.state_dict()))
    spec = {"dataset": "subset", "checkpoints": "mine", "evaluate": CLEAN_ONLY}
    for indices in INDICES, [9, 8, 7]:
        import_subset(tmp_path, indices, size=8)
        [cell] = run(build_plans(spec, {"mine": checkpoint})[0]).cells
        expected = compute_nll(network(read_subset()), indices)
        assert cell.metrics["nll"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1)])
def test_evaluate_restricts_imagenet_outputs_to_subset(head, home, tmp_path):
    import_subset(tmp_path, size=8)
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 1000))
    table = jsnorm.evaluate(nn.Sequential(network, head), "subset", "clean")
    assert table["nll"][0] == pytest.approx(compute_nll(network(read_subset())), rel=1e-5)


@pytest.mark.slow
def test_timm_job_predicts_as_plain_timm_loop(shared, tmp_path):
    with tarfile.open(shared / "data" / "imagenet" / "imagenet100-sample.tar") as archive:
        archive.extractall(tmp_path / "sample")
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = create_transform(**resolve_data_config(model=network))
    dataset = ImageFolder(tmp_path / "sample" / "val", transform)
    outputs = [ImageNetInfo().label_names().index(name) for name in dataset.classes]
    with torch.no_grad():
        logits = torch.cat([network(image[None])[:, outputs] for image, _ in dataset])
    labels, order = torch.tensor(dataset.targets), create_permutation(100, SHUFFLE_SEED)

    with Service(tmp_path / "home", offline=False) as service:
        options = "--crop-ratio", 0.95, "--interpolation", "bicubic"
        service.run_cli("data", "import", tmp_path / "sample", *options, check=True)
        spec = {"dataset": "sample", "checkpoints": "timm/resnet18.a1_in1k", "evaluate": CLEAN_ONLY}
        job = service.client.submit(spec).wait()
        [row] = job.results().to_dict("records")
        [api] = service.list_descendants("jsnorm_api")
        assert not any("libtorch" in os.fspath(region.path) for region in api.memory_maps())
    assert row["accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())
    assert row["nll"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=1e-4)
    stored = jsnorm.Suite("sample", settings=service.settings).images("test", "clean", 0)
    crop = transform.transforms[:2]
    for image, index in zip(stored, order, strict=True):
        with Image.open(dataset.samples[index][0]) as source:
            assert (image == np.asarray(crop[1](crop[0](source.convert("RGB"))))).all()


@pytest.mark.slow
def test_tent_on_published_weights_uses_the_subset_on_each_test_set(save_squeezenet, run, tmp_path):
    import_subset(tmp_path)
    jsnorm.import_data(tmp_path / "subset.npz", "further", test_fraction=1)
    run.settings.artifact_url = str(tmp_path / "home" / "artifacts")
    torch.manual_seed(0)
    network, weights = models.shufflenet_v2_x0_5(), models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    torch.save(
        network.state_dict(), Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
    )
    adapt = {"kind": "tent", "optimizer": "sgd", "lr": 0.5}
    options = {"adapt": adapt, "adapt_batch_size": 3, "datasets": "further"}
    fractions, plan = [], plan_checkpoint("torchvision/shufflenet_v2_x0_5", **options)
    cells = run(plan, lambda fraction, _: fractions.append(fraction)).cells

    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    optimizer = torch.optim.SGD([*norm.parameters() for norm in norms], 0.5, momentum=0.9)
    transform, outputs = weights.transforms(), []
    for batch in normalize(read_subset(), transform.mean, transform.std).split(3):
        outputs.append(network(batch))
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=outputs[-1][:, INDICES]).entropy().mean().backward()
        optimizer.step()
    expected = pytest.approx(compute_nll(torch.cat(outputs)), rel=1e-3)
    assert [(cell.data.dataset, cell.metrics["nll"]) for cell in cells] == [
        ("subset", expected),
        ("further", expected),
    ]
    assert fractions[-4:] == [0, 0.25, 0.5, 0.75]
