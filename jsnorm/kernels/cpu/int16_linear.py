"""Linear layers for inference, multiplied as 16-bit integers and summed in float32.

x86 multiplies twice as many such integers in one instruction as float32 values. A worker takes a
chunk of rows through all layers, so a perceptron's hidden values stay in its cache. A row's result
does not depend on the other rows.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import binding
from torch import Tensor
from torch.nn import functional

from jsnorm.core.errors import InvalidInputError
from jsnorm.kernels.cpu.activations import IDENTITY, apply_activation
from jsnorm.kernels.cpu.int16 import (
    BLOCK_LENGTH,
    convert_sums,
    multiply_add_pairs,
    quantize_block,
)
from jsnorm.kernels.cpu.matmul import HAS_AVX512, MATMUL_ROWS, TILE_SIZE, define_matmul
from jsnorm.kernels.cpu.runtime import (
    Addresses,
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
    load_scalar,
    offset_pointer,
    prefetch,
    select_below,
    store,
    to_pointer,
    to_pointers,
)

CHUNK_ELEMENTS = 98_304
"""The values of a chunk's widest layer. As integers, they fill less than half of an L2 cache."""
MAX_CHUNK_GROUPS = 16
ROW_STRIDE = BLOCK_LENGTH // 2
GROUP_STRIDE = MATMUL_ROWS * ROW_STRIDE + LANES
"""One block of a group of rows is the pairs of each row, then the rows' step sizes."""
_ZERO, _PAIR = get_type_tokens(torch.float32)[1], np.int32(0)
_multiply_blocks = define_matmul(MATMUL_ROWS, (ROW_STRIDE, 0, 1), False, multiply_add_pairs)


class Layer(NamedTuple):
    in_features: int
    out_features: int
    input_activation: int
    has_relu: bool
    addresses: Addresses


