"""Attention for inference: softmax(scale q kᵀ + bias) v, without storing the scores of a head.

PyTorch's takes up to 1.3 times as long, or about three times if values are wider than keys.
Queries, scores and outputs are stored in tiles of `MATMUL_ROWS` rows and `LANES` columns.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jsnorm.kernels.cpu.elementary import exp
from jsnorm.kernels.cpu.matmul import MATMUL_ROWS, TILE_SIZE, define_matmul
from jsnorm.kernels.cpu.runtime import (
    ThreadConfig,
    allocate_scratch,
    compile_helper,
    compile_kernel,
    free_scratch,
    get_thread_config,
    get_type_tokens,
    parallelize,
    round_up_to_lanes,
    split_range,
)
from jsnorm.kernels.cpu.simd import (
    LANES,
    Pointer,
    load,
    mask_lanes,
    max_lanes,
    offset_pointer,
    select_below,
    splat,
    store,
    sum_lanes,
    to_pointer,
    transpose_block,
)

_ZERO = get_type_tokens(torch.float32)[1]
_add_products = define_matmul(MATMUL_ROWS, (LANES, TILE_SIZE, 1), True)


class Operand(NamedTuple):
    """A tensor of shape (samples, heads, rows, columns), whose columns are adjacent."""

    address: int
    sample_stride: int
    head_stride: int
    row_stride: int
    row_count: int
    column_count: int


@compile_helper
def _locate_head(operand: Operand, sample: int, head: int) -> Pointer:
    offset = sample * operand.sample_stride + head * operand.head_stride
    return offset_pointer(to_pointer(operand.address, _ZERO), offset)


@compile_helper
def _pack_keys(k: Operand, source: Pointer, scale: np.float32, keys: Pointer) -> None:
    """Write the scaled transpose of each `LANES` keys. The last key also fills the padding."""
    for first in range(0, k.row_count, LANES):
        for column in range(0, k.column_count, LANES):
            block = offset_pointer(keys, first * round_up_to_lanes(k.column_count) + column * LANES)
            for row in range(LANES):
                offset = min(first + row, k.row_count - 1) * k.row_stride + column
                store(block, row * LANES, load(source, offset, k.column_count - column) * scale)
            transpose_block(block)


@compile_helper
def _pack_rows(operand: Operand, source: Pointer, first: int, count: int, target: Pointer) -> None:
    """Write `count` rows of each `LANES` columns in turn. Rows beyond the last repeat it."""
    for row in range(count):
        offset = min(first + row, operand.row_count - 1) * operand.row_stride
        for column in range(0, operand.column_count, LANES):
            lanes = load(source, offset + column, operand.column_count - column)
            store(target, column * count + row * LANES, lanes)


@compile_helper
def _multiply_tiles(tiles: Pointer, vectors: Pointer, term_count: int, sums: Pointer) -> None:
    tile_count, remainder = divmod(term_count, LANES)
    _add_products(tiles, vectors, tile_count, np.int64(LANES), sums)
    if remainder:
        last_tile = offset_pointer(tiles, tile_count * TILE_SIZE)
        last_vectors = offset_pointer(vectors, tile_count * LANES * LANES)
        _add_products(last_tile, last_vectors, 1, remainder, sums)


@compile_helper
def _exponentiate_scores(scores: Pointer, key_count: int, factors: Pointer) -> None:
    """Replace the scores by the softmax's numerators, and write the reciprocals of their sums."""
    size = round_up_to_lanes(key_count) * MATMUL_ROWS
    is_key = mask_lanes(splat(np.float32(1)), (key_count - 1) % LANES + 1)
    for i in range(size - TILE_SIZE, size, LANES):
        store(scores, i, select_below(is_key, 0.5, -np.inf, load(scores, i)))
    for row in range(MATMUL_ROWS):
        maxima = load(scores, row * LANES)
        for i in range(row * LANES + TILE_SIZE, size, TILE_SIZE):
            maxima = select_below(load(scores, i), maxima, maxima, load(scores, i))
        factors[row] = max_lanes(maxima)
    for row in range(MATMUL_ROWS):
        maximum, sums = factors[row], splat(_ZERO)
        for i in range(row * LANES, size, TILE_SIZE):
            numerators = exp(load(scores, i) - maximum)
            store(scores, i, numerators)
            sums += numerators
        factors[row] = np.float32(1) / sum_lanes(sums)


