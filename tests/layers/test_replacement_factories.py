from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from jsnorm import NothingSwapped, replace_norms
from jsnorm.core.errors import InvalidInputError


class Center(nn.Module):
    def __init__(self, channels, gain=1.0):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return self.gain * (x - x.mean(1, keepdim=True))


@pytest.mark.parametrize("factory", [partial(nn.GroupNorm, 2), lambda c: nn.GroupNorm(2, c)])
def test_replace_norms_with_factory_keeps_affine_parameters(factory):
    model, x = nn.Sequential(nn.BatchNorm2d(4)), torch.randn(2, 4, 3, 3)
    weight = nn.init.normal_(model[0].weight)
    assert replace_norms(model, factory).swapped == ["0"]
    torch.testing.assert_close(model(x), functional.group_norm(x, 2, weight))


def test_replace_norms_with_class_passes_options_and_moves_channels_first():
    model, x = nn.Sequential(nn.LayerNorm(4)), torch.randn(2, 5, 4)
    replace_norms(model, Center, x, gain=3)
    torch.testing.assert_close(model(x), 3 * (x - x.mean(2, keepdim=True)))


def test_replace_norms_uses_last_axis_class_only_where_channels_are_last():
    model, x = nn.Sequential(nn.LayerNorm(4)), torch.randn(2, 4, 4)
    replace_norms(model, nn.RMSNorm)
    torch.testing.assert_close(model(x), functional.rms_norm(x, [4]))
    with pytest.raises(NothingSwapped, match="RMSNorm needs them last"):
        replace_norms(nn.Sequential(nn.BatchNorm2d(4)), nn.RMSNorm)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Center(4), {}, "not an instance of Center"),
        (nn.GroupNorm, {}, "GroupNorm must accept the number of channels.*num_channels"),
        (Center, {"gian": 2}, "unexpected keyword argument 'gian'"),
        (lambda channels: None, {}, "returned NoneType"),
    ],
)
def test_replace_norms_rejects_unusable_factory(kind, options, message):
    model = nn.Sequential(nn.BatchNorm2d(4))
    with pytest.raises(InvalidInputError, match=message):
        replace_norms(model, kind, **options)
    assert type(model[0]) is nn.BatchNorm2d
