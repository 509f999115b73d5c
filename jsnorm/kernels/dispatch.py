"""Select the kernels for an operation and its input.

An operation has one name: that of its function in `reference`, and of its modules in `cpu` and
`cuda`. Those modules take dense tensors, with parameters in float32 or float64, and define:

- `create_plan(tensor_spec)`, which precomputes what does not depend on the input's values;
- `forward(plan, *arguments)`, which returns the output and the statistics;
- `backward(plan, grad_y, statistics, *arguments)`, which returns the gradients.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib import import_module
from math import prod
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jsnorm.kernels import reference
from jsnorm.kernels._compat import create_tensor_guard, is_traced
from jsnorm.kernels.self_check import create_test_input, require_close, verify_fast_path
from jsnorm.kernels.validation import SUPPORTED_TENSOR_TYPES, prepare_inputs

GUARDS_PER_SHAPE = 8
OPERATIONS = "james_stein", "r_layer_maps", "r_layer_vectors", "dynamic_tanh"
"""The operations with GPU kernels. `r_layer_sets` has only CPU kernels."""


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    contiguous: bool
    dtype: torch.dtype
    thread_count: int
    per_sample: bool

    def get_flat_shape(self) -> tuple[tuple[int, int, int], bool]:
        """Return (samples, channels, positions), and whether the layout is channels-last."""
        position_count = prod(self.shape[2:])
        is_channels_last = position_count == 1 or not self.contiguous
        return (self.shape[0], self.shape[1], position_count), is_channels_last


class Kernels(NamedTuple):
    name: str
    tensor_spec: TensorSpec
    forward: Callable[..., tuple[Tensor, Any]]
    backward: Callable[..., tuple[Tensor, ...]]


def select_kernels(
    name: str, tensors: tuple[Any, ...], extra_size: int = 0, per_sample: bool = True
) -> tuple[Kernels, Sequence[Tensor]] | None:
    """Return the kernels and the result of `prepare_inputs`, or None to use the reference.

    On small inputs, validation and planning cost more than the kernels. Tensors that need no
    conversion therefore create a guard, and later tensors that satisfy it skip both steps.
    """
    x = tensors[0]
    if is_traced() or type(x) not in SUPPORTED_TENSOR_TYPES:
        return None
    thread_count = torch.get_num_threads()
    guarded_kernels = _get_guarded_kernels(name, len(tensors), per_sample, x.shape, thread_count)
    for guard, kernels in guarded_kernels:
        if guard(*tensors):
            return kernels, tensors
    if (prepared := prepare_inputs(*tensors, extra_size=extra_size)) is None:
        return None
    x = prepared[0]
    if x.is_cuda and not (name in OPERATIONS and verify_kernels(name, x.device)):
        return None
    tensor_spec = TensorSpec(
        x.shape, x.stride(), x.is_contiguous(), x.dtype, thread_count, per_sample
    )
    kernels = _create_kernels(name, x.is_cuda, tensor_spec)
    is_unconverted = all(map(is_, tensors, prepared, strict=True))
    if is_unconverted and (new_guard := create_tensor_guard(tensors)):
        guarded_kernels[:] = (new_guard, kernels), *guarded_kernels[: GUARDS_PER_SHAPE - 1]
    return kernels, prepared


def verify_kernels(name: str, device: torch.device) -> bool:
    """Return whether the Triton kernels of operation `name` match its reference on `device`."""
    return verify_fast_path(name, device, partial(_check_kernels, name))


def _check_kernels(name: str, device: torch.device) -> None:
    shape = (37, 24) if name == "r_layer_vectors" else (2, 24, 14, 10)
    settings = {"james_stein": (1e-5, False), "dynamic_tanh": ()}.get(name, (1e-5,))
    _compare_kernels(name, create_test_input(shape, device, 0).contiguous(), settings)
    if name == "james_stein":
        settings = 1e-5, True
    _compare_kernels(name, create_test_input(shape, device, 0).bfloat16(), settings)


def _compare_kernels(name: str, x: Tensor, settings: tuple[Any, ...]) -> None:
    inputs = [x, *(create_test_input(x.shape[1:2], x.device, seed) for seed in (1, 2))]
    if name != "james_stein":
        inputs.append(inputs[1].new_tensor(0.3))
    reference_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    expected = getattr(reference, name)(*reference_inputs, *settings)
    # Correlation with the output avoids cancellation in the parameters' gradients.
    grad_y = torch.empty_like(x).copy_(create_test_input(x.shape, x.device, 3) + expected.detach())
    expected_grads = torch.autograd.grad(expected, reference_inputs, grad_y.double())
    per_sample = name != "james_stein" or settings[1]
    tensor_spec = TensorSpec(x.shape, x.stride(), x.is_contiguous(), x.dtype, 1, per_sample)
    kernels = _create_kernels(name, True, tensor_spec)
    for _ in range(2):  # The second pass uses the cached launchers.
        y, statistics = kernels.forward(*inputs, *settings, *[None] * (name == "james_stein"))
        grads = kernels.backward(grad_y, statistics, *inputs, *settings)
        require_close([y, *grads], [expected, *expected_grads], x.dtype)


@cache
def load_kernel_module(name: str, on_gpu: bool) -> ModuleType:
    return import_module(f"jsnorm.kernels.{'cuda' if on_gpu else 'cpu'}.{name}")


@lru_cache(maxsize=1024)
def _get_guarded_kernels(*key: object) -> list[tuple[Callable[..., bool], Kernels]]:
    """Return the mutable list of guards and kernels for `key`, newest first."""
    return []


@lru_cache(maxsize=1024)
def _create_kernels(name: str, on_gpu: bool, tensor_spec: TensorSpec) -> Kernels:
    module = load_kernel_module(name, on_gpu)
    plan = module.create_plan(tensor_spec)
    return Kernels(name, tensor_spec, partial(module.forward, plan), partial(module.backward, plan))
