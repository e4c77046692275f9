"""Prepare the operands of a matmul or a convolution: their types, their strides and their packing."""

import math
from collections.abc import Sequence

from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import itemsize
from localneuron.host.cpu_kernels import views
from localneuron.host.cpu_kernels.packing import Pack, PackTaps
from localneuron.host.cpu_kernels.vectors import WORD, Processor
from localneuron.host.cpu_kernels.views import Axis, View

Dims = Sequence[int]


def narrow(x: Node) -> Node:
    """Return the bf16 value that `x` was widened from, or else `x`."""
    return x.operands[0] if x.op == "convert" and x.operands[0].dtype == "bf16" else x


def matrix_view(
    x: Node, batch: Dims, lines: Dims, depth: Dims, is_left: bool
) -> tuple[Node, Axis, Axis, Axis]:
    """Return the stored tensor behind `x`, with its batch, line and depth axes.

    It is copied only if no kernel could read it with its present strides.
    """
    view = views.view_of(x)
    strides = [views.stride_of(view.along(dims)) for dims in (lines, depth)]
    if not ((1 in strides and None not in strides) or (is_left and strides[1] == 1)):
        order = [*batch, *lines, *depth] if x.rank - 1 in depth else [*batch, *depth, *lines]
        copy = views.plain(ops.transpose(x, order))
        view = View(copy.stored, [copy.axes[order.index(d)] for d in range(x.rank)])
    return view.stored, view.along(batch), view.along(lines), view.along(depth)


def unrounded(stored: Node) -> Node:
    """Return the fp32 weight that packing can round. Any other matrix is rounded for free by its maker."""
    source = stored.operands[0] if stored.op == "convert" else stored
    return source if (source.op, source.dtype) == ("parameter", "f32") else stored


def packed_matrices(
    processor: Processor, stored: Node, batch: Axis, lines: Axis, depth: Axis
) -> tuple[Node, Axis]:
    """Pack the matrices, and return them with their batch axis. A broadcast matrix is packed only once."""
    distinct = tuple(part for part in batch if part[1])
    across, along = ((views.size_of(axis), views.stride_of(axis) or 0) for axis in (lines, depth))
    source = unrounded(stored)
    pack = Pack(processor, source.dtype, stored.dtype, distinct, *across, *along)
    counts = [size if stride else 1 for size, stride in batch]
    axis = tuple(
        (size, math.prod(counts[n + 1 :]) if stride else 0) for n, (size, stride) in enumerate(batch)
    )
    return pack.node([source], pack.type), axis


def _unreversed(x: Node) -> tuple[Node, set[int]]:
    """Take a reversal out from under the casts and transposes of `x`. Return the reversed dimensions too."""
    if x.op == "reverse":
        return x.operands[0], set(x.attrs["dimensions"])
    if x.op not in ("convert", "transpose"):
        return x, set()
    inner, dims = _unreversed(x.operands[0])
    order = x.attrs.get("permutation", range(x.rank))
    return (x.clone([inner]), {order.index(d) for d in dims}) if dims else (x, dims)


def packed_weights(processor: Processor, kernel: Node, groups: int) -> Node:
    """Pack a convolution's weights, from where they are stored if their taps are contiguous there."""
    (forwards, reversed_dims), spatial = _unreversed(kernel), range(kernel.rank - 2)
    view, columns = views.view_of(forwards), kernel.shape[-1] // groups
    taps, axes = view.along(spatial), views.split(view.axes[-1], (groups, columns))
    is_in_order = reversed_dims in (set(), {d for d in spatial if kernel.shape[d] > 1})
    has_whole_words = kernel.shape[-2] * itemsize(kernel.dtype) % WORD == 0
    if taps and views.stride_of(taps) == 1 and axes and is_in_order and has_whole_words:
        source = unrounded(view.stored)
        sizes = axes[0], axes[1], view.axes[-2], views.size_of(taps)
        pack = PackTaps(processor, source.dtype, kernel.dtype, *sizes, bool(reversed_dims))
        return pack.node([source], pack.type)
    matrices = ops.reshape(kernel, (-1, groups, columns))
    stored, batch, lines, depth = matrix_view(matrices, [1], [2], [0], False)
    if any(not stride for _, stride in batch):  # Each group needs a matrix of its own.
        stored, (depth, batch, lines), _ = views.plain(matrices)
    return packed_matrices(processor, stored, batch, lines, depth)[0]


def folded(packed: Node, fold: int) -> Node:
    """Fill the lanes that a narrow matrix leaves empty, with `fold` successive words of each column."""
    if fold == 1:
        return packed
    groups, _, words, lanes = packed.shape
    columns = ops.reshape(ops.slice_dim(packed, 3, 0, lanes // fold), (-1, fold, lanes // fold))
    return ops.reshape(ops.transpose(columns, (0, 2, 1)), (groups, 1, words // fold, lanes))


def in_best_types(processor: Processor, x: Node, y: Node, run: int) -> tuple[Node, Node]:
    """Convert the operands to the fastest types. bf16 is read in pairs, so `run` must be even for it."""
    y = ops.convert(y, "f32") if run % 2 else narrow(y)
    is_paired = processor.multiplies_bf16 and y.dtype == narrow(x).dtype == "bf16"
    return narrow(x) if is_paired else ops.convert(x, "f32"), y