class QuantizedWeight:
    """A float32 layer, in the order in which the kernel reads it."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        input_activation: int = IDENTITY,
        has_relu: bool = False,
    ) -> None:
        out_features, in_features = weight.shape
        padding = 0, -in_features % LANES, 0, -out_features % LANES
        weight = (functional.pad(weight, padding) if any(padding) else weight).detach().contiguous()
        panel_count, length = len(weight) // LANES, weight.shape[1]
        pairs = weight.new_empty(panel_count, length // 2, LANES)
        steps = weight.new_empty(panel_count, ceil(length / BLOCK_LENGTH), LANES)
        thread_config = get_thread_config(torch.get_num_threads(), weight.numel(), panel_count)
        addresses = weight.data_ptr(), pairs.data_ptr(), steps.data_ptr()
        _quantize_weight(thread_config, addresses, panel_count, length)
        bias = weight.new_zeros(out_features) if bias is None else bias.detach()
        self._tensors = pairs, steps, functional.pad(bias, padding[2:]).contiguous()
        self._settings = in_features, out_features, input_activation, has_relu

    def get_layer(self) -> Layer:
        return Layer(*self._settings, tuple(tensor.data_ptr() for tensor in self._tensors))


def is_faster_than_float32() -> bool:
    """AVX-512 needs VNNI, since it has too few execution ports for separate additions."""
    return bool(binding.get_host_cpu_features().get("avx512vnni" if HAS_AVX512 else "avx2"))


@compile_helper
def _count_blocks(length: int) -> int:
    return (length + BLOCK_LENGTH - 1) // BLOCK_LENGTH


@parallelize
def _quantize_panels(
    worker: int, worker_count: int, addresses: Addresses, panel_count: int, length: int
) -> None:
    """A panel is `LANES` rows of the weight, whose pairs and step sizes are interleaved."""
    (x, _, steps), scratch = to_pointers(addresses, _ZERO), allocate_scratch(2 * BLOCK_LENGTH)
    pairs, block_pairs = to_pointer(addresses[1], _PAIR), to_pointer(scratch, _PAIR)
    for panel in range(*split_range(panel_count, worker, worker_count)):
        for block in range(_count_blocks(length)):
            start, count = block * BLOCK_LENGTH, min(BLOCK_LENGTH, length - block * BLOCK_LENGTH)
            target = offset_pointer(pairs, (panel * length + start) // 2 * LANES)
            for lane in range(LANES):
                source = offset_pointer(x, (panel * LANES + lane) * length + start)
                step = quantize_block(source, count, to_pointer(scratch, _ZERO))
                steps[(panel * _count_blocks(length) + block) * LANES + lane] = step
                for pair in range(count // 2):
                    target[pair * LANES + lane] = block_pairs[pair]
    free_scratch(scratch)


@compile_kernel
def _quantize_weight(
    thread_config: ThreadConfig, addresses: Addresses, panel_count: int, length: int
) -> None:
    _quantize_panels(thread_config, addresses, panel_count, length)


@compile_helper
def _quantize_chunk(
    layer: Layer, row_count: int, x: Pointer, activated: Pointer, chunk: Pointer
) -> None:
    block_count = _count_blocks(layer.in_features)
    for row in range(row_count):
        group, index = divmod(row, MATMUL_ROWS)
        source = offset_pointer(x, row * layer.in_features)
        if layer.input_activation != IDENTITY:
            apply_activation(layer.input_activation, source, layer.in_features, activated)
            source = activated
        for block in range(block_count):
            target = offset_pointer(chunk, (group * block_count + block) * GROUP_STRIDE)
            target[MATMUL_ROWS * ROW_STRIDE + index] = quantize_block(
                offset_pointer(source, block * BLOCK_LENGTH),
                min(BLOCK_LENGTH, layer.in_features - block * BLOCK_LENGTH),
                offset_pointer(target, index * ROW_STRIDE),
            )


@compile_helper
def _multiply_chunk(
    layer: Layer,
    row_count: int,
    chunk: Pointer,
    tile: Pointer,
    has_residual: bool,
    residual: Pointer,
    y: Pointer,
) -> None:
    weight, steps, bias = to_pointers(layer.addresses, _ZERO)
    pair_count, block_count = (layer.in_features + 1) // 2, _count_blocks(layer.in_features)
    column_stride = round_up_to_lanes(layer.in_features) // 2
    group_count = (row_count + MATMUL_ROWS - 1) // MATMUL_ROWS
    sums = offset_pointer(tile, TILE_SIZE)
    prefetch_count = pair_count // (group_count * block_count) + 1
    for column in range(0, layer.out_features, LANES):
        columns = offset_pointer(weight, column * column_stride)
        prefetch_offset, count = column_stride * LANES, layer.out_features - column
        for group in range(group_count):
            for row in range(MATMUL_ROWS):
                store(tile, row * LANES, load(bias, column))
            # Beyond the last row this multiplies stale values, and the result is unused.
            for block in range(block_count):
                for _ in range(prefetch_count):
                    prefetch(columns, prefetch_offset)
                    prefetch_offset += LANES
                rows = offset_pointer(chunk, (group * block_count + block) * GROUP_STRIDE)
                matrix = offset_pointer(columns, block * ROW_STRIDE * LANES)
                term_count = min(ROW_STRIDE, pair_count - block * ROW_STRIDE)
                _multiply_blocks(rows, matrix, 1, term_count, sums)
                column_steps = load(steps, column * block_count + block * LANES)
                for row in range(MATMUL_ROWS):
                    product = convert_sums(load(sums, row * LANES)) * column_steps
                    step = load_scalar(rows, MATMUL_ROWS * ROW_STRIDE + row)
                    store(tile, row * LANES, load(tile, row * LANES) + product * step)
            first = group * MATMUL_ROWS
            for row in range(min(MATMUL_ROWS, row_count - first)):
                offset, lanes = (first + row) * layer.out_features + column, load(tile, row * LANES)
                if has_residual:
                    lanes += load(residual, offset, count)
                if layer.has_relu:
                    lanes = select_below(lanes, 0.0, 0.0, lanes)
                store(y, offset, lanes, count)


@compile_helper
def _get_scratch_layout(layers: tuple[Layer, Layer]) -> tuple[int, int, int, int]:
    """Return a chunk's rows, the offsets of the hidden values and the chunk, and the total size."""
    width = round_up_to_lanes(max(layers[0].in_features, layers[1].in_features))
    group_count = min(max(CHUNK_ELEMENTS // (width * MATMUL_ROWS), 4), MAX_CHUNK_GROUPS)
    hidden_offset = 2 * TILE_SIZE + width
    chunk_offset = hidden_offset + group_count * MATMUL_ROWS * width
    size = chunk_offset + group_count * _count_blocks(width) * GROUP_STRIDE
    return group_count * MATMUL_ROWS, hidden_offset, chunk_offset, size


@parallelize
def _apply_layers(
    worker: int,
    worker_count: int,
    layers: tuple[Layer, Layer],
    layer_count: int,
    row_count: int,
    addresses: Addresses,
    scratch: int,
) -> None:
    x, residual, y = to_pointers(addresses, _ZERO)
    chunk_rows, hidden_offset, chunk_offset, size = _get_scratch_layout(layers)
    tile = offset_pointer(to_pointer(scratch, _ZERO), worker * size)
    activated, hidden = offset_pointer(tile, 2 * TILE_SIZE), offset_pointer(tile, hidden_offset)
    chunk = offset_pointer(tile, chunk_offset)
    begin, end = split_range(row_count, worker, worker_count)
    for first in range(begin, end, chunk_rows):
        count = min(chunk_rows, end - first)
        for index in range(layer_count):
            layer, is_last = layers[index], index == layer_count - 1
            source = hidden if index else offset_pointer(x, first * layer.in_features)
            target = offset_pointer(y, first * layer.out_features) if is_last else hidden
            _quantize_chunk(layer, count, source, activated, chunk)
            terms = offset_pointer(residual, first * layer.out_features)
            has_residual = is_last and addresses[1] != 0
            _multiply_chunk(layer, count, chunk, tile, has_residual, terms, target)


@compile_kernel
def _run_forward(
    thread_config: ThreadConfig,
    layers: tuple[Layer, Layer],
    layer_count: int,
    row_count: int,
    addresses: Addresses,
) -> None:
    scratch = allocate_scratch(4 * thread_config[1] * _get_scratch_layout(layers)[3])
    _apply_layers(thread_config, layers, layer_count, row_count, addresses, scratch)
    free_scratch(scratch)


def forward(
    x: Tensor, weights: Sequence[QuantizedWeight], residual: Tensor | None = None
) -> Tensor:
    """Apply one or two layers to the rows of `x`. The last adds `residual` before its ReLU."""
    first, last = weights[0].get_layer(), weights[-1].get_layer()
    if x.shape[-1] != first.in_features or x.dtype is not torch.float32:
        raise InvalidInputError(
            f"expected {first.in_features} float32 features, "
            f"but the input has shape {tuple(x.shape)} and dtype {x.dtype}"
        )
    x, y = x.contiguous(), x.new_empty(*x.shape[:-1], last.out_features)
    row_count = x.shape[:-1].numel()
    thread_config = get_thread_config(
        torch.get_num_threads(), x.numel() * first.out_features, row_count // MATMUL_ROWS
    )
    residual = None if residual is None else residual.to(x.dtype).expand_as(y).contiguous()
    addresses = x.data_ptr(), 0 if residual is None else residual.data_ptr(), y.data_ptr()
    _run_forward(thread_config, (first, last), len(weights), row_count, addresses)
    return y
