"""Tile a matmul or a convolution onto the tensor engine, and count its cycles. No constant here is fitted."""

import math
from typing import NamedTuple

from localneuron.graph.ir import Node
from localneuron.graph.types import itemsize
from localneuron.targets.chips import PARTITIONS, Engines

TILE_COLUMNS = 512  # One bank of PSUM, and so the most that one instruction streams.
EFFICIENT_TRANSFER_BYTES = 4096  # A shorter transfer occupies a DMA engine for as long as one of this size.
_STATIONARY_LOAD_CYCLES = 64
_FP32_SLOWDOWN = 4


class Layout(NamedTuple):
    """A value's layout in SBUF. Each matrix of a batched matmul has its own tiles, however small it is."""

    pieces: int = 1
    lanes: int = PARTITIONS  # The partitions that a piece fills.


class Tiling(NamedTuple):
    cycles: int
    instructions: int
    flops: int
    layout: Layout = Layout()
    transfers: int = 0  # Short ones, with which DMA makes shifted copies of the input.


def ceil_div(size: int, part: int) -> int:
    """Divide, and round up."""
    return -(-size // part)


def _products(count: int, rows: int, columns: int, depth: int) -> tuple[int, int]:
    """The cycles and instructions of `count` matmuls, with the cheaper operand as the stationary one."""
    tiles = count * ceil_div(depth, PARTITIONS)
    return min(
        (
            tiles * ceil_div(held, PARTITIONS) * max(moving, _STATIONARY_LOAD_CYCLES),
            tiles * ceil_div(held, PARTITIONS) * ceil_div(moving, TILE_COLUMNS),
        )
        for held, moving in ((rows, columns), (columns, rows))
    )


def _dot(node: Node) -> Tiling:
    x, y = node.operands
    dims = node.attrs["dot_dimension_numbers"]
    sides = (x, dims.batch(0)), (x, dims.free(0, x.rank)), (y, dims.free(1, y.rank)), (x, dims.contracting(0))
    count, rows, columns, depth = (math.prod(side.shape[d] for d in picked) for side, picked in sides)
    longer = max(rows, columns)
    layout = Layout(count, ceil_div(longer, ceil_div(longer, PARTITIONS))) if count > 1 else Layout()
    return Tiling(*_products(count, rows, columns, depth), 2 * node.size * depth, layout)


def _convolution(node: Node, engines: Engines) -> Tiling:
    """Tile a convolution as one matmul over the channels for each position of the kernel."""
    kernel = node.operands[1]
    features, channels, *window = (kernel.shape[d] for d in node.attrs["dimension_numbers"].kernel)
    groups = node.attrs["feature_group_count"] * node.attrs.get("batch_group_count", 1)
    pixels, width = node.size // features, window[-1] if window else 1
    # The zeros that dilate a transposed convolution's input are skipped.
    taps = max(math.prod(window) // math.prod(node.attrs["lhs_dilation"]), 1)
    flops = 2 * node.size * channels * taps
    if groups > 1:
        # Narrow groups share the array, along its diagonal.
        together = min(max(PARTITIONS // max(channels, features // groups), 1), groups)
        count = ceil_div(groups, together) * taps
        return Tiling(*_products(count, pixels, features // groups * together, channels * together), flops)
    plain = Tiling(*_products(taps, pixels, features, channels), flops)
    # With few channels, the taps of one row can share the contraction, if DMA makes shifted copies.
    packed = min(max(PARTITIONS // channels, 1), width, taps)
    if packed == 1:
        return plain
    row = node.shape[node.attrs["dimension_numbers"].output[-1]]
    transfers = pixels * channels * taps // max(row, width)
    count = ceil_div(taps, width) * ceil_div(min(width, taps), packed)
    shared = Tiling(*_products(count, pixels, features, channels * packed), flops, transfers=transfers)
    copying = transfers * EFFICIENT_TRANSFER_BYTES / engines.hbm_bytes_per_second * engines.tensor_hz
    return shared if shared.cycles + copying < plain.cycles else plain


def tile(node: Node, engines: Engines) -> Tiling:
    """Tile a matmul or a convolution onto the tensor engine's 128 x 128 array."""
    if not all(x.size for x in (node, *node.operands)):
        return Tiling(0, 0, 0)
    tiling = _dot(node) if node.op == "dot_general" else _convolution(node, engines)
    x = node.operands[0]
    if x.dtype.startswith("f8"):
        return tiling._replace(cycles=tiling.cycles // engines.fp8_speedup)
    if itemsize(x.dtype) == 4 and x.op != "reduce_precision":
        return tiling._replace(cycles=tiling.cycles * _FP32_SLOWDOWN)
    return tiling
