"""As a program, print the device that a worker would select and its self-check, as JSON."""

import json
import sys
import warnings

import torch

from jsnorm.kernels import reference
from jsnorm.kernels.self_check import get_fallbacks, require_close
from jsnorm.layers.js_batch import JSBatchNorm2d
from jsnorm.layers.r_layer import RLayerNorm
from jsnorm.runs.warm_up import check_fast_paths
from jsnorm.training.device import describe_device, select_device


def check_layers(device: torch.device) -> dict[str, str]:
    """Compare each layer on `device` with its reference implementation, and return the failures."""
    failures, x = {}, torch.randn(8, 16, 12, 12, generator=torch.Generator().manual_seed(0))
    js_batch, r_layer, affine = JSBatchNorm2d(16), RLayerNorm(16), (torch.ones(16), torch.zeros(16))
    for layer, expected in (
        (js_batch, reference.james_stein(x, *affine, js_batch.eps, False)),
        (r_layer, reference.r_layer_maps(x, *affine, r_layer.noise_lambda, r_layer.eps)),
    ):
        try:
            require_close([layer.to(device)(x.to(device)).cpu()], [expected], torch.float32)
        except Exception as error:
            failures[type(layer).__name__] = str(error)
    return failures | get_fallbacks(device)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    selected = select_device(sys.argv[1])
    report = {
        "description": f"{describe_device(selected)}, PyTorch {torch.__version__}",
        "failures": check_fast_paths(torch.device(selected)) | check_layers(torch.device(selected)),
    }
    print(json.dumps(report))
