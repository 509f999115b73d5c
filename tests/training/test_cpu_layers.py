from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from jsnorm.training.cpu_layers import WinogradConvolution, supports_winograd, use_fast_cpu_layers
from tests.kernels.cases import assert_tensors_close, run_training_pass
from tests.support.threads import use_torch_threads

CHANNELS = st.sampled_from([16, 32, 80])
SPATIAL_SIZES = st.integers(1, 13) | st.just(53)
needs_x86 = pytest.mark.skipif(
    not supports_winograd(nn.Conv2d(16, 16, 3, padding=1)), reason="not x86"
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    sizes=st.tuples(st.integers(1, 5), CHANNELS, SPATIAL_SIZES, SPATIAL_SIZES),
    out_channels=CHANNELS,
    threads=st.integers(1, 3),
)
def test_winograd_convolution_matches_torch_gradients(sizes, out_channels, threads):
    torch.manual_seed(0)
    x = torch.randn(sizes).contiguous(memory_format=torch.channels_last) + 1
    tensors = [x, torch.randn(out_channels, sizes[1], 3, 3), torch.randn(out_channels)]
    g = torch.randn(sizes[0], out_channels, *sizes[2:])

    def compute_results(convolve, dtype):
        inputs = [t.to(dtype).requires_grad_() for t in tensors]
        y = convolve(*inputs)
        return dict(enumerate([y, *torch.autograd.grad(y, inputs, g.to(dtype))]))

    expected = compute_results(lambda *inputs: F.conv2d(*inputs, padding=1), torch.float64)
    with use_torch_threads(threads):
        assert_tensors_close(
            compute_results(WinogradConvolution.apply, torch.float32), expected, 5e-6
        )


def uses_winograd(conv, x):
    with use_fast_cpu_layers(conv):
        return "Winograd" in str(conv(x).grad_fn)


@needs_x86
@pytest.mark.parametrize(
    "overrides",
    [
        {"stride": 2},
        {"padding": 0},
        {"padding": "same"},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"kernel_size": (3, 1)},
        {"out_channels": 24},
    ],
    ids=str,
)
def test_use_fast_cpu_layers_skips_unsupported_convolutions(overrides):
    defaults = {"in_channels": 32, "out_channels": 32, "kernel_size": 3, "padding": 1}
    x = torch.randn(8, 32, 8, 8).contiguous(memory_format=torch.channels_last)
    with use_torch_threads(1):
        assert uses_winograd(nn.Conv2d(**defaults), x)
        assert not uses_winograd(nn.Conv2d(**defaults | overrides), x)
        assert not uses_winograd(nn.Conv2d(**defaults), x.contiguous())


def test_use_fast_cpu_layers_preserves_results_and_restores_model():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 16, 3, padding=1, bias=False)
    model = nn.Sequential(*convolutions, nn.SiLU(inplace=True), nn.Flatten(), nn.Linear(4096, 64))
    model[0].weight.requires_grad_(False)
    x, g = torch.randn(8, 16, 16, 16).to(memory_format=torch.channels_last), torch.randn(8, 64)
    expected = run_training_pass(deepcopy(model).double(), x.double(), g)
    before = run_training_pass(model, x, g)
    with use_fast_cpu_layers(model):
        assert_tensors_close(run_training_pass(model, x, g), expected, 1e-5)
    assert_tensors_close(run_training_pass(model, x, g), before, tolerance=0)
