"""Divide PyTorch's CPU threads among independent pieces of work.

Threads that share a batch all wait while Python runs, and synchronize at every layer. That costs
little on an idle machine, and a factor of ten on a busy one.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import Any

import torch

from jsnorm.core.progress import ProgressCallback


@contextmanager
def create_parallel_map(batch_count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Provide a `map` that gives each thread entire batches, if there are enough."""
    thread_count = torch.get_num_threads()
    if 1 < thread_count <= batch_count:
        with _create_pool(thread_count, 1) as pool:
            yield pool.map
    else:
        yield map


@contextmanager
def run_concurrently[T](function: Callable[[ProgressCallback], T]) -> Iterator[Future[T]]:
    """Run `function` beside the block, each with half of the threads, and wait for it.

    If the block raises, so does the callback that `function` receives.
    """
    has_failed, thread_count = Event(), torch.get_num_threads() // 2

    def check_cancellation(fraction: float, phase: str) -> None:
        if has_failed.is_set():
            raise CancelledError

    with _create_pool(1, thread_count) as pool:
        torch.set_num_threads(thread_count)
        try:
            yield (future := pool.submit(function, check_cancellation))
            future.exception()
        finally:
            has_failed.set()


@contextmanager
def _create_pool(worker_count: int, threads_per_worker: int) -> Iterator[ThreadPoolExecutor]:
    def initialize_worker() -> None:
        torch.get_num_threads()  # Triggers PyTorch's lazy setup, which would reset the count.
        torch.set_num_threads(threads_per_worker)
        torch.set_grad_enabled(False)

    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(worker_count, initializer=initialize_worker)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
