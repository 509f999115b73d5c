"""The 16-bit linear kernel against float64."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels.cpu import int16_linear
from jsnorm.kernels.cpu.activations import GELU, HARDSWISH, IDENTITY
from jsnorm.kernels.cpu.int16_linear import QuantizedWeight
from tests.support.threads import use_torch_threads


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


def apply_layer(x, weight, bias=None):
    return int16_linear.forward(x, [QuantizedWeight(weight, bias)])


def assert_rows_close(actual, expected):
    errors = (actual - expected).norm(dim=-1)
    assert (errors <= 3e-4 * expected.norm(dim=-1)).all(), errors.max()


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(
    ("leading_shape", "features"),
    [
        ((1,), (48, 16)),
        ((2, 7, 7), (96, 80)),
        ((401,), (384, 48)),
        ((3, 67), (112, 448, 32)),
        ((53,), (64, 5120, 64)),
        ((0, 5), (64, 64)),
        ((29,), (1, 9)),
        ((130,), (197, 333, 21)),
    ],
    ids=str,
)
def test_layers_match_float64(leading_shape, features, thread_count):
    x = torch.randn(*leading_shape, 2 * features[0])[..., ::2]
    weights, expected = [], x.double()
    for index, (inputs, outputs) in enumerate(pairwise(features)):
        weight, bias = torch.randn(inputs, outputs).T / inputs**0.5, torch.randn(outputs)
        weights.append(QuantizedWeight(weight, bias, GELU if index else IDENTITY))
        expected = functional.gelu(expected) if index else expected
        expected = functional.linear(expected, weight.double(), bias.double())
    with use_torch_threads(thread_count):
        assert_rows_close(int16_linear.forward(x, weights), expected)


def test_residual_is_added_before_last_relu():
    x, first, second, residual = map(torch.randn, [(500, 70), (90, 70), (35, 90), (35, 500)])
    weights = [QuantizedWeight(w / 8, None, HARDSWISH, has_relu=True) for w in (first, second)]
    hidden = (functional.hardswish(x.double()) @ first.double().T / 8).relu()
    expected = (functional.hardswish(hidden) @ second.double().T / 8 + residual.T).relu()
    assert_rows_close(int16_linear.forward(x, weights, residual.T), expected)


def test_parallel_vectors_do_not_overflow():
    """A row times itself or its negative reaches the bound of the Cauchy-Schwarz inequality."""
    rows = torch.cat([torch.ones(128, 128).tril(), torch.randn(64, 128), torch.eye(128)[:16]])
    x = torch.cat([rows, -rows])
    assert_rows_close(apply_layer(x, rows), x.double() @ rows.double().T)


def test_each_row_has_its_own_scale():
    x, weight = torch.randn(25, 256) * torch.logspace(-12, 12, 25)[:, None], torch.randn(32, 256)
    x[3], x[5, :128], weight[7] = 0, 0, 0
    actual = apply_layer(x, weight)
    assert_rows_close(actual, x.double() @ weight.double().T)
    assert torch.equal(actual, torch.cat([apply_layer(row, weight) for row in x.split(1)]))


def test_tiny_values_have_tiny_results():
    x = torch.ones(12, 128) * torch.logspace(-40, -18, 12)[:, None]
    actual = apply_layer(x, torch.ones(16, 128))
    torch.testing.assert_close(actual, x @ torch.ones(128, 16), rtol=1e-3, atol=1e-18)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_value_out_of_range_makes_only_its_row_not_finite(value):
    x = torch.randn(8, 256)
    x[2, 130] = value
    is_finite = apply_layer(x, torch.randn(16, 256)).isfinite()
    assert is_finite.sum(1).tolist() == [16, 16, 0, 16, 16, 16, 16, 16]


@pytest.mark.parametrize("x", [torch.zeros(4, 48), torch.zeros(4, 64, dtype=torch.float16)])
def test_wrong_input_is_rejected(x):
    with pytest.raises(InvalidInputError, match="expected 64 float32 features"):
        apply_layer(x, torch.zeros(16, 64))
