"""Fused training layers: on a GPU where there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys
from copy import deepcopy
from importlib import import_module

import pytest
import torch

from jsnorm import make_norm
from jsnorm.core.registries.norms import list_norms
from jsnorm.kernels import dispatch
from jsnorm.models.classifier import build_classifier
from jsnorm.models.options import ModelOptions
from jsnorm.training import gpu_layers
from jsnorm.training.gpu_layers import FusedNormReLU, fuse_for_training
from tests.kernels.cases import assert_tensors_close, create_random_input, use_reference_only

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_triton = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or Triton's interpreter"
)


@pytest.fixture(autouse=True)
def _select_triton_kernels(monkeypatch):
    torch.manual_seed(0)
    if INTERPRETED:
        monkeypatch.setattr(
            dispatch,
            "load_kernel_module",
            lambda name, _: import_module(f"jsnorm.kernels.cuda.{name}"),
        )


def compute_results(call, module, inputs, g):
    inputs = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    output = call(*inputs.values())
    inputs |= dict(module.named_parameters())
    grads = torch.autograd.grad(output, list(inputs.values()), g.to(output))
    return {"y": output, **dict(zip(inputs, grads, strict=True)), **dict(module.named_buffers())}


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="this is the interpreter's process")
def test_fused_norm_passes_in_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert " passed" in process.stdout


@needs_triton
@pytest.mark.parametrize(
    ("shape", "channels_last", "has_residual"),
    [
        ((3, 16, 7, 5), True, True),
        ((2, 128, 3, 3), True, False),
        pytest.param((9, 32, 47, 45), False, True, marks=needs_gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [norm.name for norm in list_norms()])
def test_fused_norm_matches_unfused_layers(kind, shape, channels_last, has_residual):
    norm = make_norm(kind, shape[1])
    with torch.no_grad():
        norm.weight.normal_()
        norm.bias.normal_()
    reference, g = deepcopy(norm).double(), torch.randn(shape)
    inputs = {"x": create_random_input(kind, shape, channels_last)}
    if has_residual:
        inputs["residual"] = torch.randn(shape)

    def apply_reference(x, residual=0):
        return reference(x) + residual

    with use_reference_only():
        double_inputs = {name: tensor.double() for name, tensor in inputs.items()}
        # Where the ReLU's input is near zero, rounding determines the gradient.
        g *= apply_reference(*double_inputs.values()).abs() > 1e-4
        reference.load_state_dict(norm.state_dict())
        expected = compute_results(
            lambda *tensors: apply_reference(*tensors).relu(), reference, double_inputs, g
        )
    device_inputs = {name: tensor.to(DEVICE) for name, tensor in inputs.items()}
    actual = compute_results(FusedNormReLU(norm.to(DEVICE)), norm, device_inputs, g)
    assert "NormReLU" in actual["y"].grad_fn.name()
    assert_tensors_close(actual, expected, 1e-4)


@needs_triton
@pytest.mark.parametrize("kind", gpu_layers.FUSED_KINDS)
def test_verify_fused_norm_accepts_kind(kind):
    assert gpu_layers.verify_fused_norm(kind, DEVICE)


def build_network(name, kind, **options):
    model = build_classifier(name, ModelOptions(**options))
    model.swap_norms(kind, {})
    return model.network.train()


@pytest.mark.parametrize(
    ("name", "options", "fused_count"),
    [("resnet20", {}, 19), ("resnet20", {"stochastic_depth": 0.5}, 10), ("simple_cnn", {}, 0)],
)
def test_fuse_for_training_preserves_results(name, options, fused_count, monkeypatch):
    monkeypatch.setattr(gpu_layers, "verify_fused_norm", lambda *_: True)
    monkeypatch.setattr(gpu_layers, "select_kernels", lambda *_: None)
    network = build_network(name, "batch", **options)
    reference, inputs, g = deepcopy(network), {"x": torch.rand(4, 3, 32, 32)}, torch.randn(4, 10)
    fused = fuse_for_training(network, torch.device("cpu"), uses_bfloat16=True)
    assert sum(isinstance(module, FusedNormReLU) for module in fused.modules()) == fused_count
    results = []
    for call, module in (fused, network), (reference, reference):
        torch.manual_seed(1)
        call = torch.autocast("cpu", torch.bfloat16)(call)
        results.append(compute_results(call, module, inputs, g))
    assert_tensors_close(*results, tolerance=0)


def test_fuse_for_training_skips_norms_that_fail_the_self_check(monkeypatch):
    monkeypatch.setattr(gpu_layers, "verify_fused_norm", lambda *_: False)
    fused = fuse_for_training(build_network("resnet20", "batch"), torch.device("cpu"), False)
    assert not any(isinstance(module, FusedNormReLU) for module in fused.modules())


@needs_gpu
@pytest.mark.parametrize("kind", [norm.name for norm in list_norms()])
def test_fused_resnet_matches_float64(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    network = build_network("resnet20", kind).to(DEVICE, memory_format=torch.channels_last)
    reference, g = deepcopy(network).double(), torch.randn(8, 10)
    x = torch.randn(8, 3, 32, 32, device=DEVICE).contiguous(memory_format=torch.channels_last)
    fused = fuse_for_training(network, DEVICE, uses_bfloat16=False)
    assert sum(isinstance(module, FusedNormReLU) for module in fused.modules()) == 19
    actual = compute_results(fused, network, {"x": x}, g)
    expected = compute_results(reference, reference, {"x": x.double()}, g)
    assert_tensors_close(actual, {"y": expected["y"]}, 1e-4)
    assert_tensors_close(actual, expected, 2e-2)  # A few ReLU inputs round across zero.
