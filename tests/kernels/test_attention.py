"""The attention kernel against the formula in float64."""

import pytest
import torch

from jsnorm.kernels.cpu import attention
from tests.support.threads import use_torch_threads


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


def assert_matches_formula(q, k, v, bias, scale):
    scores = q.double() @ k.double().mT * scale + (0 if bias is None else bias)
    expected = (scores.softmax(-1) @ v.double()).float()
    actual = attention.forward(q, k, v, bias, scale)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(
    ("query_count", "key_count", "width", "value_width"),
    [(1, 1, 1, 1), (49, 196, 16, 64), (200, 17, 36, 5), (12, 32, 7, 48), (0, 3, 4, 4)],
)
def test_shapes_and_layouts(query_count, key_count, width, value_width, thread_count):
    q = torch.randn(2, query_count, 5, width + 3)[..., 3:].transpose(1, 2)
    k, v = torch.randn(2, 5, width, key_count).mT, torch.randn(2, 5, key_count, value_width)
    bias_shapes = (5, query_count, key_count), (2, 1, 1, key_count), (query_count, 1)
    with use_torch_threads(thread_count):
        for bias in None, *map(torch.randn, bias_shapes):
            assert_matches_formula(q, k, v, bias, 0.3)


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_scores_beyond_range_of_exponential(offset):
    q, k, v = torch.randint(-3, 4, (3, 1, 2, 21, 8)).float()
    assert_matches_formula(q, k, v, torch.full((21,), offset), 4.0)


def test_masked_keys_are_ignored():
    q, k, v = torch.randn(3, 1, 2, 21, 8)
    assert_matches_formula(q, k, v, torch.full((21, 21), -torch.inf).triu(1), 1.0)


def test_nan_reaches_only_its_query_or_head():
    q, k, v = torch.randn(3, 1, 3, 21, 8)
    q[0, 0, 20, 7] = k[0, 1, 3, 0] = torch.nan
    assert_matches_formula(q, k, v, None, 1.0)


@pytest.mark.parametrize("index", range(1, 4))
def test_mismatched_shape_is_rejected(index):
    operands = list(torch.zeros(4, 2, 3, 8, 8))
    operands[index] = operands[index][:, :, :5]
    with pytest.raises(RuntimeError, match="expanded size"):
        attention.forward(*operands, 1.0)
