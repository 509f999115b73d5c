"""Assign the chunks of tiles to workers: in fixed ranges, or one at a time as they are claimed.

Claims keep a fast core from waiting for a slow one, as on a shared host. A worker continues with
the next chunk while that is free, since starting elsewhere recomputes some rows.
"""

from typing import Any

from numba import types

from jsnorm.kernels.cpu.runtime import compile_function, compile_helper, split_range
from jsnorm.kernels.cpu.simd import Pointer, define_intrinsic
from jsnorm.kernels.cpu.tiles import ChunkRange, TileGrid

MIN_STOLEN_RUN = 2
"""A single free chunk is left to the worker that is about to reach it."""


@define_intrinsic(lambda *_: types.boolean)
def _try_claim(builder: Any, claims: Any, chunk: Any) -> Any:
    flag = claims.type.pointee
    previous = builder.atomic_rmw("xchg", builder.gep(claims, [chunk]), flag(1), "seq_cst")
    return builder.icmp_signed("==", previous, flag(0))


@compile_function
def _claim_chunk(grid: TileGrid, claims: Pointer, preferred: int, is_resumed: bool) -> ChunkRange:
    """Claim `preferred`, or else the middle of the longest run of free chunks."""
    total, chunk = grid.tile_count * grid.chunk_count, preferred
    while chunk == total or not _try_claim(claims, chunk):
        longest = length = 0
        for index in range(total):
            length = 0 if claims[index] else length + 1
            if length > longest:
                longest, chunk = length, index + 1 - length // 2
        if longest < MIN_STOLEN_RUN:
            return ChunkRange(0, 0, False)
    return ChunkRange(chunk, chunk + 1, is_resumed and chunk == preferred)


@compile_helper
def get_first_chunks(
    grid: TileGrid, claims: Pointer, uses_claims: bool, worker: int, worker_count: int
) -> ChunkRange:
    start, stop = split_range(grid.tile_count * grid.chunk_count, worker, worker_count)
    return (
        _claim_chunk(grid, claims, start, False) if uses_claims else ChunkRange(start, stop, False)
    )


@compile_helper
def get_next_chunks(
    grid: TileGrid, claims: Pointer, uses_claims: bool, finished: ChunkRange
) -> ChunkRange:
    """Return an empty range when the worker is done."""
    return (
        _claim_chunk(grid, claims, finished.stop, True) if uses_claims else ChunkRange(0, 0, False)
    )
