"""Validate and convert the kernels' inputs. Kernels read raw memory, so only plain tensors pass."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from jsnorm.kernels._compat import has_cpu_kernels, has_storage, is_zero_tensor
from jsnorm.kernels.self_check import verify_fast_path

SUPPORTED_TENSOR_TYPES = Tensor, nn.Parameter
# The supported input dtypes, each with the dtype of the parameters.
_CPU_PARAMETER_DTYPES = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.bfloat16: torch.float32,
}
_CUDA_PARAMETER_DTYPES = dict.fromkeys(
    (torch.float32, torch.bfloat16, torch.float16), torch.float32
)
CUDA_MAX_ELEMENTS = 2**30
CUDA_MAX_CHANNELS = 2**14


def is_materialized_tensor(tensor: Tensor) -> bool:
    """Return whether the memory of `tensor` holds its values."""
    has_memory = type(tensor) in SUPPORTED_TENSOR_TYPES and has_storage(tensor)
    return has_memory and not (tensor.is_neg() or is_zero_tensor(tensor))


def is_batch_counter(tensor: Tensor, x: Tensor) -> bool:
    return tensor.dtype is torch.int64 and tensor.device == x.device and tensor.numel() == 1


def prepare_inputs(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *extra_tensors: Tensor, extra_size: int
) -> list[Tensor] | None:
    """Convert the tensors to the kernels' dtypes and layouts, or return None if unsupported.

    Each of `extra_tensors` must have `extra_size` elements or, if that is 0, one per channel.
    """
    parameter_dtype = _get_parameter_dtypes(x).get(x.dtype)
    if parameter_dtype is None or not is_materialized_tensor(x) or not x.numel():
        return None
    channel_count = x.shape[1]
    weight = x.new_ones(channel_count, dtype=parameter_dtype) if weight is None else weight
    bias = x.new_zeros(channel_count, dtype=parameter_dtype) if bias is None else bias
    prepared = [_make_dense(x)]
    sizes = [channel_count] * 2 + [extra_size or channel_count] * len(extra_tensors)
    for tensor, expected_size in zip((weight, bias, *extra_tensors), sizes, strict=True):
        if (
            not is_materialized_tensor(tensor)
            or tensor.device != x.device
            or tensor.numel() != expected_size
        ):
            return None
        prepared.append(
            (tensor if tensor.dtype is parameter_dtype else tensor.to(parameter_dtype)).contiguous()
        )
    return prepared


def has_triton(device: torch.device) -> bool:
    """Return whether Triton is installed and can launch a kernel on `device`."""
    return _is_triton_installed() and verify_fast_path("triton", device, _check_triton)


@cache
def _is_triton_installed() -> bool:
    return find_spec("triton") is not None


def _check_triton(device: torch.device) -> None:
    from jsnorm.kernels.cuda.runtime import check_launch

    check_launch(device)


def _get_parameter_dtypes(x: Tensor) -> dict[torch.dtype, torch.dtype]:
    if x.is_cpu:
        return _CPU_PARAMETER_DTYPES if has_cpu_kernels() else {}
    is_within_limits = x.numel() <= CUDA_MAX_ELEMENTS and x.shape[1] <= CUDA_MAX_CHANNELS
    return _CUDA_PARAMETER_DTYPES if x.is_cuda and is_within_limits and has_triton(x.device) else {}


def _make_dense(x: Tensor) -> Tensor:
    """Return `x` without gaps in memory, preserving a channels-last layout."""
    if x.is_contiguous():
        return x
    if x.ndim > 2 and x.stride(1) == 1:
        channels_last = x.movedim(1, -1)
        return x if channels_last.is_contiguous() else channels_last.contiguous().movedim(-1, 1)
    return x.contiguous()
