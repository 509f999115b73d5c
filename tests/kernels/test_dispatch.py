import pytest
import torch

from jsnorm.kernels import dispatch
from tests.kernels.cases import (
    FUSED_KINDS,
    assert_matches_reference,
    create_random_input,
    create_random_layer,
)

SHAPE = 3, 19, 6, 5
parametrize_kind = pytest.mark.parametrize("kind", FUSED_KINDS)


@parametrize_kind
def test_select_kernels_rejects_parameter_of_wrong_size(kind):
    layer, x = create_random_layer(kind, SHAPE), create_random_input(kind, SHAPE)
    layer(x)
    layer.weight.data = torch.ones(3)
    with pytest.raises(RuntimeError, match="size"):
        layer(x)


@parametrize_kind
@pytest.mark.parametrize("target", ["x", "weight"])
@pytest.mark.parametrize(
    "change",
    [
        torch._neg_view,
        torch.Tensor.half,
        lambda t: torch.stack([t, t + 1], -1)[..., 0],
        lambda t: t[:1].expand_as(t),
        lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    ],
    ids=["negated", "half", "strided", "expanded", "permuted"],
)
def test_guard_detects_change_with_same_shape(kind, target, change):
    layer, x = create_random_layer(kind, SHAPE), create_random_input(kind, SHAPE)
    for _ in range(2):
        assert_matches_reference(layer, x)
    if target == "x":
        x = change(x)
    else:
        layer.weight = torch.nn.Parameter(change(layer.weight.detach()))
    for _ in range(2):
        assert_matches_reference(layer, x, 2e-3)


@parametrize_kind
def test_guard_skips_repeated_validation(kind, monkeypatch):
    layer, x = create_random_layer(kind, SHAPE), create_random_input(kind, SHAPE)
    expected = layer(x)
    monkeypatch.delattr(dispatch, "prepare_inputs")
    assert torch.equal(layer(x.clone()), expected)
