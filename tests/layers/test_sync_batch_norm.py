import os
import pickle
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import distributed, nn

import jsnorm
from jsnorm.core.errors import InvalidInputError

pytestmark = pytest.mark.slow

CONVERTERS = [nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm]
BATCH_SIZES = [(5, 3), (1, 4), (3, 0)]
"""For each step, the batch size of each process."""


@pytest.mark.parametrize("convert", CONVERTERS, ids=["torch", "timm"])
def test_convert_sync_batchnorm_keeps_shrinkage_activation_and_layout(convert):
    model = nn.Sequential(nn.BatchNorm2d(6), BatchNormAct2d(6), nn.LayerNorm(5))
    x = torch.randn(4, 6, 3, 5) + torch.arange(6.0).view(-1, 1, 1)
    jsnorm.replace_norms(model, "js_batch", x)
    model.append(jsnorm.JSBatchNorm2d(6, affine=False, track_running_stats=False))
    expected, weight, group = deepcopy(model), model[0].weight, "group"
    converted = convert(convert(model), group)
    assert all(isinstance(layer, jsnorm.JSSyncBatchNorm) for layer in converted)
    assert all(layer.process_group == group for layer in converted)
    assert converted[0].weight is weight
    assert torch.equal(converted(x), expected(x))
    torch.testing.assert_close(converted.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(pickle.loads(pickle.dumps(converted)).eval()(x), expected.eval()(x))


@pytest.mark.parametrize("convert", CONVERTERS, ids=["torch", "timm"])
def test_convert_sync_batchnorm_converts_each_layer_by_type(convert):
    layers = [nn.BatchNorm1d(4), jsnorm.JSBatchNorm1d(4), nn.BatchNorm1d(4)]
    expected = [nn.SyncBatchNorm, jsnorm.JSSyncBatchNorm, nn.SyncBatchNorm]
    assert [type(layer) for layer in convert(nn.Sequential(*layers))] == expected


def test_convert_sync_batchnorm_rejects_subclass_with_forward():
    class Doubled(jsnorm.JSBatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(InvalidInputError, match="forward method of Doubled"):
        nn.SyncBatchNorm.convert_sync_batchnorm(Doubled(4))


def test_sync_batch_norm_equals_js_batch_on_joined_batch(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    processes = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    expected = run_steps(jsnorm.JSBatchNorm2d(6), rank=None)
    for step_0, step_1, expected_step in zip(first, second, expected, strict=True):
        for name in "output", "input_gradient":
            torch.testing.assert_close(torch.cat([step_0[name], step_1[name]]), expected_step[name])
        for name in "weight_gradient", "bias_gradient":
            torch.testing.assert_close(step_0[name] + step_1[name], expected_step[name])
        for step in step_0, step_1:
            torch.testing.assert_close(step["state"], expected_step["state"])


def run_steps(layer, rank):
    """Run forward and backward on one process's part of each batch, or on the joined batch."""
    torch.manual_seed(0)
    nn.init.normal_(layer.double().weight)
    steps = []
    for sizes in BATCH_SIZES:
        x, gradient = torch.randn(2, sum(sizes), 6, 3, 3, dtype=torch.float64)
        x = x * 2 + 3 * torch.randn(6, 1, 1)
        if rank is not None:
            x, gradient = x.split(sizes)[rank], gradient.split(sizes)[rank]
        output = layer(x.requires_grad_())
        gradients = torch.autograd.grad(output, [x, layer.weight, layer.bias], gradient)
        names = "input_gradient", "weight_gradient", "bias_gradient"
        step = {"output": output.detach(), "state": deepcopy(layer.state_dict())}
        steps.append(step | dict(zip(names, gradients, strict=True)))
    return steps


if __name__ == "__main__":
    rank, directory = int(sys.argv[1]), sys.argv[2]
    distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    torch.save(run_steps(jsnorm.JSSyncBatchNorm(6), rank), f"{directory}/{rank}.pt")
    distributed.destroy_process_group()
