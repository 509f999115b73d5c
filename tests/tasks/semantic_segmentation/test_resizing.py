import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from jsnorm.tasks.semantic_segmentation.resizing import predict_labels, sum_cross_entropy
from tests.support.threads import use_torch_threads

SIZES = st.tuples(st.integers(1, 23), st.integers(1, 40))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    input_size=SIZES,
    size=SIZES,
    class_count=st.sampled_from([2, 11, 255]),
    smoothing=st.sampled_from([0, 0.1]),
    std=st.sampled_from([1, 30]),
    thread_count=st.integers(1, 3),
)
def test_kernels_match_interpolate(input_size, size, class_count, smoothing, std, thread_count):
    torch.manual_seed(0)
    logits = (std * torch.randn(3, class_count, *input_size)).requires_grad_()
    masks = torch.randint(class_count, (3, *size), dtype=torch.uint8)
    masks[torch.rand(masks.shape) < 0.2] = 255
    resized = functional.interpolate(logits.double(), size, mode="bilinear")
    expected = functional.cross_entropy(
        resized, masks.long(), ignore_index=255, reduction="sum", label_smoothing=smoothing
    )
    with use_torch_threads(thread_count):
        actual, labels = sum_cross_entropy(logits, masks, smoothing), predict_labels(logits, size)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-5)
    gradients = [torch.autograd.grad(3 * loss, logits)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    predicted_logits = resized.take_along_dim(labels[:, None].long(), 1)[:, 0]
    torch.testing.assert_close(predicted_logits, resized.amax(1), rtol=0, atol=1e-6 * std)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_sum_cross_entropy_propagates_non_finite_logit(value):
    logits = torch.zeros(1, 3, 4, 4)
    logits[0, 1, 2, 2] = value
    assert not sum_cross_entropy(logits, torch.zeros(1, 8, 8, dtype=torch.uint8), 0).isfinite()


def test_predict_labels_selects_first_of_equal_logits():
    logits = torch.tensor([0.0, 1, 1]).view(1, 3, 1, 1)
    assert predict_labels(logits, (2, 2)).unique().tolist() == [1]
