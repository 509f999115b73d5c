import argparse
import pathlib
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from jsnorm.checkpoints.conversion import convert_checkpoint
from jsnorm.core.errors import InvalidInputError
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions

OPTIONS = {"name": "mine", "model": "resnet20", "mean": "none", "std": "none"}
STATE = dict(build_model("resnet20", ModelOptions(class_count=100)).state_dict())


def add_prefix(prefix):
    return {prefix + key: value for key, value in STATE.items()}


def save_and_convert(saved, directory, zipped=True, **options):
    torch.save(saved, directory / "saved.pt", _use_new_zipfile_serialization=zipped)
    return convert_checkpoint(directory / "saved.pt", OPTIONS | options)


parametrize_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before 1.6"])
FILE_LAYOUTS = {
    "bare": STATE,
    "wrapped twice": add_prefix("module._orig_mod."),
    "compiled inside": {k.replace("layer1.", "layer1._orig_mod."): v for k, v in STATE.items()},
    "under state_dict": {"state_dict": add_prefix("module."), "best_prec1": torch.tensor(91.7)},
    "under net": {"net": STATE, "acc": np.float64(0.9), "losses": np.arange(3.0), "epoch": 3},
    "under model": {
        "model": STATE,
        "model_ema": {"other": torch.ones(1)},
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(1)}}},
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs")),
    },
    "as parameters": {k: torch.nn.Parameter(v, requires_grad=False) for k, v in STATE.items()},
    "as views": {k: torch.stack([v + 1, v], -1)[..., 1] for k, v in STATE.items()},
    "under its own key": {"student": STATE, "step": 7},
    "by Lightning": {"state_dict": add_prefix("model.backbone."), "hyper_parameters": {}},
}


@parametrize_formats
@pytest.mark.parametrize("layout", FILE_LAYOUTS)
def test_convert_checkpoint_accepts_common_layouts(layout, zipped, tmp_path):
    spec, content = save_and_convert(FILE_LAYOUTS[layout], tmp_path, zipped)
    assert spec.classes == 100
    assert content == safetensors.torch.save(STATE)


def test_convert_checkpoint_detects_format_from_content(tmp_path):
    safetensors.torch.save_file(add_prefix("module."), tmp_path / "weights.pt")
    torch.save(STATE, tmp_path / "old.safetensors", _use_new_zipfile_serialization=False)
    for file in tmp_path.iterdir():
        assert convert_checkpoint(file, OPTIONS)[1] == safetensors.torch.save(STATE)


@parametrize_formats
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_convert_checkpoint_accepts_half_precision_without_counters(dtype, zipped, tmp_path):
    half = {key: value.to(dtype) for key, value in STATE.items() if value.is_floating_point()}
    assert save_and_convert(half, tmp_path, zipped)[1] == safetensors.torch.save(half)


class TouchOnUnpickle:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return pathlib.Path.touch, (self.file,)


@parametrize_formats
def test_convert_checkpoint_runs_no_pickled_code(zipped, tmp_path):
    saved = {"state_dict": STATE, "extra": TouchOnUnpickle(tmp_path / "marker")}
    assert save_and_convert(saved, tmp_path, zipped)[1] == safetensors.torch.save(STATE)
    assert not (tmp_path / "marker").exists()


def test_convert_checkpoint_rejects_non_torch_pickle(tmp_path):
    (tmp_path / "file").write_bytes(pickle.dumps(TouchOnUnpickle(tmp_path / "marker")) * 5)
    with pytest.raises(InvalidInputError, match="not a complete safetensors or PyTorch file"):
        convert_checkpoint(tmp_path / "file", OPTIONS)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        ({k: v for k, v in STATE.items() if k != "bn1.bias"}, {}, "missing: bn1.bias$"),
        (build_model("resnet32").state_dict(), {}, "not in the model: layer1.3.conv1.weight"),
        (STATE | {"bn1.bias": torch.ones(3)}, {}, r"bn1.bias \(3,\) for \(16,\)"),
        (STATE | {"bn1.bias": torch.full([16], torch.nan)}, {}, "containing NaN: bn1.bias"),
        (STATE, {"classes": 10}, "different shape: linear.weight"),
        (STATE, {"norm": "r_layer"}, "missing: bn1.noise_lambda"),
        (STATE, {"norm": "js_bacth"}, "nearest valid value is 'js_batch'"),
        (STATE, {"mean": None}, "--mean none"),
        (STATE, {"model": None}, "--model"),
        (STATE, {"model": "plugin/absent"}, "--classes"),
        (STATE, {"name": "../up"}, "^name"),
        (build_model("resnet20"), {}, r"pickled .*ResNet.*state_dict\(\)"),
        ({"teacher": STATE, "student": STATE}, {}, "its keys are teacher, student"),
        ({"net": build_model("simple_cnn"), "epoch": 1}, {}, r"pickled .*SimpleCNN"),
        ({"net": STATE}, {"weights_key": "ema"}, "no entry 'ema' there; the entries are net"),
        ({"net": STATE, "ema_0": STATE, "ema_1": STATE}, {}, "ema_0, ema_1.*--weights-key"),
        (STATE, {"transform_input": True}, "transform_input: resnet20 has no"),
        ([1, 2], {}, "contains a list"),
    ],
)
@parametrize_formats
def test_convert_checkpoint_rejects_invalid_input(saved, options, message, zipped, tmp_path):
    with pytest.raises(InvalidInputError, match=message):
        save_and_convert(saved, tmp_path, zipped, **options)


@parametrize_formats
def test_convert_checkpoint_rejects_truncated_and_missing_files(zipped, tmp_path):
    torch.save(STATE, file := tmp_path / "file", _use_new_zipfile_serialization=zipped)
    complete = file.read_bytes()
    for content in (
        complete[:9000],
        complete[:-1],
        safetensors.torch.save(STATE)[:-9],
        b"",
        b"<html>",
    ):
        file.write_bytes(content)
        with pytest.raises(InvalidInputError, match="may be truncated"):
            convert_checkpoint(file, OPTIONS)
    with pytest.raises(InvalidInputError, match="No such file"):
        convert_checkpoint(tmp_path / "absent", OPTIONS)
