import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.evaluation.fusion import FusedGroupNorm, create_paired_weight, reshape_width


def assert_matches_torch(apply_fused, device, *extra_cases):
    torch.manual_seed(0)
    for norm, relu in [
        (nn.GroupNorm(8, 16), True),
        (nn.GroupNorm(1, 128), False),
        (nn.GroupNorm(6, 24), True),
        (nn.InstanceNorm2d(5, affine=True), False),
        *extra_cases,
    ]:
        for parameter in norm.to(device).requires_grad_(False).parameters():
            parameter.normal_()
        x = torch.randn(2, len(norm.weight), 17, 19, device=device) + 1
        assert FusedGroupNorm.supports_layer(norm)
        actual = apply_fused(FusedGroupNorm(norm, relu, torch.float32), x)
        torch.testing.assert_close(
            actual, norm(x).relu() if relu else norm(x), rtol=1e-4, atol=1e-4
        )


def assert_triton_matches_torch():
    from jsnorm.kernels.cuda.group_norm import forward

    def run_kernel(fused, x):
        x = x.contiguous(memory_format=torch.channels_last)
        return forward(x, fused.weight, fused.bias, fused.group_size, fused.eps, fused.relu)

    assert_matches_torch(run_kernel, "cpu")


def test_fused_group_norm_matches_torch(device):
    odd_groups = [(nn.GroupNorm(7, 21), True)] if device.type == "cpu" else []
    assert_matches_torch(FusedGroupNorm.__call__, device, *odd_groups)


def test_fused_group_norm_matches_torch_in_triton_interpreter(request):
    pytest.importorskip("triton")
    # The interpreter must be chosen before Triton is imported.
    code = "from tests.evaluation import test_fusion; test_fusion.assert_triton_matches_torch()"
    env = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], env=env, cwd=request.config.rootpath, check=True)


@pytest.mark.parametrize("shape", [(9, 40, 33, 31), (3, 40, 1, 1)])
def test_fused_group_norm_handles_large_mean_and_nan(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 1000
    x[1, 7, 0, 0] = torch.nan
    norm = nn.GroupNorm(4, 40).requires_grad_(False)
    actual = FusedGroupNorm(norm, True, torch.float32)(x)
    expected = norm.double()(x.double()).relu().float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4, equal_nan=True)


def test_fused_group_norm_rejects_unsupported_layers_and_inputs(device):
    assert FusedGroupNorm.supports_layer(nn.GroupNorm(2, 6).to(device)) == (device.type == "cpu")
    tracking = nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
    assert not any(map(FusedGroupNorm.supports_layer, [nn.InstanceNorm2d(4), tracking]))
    with pytest.raises(InvalidInputError, match="4 channels"):
        FusedGroupNorm(nn.GroupNorm(2, 4), False, torch.float32)(torch.ones(1, 8, 2, 2))


def test_create_paired_weight_preserves_convolution():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 5, 8), torch.randn(4, 3, 3, 3)
    paired = nn.functional.conv2d(reshape_width(x, 4), create_paired_weight(weight), padding=1)
    torch.testing.assert_close(reshape_width(paired, 8), nn.functional.conv2d(x, weight, padding=1))
