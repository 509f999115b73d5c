"""R-LayerNorm's kernels on maps that workers share by rows, and on unordered sets."""

import pytest
import torch
from torch.autograd import gradgradcheck

from tests.kernels.cases import (
    assert_matches_reference,
    create_random_input,
    create_random_layer,
    run_training_pass,
    uses_fused_kernels,
)
from tests.support.threads import use_torch_threads

parametrize_layout = pytest.mark.parametrize("channels_last", [False, True])


@parametrize_layout
@pytest.mark.parametrize(
    "shape",
    [
        (2, 19, 12, 96),
        (1, 3, 1, 163),
        (2, 3, 5, 1613),
        (1, 32, 70, 41),
        (2, 3, 9, 2),
        (2, 7, 10, 3),
        (2, 5, 3001),
        (1, 3, 3, 4, 117),
        (1, 5, 150, 2, 9),
        (1, 64, 37, 203),
        (2, 48, 2, 3, 171),
        (2, 16, 777),
    ],
    ids=str,
)
def test_r_layer_matches_reference_on_wide_maps(shape, channels_last):
    torch.manual_seed(0)
    layer = create_random_layer("r_layer", shape)
    x = create_random_input("r_layer", shape, channels_last)
    assert_matches_reference(layer, x)
    assert_matches_reference(layer, x + 1000, 2e-4)
    assert uses_fused_kernels(layer, x)


@parametrize_layout
@pytest.mark.parametrize(
    "shape", [(3, 17, 9, 203), (3, 5, 4, 7, 101), (3, 17, 2003), (3, 64, 5, 131)], ids=str
)
def test_r_layer_isolates_samples_on_wide_maps(shape, channels_last):
    """Buffers are reused between tiles, so a stale value would depend on the thread count."""
    torch.manual_seed(0)
    layer, grad_y = create_random_layer("r_layer", shape), torch.randn(shape)
    x = create_random_input("r_layer", shape, channels_last)
    with use_torch_threads(3):
        expected = run_training_pass(layer, x, grad_y)
    x[0] = torch.nan
    with use_torch_threads(1):
        actual = run_training_pass(layer, x, grad_y)
    assert all(torch.equal(actual[name][1:], expected[name][1:]) for name in ("x", "y"))


@parametrize_layout
@pytest.mark.parametrize("shape", [(1, 19, 83, 97), (3, 2, 131, 100), (1, 7, 170, 3, 24)], ids=str)
def test_r_layer_does_not_depend_on_how_workers_share_rows(shape, channels_last):
    torch.manual_seed(0)
    layer, grad_y = create_random_layer("r_layer", shape), torch.randn(shape)
    x = create_random_input("r_layer", shape, channels_last)
    with use_torch_threads(1):
        expected = run_training_pass(layer, x, grad_y)
    for thread_count in 2, 5:
        with use_torch_threads(thread_count):
            actual = run_training_pass(layer, x, grad_y)
            assert_matches_reference(layer, x)
        assert all(torch.equal(actual[name], expected[name]) for name in expected)


@parametrize_layout
@pytest.mark.parametrize("shape", [(3, 21, 50), (2, 5, 9, 4), (1, 40, 3000)], ids=str)
@pytest.mark.parametrize("noise_lambda", [0.3, -1.0])
def test_r_layer_sets_matches_reference(shape, channels_last, noise_lambda):
    torch.manual_seed(0)
    layer = create_random_layer("r_layer", shape, noise_lambda)
    layer.unordered_positions = True
    x = create_random_input("r_layer", shape, channels_last)
    assert_matches_reference(layer, x)
    assert uses_fused_kernels(layer, x)


@pytest.mark.slow
def test_r_layer_sets_supports_double_backward():
    torch.manual_seed(0)
    layer = create_random_layer("r_layer", (2, 3, 5)).double()
    layer.unordered_positions = True
    assert gradgradcheck(layer, torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True))
