"""Workers that claim chunks cover each exactly once, whatever their speeds."""

import random

import numba
import numpy as np
import pytest

from jsnorm.kernels.cpu.chunk_claims import get_first_chunks, get_next_chunks
from jsnorm.kernels.cpu.simd import to_pointer
from jsnorm.kernels.cpu.tiles import compute_grid

GRID = compute_grid((2, 32, 256, 48), channels_last=True)
CHUNK_COUNT = GRID.tile_count * GRID.chunk_count


@numba.njit
def claim_first(grid, address, worker, worker_count):
    return get_first_chunks(grid, to_pointer(address, 0), True, worker, worker_count)


@numba.njit
def claim_next(grid, address, finished):
    return get_next_chunks(grid, to_pointer(address, 0), True, finished)


def simulate_workers(speeds, seed):
    """Return each worker's ranges. In each step one worker claims, drawn by its speed."""
    claims, generator = np.zeros(CHUNK_COUNT, np.int64), random.Random(seed)
    ranges, active = [[] for _ in speeds], list(range(len(speeds)))
    while active:
        [worker] = generator.choices(active, [speeds[index] for index in active])
        if ranges[worker]:
            chunks = claim_next(GRID, claims.ctypes.data, ranges[worker][-1])
        else:
            chunks = claim_first(GRID, claims.ctypes.data, worker, len(speeds))
        if chunks.start < chunks.stop:
            ranges[worker].append(chunks)
        else:
            active.remove(worker)
    return ranges


@pytest.mark.parametrize("speeds", [(1, 1), (1, 1000), (1000, 1), (1, 3, 9, 2, 50)], ids=str)
def test_each_chunk_is_claimed_once(speeds):
    for seed in range(50):
        ranges = simulate_workers(speeds, seed)
        assert sorted(chunks.start for own in ranges for chunks in own) == list(range(CHUNK_COUNT))
        for own in ranges:
            for previous, chunks in zip([None, *own], own, strict=False):
                assert not chunks.is_resumed or chunks.start == previous.stop


def test_fast_worker_takes_chunks_of_slow_one_in_few_runs():
    slow, fast = simulate_workers((1, 4), seed=0)
    assert len(fast) > 2 * len(slow)
    assert sum(not chunks.is_resumed for chunks in fast) <= 5
