"""The Triton kernels, on a GPU if available and in Triton's interpreter."""

import os
import subprocess
import sys
from copy import deepcopy
from importlib import import_module

import pytest
import torch

from jsnorm import make_norm
from jsnorm.kernels import dispatch
from tests.kernels.cases import (
    FUSED_KINDS,
    assert_matches_reference,
    assert_tensors_close,
    create_random_input,
    create_random_layer,
    run_training_pass,
    uses_fused_kernels,
)

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_triton = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or TRITON_INTERPRET=1"
)
SHAPES = [(2, 5, 7, 5), (2, 2, 9), (1, 3, 3, 4, 2), (1, 3, 47, 45)]
GPU_SHAPES = [(128, 16, 32, 32), (37, 45, 29, 23), (64, 2048, 2, 2), (1, 3, 300, 1)]


@pytest.fixture(autouse=True)
def _select_triton_kernels(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(
            dispatch,
            "load_kernel_module",
            lambda name, _: import_module(f"jsnorm.kernels.cuda.{name}"),
        )


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="already running in the interpreter")
def test_kernels_pass_in_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert " passed" in process.stdout


@needs_triton
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_kernels_match_reference(kind, shape, channels_last):
    x = create_random_input(kind, shape, channels_last).to(DEVICE)
    layer = create_random_layer(kind, shape).to(DEVICE)
    assert_matches_reference(layer, x)
    assert uses_fused_kernels(layer, x)


@needs_triton
@pytest.mark.parametrize(("mean", "std"), [(0, 0), (3.7, 0), (1000, 1), (0, 1e-12)])
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_kernels_are_accurate_on_extreme_input(kind, mean, std):
    x = mean + std * create_random_input(kind, SHAPES[0], channels_last=True)
    assert_matches_reference(create_random_layer(kind, SHAPES[0]).to(DEVICE), x.to(DEVICE), 2e-3)


@needs_triton
@pytest.mark.parametrize("kind", ["r_layer", "r_layer_vectors"])
def test_r_layer_clamps_damping(kind):
    layer = create_random_layer(kind, SHAPES[0], noise_lambda=-1.0).to(DEVICE)
    assert_matches_reference(layer, create_random_input(kind, SHAPES[0]).to(DEVICE) * 1.5, 1e-3)


@needs_triton
def test_dynamic_tanh_is_accurate_at_every_scale():
    magnitudes = torch.logspace(-15, 15, 2001, device=DEVICE)
    x = torch.stack([magnitudes, -magnitudes])[None]
    y = make_norm("dyt", 2, alpha_init=1.0).to(DEVICE)(x)
    torch.testing.assert_close(y, x.double().tanh().float(), rtol=5e-6, atol=0)


@needs_triton
def test_james_stein_updates_cumulative_statistics():
    layer = create_random_layer("js_batch", SHAPES[0]).to(DEVICE)
    layer.momentum = None
    for _ in range(3):
        assert_matches_reference(layer, create_random_input("js_batch", SHAPES[0]).to(DEVICE))


@needs_gpu
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", GPU_SHAPES, ids=str)
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_kernels_match_reference_on_large_half_precision_input(kind, shape, channels_last):
    for dtype in torch.float32, torch.bfloat16 if channels_last else torch.float16:
        x = create_random_input(kind, shape, channels_last, dtype).cuda()
        tolerance = 2e-4 if dtype is torch.float32 else None
        assert_matches_reference(create_random_layer(kind, shape).cuda(), x, tolerance)


@needs_gpu
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_cuda_graph_replay_equals_eager(kind):
    shape = GPU_SHAPES[0]
    x = create_random_input(kind, shape, True, torch.bfloat16).cuda()
    layer, grad_y = create_random_layer(kind, shape).cuda(), torch.randn_like(x)
    assert uses_fused_kernels(layer, x)
    run_training_pass(layer, x, grad_y)
    layer_copy, graph = deepcopy(layer), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.autocast("cuda", torch.bfloat16):
        replayed = run_training_pass(layer, x, grad_y)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert_tensors_close(replayed, run_training_pass(layer_copy, x, grad_y), tolerance=0)


@needs_triton
@pytest.mark.parametrize("operation", dispatch.OPERATIONS)
def test_verify_kernels_accepts_operation(operation):
    assert dispatch.verify_kernels(operation, torch.device(DEVICE))
