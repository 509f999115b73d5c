"""Folded transformers against the same models in float64."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import norm
from timm.models.convnext import ConvNeXt
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional
from torchvision.models import VisionTransformer as TorchvisionTransformer

from jsnorm.evaluation.folding import fold_model
from jsnorm.evaluation.fusion import FastActivation, LargeLinear
from jsnorm.layers.js_batch import JSBatchNorm1d

VIT = {"img_size": 20, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2}


class TokenMixer(nn.Module):
    """Selects one token after layers that mix tokens, or whose other tokens are also used."""

    def __init__(self, norm_shape, uses_other_tokens, index=(slice(None), -1)):
        super().__init__()
        self.linear, self.norm = nn.Linear(20, 20), nn.LayerNorm(norm_shape)
        self.activation, self.uses_other_tokens = nn.GELU("tanh"), uses_other_tokens
        self.index = index
        self.positions = nn.Parameter(torch.zeros(1, 20, 20))

    def forward(self, x):
        hidden = self.activation(self.linear(x[:, 0]) + self.positions)
        token = (self.norm(hidden) + hidden)[self.index]
        return token + hidden.mean(1) if self.uses_other_tokens else token


@pytest.mark.parametrize(
    ("create_model", "single_token_count"),
    [
        # The last block's projection and MLP receive only the class token, like the head.
        (lambda: VisionTransformer(**VIT), 4),
        (lambda: VisionTransformer(**VIT, init_values=0.5, qkv_bias=False), 4),
        (lambda: VisionTransformer(**VIT, global_pool="avg"), 1),
        (lambda: ConvNeXt(depths=(1,) * 4, dims=(16,) * 4, patch_size=1, ls_init_value=0.5), 1),
        (lambda: TokenMixer(20, False), 1),
        (lambda: TokenMixer(20, False, np.s_[:, 0, :]), 1),
        (lambda: TokenMixer(20, False, np.s_[:, 0, ...]), 1),
        (lambda: TokenMixer(20, False, np.s_[:, 0, 1:]), 0),
        (lambda: TokenMixer(20, False, np.s_[..., 0]), 0),
        (lambda: TorchvisionTransformer(20, 4, 2, 2, 24, 48), 4),
        (lambda: TokenMixer(20, True), 0),
        (lambda: TokenMixer((20, 20), False), 0),
    ],
)
@torch.no_grad()
def test_folded_model_matches_original(create_model, single_token_count):
    torch.manual_seed(0)
    model, x = create_model().eval(), torch.randn(3, 3, 20, 20)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    folded = fold_model(model, x[:1], torch.float32)
    ranks = []
    for layer in folded.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, __, y: ranks.append(y.ndim))
    actual = folded(x)
    assert ranks.count(2) == single_token_count
    expected = deepcopy(model).double()(x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("shape", "is_replaced"), [((2048,), True), ((3, 2048), False)])
@torch.no_grad()
def test_large_linear_layer_matches_original(shape, is_replaced, has_bias):
    torch.manual_seed(0)
    model, x = nn.Linear(2048, 2051, has_bias).eval(), torch.randn(5, *shape)
    folded = fold_model(model, x[:2], torch.float32)
    assert any(isinstance(layer, LargeLinear) for layer in folded.modules()) == is_replaced
    for inputs in x, x[:1], x[::2]:
        expected = deepcopy(model).double()(inputs.double()).float()
        torch.testing.assert_close(folded(inputs), expected)


class NormalizedLinear(nn.Module):
    def __init__(self, function, norm_type):
        super().__init__()
        self.function, self.linear, self.norm = function, nn.Linear(5, 5), norm_type(5)
        self.scale = nn.Parameter(torch.randn(5))
        self.token_scale = nn.Parameter(torch.randn(5, 1))

    def forward(self, x):
        return self.function(self, self.linear(x))


@pytest.mark.parametrize("norm_type", [nn.BatchNorm1d, JSBatchNorm1d])
@pytest.mark.parametrize(
    ("function", "shape", "is_folded"),
    [
        (lambda m, y: m.norm(y), (5,), True),
        (lambda m, y: m.norm(y.flatten(0, 1)).reshape_as(y), (5, 5), True),
        (lambda m, y: m.scale * m.norm(y) * m.scale, (5,), True),
        (lambda m, y: y * m.scale, (5, 5), True),
        (lambda m, y: m.norm(y), (5, 5), False),
        (lambda m, y: m.norm(y) + y, (5,), False),
        (lambda m, y: y * m.token_scale, (5, 5), False),
    ],
)
@torch.no_grad()
def test_linear_layer_absorbs_only_maps_of_its_features(function, shape, is_folded, norm_type):
    torch.manual_seed(0)
    model, x = NormalizedLinear(function, norm_type).eval(), torch.randn(3, *shape)
    for tensor in *model.norm.parameters(), model.norm.running_mean, model.norm.running_var:
        tensor.uniform_(0.5, 2)
    expected = deepcopy(model).double()(x.double()).float()
    folded = fold_model(model, x[:2], torch.float32)
    operations = [node for node in folded.graph.nodes if node.op.startswith("call")]
    assert (len(operations) == 1) == is_folded
    torch.testing.assert_close(folded(x), expected)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("function", "compute_gate", "inplace"),
    [
        (functional.gelu, norm.cdf, False),
        (functional.silu, expit, False),
        (functional.silu, expit, True),
        (functional.hardswish, lambda x: (x / 6 + 0.5).clip(0, 1), True),
    ],
)
def test_activation_matches_formula(function, compute_gate, inplace):
    extremes = torch.tensor([-1e30, 1e30, -45, 45, torch.nan])
    values = torch.cat([torch.linspace(-20, 20, 20_001), extremes])
    for x in values.clone(), values[:20_000].view(100, 200).T:
        expected = x.double() * torch.from_numpy(compute_gate(x.double().numpy()))
        actual = FastActivation(function, inplace)(x)
        assert (actual is x) == inplace
        tolerance = 2e-7 if x.is_contiguous() else 1e-6
        torch.testing.assert_close(
            actual.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )
