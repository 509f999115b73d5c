import pytest
import torch
from torch import nn

from jsnorm import ShrinkagePenalty, make_norm
from jsnorm.core.errors import InvalidInputError

# Each layer, and the view of (4, 8, 3, 6) input whose rows it normalizes.
LAYER_CASES = [
    (lambda: nn.BatchNorm2d(8), lambda x: x.transpose(0, 1).reshape(8, -1)),
    (lambda: make_norm("js_batch", 6, channels_last=True), lambda x: x.reshape(-1, 6).T),
    (lambda: nn.LayerNorm(6), lambda x: x.reshape(-1, 6)),
    (lambda: nn.LayerNorm([3, 6]), lambda x: x.reshape(-1, 18)),
    (lambda: nn.GroupNorm(2, 8), lambda x: x.reshape(8, -1)),
    (lambda: make_norm("js_layer", 8), lambda x: x.reshape(32, -1)),
]


@pytest.mark.parametrize(("kind", "penalize"), [("ridge", torch.square), ("lasso", torch.abs)])
@pytest.mark.parametrize(("build_layer", "get_rows"), LAYER_CASES)
def test_shrinkage_penalty_matches_formula(kind, penalize, build_layer, get_rows):
    model, x = (
        nn.Sequential(build_layer(), nn.Tanh(), build_layer()),
        torch.randn(4, 8, 3, 6).requires_grad_(),
    )
    loss = model(x).sin().square().mean()
    total = sum(
        penalize(get_rows(inputs).mean(1)).sum()
        + penalize(get_rows(inputs).var(1, correction=0)).sum()
        for inputs in (x, model[:2](x))
    )
    expected = loss + 0.3 * (loss / total).detach() * total
    with ShrinkagePenalty(model, kind, 0.3) as penalty:
        model(x + 5)  # A pass whose loss is not penalized is ignored.
        actual = penalty(model(x).sin().square().mean())
    torch.testing.assert_close(actual, expected)
    grads = [torch.autograd.grad(value, x)[0] for value in (actual, expected)]
    torch.testing.assert_close(*grads, atol=1e-7, rtol=1e-3)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_shrinkage_penalty_is_zero_for_zero_statistics():
    model, x = nn.Sequential(nn.BatchNorm1d(3)), torch.zeros(4, 3, requires_grad=True)
    with ShrinkagePenalty(model, "lasso", 0.5) as penalty:
        loss = penalty(model(x).sum() + 2)
    assert loss == 2
    assert torch.autograd.grad(loss, x)[0].isfinite().all()


def test_shrinkage_penalty_rejects_invalid_use():
    model = nn.Sequential(nn.BatchNorm1d(3))
    with pytest.raises(InvalidInputError, match="'ridge'"):
        ShrinkagePenalty(model, "rigde", 0.1)
    with pytest.raises(InvalidInputError, match="strength"):
        ShrinkagePenalty(model, "ridge", -1)
    with pytest.raises(InvalidInputError, match="means and variances"):
        ShrinkagePenalty(nn.Sequential(make_norm("dyt", 3)), "ridge", 0.1)
    with (
        ShrinkagePenalty(model, "ridge", 0.1) as penalty,
        pytest.raises(InvalidInputError, match="training"),
    ):
        penalty(model.eval()(torch.randn(2, 3)).sum())
