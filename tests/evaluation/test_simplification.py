import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from jsnorm.evaluation.folding import fold_model


@pytest.mark.parametrize(
    ("activation", "expected"),
    [(nn.ReLU, ["FusedConv"]), (nn.SiLU, ["FusedConv", "FastActivation"])],
)
@torch.no_grad()
def test_convolution_absorbs_timm_norm_behind_identity(activation, expected):
    torch.manual_seed(0)
    norm, x = BatchNormAct2d(8, act_layer=activation), torch.randn(4, 3, 6, 6)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Identity(), norm, nn.Dropout())
    norm.weight.uniform_()
    model(x)  # Changes the running statistics.
    folded = fold_model(model.eval(), x, torch.float32)
    layers = [folded.get_submodule(n.target) for n in folded.graph.find_nodes(op="call_module")]
    assert [type(layer).__name__ for layer in layers] == expected
    torch.testing.assert_close(folded(x), model(x))
