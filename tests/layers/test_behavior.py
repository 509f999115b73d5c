import pytest
import torch
from torch import nn

import jsnorm
from tests.support.user_layers import ChannelGain, GainNorm, MyBN, MyNorm, Standardize


def create_model():
    layer_types = MyBN, MyNorm, ChannelGain, GainNorm, Standardize, nn.BatchNorm2d
    return nn.Sequential(*(layer_type(6) for layer_type in layer_types))


def test_read_layers_ignores_class_names():
    records = jsnorm.read_layers(create_model())
    assert [record.name for record in records] == ["0", "1", "4", "5"]
    assert sum(records[0].running_var.counts) == 6


def test_replace_norms_ignores_class_names():
    report = jsnorm.replace_norms(create_model(), "js_batch")
    assert (report.swapped, list(report.left)) == (["5"], ["0", "1", "4"])


def test_replace_norms_restores_state_changed_by_example():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.history, self.total = 0, [], nn.Parameter(torch.zeros(2, 2))

        def forward(self, x):
            self.count += 1
            self.history.append(x)
            self.total.data += 1
            return x

    model = nn.Sequential(Counter(), nn.BatchNorm2d(3))
    jsnorm.replace_norms(model, "js_batch", torch.randn(2, 3, 4, 4))
    assert (model[0].count, model[0].history, model[0].total.sum()) == (0, [], 0)


@pytest.mark.parametrize("layer_type", [MyBN, MyNorm])
def test_recalibrate_sets_statistics_of_custom_batch_norm(layer_type):
    x = torch.randn(20, 6, 3, 3) * 2 + torch.arange(20.0).view(-1, 1, 1, 1)
    model = nn.Sequential(layer_type(6))
    assert jsnorm.recalibrate(model, x.split(8)) == ["0"]
    torch.testing.assert_close(model[0].mu, x.mean((0, 2, 3)))
    torch.testing.assert_close(model[0].sigma2, x.var((0, 2, 3)))


def test_recalibrate_warns_about_unidentified_buffers():
    class MeanOnly(MyBN):
        def forward(self, x):
            if self.training:
                self.mu.lerp_(x.mean((0, 2, 3)), 0.1)
            return x - (x.mean((0, 2, 3)) if self.training else self.mu).view(-1, 1, 1)

    with pytest.warns(UserWarning, match="recalibrate skips 0"):
        assert jsnorm.recalibrate(nn.Sequential(MeanOnly(6)), [torch.randn(4, 6, 3, 3)]) == []
