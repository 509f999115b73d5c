from copy import deepcopy

import pytest
import torch
from torch import nn

from jsnorm import make_norm, read_layers


def test_read_layers_describes_each_kind_without_changing_model():
    # The means are 1, 2, 3 and 6, and the variances are all equal.
    x = torch.tensor([1.0, 2, 3, 6])[:, None, None] + torch.tensor([-1.0, 1]).expand(2, 4, 3, 2)
    layers = [make_norm(kind, 4) for kind in ("js_batch", "js_layer", "r_layer", "batch")]
    model = nn.Sequential(*layers).eval()
    before = deepcopy(model.state_dict())
    js_batch, js_layer, r_layer, batch = read_layers(model, x)
    assert (js_batch.mean_shrink, js_batch.var_shrink) == pytest.approx((0.86, 1))
    assert js_layer.mean_shrink == pytest.approx(0.86, abs=1e-4)
    assert r_layer.noise_lambda == pytest.approx(0.01)
    assert (batch.name, batch.type, batch.mean_shrink) == ("3", "BatchNorm2d", None)
    assert sum(batch.running_var.counts) == 4
    assert r_layer.running_var is None
    torch.testing.assert_close(model.state_dict(), before)
    assert not any(module.training for module in model.modules())


def test_read_layers_omits_non_finite_statistics():
    model = nn.Sequential(nn.BatchNorm2d(3))
    model[0].running_var[0] = float("nan")
    model[0].running_mean.fill_(1e30)
    (record,) = read_layers(model)
    assert (sum(record.running_mean.counts), sum(record.running_var.counts)) == (3, 2)
