"""The reference against worked examples, PyTorch's layers and direct formulas."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from benchmarks.plain_layers import PLAIN_NORMS, PlainRLayerNormTokens
from jsnorm import DynamicTanh, JSBatchNorm2d, JSLayerNorm, RLayerNorm
from jsnorm.kernels.reference import average_neighbors, compute_shrinkage_factor, shrink_statistics
from tests.kernels.cases import (
    FUSED_KINDS,
    assert_tensors_close,
    create_random_input,
    create_random_layer,
    run_training_pass,
    use_reference_only,
)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_shrinkage_factor_matches_worked_example_at_any_scale(scale):
    assert compute_shrinkage_factor(torch.tensor([1.0, 2, 3, 6]) * scale).item() == pytest.approx(
        0.86
    )


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=40))
def test_shrinkage_factor_is_bounded(values):
    assert 2 / len(values) - 1e-6 <= compute_shrinkage_factor(torch.tensor(values)).item() <= 1


@pytest.mark.parametrize("values", [[3.0], [1.0, -5.0], [0.0] * 5])
def test_shrink_statistics_preserves_short_and_zero_vectors(values):
    vector = torch.tensor(values, requires_grad=True)
    assert shrink_statistics(vector).tolist() == values
    assert torch.autograd.grad(shrink_statistics(vector).sum(), vector)[0].tolist() == [1] * len(
        values
    )


@pytest.mark.parametrize("spatial_dims", [1, 2, 3])
def test_average_neighbors_matches_avg_pool(spatial_dims):
    x = torch.randn(2, 3, *[5, 3, 4][:spatial_dims])
    torch.testing.assert_close(
        average_neighbors(x), getattr(F, f"avg_pool{spatial_dims}d")(x, 3, 1, 1)
    )


@pytest.mark.parametrize("noise_lambda", [0.3, -1.0])
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_reference_matches_formulas(kind, noise_lambda):
    shape = 5, 7, 6, 4
    layer = create_random_layer(kind, shape, noise_lambda).double()
    formula_layer = PLAIN_NORMS.get(kind, PlainRLayerNormTokens)(7).double()
    assert not formula_layer.load_state_dict(layer.state_dict(), strict=False).missing_keys
    x = 1.5 * create_random_input(kind, shape, dtype=torch.float64)
    grad_y = torch.randn_like(x)
    with use_reference_only():
        assert_tensors_close(
            run_training_pass(layer, x, grad_y), run_training_pass(formula_layer, x, grad_y), 1e-10
        )


def test_r_layer_equals_instance_norm_without_lambda():
    x = torch.randn(3, 5, 6, 7)
    torch.testing.assert_close(RLayerNorm(5, lambda_init=0)(x), nn.InstanceNorm2d(5)(x))
    torch.testing.assert_close(RLayerNorm(7, lambda_init=0)(x[0]), nn.LayerNorm(7)(x[0]))


def test_james_stein_does_not_shrink_two_channels():
    x = torch.randn(3, 2, 6, 7) + torch.tensor([4.0, -1])[:, None, None]
    actual, expected = JSBatchNorm2d(2), nn.BatchNorm2d(2)
    torch.testing.assert_close(actual(x), expected(x))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    torch.testing.assert_close(JSLayerNorm(2)(x), nn.InstanceNorm2d(2)(x))


def test_dynamic_tanh_matches_formula():
    x, layer = torch.randn(3, 2, 4), DynamicTanh(2)
    layer.load_state_dict({"weight": torch.tensor([2.0, 3]), "bias": torch.ones(2)}, strict=False)
    torch.testing.assert_close(layer(x), torch.tensor([[2.0], [3]]) * torch.tanh(x / 2) + 1)
