import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels.cpu import winograd
from jsnorm.kernels.cpu.winograd_gradient import compute_weight_gradient
from tests.support.threads import use_torch_threads

CHANNEL_COUNTS = st.sampled_from([16, 32, 80])
IMAGE_SIZES = st.integers(1, 13) | st.just(53)


@pytest.mark.parametrize("tile_size", [2, 4])
@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    input_shape=st.tuples(st.integers(1, 5), CHANNEL_COUNTS, IMAGE_SIZES, IMAGE_SIZES),
    out_channels=CHANNEL_COUNTS,
    residual_kind=st.sampled_from([None, "full", "broadcast"]),
    relu=st.booleans(),
    is_strided=st.booleans(),
    thread_count=st.integers(1, 3),
)
def test_forward_matches_conv2d(
    tile_size, input_shape, out_channels, residual_kind, relu, is_strided, thread_count
):
    torch.manual_seed(0)
    sample_count, in_channels, height, width = input_shape
    x = torch.randn(sample_count, height, 2 * width, in_channels).permute(0, 3, 1, 2)[..., ::2]
    x = x if is_strided else x.contiguous()
    weight, bias = (
        torch.randn(out_channels, in_channels, 3, 3) / in_channels**0.5,
        torch.randn(out_channels),
    )
    residual = residual_kind and torch.randn(
        sample_count if residual_kind == "full" else 1, out_channels, height, width
    )
    expected = F.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    expected = expected if residual is None else expected + residual
    with use_torch_threads(thread_count):
        transformed = winograd.transform_weight(weight, tile_size)
        actual = winograd.forward(x, transformed, bias, residual, relu)
    torch.testing.assert_close(
        actual, (expected.relu() if relu else expected).float(), rtol=0, atol=1e-5 * tile_size
    )


@pytest.mark.parametrize("tile_size", [2, 4])
def test_forward_is_independent_of_other_samples(tile_size):
    torch.manual_seed(0)
    x = torch.randn(7, 16, 5, 59)  # A row of tiles spans several blocks.
    weight = winograd.transform_weight(torch.randn(16, 16, 3, 3), tile_size)
    x[2] = torch.nan
    batch_output = winograd.forward(x, weight, torch.zeros(16), None, True)
    assert batch_output[2].isnan().all()
    assert torch.equal(
        batch_output[3:4], winograd.forward(x[3:4], weight, torch.zeros(16), None, True)
    )


def test_forward_rejects_wrong_channel_count():
    weight = winograd.transform_weight(torch.ones(16, 32, 3, 3))
    with pytest.raises(InvalidInputError, match="32 channels"):
        winograd.forward(torch.ones(1, 16, 4, 4), weight, torch.zeros(16), None, False)


@pytest.mark.parametrize("input_shape", [(1, 16, 1, 1), (3, 32, 7, 10)], ids=str)
def test_compute_weight_gradient_matches_conv2d(input_shape):
    x, grad_y = torch.randn(input_shape), torch.randn(input_shape[0], 48, *input_shape[2:])
    weight_shape = 48, input_shape[1], 3, 3
    expected = torch.nn.grad.conv2d_weight(x.double(), weight_shape, grad_y.double(), padding=1)
    actual = compute_weight_gradient(x, grad_y)
    torch.testing.assert_close(actual, expected.float(), rtol=0, atol=1e-4)
