"""Run trainings step by step, so that one process can interleave several."""

import random
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jsnorm.kernels.self_check import require_close, verify_fast_path
from jsnorm.training.cuda_graphs import GraphedStep, verify_replay
from jsnorm.training.device import use_cudnn_benchmark

Steps = Generator[torch.cuda.Event | None]
"""Yields None after each step, or an event that must complete before it can continue."""

# Streams are reused, because the allocator caches memory per stream.
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class DeviceIsolation:
    """A stream and a generator state on a GPU, for one training.

    A CUDA graph that is captured inside `activate` keeps drawing from this generator state.
    """

    def __init__(self, device: torch.device) -> None:
        caller_stream = torch.cuda.current_stream(device)
        idle_streams = _idle_streams[caller_stream.device]
        self._stream = idle_streams.pop() if idle_streams else torch.cuda.Stream(device)
        self._stream.wait_stream(caller_stream)
        self._generator = torch.cuda.default_generators[self._stream.device_index]
        self._state = self._generator.clone_state()

    @contextmanager
    def activate(self) -> Iterator[None]:
        caller_state = self._generator.graphsafe_get_state()
        self._generator.graphsafe_set_state(self._state)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._generator.graphsafe_set_state(caller_state)

    def close(self) -> None:
        """Wait for the queued work, whose tensors may be freed next, and release the stream."""
        self._stream.synchronize()
        _idle_streams[self._stream.device].append(self._stream)


class GeneratorIsolation:
    """Copies of the process-wide generators' states. GPU work stays on the caller's stream."""

    def __init__(self, device: torch.device) -> None:
        self._accessors: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
            (torch.get_rng_state, torch.set_rng_state),
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
        ]
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            getter, setter = backend.get_rng_state, backend.set_rng_state
            self._accessors.append((partial(getter, device), partial(setter, device=device)))
        self._states = [get_state() for get_state, _ in self._accessors]

    @contextmanager
    def activate(self) -> Iterator[None]:
        for (_, set_state), state in zip(self._accessors, self._states, strict=True):
            set_state(state)
        yield
        self._states = [get_state() for get_state, _ in self._accessors]


class SteppedTraining:
    """A training whose result does not depend on what runs between the calls of `run_steps`."""

    def __init__(
        self, steps: Steps, device: torch.device, is_built_in: bool, tune_convolutions: bool
    ) -> None:
        self._steps, self._resources = steps, ExitStack()
        self._isolation: DeviceIsolation | GeneratorIsolation
        # Other models may draw from the host's generators, or share tensors between instances.
        if device.type == "cuda" and is_built_in and verify_device_isolation(device):
            self._isolation = self._resources.enter_context(closing(DeviceIsolation(device)))
        else:
            self._isolation = GeneratorIsolation(device)
        self._tune_convolutions = tune_convolutions
        self._is_on_cuda = device.type == "cuda"
        self._pending_event: torch.cuda.Event | None = None
        self._latest_event: torch.cuda.Event | None = None
        self.step_count = 0
        """The number of steps that have been queued."""

    def run_steps(self, step_count: int = 1) -> bool:
        """Queue up to `step_count` steps, and return whether work remains.

        It queues nothing while the GPU is two calls behind, or has not finished an epoch that is
        queued, so that the caller can serve other trainings meanwhile.
        """
        if self._pending_event is not None and not self._pending_event.query():
            return True
        with self._isolation.activate(), use_cudnn_benchmark(self._tune_convolutions):
            for count, event in enumerate(self._steps, 1):
                if event is not None:
                    self._pending_event = event
                    return True
                self.step_count += 1
                if count >= step_count:
                    self._pending_event = self._latest_event
                    if self._is_on_cuda:
                        self._latest_event = torch.cuda.current_stream().record_event()
                    return True
        return False

    def close(self) -> None:
        """Release the training's resources, whether it finished, failed or is being cancelled."""
        with self._resources:
            self._steps.close()


def verify_device_isolation(device: torch.device) -> bool:
    """Return whether interleaved graphs generate the same random numbers as each does alone."""
    return verify_fast_path("run_streams", device, _check_device_isolation)


def _check_device_isolation(device: torch.device) -> None:
    def accumulate(total: Tensor) -> None:
        total.mul_(0.5).add_(torch.rand_like(total))

    def iterate_steps(total: Tensor, seed: int, use_graph: bool) -> Iterator[None]:
        step: Callable[[], None] = partial(accumulate, total)
        if use_graph:
            step = GraphedStep(step)
        for index in range(6):
            if index % 3 == 0:
                torch.cuda.manual_seed(seed + index)
            step()
            yield

    actual, expected = torch.zeros(2, 2, 64, device=device)
    with torch.random.fork_rng([device]), ExitStack() as contexts:
        isolations = [contexts.enter_context(closing(DeviceIsolation(device))) for _ in actual]
        runs = [
            iterate_steps(total, seed, verify_replay(device)) for seed, total in enumerate(actual)
        ]
        for isolation, run in list(zip(isolations, runs, strict=True)) * 6:
            with isolation.activate():
                next(run)
        for seed, total in enumerate(expected):
            list(iterate_steps(total, seed, False))
    require_close([actual], [expected], torch.float32)
