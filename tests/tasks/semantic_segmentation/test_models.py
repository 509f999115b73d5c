from pathlib import Path

import pytest
import torch
from torchvision import models

from jsnorm.core.errors import DataMissingError
from jsnorm.core.registries.models import list_models
from jsnorm.models.build import build_model
from jsnorm.models.options import ModelOptions
from jsnorm.tasks.semantic_segmentation.task import SemanticSegmentation

NAMES = [m.name for m in list_models(include_third_party=True) if m.task == "semantic_segmentation"]
QUICK_NAMES = "unet", "torchvision/lraspp_mobilenet_v3_large"


@pytest.mark.parametrize(
    "name", [n if n in QUICK_NAMES else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
def test_build_model_trains_every_parameter_at_odd_size(name):
    task = SemanticSegmentation((37, 45, 3), 3)
    model = task.build_model(name, ModelOptions(3, offline=True))
    logits = task.extract_logits(model(torch.rand(2, 3, 37, 45)), 2)
    assert task.predict_masks(logits).shape == (2, 37, 45)
    logits.sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


def test_hrnetv2_has_published_size():
    with torch.device("meta"):
        model = build_model("timm/hrnetv2_w48", ModelOptions(19))
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(65.9, abs=0.1)


def test_pretrained_torchvision_model_keeps_all_but_head(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    name, options = "lraspp_mobilenet_v3_large", ModelOptions(3, pretrained=True, offline=True)
    with pytest.raises(DataMissingError, match="JSNORM_OFFLINE"):
        build_model(f"torchvision/{name}", options)
    expected = models.get_model(name, weights_backbone=None).state_dict()
    path = tmp_path / "hub/checkpoints" / Path(models.get_model_weights(name).DEFAULT.url).name
    path.parent.mkdir(parents=True)
    torch.save(expected, path)
    actual = build_model(f"torchvision/{name}", options).state_dict()
    changed = {key.split(".")[1] for key in actual if not torch.equal(actual[key], expected[key])}
    assert changed == {"low_classifier", "high_classifier"}
