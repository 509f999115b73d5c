"""Layers with random parameters, and their comparison with the reference in float64."""

from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

import torch

from jsnorm import RLayerNorm, make_norm
from jsnorm.kernels import functional

FUSED_KINDS = ["js_batch", "js_layer", "r_layer", "dyt", "r_layer_vectors"]
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def create_random_layer(kind, shape, noise_lambda=0.3):
    if kind == "r_layer_vectors":
        layer = RLayerNorm(shape[1], lambda_init=noise_lambda, channels_last=True)
    else:
        options = {"lambda_init": noise_lambda} if kind == "r_layer" else {}
        layer = make_norm(kind, shape[1], spatial_dims=max(1, len(shape) - 2), **options)
    with torch.no_grad():
        layer.weight.normal_()
        layer.bias.normal_()
    return layer


def create_random_input(kind, shape, channels_last=False, dtype=torch.float32):
    """Return input whose channels differ in mean and std, so that shrinkage has an effect."""
    channel_shape = shape[1], *[1] * (len(shape) - 2)
    x = (torch.randn(shape) * (0.5 + torch.rand(channel_shape)) + torch.randn(channel_shape)).to(
        dtype
    )
    if kind == "r_layer_vectors":
        return x.movedim(1, -1).reshape(-1, shape[1])
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


@contextmanager
def use_reference_only():
    with patch.object(functional, "select_kernels", return_value=None):
        yield


def run_training_pass(layer, x, grad_y):
    """Return the output, gradients and buffers after one training pass, by name."""
    x = x.detach().requires_grad_()
    inputs = {
        "x": x,
        **{
            name: parameter
            for name, parameter in layer.named_parameters()
            if parameter.requires_grad
        },
    }
    y = layer(x)
    grads = torch.autograd.grad(y, list(inputs.values()), grad_y.to(y))
    return {"y": y.detach(), **dict(zip(inputs, grads, strict=True)), **dict(layer.named_buffers())}


def assert_tensors_close(actual, expected, tolerance):
    """Bound each tensor's maximum error, relative to its maximum magnitude or at least to 1."""
    for name, expected_tensor in expected.items():
        actual_tensor, expected_tensor = actual[name].cpu().double(), expected_tensor.cpu().double()
        assert actual_tensor.shape == expected_tensor.shape, name
        error = (actual_tensor - expected_tensor).abs().max() / expected_tensor.abs().max().clamp(
            min=1
        )
        # The gradient of lambda or alpha sums over all elements, whose terms mostly cancel.
        tolerance_factor = 10 if name in ("noise_lambda", "alpha") else 1
        assert error <= tolerance * tolerance_factor, (name, error.item())


def assert_matches_reference(layer, x, tolerance=None):
    grad_y = torch.randn(x.shape).to(x.dtype)
    with use_reference_only():
        expected = run_training_pass(deepcopy(layer).cpu().double(), x.cpu().double(), grad_y)
    actual = run_training_pass(layer, x, grad_y)
    assert actual["y"].dtype == actual["x"].dtype == x.dtype
    assert_tensors_close(actual, expected, tolerance or TOLERANCE[x.dtype])


def uses_fused_kernels(layer, x):
    """Return whether the autograd graph of `layer(x)` contains a fused operation."""
    nodes = [layer(x).grad_fn]
    for node in nodes:
        nodes += {child for child, _ in node.next_functions if child and child not in nodes}
    return any(node.name().startswith("FusedOperation") for node in nodes)
