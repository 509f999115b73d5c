"""R-LayerNorm's traversal of large channels-last maps in bands of rows."""

import pytest
import torch

from jsnorm.kernels.cpu.r_layer_bands import prefers_bands
from jsnorm.kernels.cpu.tiles import compute_grid
from tests.kernels.cases import (
    assert_matches_reference,
    create_random_input,
    create_random_layer,
    run_training_pass,
    uses_fused_kernels,
)
from tests.support.threads import use_torch_threads


def create_case(shape, noise_lambda=0.3, dtype=torch.float32):
    torch.manual_seed(0)
    layer = create_random_layer("r_layer", shape, noise_lambda)
    layer = layer.double() if dtype is torch.float64 else layer
    x = create_random_input("r_layer", shape, True, dtype)
    assert prefers_bands(compute_grid(shape, channels_last=True))
    assert uses_fused_kernels(layer, x)
    return layer, x


@pytest.mark.parametrize(
    "shape", [(2, 32, 48, 49), (1, 48, 49, 50), (1, 32, 50, 63), (1, 80, 51, 48)], ids=str
)
def test_bands_match_reference_for_each_remainder_of_rows(shape):
    layer, x = create_case(shape)
    assert_matches_reference(layer, x)
    assert_matches_reference(layer, x + 1000, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_bands_match_reference_in_other_types(dtype):
    assert_matches_reference(*create_case((2, 32, 53, 48), dtype=dtype))


@pytest.mark.slow
def test_bands_match_reference_at_the_damping_floor():
    layer, x = create_case((1, 32, 48, 48), noise_lambda=-1.0, dtype=torch.float64)
    assert layer(x).abs().max() > 100
    assert_matches_reference(layer, x, 1e-8)


@pytest.mark.parametrize(
    ("sample_count", "height"), [(1, 49), (1, 66), (1, 273), (2, 130), (5, 83)], ids=str
)
def test_bands_do_not_depend_on_how_workers_share_rows(sample_count, height):
    """The last chunk of the tallest map is one row."""
    layer, x = create_case((sample_count, 32, height, 48))
    grad_y = torch.randn_like(x)
    with use_torch_threads(1):
        expected = run_training_pass(layer, x, grad_y)
    for thread_count in [2, 3, 17] * 3:
        with use_torch_threads(thread_count):
            actual = run_training_pass(layer, x, grad_y)
        assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_bands_isolate_samples(thread_count):
    """States and carried rows are reused between tiles, which a worker may enter at any chunk."""
    layer, x = create_case((3, 32, 210, 49))
    grad_y = torch.randn_like(x)
    with use_torch_threads(thread_count):
        expected = run_training_pass(layer, x, grad_y)
        x[0], grad_y[0] = torch.nan, torch.nan
        actual = run_training_pass(layer, x, grad_y)
    assert all(torch.equal(actual[name][1:], expected[name][1:]) for name in ("x", "y"))
