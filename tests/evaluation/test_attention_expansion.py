"""Folded models with PyTorch's attention layers, against the same models in float64."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from jsnorm.evaluation.attention_fusion import FusedAttention
from jsnorm.evaluation.folding import fold_model


class AttentionNetwork(nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.function, self.layer = function, nn.MultiheadAttention(12, 3, **options)

    def forward(self, x):
        return self.function(self.layer, x)


def attend_to_self(layer, x, **arguments):
    output, _ = layer(x, x, x, **arguments)
    return output


def attend_sequence_first(layer, x):
    return attend_to_self(layer, x.transpose(0, 1)).transpose(0, 1)


def attend_across(layer, x):
    return layer(x[:, :2], value=x.sin(), key=x.cos(), need_weights=False)[0]


@torch.no_grad()
def fold_and_verify(model):
    torch.manual_seed(0)
    x = torch.randn(3, 7, 12)
    for parameter in model.eval().parameters():
        parameter.normal_(0, 0.3)
    folded = fold_model(model, x[:2], torch.float32)
    expected = deepcopy(model).double()(x.double()).float()
    torch.testing.assert_close(folded(x), expected, rtol=0, atol=1e-5)
    return sum(isinstance(layer, FusedAttention) for layer in folded.modules())


@pytest.mark.parametrize(
    ("function", "options", "fused_count"),
    [
        (attend_to_self, {}, 1),
        (attend_to_self, {"bias": False, "dropout": 0.5}, 1),
        (attend_sequence_first, {"batch_first": False}, 1),
        (attend_across, {}, 1),
        (lambda layer, x: attend_to_self(layer, x[0]), {}, 0),
        (lambda layer, x: attend_to_self(layer, x[0]), {"batch_first": False}, 0),
        (attend_to_self, {"add_bias_kv": True}, 0),
        (attend_to_self, {"add_zero_attn": True}, 0),
        (lambda layer, x: layer(x, x[..., :5], x)[0], {"kdim": 5}, 0),
        (lambda layer, x: layer(x, x, x)[1], {}, 0),
        (lambda layer, x: attend_to_self(layer, x, attn_mask=torch.eye(7) > 0), {}, 0),
        (lambda layer, x: layer(x, x, x, x[..., 0])[0], {}, 0),
    ],
)
def test_folded_attention_layer_matches_original(function, options, fused_count):
    model = AttentionNetwork(function, **{"batch_first": True} | options)
    assert fold_and_verify(model) == fused_count


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_folded_encoder_matches_original(activation, norm_first):
    layer = nn.TransformerEncoderLayer(
        12, 3, 20, activation=activation, batch_first=True, norm_first=norm_first
    )
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(12), enable_nested_tensor=False)
    assert fold_and_verify(encoder) == 2
