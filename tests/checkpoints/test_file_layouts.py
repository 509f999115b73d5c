"""Checkpoint files as training scripts and torchvision write them, added through the client."""

import collections
import enum
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from torchvision import models

import jsnorm
from jsnorm.core.artifacts import Artifacts
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.input_statistics import IMAGENET_STATISTICS
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions

pytestmark = pytest.mark.slow

RAW = dict(build_model("resnet20").state_dict())
EMA = {key: value + 1 for key, value in RAW.items()}
EVALUATE = {"corruptions": ["contrast"], "severities": [3], "images": [0, 4]}


class AttributeDict(dict):
    """As Lightning's `hyper_parameters`."""


class Stage(enum.Enum):
    FIT = 1


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def add_saved(service, tmp_path):
    """Save an object and add it; return the checkpoint and the bytes that the service stored."""

    def save_and_add(saved, model="resnet20", statistics=(0, 1), zipped=True, **options):
        torch.save(saved, tmp_path / "saved.pt", _use_new_zipfile_serialization=zipped)
        arguments = "layout", tmp_path / "saved.pt", model, *statistics
        checkpoint = service.client.add_checkpoint(*arguments, replace=True, **options)
        return checkpoint, Artifacts(service.settings).read(checkpoint.artifact)

    return save_and_add


@pytest.mark.parametrize(
    ("saved", "ema_key", "raw_key"),
    [
        ({"state_dict": RAW, "state_dict_ema": EMA}, "state_dict_ema", "state_dict"),
        (
            {"model": RAW, "model_ema": add_prefix("module.", EMA) | {"n_averaged": torch.ones(1)}},
            "model_ema",
            "model",
        ),
        ({"net": RAW, "ema": {"module": EMA, "updates": 9}}, "ema.module", "net"),
        (
            {"state_dict": add_prefix("net.", RAW) | add_prefix("net_ema.module.", EMA)},
            "state_dict.net_ema",
            "state_dict.net",
        ),
    ],
    ids=["timm", "torchvision", "nested", "lightning"],
)
def test_add_checkpoint_prefers_ema_weights(saved, ema_key, raw_key, add_saved, caplog):
    checkpoint, content = add_saved(saved)
    assert (checkpoint.weights_key, content) == (ema_key, safetensors.torch.save(EMA))
    assert f"--weights-key {raw_key} selects" in caplog.text
    checkpoint, content = add_saved(saved, weights_key=raw_key)
    assert (checkpoint.weights_key, content) == (raw_key, safetensors.torch.save(RAW))


@pytest.mark.parametrize(
    "extra",
    [
        {"state_dict_ema": None, "use_ema": False, "loss_ema": torch.ones(1)},
        {"ema_state_dict": EMA, "message_hub": {}},
        {"model_ema": {key: value for key, value in EMA.items() if key != "bn1.running_mean"}},
    ],
    ids=["disabled", "swapped by mmengine", "partial"],
)
def test_add_checkpoint_reads_state_dict_beside_other_ema_entries(extra, add_saved):
    assert add_saved({"state_dict": RAW} | extra)[1] == safetensors.torch.save(RAW)


def test_add_command_names_selected_entry(service, tmp_path):
    torch.save({"state_dict": RAW, "state_dict_ema": EMA}, tmp_path / "timm.pth")
    options = "--model", "resnet20", "--mean", "none", "--std", "none"
    result = service.run_cli(
        "checkpoints", "add", "ema", tmp_path / "timm.pth", *options, check=True
    )
    assert "state_dict_ema" in result.stdout
    assert "--weights-key state_dict " in result.stderr


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "container",
    [dict, AttributeDict, collections.UserDict, lambda d: collections.defaultdict(list, d)],
)
def test_add_checkpoint_ignores_other_objects(container, zipped, add_saved):
    saved = {
        "state_dict": container(RAW),
        "class_names": np.array(["cat", "dog"]),
        "ragged": np.array([{"a": 1}, None], dtype=object),
        "history": collections.defaultdict(list, loss=[0.3]),
        "hyper_parameters": AttributeDict(lr=0.1, stages={Stage.FIT: {1, 2}}),
        "recent": collections.deque([1, 2], 5),
        "sparse": torch.eye(2).to_sparse(),
        "float8": torch.ones(2).to(torch.float8_e4m3fn),
        "empty": torch.empty(0),
        "model": torch.nn.Linear(1, 1),
        "generator": np.random.default_rng(0),
    }
    assert add_saved(container(saved), zipped=zipped)[1] == safetensors.torch.save(RAW)


@pytest.mark.parametrize("key", ["n_averaged", "sub_block1.layer.0.bn1.weight"])
def test_add_checkpoint_drops_unused_keys_on_request(key, add_saved):
    saved = RAW | {key: torch.ones(1)}
    with pytest.raises(InvalidInputError, match=f"{key}.*--drop-unused-keys"):
        add_saved(saved)
    assert add_saved(saved, drop_unused_keys=True)[1] == safetensors.torch.save(RAW)
    del saved["bn1.bias"]
    with pytest.raises(InvalidInputError, match=r"missing: bn1\.bias$"):
        add_saved(saved, drop_unused_keys=True)


def test_add_checkpoint_accepts_simple_cnn_of_another_image_size(add_saved):
    state = dict(build_model("simple_cnn", ModelOptions(image_size=(12, 28))).state_dict())
    assert add_saved(state, "simple_cnn")[1] == safetensors.torch.save(state)


def test_add_checkpoint_accepts_norm_swapped_at_another_image_size(add_saved):
    network = models.shufflenet_v2_x0_5()
    jsnorm.replace_norms(network, "r_layer", torch.rand(2, 3, 64, 64))
    _, content = add_saved(network.state_dict(), "torchvision/shufflenet_v2_x0_5", norm="r_layer")
    assert content == safetensors.torch.save(dict(network.state_dict()))


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("densenet121", r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2"),
        ("vit_b_16", r"mlp\.([03])", lambda match: f"mlp.linear_{int(match[1]) // 3 + 1}"),
    ],
)
def test_add_checkpoint_renames_legacy_torchvision_keys(name, pattern, replacement, add_saved):
    state = dict(models.get_model(name).state_dict())
    published = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    assert published.keys() != state.keys()
    checkpoint, content = add_saved(published, f"torchvision/{name}", IMAGENET_STATISTICS)
    assert (checkpoint.classes, content == safetensors.torch.save(state)) == (1000, True)


@pytest.mark.parametrize(("name", "input_size"), [("googlenet", 32), ("inception_v3", 75)])
def test_checkpoint_job_matches_torchvision_for_published_inception_layout(
    name, input_size, add_saved, service
):
    torch.manual_seed(0)
    network = models.get_model(name, aux_logits=True, transform_input=True, init_weights=False)
    network.fc = torch.nn.Linear(network.fc.in_features, 10)  # The class count of digits.
    for module in network.modules():  # Preserve the variance, so that logits depend on the input.
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    add_saved(
        network.state_dict(), f"torchvision/{name}", IMAGENET_STATISTICS, input_size=input_size
    )
    spec = {"dataset": "digits", "checkpoints": ["layout"], "evaluate": EVALUATE}
    actual = service.client.submit(spec).wait(120, False).results()
    resized = torch.nn.Sequential(torch.nn.Upsample(input_size, mode="bilinear"), network)
    expected = jsnorm.evaluate(
        resized, "digits", **EVALUATE, mean=IMAGENET_STATISTICS[0], std=IMAGENET_STATISTICS[1]
    )
    assert sorted(actual.nll) == pytest.approx(sorted(expected.nll), rel=1e-4)
