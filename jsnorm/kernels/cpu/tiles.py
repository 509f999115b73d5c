"""Divide feature maps into tiles, which workers process independently as flat rows of values.

A tile is all positions of `pitch` channels, in channels-last order, so a value's horizontal
neighbors are `pitch` elements away. A channels-last tile is a sample, and a wide channels-first
tile is one channel. Narrow channels-first maps would give short rows, so 16 of their channels are
transposed through a staging buffer.

Tall tiles are divided into chunks of rows, each with its own sums. The shape alone determines the
chunks, so no result depends on the thread count or on which worker takes a chunk.
"""

from math import lcm
from typing import NamedTuple

from jsnorm.kernels.cpu.runtime import compile_helper
from jsnorm.kernels.cpu.simd import LANES, Pointer, load, offset_pointer, store, transpose_block

MIN_PLANAR_WIDTH = 96
MAX_CHUNKS = 64
MIN_CHUNK_ROWS = 16
"""In units of `lag`. Each worker recomputes up to four such units on either side of its rows."""


class TileGrid(NamedTuple):
    feature_count: int
    """The layer's number of channels."""
    plane_count: int
    """The number of channels in all samples."""
    tile_count: int
    position_count: int
    pitch: int
    period: int
    """The number of elements after which vectors repeat their channels, at most a chunk."""
    height: int
    row_count: int
    time_count: int
    """The number of rows, with those of zeros between planes."""
    row_length: int
    window_weight: float
    """The reciprocal of the number of positions that one pool averages."""
    lag: int
    """The distance in rows to a position's farthest neighbor. A row of zeros separates planes."""
    chunk_count: int
    chunk_rows: int
    staging_size: int
    """The number of elements in a transposed tile, or 0 if tiles are not transposed."""
    uses_claims: bool = False
    """Whether workers claim the chunks of the costly round, instead of taking fixed ranges."""


class ChunkRange(NamedTuple):
    """Chunks among those of all tiles."""

    start: int
    stop: int
    is_resumed: bool
    """Whether the worker has just finished the previous chunk."""


class Tile(NamedTuple):
    """A tile, and the rows of it that one worker processes."""

    number: int
    plane: int
    """The index of its first channel among those of all samples."""
    channel_count: int
    offset: int
    """Of its first element in the tensor."""
    start_chunk: int
    stop_chunk: int
    start_row: int
    stop_row: int
    is_resumed: bool


def compute_grid(shape: tuple[int, ...], channels_last: bool) -> TileGrid:
    sample_count, feature_count, *sizes = shape
    depth, height, width = [1, 1, *sizes][-3:]
    is_staged = not channels_last and width < MIN_PLANAR_WIDTH
    # A staged tile may extend into the next sample, so that no lane is unused.
    pitch = feature_count if channels_last else LANES if is_staged else 1
    tile_count, row_count = -(-sample_count * feature_count // pitch), depth * height
    lag = (0, 1, height + 2)[len(sizes) - 1]
    # A staged tile is overwritten in place, so workers cannot share it.
    max_chunks = 1 if is_staged else MAX_CHUNKS // tile_count
    chunk_rows = -(-row_count // max(1, min(max_chunks, row_count // (MIN_CHUNK_ROWS * lag or 2))))
    return TileGrid(
        feature_count=feature_count,
        plane_count=sample_count * feature_count,
        tile_count=tile_count,
        position_count=row_count * width,
        pitch=pitch,
        period=min(lcm(pitch, LANES), chunk_rows * width * pitch),
        height=height,
        row_count=row_count,
        time_count=row_count + depth - 1,
        row_length=width * pitch,
        window_weight=1 / 3 ** len(sizes),
        lag=lag,
        chunk_count=-(-row_count // chunk_rows),
        chunk_rows=chunk_rows,
        staging_size=is_staged * (row_count * width + 2 * LANES) * LANES,
    )


@compile_helper
def get_tile_range(grid: TileGrid, chunks: ChunkRange) -> tuple[int, int]:
    return chunks.start // grid.chunk_count, (chunks.stop - 1) // grid.chunk_count + 1


@compile_helper
def locate_tile(grid: TileGrid, number: int, chunks: ChunkRange) -> Tile:
    plane, first_chunk = number * grid.pitch, number * grid.chunk_count
    start = max(0, chunks.start - first_chunk)
    stop = min(grid.chunk_count, chunks.stop - first_chunk)
    return Tile(
        number,
        plane,
        min(grid.pitch, grid.plane_count - plane),
        plane * grid.position_count,
        start,
        stop,
        start * grid.chunk_rows,
        min(grid.row_count, stop * grid.chunk_rows),
        chunks.is_resumed,
    )


@compile_helper
def locate_chunk(grid: TileGrid, chunk: int) -> tuple[int, int]:
    """Return the offset of a chunk in its tile, and its number of elements."""
    row = chunk * grid.chunk_rows
    return row * grid.row_length, min(grid.chunk_rows, grid.row_count - row) * grid.row_length


@compile_helper
def count_writable(grid: TileGrid, tile: Tile, row: int) -> int:
    """A row's last vector may overrun into the worker's next rows, which avoids a masked store."""
    return (tile.stop_row - row) * grid.row_length


@compile_helper
def count_rounds(grid: TileGrid, worker_count: int) -> int:
    """Return 2 if workers share tiles, since those must wait for each other's sums."""
    return 2 if grid.uses_claims or (grid.chunk_count > 1 and grid.tile_count % worker_count) else 1


@compile_helper
def get_last_round(grid: TileGrid, tile: Tile) -> int:
    """Return the first round in which all sums of `tile` are known."""
    return int(grid.uses_claims or tile.stop_row - tile.start_row < grid.row_count)


@compile_helper
def get_tile_data(grid: TileGrid, tensor: Pointer, tile: Tile, staging: Pointer) -> Pointer:
    return staging if grid.staging_size else offset_pointer(tensor, tile.offset)


@compile_helper
def get_upcoming(grid: TileGrid, tensor: Pointer, tile: Tile) -> Pointer:
    """Return what to prefetch during row 0 of `tile`: its row 2, or the next tile to stage."""
    distance = grid.position_count * grid.pitch if grid.staging_size else 2 * grid.row_length
    return offset_pointer(tensor, tile.offset + distance)


@compile_helper
def load_transposed(grid: TileGrid, tensor: Pointer, tile: Tile, staging: Pointer) -> None:
    if not grid.staging_size:
        return
    count, tile_offset = tile.channel_count, tile.offset
    for p in range(0, grid.position_count, LANES):
        block = offset_pointer(staging, p * LANES)
        for c in range(LANES):
            lane_count = grid.position_count - p if c < count else 0
            store(
                block,
                c * LANES,
                load(tensor, tile_offset + c * grid.position_count + p, lane_count),
            )
        transpose_block(block)


@compile_helper
def store_transposed(grid: TileGrid, tensor: Pointer, tile: Tile, staging: Pointer) -> None:
    if not grid.staging_size:
        return
    count, tile_offset = tile.channel_count, tile.offset
    for p in range(0, grid.position_count, LANES):
        transpose_block(offset_pointer(staging, p * LANES))
    for c in range(count):
        for p in range(0, grid.position_count, LANES):
            # A channel's last vector overruns into the next channel, which avoids a masked store.
            i = c * grid.position_count + p
            values = load(staging, (p + c) * LANES)
            store(tensor, tile_offset + i, values, count * grid.position_count - i)
