"""Fused models against the same models in float64, with PyTorch's operators only."""

from copy import deepcopy

import pytest
import torch
from torch import fx, nn

from jsnorm import make_norm, replace_norms
from jsnorm.evaluation.folding import fold_model
from jsnorm.layers.inspection import is_norm
from jsnorm.tasks.point_cloud_classification.networks import _SharedMLP
from jsnorm.training import moment_norms
from jsnorm.training.cpu_fusion import fuse_cpu_layers
from tests.kernels.cases import assert_tensors_close, use_reference_only
from tests.support.threads import use_torch_threads

KINDS = "batch", "js_batch", "js_layer", "r_layer", "instance", "group", "layer"
SHAPES = (3, 1, 157, 3), (2, 19, 7, 3)


@pytest.fixture(autouse=True)
def fuse_small_inputs(monkeypatch):
    monkeypatch.setattr(moment_norms, "MIN_FUSED_ELEMENTS", 0)
    monkeypatch.setattr(moment_norms, "MIN_FUSED_BATCH_ELEMENTS", 0)
    monkeypatch.setattr(moment_norms, "MIN_FUSED_INSTANCE_ELEMENTS", 0)


def create_model(kind, x):
    """About half of the norms' weights are negative, which turns maxima into minima."""
    model = _SharedMLP(3, 20, 32, 48)
    model.unordered_positions = True
    if kind != "batch":
        replace_norms(model, kind, x, **{"lambda_init": 0.3} if kind == "r_layer" else {})
    for norm in filter(is_norm, model):
        nn.init.normal_(norm.weight)
        nn.init.normal_(norm.bias)
    return model


def run_pass(forward, model, x):
    x = x.detach().requires_grad_()
    y = forward(x)
    inputs = {"x": x, **dict(model.named_parameters())}
    grads = torch.autograd.grad(y.sin().sum(), list(inputs.values()))
    return {"y": y, **dict(zip(inputs, grads, strict=True)), **dict(model.named_buffers())}


def list_backward_names(tensor):
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += {child for child, _ in node.next_functions if child and child not in nodes}
    return [node.name() for node in nodes]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fuse_cpu_layers_matches_unfused_training(kind, shape):
    torch.manual_seed(0)
    x = torch.randn(shape) + 1
    model = create_model(kind, x)
    exact = deepcopy(model).double()
    with use_reference_only():
        expected = run_pass(exact, exact, x.double())
    with use_torch_threads(2):
        actual = run_pass(fuse_cpu_layers(fx.symbolic_trace(model)), model, x)
    assert_tensors_close(actual, expected, 5e-5)
    names = list_backward_names(actual["y"])
    fused_name = "_BatchNormReLUBackward" if kind.endswith("batch") else "_NormReLUBackward"
    assert (names.count(fused_name), names.count("_PooledProjectionBackward")) == (2, 1)


class ResidualBlock(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return (self.norm(x) + x.sin()).relu()


@pytest.mark.parametrize("kind", ["batch", "js_batch", "group"])
@pytest.mark.parametrize("shape", [(3, 24, 5, 7), (9, 16, 40, 41)], ids=str)
@pytest.mark.parametrize("is_training", [True, False])
def test_fuse_cpu_layers_matches_unfused_residual_sum(kind, shape, is_training):
    torch.manual_seed(0)
    x = (torch.randn(shape) + 1).contiguous(memory_format=torch.channels_last)
    model = ResidualBlock(make_norm(kind, shape[1]))
    nn.init.normal_(model.norm.weight)
    model(3 * x)  # Changes the running statistics.
    model.train(is_training)
    exact = deepcopy(model).double()
    with use_reference_only():
        expected = run_pass(exact, exact, x.double())
    with use_torch_threads(2):
        actual = run_pass(fuse_cpu_layers(fx.symbolic_trace(model)), model, x)
    assert_tensors_close(actual, expected, 5e-5)
    assert actual["y"].grad_fn.name().endswith("NormReLUBackward")


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_fold_model_matches_unfused_evaluation(kind):
    torch.manual_seed(0)
    x = torch.randn(SHAPES[1])
    model = create_model(kind, x)
    model(x)
    folded = fold_model(model.eval(), torch.zeros(SHAPES[0]), torch.float32)
    assert any(isinstance(layer, moment_norms.PooledConvNorm) for layer in folded.modules())
    with use_reference_only():
        expected = deepcopy(model).double()(x.double())
    assert_tensors_close({"y": folded(x)}, {"y": expected}, 2e-5)


@torch.no_grad()
def test_pooled_conv_norm_propagates_nan():
    layer = moment_norms.PooledConvNorm(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16).eval())
    x = torch.randn(2, 1, 40, 16).permute(0, 3, 1, 2)
    x[1, 0, 0, 5] = torch.nan
    assert layer(x).isnan().flatten(1).all(1).tolist() == [False, True]


def test_fuse_cpu_layers_keeps_norm_with_hook():
    model, calls = create_model("batch", None), []
    for norm in filter(is_norm, model):
        norm.register_forward_hook(lambda *_: calls.append(True))
    fuse_cpu_layers(fx.symbolic_trace(model))(torch.randn(SHAPES[0]))
    assert len(calls) == 3