@compile_helper
def _get_scratch_layout(k: Operand, v: Operand) -> tuple[int, int, int, int, int]:
    """Return the offsets of the queries, scores, keys and values, and the total size."""
    key_count, width = round_up_to_lanes(k.row_count), round_up_to_lanes(k.column_count)
    queries = TILE_SIZE + LANES
    scores = queries + MATMUL_ROWS * width
    keys = scores + MATMUL_ROWS * key_count
    values = keys + key_count * width
    return queries, scores, keys, values, values + key_count * round_up_to_lanes(v.column_count)


@parallelize
def _attend_heads(
    worker: int,
    worker_count: int,
    operands: tuple[Operand, Operand, Operand, Operand, Operand],
    shape: tuple[int, int],
    scale: np.float32,
    scratch: int,
) -> None:
    q, k, v, bias, y = operands
    layout = _get_scratch_layout(k, v)
    tile = offset_pointer(to_pointer(scratch, _ZERO), worker * layout[4])
    factors, queries = offset_pointer(tile, TILE_SIZE), offset_pointer(tile, layout[0])
    scores, keys = offset_pointer(tile, layout[1]), offset_pointer(tile, layout[2])
    values = offset_pointer(tile, layout[3])
    for task in range(*split_range(shape[0] * shape[1], worker, worker_count)):
        sample, head = divmod(task, shape[1])
        _pack_keys(k, _locate_head(k, sample, head), scale, keys)
        _pack_rows(v, _locate_head(v, sample, head), 0, v.row_count, values)
        for first in range(0, q.row_count, MATMUL_ROWS):
            _pack_rows(q, _locate_head(q, sample, head), first, MATMUL_ROWS, queries)
            _pack_rows(bias, _locate_head(bias, sample, head), first, MATMUL_ROWS, scores)
            for key in range(0, k.row_count, LANES):
                block = offset_pointer(keys, key * round_up_to_lanes(k.column_count))
                sums = offset_pointer(scores, key * MATMUL_ROWS)
                _multiply_tiles(queries, block, k.column_count, sums)
            _exponentiate_scores(scores, k.row_count, factors)
            output = offset_pointer(_locate_head(y, sample, head), first * y.row_stride)
            for column in range(0, v.column_count, LANES):
                for row in range(MATMUL_ROWS):
                    store(tile, row * LANES, splat(_ZERO))
                block = offset_pointer(values, column * v.row_count)
                _multiply_tiles(scores, block, v.row_count, tile)
                for row in range(min(MATMUL_ROWS, q.row_count - first)):
                    lanes = load(tile, row * LANES) * factors[row]
                    store(output, row * y.row_stride + column, lanes, v.column_count - column)


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig,
    operands: tuple[Operand, Operand, Operand, Operand, Operand],
    shape: tuple[int, int],
    scale: float,
) -> None:
    size = _get_scratch_layout(operands[1], operands[2])[4]
    scratch = allocate_scratch(4 * thread_config[1] * size)
    _attend_heads(thread_config, operands, shape, np.float32(scale), scratch)
    free_scratch(scratch)


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Take float32 tensors of shape (samples, heads, tokens, features), with at least one key.

    In the result's memory the heads of a token are adjacent, as the next layer needs them.
    """
    samples, heads, query_count, width = q.shape
    key_count, value_width = v.shape[2:]
    # The kernel reads raw memory, and `expand` rejects other shapes.
    k, v = k.expand(samples, heads, key_count, width), v.expand(samples, heads, -1, -1)
    bias = q.new_zeros(key_count) if bias is None else bias
    bias = bias.expand(samples, heads, query_count, key_count)
    y = q.new_empty(samples, query_count, heads, value_width).transpose(1, 2)
    tensors = [x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v, bias)]
    operands = tuple(Operand(x.data_ptr(), *x.stride()[:3], *x.shape[2:]) for x in (*tensors, y))
    thread_config = get_thread_config(torch.get_num_threads(), bias.numel(), samples * heads)
    _run_forward(thread_config, operands, (samples, heads), scale)
    return y
