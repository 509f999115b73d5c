"""Do the one-time initialization of a compute process before its first run."""

from contextlib import nullcontext

import torch

from jsnorm.evaluation.predictor import Predictor
from jsnorm.kernels._compat import use_ieee_float32
from jsnorm.kernels.dispatch import OPERATIONS, verify_kernels
from jsnorm.kernels.self_check import get_fallbacks
from jsnorm.kernels.validation import has_triton
from jsnorm.models.options import ModelOptions
from jsnorm.runs.plugins import import_extensions
from jsnorm.tasks.image_classification.task import ImageClassification
from jsnorm.training.cuda_graphs import use_device, verify_replay
from jsnorm.training.device import disable_malloc_trim
from jsnorm.training.gpu_layers import FUSED_KINDS, verify_batched_weights, verify_fused_norm
from jsnorm.training.optimizer import Optimizer
from jsnorm.training.sampler import verify_resident_images
from jsnorm.training.stepping import verify_device_isolation


def check_fast_paths(device: torch.device) -> dict[str, str]:
    """Check every fast GPU path on `device`, and return the reason for each that is disabled."""
    if device.type == "cuda":
        verify_replay(device)
        verify_device_isolation(device)
        verify_resident_images(device)
        verify_batched_weights(device)
        if has_triton(device):
            for operation in OPERATIONS:
                verify_kernels(operation, device)
            for kind in FUSED_KINDS:
                verify_fused_norm(kind, device)
    return get_fallbacks(device)


def warm_up(device: str) -> None:
    """Set this process up for many runs, and load the device's libraries."""
    disable_malloc_trim()
    import_extensions()
    check_fast_paths(torch.device(device))
    with use_device(torch.device(device)):
        task = ImageClassification((32, 32, 3), 10)
        model = task.build_model("simple_cnn", ModelOptions()).to(device)
        images = torch.zeros(32, 32, 32, 3, dtype=torch.uint8, device=device)
        with torch.autocast("cuda", torch.bfloat16) if images.is_cuda else nullcontext():
            model(task.preprocess_inputs(images)).sum().backward()
        Optimizer(model.parameters(), "adam").step(0.0)
        with use_ieee_float32():
            Predictor(model.eval(), task, len(images)).predict_logits(images.cpu().numpy())
