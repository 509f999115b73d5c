"""Find the GPUs that the installed PyTorch can use. As a program, this prints them as JSON."""

import json
import warnings
from functools import cache

import torch


@cache
def find_gpu_problem(device: str) -> str | None:
    """Return why no kernel runs on a CUDA `device`, then a line with the remedy; else None.

    `device_count` also counts a GPU whose driver or architecture is too old.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0].partition(" Please ")[0].rstrip(".")
        problem = f"PyTorch {torch.__version__} cannot use {device}: {reason}.\n"
        if "out of memory" in reason or "busy" in reason:
            return f"{problem}Another process is using it; see `nvidia-smi`."
        return (
            f"{problem}A build for CUDA 13 needs driver 580 or newer and compute capability 7.5 "
            "or higher. Update the driver, or for a CUDA 12 driver or an older GPU such as a V100, "
            "install a PyTorch build for CUDA 12.6 (cu126), if necessary from source."
        )
    return None


def list_gpus() -> list[str]:
    """Return the visible CUDA devices, without initializing CUDA."""
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


if __name__ == "__main__":
    print(json.dumps({device: find_gpu_problem(device) for device in list_gpus()}))
