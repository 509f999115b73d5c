"""Which forms of attention folding replaces, and that the output stays the model's."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from jsnorm.evaluation.attention_fusion import FusedAttention
from jsnorm.evaluation.folding import fold_model

CAUSAL_MASK = torch.ones(6, 6, dtype=torch.bool).tril()
EMPTY_ROW_BIAS = torch.tensor([0, 0, -torch.inf, 0, 0, 0]).view(6, 1)


class Attention(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.softmax = function, nn.Softmax(-1)
        self.table = nn.Parameter(torch.randn(36))

    def forward(self, x):
        return self.function(self, x[:, 0], x[:, 1], x[:, 2])


def attend_and_reuse_weights(_, q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights


def attend_twice(layer, q, k, v):
    table = layer.table.view(6, 6)
    bias = table.relu() + table
    return attend(attend(q, k, v, bias), k, v, bias)


@pytest.mark.parametrize(
    ("function", "fused_count"),
    [
        (lambda _, q, k, v: attend(q, k, v), 1),
        (lambda _, q, k, v: attend(q, k, value=v, attn_mask=q, scale=2), 1),
        (lambda _, q, k, v: attend(value=v[..., :2, :3], key=k[..., :2, :], query=q), 1),
        (lambda _, q, k, v: (q @ k).softmax(dim=-1) @ v, 1),
        (lambda m, q, k, v: m.softmax(q @ k.mT * 0.5 + m.table.flip(0).view(6, 6)) @ v, 1),
        (lambda _, q, k, v: torch.softmax(torch.matmul(q, k.mT) / 3 + v.cos(), 3).matmul(v), 1),
        (attend_twice, 2),
        (lambda _, q, k, v: attend(q, k, v, is_causal=True), 0),
        (lambda _, q, k, v: attend(q, k, v, CAUSAL_MASK), 0),
        (lambda _, q, k, v: attend(q, k, v, EMPTY_ROW_BIAS.to(q.dtype)), 0),
        (lambda _, q, k, v: attend(q, k[:, :1], v[:, :1], enable_gqa=True), 0),
        (lambda _, q, k, v: attend(q[:, 0], k[:, 0], v[:, 0]), 0),
        (lambda _, q, k, v: (q @ k).softmax(2) @ v, 0),
        (lambda _, q, k, v: v @ (q @ k).softmax(-1), 0),
        (lambda _, q, k, v: (q @ k * v).softmax(-1) @ v, 0),
        (lambda _, q, k, v: torch.add(q @ k, v, alpha=2).softmax(-1) @ v, 0),
        (lambda _, q, k, v: (q[:, :, :1] @ k + q).softmax(-1) @ v, 0),
        (lambda _, q, k, v: (q @ k[..., :1] + q).softmax(-1) @ v, 0),
        (attend_and_reuse_weights, 0),
    ],
)
@torch.no_grad()
def test_folded_attention_matches_original(function, fused_count):
    torch.manual_seed(0)
    model, x = Attention(function).eval(), torch.randn(3, 3, 2, 6, 6)
    folded = fold_model(model, torch.zeros_like(x[:2]), torch.float32)
    assert sum(isinstance(layer, FusedAttention) for layer in folded.modules()) == fused_count
    torch.testing.assert_close(folded(x), deepcopy(model).double()(x.double()).float())
