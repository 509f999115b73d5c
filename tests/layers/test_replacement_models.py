"""A training step and an evaluation of real architectures, after `replace_norms`."""

from copy import deepcopy

import pytest
import torch
import torchvision
from torch import nn

from jsnorm import NothingSwapped, replace_norms
from jsnorm.layers.inspection import iter_norm_layers

pytestmark = pytest.mark.slow


def create_timm_model(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=5, **options)


def create_point_net():
    def create_block(linear):
        return nn.Sequential(linear, nn.BatchNorm1d(len(linear.weight)), nn.ReLU())

    points = create_block(nn.Conv1d(3, 32, 1)), create_block(nn.Conv1d(32, 64, 1))
    head = nn.AdaptiveMaxPool1d(1), nn.Flatten(), create_block(nn.Linear(64, 32)), nn.Linear(32, 5)
    return nn.Sequential(*points, *head)


def create_segmentation_model():
    build = torchvision.models.segmentation.lraspp_mobilenet_v3_large
    return build(weights_backbone=None, num_classes=5)


SWIN_OPTIONS = {"img_size": 64, "window_size": 2, "embed_dim": 24, "depths": (1, 2, 1, 1)}
# The builder, the shape of a sample, and the number of norms whose input has one position.
MODELS = {
    "resnet": (lambda: torchvision.models.resnet18(num_classes=5), (3, 32, 32), 5),
    "efficientnet": (lambda: create_timm_model("efficientnet_b0"), (3, 64, 64), 0),
    "genet": (lambda: create_timm_model("gernet_s"), (3, 64, 64), 0),
    "swinv2": (
        lambda: create_timm_model("swinv2_tiny_window8_256", **SWIN_OPTIONS),
        (3, 64, 64),
        0,
    ),
    "convnext": (lambda: create_timm_model("convnext_atto"), (3, 64, 64), 1),
    "vit": (
        lambda: create_timm_model("vit_tiny_patch16_224", img_size=48, depth=2),
        (3, 48, 48),
        0,
    ),
    "hrnet": (lambda: create_timm_model("hrnet_w18_small"), (3, 64, 64), 0),
    "segmentation": (create_segmentation_model, (3, 64, 64), 0),
    "pointnet": (create_point_net, (3, 64), 1),
}


def compute_logits(model, x):
    output = model(x)
    return output["out"].mean((2, 3)) if isinstance(output, dict) else output


@pytest.mark.parametrize("name", MODELS)
def test_replace_norms_yields_trainable_model(name):
    build, shape, single_position_count = MODELS[name]
    original, x = build().eval(), torch.randn(6, *shape)
    names = [name for name, _ in iter_norm_layers(original)]
    for kind in "js_batch", "js_layer", "r_layer":
        model = deepcopy(original)
        report = replace_norms(model, kind, example_input=x)
        assert sorted([*report.swapped, *report.left]) == sorted(names)
        assert len(report.left) == (0 if kind == "js_batch" else single_position_count)
        assert set(dict(original.named_parameters())) <= set(dict(model.named_parameters()))
        if kind == "js_batch" and any(n.endswith("running_mean") for n in original.state_dict()):
            # Evaluation equals BatchNorm, so a lost activation or statistic changes the logits.
            with torch.no_grad():
                assert torch.equal(compute_logits(model, x), compute_logits(original, x))

        optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)
        nn.functional.cross_entropy(compute_logits(model, x), torch.arange(6) % 5).backward()
        for swapped in report.swapped:
            assert all(p.grad.isfinite().all() for p in model.get_submodule(swapped).parameters())
        optimizer.step()
        with torch.no_grad():
            assert compute_logits(model.eval(), x).isfinite().all()


def test_replace_norms_reports_convnext_as_already_layer_norm():
    with pytest.raises(NothingSwapped, match="already"):
        replace_norms(create_timm_model("convnext_atto"), "layer")
