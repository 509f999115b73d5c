from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.plain_layers import shrink
from jsnorm import make_norm, recalibrate
from jsnorm.core.errors import InvalidInputError


@pytest.mark.parametrize("kind", ["batch", "js_batch"])
def test_recalibrate_sets_statistics_of_all_batches(kind):
    # The batches differ in size and in mean, which an average of their statistics would miss.
    x = torch.randn(23, 5, 3, 3) + torch.arange(23.0)[:, None, None, None] * torch.randn(5, 1, 1)
    model = nn.Sequential(nn.Dropout(), make_norm(kind, 5, momentum=0.3), nn.GroupNorm(1, 5))
    model[1].eval()
    assert recalibrate(model, DataLoader(TensorDataset(x, torch.zeros(23)), 10)) == ["1"]
    expected = [x.mean((0, 2, 3)), x.var((0, 2, 3))]
    if kind == "js_batch":
        expected = [shrink(t, 0) for t in expected]
    torch.testing.assert_close([model[1].running_mean, model[1].running_var], expected)
    assert (model.training, model[1].training, model[1].momentum) == (True, False, 0.3)


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "batches is empty"), ([torch.ones(4, 3), torch.ones(1, 3)], "one value per channel")],
)
def test_recalibrate_preserves_state_on_error(batches, message):
    model = nn.Sequential(make_norm("js_batch", 3, spatial_dims=1))
    before = deepcopy(model.state_dict())
    with pytest.raises(InvalidInputError, match=message):
        recalibrate(model, batches)
    torch.testing.assert_close(model.state_dict(), before)


def test_recalibrate_updates_batch_norm_subclasses():
    model = nn.Sequential(nn.SyncBatchNorm(3), type("Subclass", (nn.BatchNorm1d,), {})(3))
    x = torch.randn(9, 3) + 2
    assert recalibrate(model, [x]) == ["0", "1"]
    torch.testing.assert_close(model[0].running_mean, x.mean(0))
    # The second layer's input is normalized, so its unbiased variance is n / (n - 1).
    torch.testing.assert_close(model[1].running_var, torch.full([3], 9 / 8), atol=1e-3, rtol=0)


def test_recalibrate_skips_model_without_batch_norm():
    assert recalibrate(nn.Sequential(make_norm("r_layer", 3)), [torch.ones(2, 3, 4, 4)]) == []
