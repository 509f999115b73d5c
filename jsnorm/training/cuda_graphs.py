"""Replay a step as a CUDA graph: small models spend their time launching kernels."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from jsnorm.kernels.self_check import record_fallback, require_close, verify_fast_path

# Each graph reuses the memory pool of its predecessor on the same stream, so that pools do not
# accumulate. Graphs on different streams run concurrently and must not share one.
_latest_graphs: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}


class GraphedStep:
    """Calls `step` on tensors of fixed shapes: eagerly at first, then by replaying a capture.

    Python runs only during capture, so the step must keep all its state in tensors. A step that
    synchronizes cannot be captured, and stays eager.
    """

    def __init__(self, step: Callable[..., None]) -> None:
        self._step = step
        self._is_capturable: bool | None = None
        self._static_inputs: list[Tensor] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> None:
        if self._is_capturable is None:
            self._is_capturable = not _detect_synchronization(lambda: self._step(*inputs))
            if not self._is_capturable:
                record_fallback("cuda_graph", "the step synchronizes with the device")
        elif not self._is_capturable:
            self._step(*inputs)
        else:
            self.graph = self.graph or self._capture_graph(inputs)
            for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            self.graph.replay()

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self._static_inputs = [torch.empty_like(tensor) for tensor in inputs]
        stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        graph.capture_begin(
            pool=_latest_graphs[stream].pool() if stream in _latest_graphs else None
        )
        try:
            self._step(*self._static_inputs)
        finally:
            graph.capture_end()
        _latest_graphs[stream] = graph
        return graph


def _detect_synchronization(call: Callable[[], None]) -> bool:
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def verify_replay(device: torch.device) -> bool:
    """Return whether a replayed step gives the results of eager calls on `device`."""
    return verify_fast_path("cuda_graph", device, _check_replay)


def _check_replay(device: torch.device) -> None:
    def accumulate(total: Tensor, values: Tensor) -> None:
        total.mul_(0.5).add_(values.sin())

    with use_device(device):
        actual, expected = torch.zeros(2, 64, device=device)
        replayed = GraphedStep(partial(accumulate, actual))
        for values in torch.arange(4 * 64.0, device=device).view(4, 64):
            replayed(values)
            accumulate(expected, values)
        require_close([actual], [expected], torch.float32)


def release_graphs() -> None:
    _latest_graphs.clear()


@contextmanager
def use_device(device: torch.device | str) -> Iterator[None]:
    """Make a CUDA device current, on a side stream, since the default stream cannot be captured."""
    if (device := torch.device(device)).type != "cuda":
        yield
        return
    caller_stream, stream = torch.cuda.current_stream(device), _get_side_stream(device)
    stream.wait_stream(caller_stream)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield
    finally:
        caller_stream.wait_stream(stream)


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
