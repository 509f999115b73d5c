"""Verify fast paths against their references, and record why a fast path fell back.

A run stores the result of `get_fallbacks` as `disabled_fast_paths`.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
"""The largest accepted error of a tensor, relative to the L2 norm of its reference."""
MAX_REASON_LENGTH = 300

_logger = logging.getLogger(__name__)
# By name and device (None: all devices): why the path is disabled, or None if it passed its check.
_failures: dict[tuple[str, torch.device | None], str | None] = {}
_scoped_fallbacks: ContextVar[dict[str, str] | None] = ContextVar("fallbacks", default=None)


def record_fallback(name: str, reason: str | BaseException) -> None:
    """Record that the fast path `name` fell back for the current model or input, on any device.

    The enclosing `collect_fallbacks` block keeps the first reason for each name. Outside such a
    block the fallback is only logged.
    """
    reason = _format_reason(reason)
    _logger.debug("fast path %r fell back: %s", name, reason)
    if (fallbacks := _scoped_fallbacks.get()) is not None:
        fallbacks.setdefault(name, reason)


@contextmanager
def collect_fallbacks() -> Iterator[dict[str, str]]:
    """Yield the reasons, by name, that this thread passes to `record_fallback` in the block."""
    fallbacks: dict[str, str] = {}
    with _scoped_fallbacks.set(fallbacks):
        yield fallbacks


def disable_fast_path(
    name: str, reason: str | BaseException, device: torch.device | None = None
) -> None:
    """Record, with one warning, that this process cannot use `name` on `device` (None: on any)."""
    key = name, None if device is None else _resolve_device(device)
    if not _failures.get(key):
        _failures[key] = reason = _format_reason(reason)
        location = "" if device is None else f" on {device}"
        message = f"jsnorm disabled the fast path {name!r}{location}: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def get_fallbacks(device: torch.device) -> dict[str, str]:
    """Return the reasons for the paths disabled on `device`, and for the current block's."""
    devices = None, _resolve_device(device)
    disabled = {
        name: reason
        for (name, failed_device), reason in _failures.items()
        if reason and failed_device in devices
    }
    return (_scoped_fallbacks.get() or {}) | disabled


def verify_fast_path(
    name: str, device: torch.device, check: Callable[[torch.device], None]
) -> bool:
    """Return whether the path `name` may be used on `device`.

    `check` runs once per process and device, and raises if the path fails or is inaccurate.
    """
    key = name, _resolve_device(device)
    if key not in _failures:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # The check synchronizes, which would abort the capture.
        # A new thread has none of the caller's autocast, grad mode or saved-tensor hooks.
        with ThreadPoolExecutor(1) as executor:
            error = executor.submit(_run_check, check, key[1]).result()
        if error is None:
            _failures[key] = None
        else:
            disable_fast_path(name, error, device)
    return _failures[key] is None


def create_test_input(shape: Sequence[int], device: torch.device, seed: int) -> Tensor:
    """Return float32 noise; feature maps are channels-last, with a mean and std per channel."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(*shape, generator=generator, dtype=torch.float32)
    if len(shape) == 4:
        mean, std = torch.rand(2, shape[1], 1, 1, generator=generator, dtype=torch.float32)
        values = (values * (0.5 + std) + 2 * mean - 1).contiguous(memory_format=torch.channels_last)
    return values.to(device)


def require_close(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Raise `ArithmeticError` if a tensor's relative error exceeds the tolerance for `dtype`."""
    tolerance = TOLERANCES[dtype]
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        reference = reference.detach().double()
        error = ((result.detach().double() - reference).norm() / reference.norm()).item()
        if not error <= tolerance:
            raise ArithmeticError(
                f"result {index} has relative error {error:.2g} in {dtype}, above {tolerance}"
            )


def _format_reason(reason: str | BaseException) -> str:
    text = reason if isinstance(reason, str) else f"{type(reason).__name__}: {reason}"
    return text[:MAX_REASON_LENGTH]


def _resolve_device(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _run_check(check: Callable[[torch.device], None], device: torch.device) -> Exception | None:
    on_cuda = device.type == "cuda"
    # The check's own synchronization must not trigger the caller's sync debug mode.
    sync_debug_mode = torch.cuda.get_sync_debug_mode() if on_cuda else 0
    if sync_debug_mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        # The caller may be autograd's device thread, which cannot run a backward pass meanwhile.
        with (
            torch.cuda.device(device if on_cuda else -1),
            torch.autograd.set_multithreading_enabled(False),
        ):
            check(device)
    except torch.OutOfMemoryError:
        raise  # Not a defect of the path, so its next use repeats the check.
    except Exception as error:
        return error
    finally:
        if sync_debug_mode:
            torch.cuda.set_sync_debug_mode(sync_debug_mode)
    return None
