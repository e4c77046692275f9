"""Choose the matmuls and convolutions that our CPU kernels compute. Small or unusual ones stay with XLA."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import apply, rebuild, substitute, trip_count
from localneuron.graph.types import Shape, TensorType, itemsize
from localneuron.host import hoist
from localneuron.host.convolution import MOST_TAPS, channels_last, is_plain_pooling, padded, sums_images
from localneuron.host.cpu_kernels import views
from localneuron.host.cpu_kernels.base import ceil_div, cpu_kernel_of
from localneuron.host.cpu_kernels.depthwise import Depthwise, DepthwiseGradient, Pooling
from localneuron.host.cpu_kernels.formula import Formula
from localneuron.host.cpu_kernels.matmul import Matmul
from localneuron.host.cpu_kernels.packing import Pack, PackTaps
from localneuron.host.cpu_kernels.vectors import WORD, Processor
from localneuron.host.cpu_kernels.views import Axis, PhasedWindows, Strided, View, Windows

# Below these, building a kernel takes longer than thousands of calls would save.
_FEWEST_PRODUCTS = 2**20
_FEWEST_WINDOW_PRODUCTS = 2**18
_FEWEST_GROUPED_PRODUCTS = 2**16
_MOST_REPEATS = 64  # That count. A tiny matmul is faster in XLA's own loop.
_FEWEST_POOLED = 2**15
_FEWEST_WEIGHTS = 2**16
_FEWEST_COLUMNS = 8
_FEWEST_ROWS_TO_PACK_FOR = 24  # Where a matrix must be packed in every call.
_FEWEST_TRANSPOSED_ROWS = 2  # Likewise, where XLA would take a slow path.
_FEWEST_WORDS_IN_RUN = 8
_MOST_ELEMENTS = 2**31  # Of images, whose pixels are counted in 32 bits.

Dims = Sequence[int]


def _narrow(x: Node) -> Node:
    """Return the bf16 value that `x` was widened from, or else `x`."""
    return x.operands[0] if x.op == "convert" and x.operands[0].dtype == "bf16" else x


def _matrix_view(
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


def _unrounded(stored: Node) -> Node:
    """Return the fp32 weight that packing can round. Any other matrix is rounded for free by its maker."""
    source = stored.operands[0] if stored.op == "convert" else stored
    return source if (source.op, source.dtype) == ("parameter", "f32") else stored


def _packed(processor: Processor, stored: Node, batch: Axis, lines: Axis, depth: Axis) -> tuple[Node, Axis]:
    """Pack the matrices, and return them with their batch axis. A broadcast matrix is packed only once."""
    distinct = tuple(part for part in batch if part[1])
    across, along = ((views.size_of(axis), views.stride_of(axis) or 0) for axis in (lines, depth))
    source = _unrounded(stored)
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


def _packed_weights(processor: Processor, kernel: Node, groups: int) -> Node:
    """Pack a convolution's weights, from where they are stored if their taps are contiguous there."""
    (forwards, reversed_dims), spatial = _unreversed(kernel), range(kernel.rank - 2)
    view, columns = views.view_of(forwards), kernel.shape[-1] // groups
    taps, axes = view.along(spatial), views.split(view.axes[-1], (groups, columns))
    is_in_order = reversed_dims in (set(), {d for d in spatial if kernel.shape[d] > 1})
    has_whole_words = kernel.shape[-2] * itemsize(kernel.dtype) % WORD == 0
    if taps and views.stride_of(taps) == 1 and axes and is_in_order and has_whole_words:
        source = _unrounded(view.stored)
        sizes = axes[0], axes[1], view.axes[-2], views.size_of(taps)
        pack = PackTaps(processor, source.dtype, kernel.dtype, *sizes, bool(reversed_dims))
        return pack.node([source], pack.type)
    matrices = ops.reshape(kernel, (-1, groups, columns))
    stored, batch, lines, depth = _matrix_view(matrices, [1], [2], [0], False)
    if any(not stride for _, stride in batch):  # Each group needs a matrix of its own.
        stored, (depth, batch, lines), _ = views.plain(matrices)
    return _packed(processor, stored, batch, lines, depth)[0]


def _folded(packed: Node, fold: int) -> Node:
    """Fill the lanes that a narrow matrix leaves empty, with `fold` successive words of each column."""
    if fold == 1:
        return packed
    groups, _, words, lanes = packed.shape
    columns = ops.reshape(ops.slice_dim(packed, 3, 0, lanes // fold), (-1, fold, lanes // fold))
    return ops.reshape(ops.transpose(columns, (0, 2, 1)), (groups, 1, words // fold, lanes))


def _right_side(dot: Node) -> tuple[Node, Dims, Dims]:
    dims = dot.attrs["dot_dimension_numbers"]
    return dot.operands[1], dims.batch(1), dims.contracting(1)


def _rows(dot: Node) -> int:
    x = dot.operands[0]
    return math.prod(x.shape[d] for d in dot.attrs["dot_dimension_numbers"].free(0, x.rank))


class KernelSelector:
    """Replaces each suitable matmul or convolution of a graph with a call of a CPU kernel."""

    def __init__(
        self, processor: Processor, graph: Graph, fixed: Sequence[int] = (), repeats: int = 1
    ) -> None:
        self._processor, self._graph, self._repeats = processor, graph, repeats
        self._weight_bytes = hoist.fixed_values(graph, fixed) if fixed else {}
        # The steps of an unrolled recurrent layer have few rows each, and share a packed matrix.
        self._rows_by_matrix = Counter[tuple[Node, Dims, Dims]]()
        for dot in (node for node in graph.nodes if node.op == "dot_general"):
            self._rows_by_matrix[_right_side(dot)] += _rows(dot)

    def selected(self) -> Graph:
        return Graph(self._graph.inputs, rebuild(self._graph, self._graph.inputs, self._build))

    def _build(self, node: Node, operands: list[Node]) -> Node:
        copy = node.clone(operands)
        if node.op == "while":
            return self._loop(copy)
        if is_large_pooling(node):
            return self._pooling(copy)
        if not is_candidate(node, self._repeats):
            return copy
        if sums_images(node):
            is_depthwise = 1 < node.attrs["batch_group_count"] == operands[0].shape[-1] == node.shape[-1]
            return self._depthwise_gradient(copy) if is_depthwise else self._kernel_gradient(copy)
        if node.op == "convolution":
            chosen = self._convolution(copy)
        else:
            weight_bytes = self._weight_bytes.get(node.operands[1])
            chosen = self.matmul(copy, weight_bytes, self._rows_by_matrix[_right_side(node)])
        return copy if chosen is None else chosen

    def _loop(self, loop: Node) -> Node:
        """Select kernels in a loop. A matrix that no iteration changes is packed before the loop."""
        condition, body = loop.regions
        changed = {n for n, x in enumerate(body.outputs) if x is not body.inputs[n]}
        constant = [n for n in range(len(body.inputs)) if n not in changed]
        body = KernelSelector(self._processor, body, constant, self._repeats * _iterations(loop)).selected()
        invariant = hoist.fixed_values(body, constant)
        packed = [x for x in body.nodes if x in invariant and isinstance(cpu_kernel_of(x), Pack | PackTaps)]
        given = {x: ops.parameter(x.type) for x in packed}
        regions = (
            Graph([*condition.inputs, *(ops.parameter(x.type) for x in packed)], condition.outputs),
            substitute(body, [*body.inputs, *given.values()], given),
        )
        operands = [*loop.operands, *apply(Graph(body.inputs, packed), loop.operands)]
        return loop.clone(operands, regions=regions, captures=loop.attrs.get("captures", 0) + len(packed))

    def _in_best_types(self, x: Node, y: Node, run: int) -> tuple[Node, Node]:
        """Convert the operands to the fastest types. bf16 is read in pairs, so `run` must be even for it."""
        y = ops.convert(y, "f32") if run % 2 else _narrow(y)
        is_paired = self._processor.multiplies_bf16 and y.dtype == _narrow(x).dtype == "bf16"
        return _narrow(x) if is_paired else ops.convert(x, "f32"), y

    def matmul(
        self, node: Node, weight_bytes: int | None = None, all_rows: int = 0, ends_in_zero: bool = False
    ) -> Node | None:
        """`all_rows` counts the rows of every matmul that has the same right side.

        With `ends_in_zero`, each row of the left side is followed by a zero, so bf16 can have an odd depth.
        """
        dims, processor = node.attrs["dot_dimension_numbers"], self._processor
        depth = math.prod(node.operands[0].shape[d] for d in dims.contracting(0))
        if ends_in_zero and self._processor.multiplies_bf16 and _narrow(node.operands[0]).dtype == "bf16":
            view = views.view_of(node.operands[1])
            across, down = view.along(dims.free(1, len(view.axes))), view.along(dims.contracting(1))
            depth += depth % 2 if across and views.stride_of(across) == 1 and len(down) == 1 else 0
        x, y = self._in_best_types(node.operands[0], node.operands[1], depth)
        sides = [(dims.batch(n), dims.free(n, z.rank), dims.contracting(n)) for n, z in enumerate((x, y))]
        if x.dtype != y.dtype and views.stride_of(_matrix_view(x, *sides[0], True)[3]) != 1:
            y = ops.convert(y, "f32")  # The rows are packed too, and must have as many words.
        (stored, batch, rows, along) = _matrix_view(x, *sides[0], True)
        right = _matrix_view(y, *sides[1], False)
        packed, packed_batch = _packed(processor, *right)
        counts = views.size_of(batch), views.size_of(rows), views.size_of(right[2])
        is_packed_once = weight_bytes is not None and packed.type.nbytes <= hoist.room_for(weight_bytes)
        has_packed_inputs = views.stride_of(along) != 1
        fewest_rows = _FEWEST_TRANSPOSED_ROWS if has_packed_inputs else _FEWEST_ROWS_TO_PACK_FOR
        is_rounded_anyway = _unrounded(right[0]) is not right[0]  # Packing is then no further pass.
        is_worth_packing = is_packed_once or is_rounded_anyway or max(counts[1], all_rows) >= fewest_rows
        if counts[2] < _FEWEST_COLUMNS or not is_worth_packing:
            return None
        if has_packed_inputs:
            stored, batch = _packed(processor, stored, batch, rows, along)
            _, strips, words, lanes = stored.shape
            word = WORD // itemsize(x.dtype)
            batch = tuple((size, stride * strips * words * lanes * word) for size, stride in batch)
            rows = (strips, words * lanes * word), (lanes, word)
        product = Matmul(
            processor,
            batches=counts[0],
            rows=counts[1],
            formula=Formula(counts[2]),
            inputs=Strided(batch, rows),
            input_dtype=x.dtype,
            words_apart=processor.lanes if has_packed_inputs else 1,
            run=packed.shape[2],
            packed_dtype=y.dtype,
            packed_batch=packed_batch,
        )
        return product.node([stored, packed], node.type)

    def _convolution(self, node: Node) -> Node | None:
        x, kernel = node.operands
        groups, channels, columns = node.attrs["feature_group_count"], x.shape[-1], node.shape[-1]
        rows, group = node.size // columns, channels // groups
        if groups > 1 and channels == columns and self._processor.lanes % (2 * group) == 0:
            return self._side_by_side(node, group)
        if 1 < groups == channels:
            return None
        is_spread = set(node.attrs["lhs_dilation"]) != {1}
        is_thin = _is_thin(node)
        x, kernel = self._in_best_types(x, kernel, kernel.shape[-2] * (kernel.shape[-3] if is_thin else 1))
        packed, phases = _packed_weights(self._processor, kernel, groups), 1
        x, windows = _lines(node, x) if is_thin else _windows(node, x)
        if is_spread and not is_thin:
            windows = PhasedWindows(*astuple(windows))
            phases, rows = math.prod(windows.spreads), node.shape[0] * math.prod(windows.positions_in_phase)
        fold = self._processor.lanes >> (columns // groups - 1).bit_length() if x.dtype == kernel.dtype else 1
        fold = math.gcd(max(fold, 1), packed.shape[2] // windows.taps)
        packed = _folded(packed, fold)
        product = Matmul(
            self._processor,
            batches=phases,
            rows=rows,
            formula=Formula(columns),
            inputs=windows,
            input_dtype=x.dtype,
            run=packed.shape[2] // windows.taps,
            packed_dtype=kernel.dtype,
            packed_batch=(),
            groups=groups,
            fold=fold,
        )
        return product.node([x, packed], node.type)

    def _side_by_side(self, node: Node, group: int) -> Node:
        """Compute a convolution whose groups are narrower than a vector."""
        x, windows = _windows(node, _narrow(node.operands[0]))
        kernel, columns = node.operands[1], node.shape[-1]
        is_paired = (
            self._processor.multiplies_bf16 and group > 1 and x.dtype == _narrow(kernel).dtype == "bf16"
        )
        if is_paired:
            kernel = ops.move_dim(ops.reshape(_narrow(kernel), (-1, 2, columns)), 1, 2)
        depthwise = Depthwise(
            self._processor,
            rows=node.size // columns,
            formula=Formula(columns),
            inputs=windows,
            input_dtype=x.dtype,
            group=group,
            is_paired=is_paired,
        )
        return depthwise.node([x, kernel], node.type)

    def _pooling(self, node: Node) -> Node:
        """A padding of the input with the starting value, as in a pooling's gradient, is not stored."""
        (x, start), attrs, ones = node.operands, node.attrs, (1,) * node.rank
        low, spreads = [low for low, _ in attrs.get("padding", [(0, 0)] * node.rank)], ones
        if x.op == "pad" and ops.splat_value(x.operands[1]) == ops.splat_value(start):
            before, after, between = (
                x.attrs[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding")
            )
            if min(*before, *after) >= 0 and all(x.shape[d] == x.operands[0].shape[d] for d in (0, -1)):
                x, low, spreads = (
                    x.operands[0],
                    list(map(operator.add, low, before)),
                    tuple(n + 1 for n in between),
                )
        steps = (
            attrs.get(name, ones) for name in ("window_dimensions", "window_strides", "window_dilations")
        )
        border = int(np.float32(ops.splat_value(start)).view(np.uint32))
        positions, kernel, strides, dilations, padding, spreads = (
            tuple(values[1:-1]) for values in (node.shape, *steps, low, spreads)
        )
        sizes = x.shape[1:-1], x.shape[-1], positions, kernel
        pooling = Pooling(
            self._processor,
            rows=node.size // node.shape[-1],
            formula=Formula(node.shape[-1]),
            inputs=Windows(*sizes, strides, dilations, padding, spreads, border),
            input_dtype=(x := _narrow(x)).dtype,
            combiner=attrs["combiner"],
        )
        return pooling.node([x, x], node.type)

    def _depthwise_gradient(self, node: Node) -> Node:
        """Compute a depthwise weight gradient, in which strides and dilations swap their roles."""
        x, grad = node.operands
        x, windows = _windows(node, x)
        windows = replace(
            windows,
            positions=grad.shape[1:-1],
            kernel=node.shape[:-2],
            strides=windows.dilations,
            dilations=windows.strides,
        )
        kernel = DepthwiseGradient(self._processor, grad.size // windows.channels, windows)
        blocks = ops.slice_dim(kernel.node([x, grad], kernel.type), 2, 0, windows.channels)
        return ops.reshape(ops.reduce("add", blocks, [0]), node.shape)

    def _kernel_gradient(self, node: Node) -> Node:
        """Compute a weight gradient as a matmul for each group, with a row for each tap and input channel."""
        x, grad = map(_narrow, node.operands)
        is_paired = self._processor.multiplies_bf16 and x.dtype == grad.dtype == "bf16" and x.shape[0] > 1
        x = padded(node, _paired_images(x) if is_paired else ops.convert(x, "f32"))
        pairs_halves = is_paired and grad.shape[0] % 2 == 0  # Else the pairs are made before they are packed.
        if not pairs_halves:
            grad = _paired_images(grad) if is_paired else ops.convert(grad, "f32")
        dtype, groups = "bf16" if is_paired else "f32", node.attrs["batch_group_count"]
        channels, columns = node.shape[-2], node.shape[-1] // groups
        # An element is a word here.
        word, strides = WORD // itemsize(dtype), [math.prod(x.shape[d + 1 :]) for d in range(x.rank)]

        def axis(counts: Shape, steps: Sequence[int]) -> Axis:
            return tuple(
                (n, step * apart * word) for n, step, apart in zip(counts, steps, strides, strict=False)
            )

        rows = axis((1, *node.shape[:-1]), (0, *node.attrs["window_strides"], 1))
        *runs, (run, apart) = axis((x.shape[0], *grad.shape[1:-1]), (1, *node.attrs["rhs_dilation"]))
        depth = grad.size // grad.shape[-1], grad.shape[-1]
        stored = "bf16" if pairs_halves else "f32"
        pack = Pack(self._processor, stored, stored, ((groups, columns),), columns, 1, *depth, pairs_halves)
        product = Matmul(
            self._processor,
            batches=groups,
            rows=node.size // node.shape[-1],
            formula=Formula(columns),
            inputs=Strided(((groups, channels * word),), views.joined([rows]), views.joined([tuple(runs)])),
            input_dtype=dtype,
            words_apart=apart // word,
            run=run,
            packed_dtype=dtype,
            packed_batch=((groups, 1),),
        )
        by_group = TensorType((groups, *node.shape[:-1], columns), "f32")
        blocks = product.node([x, pack.node([grad], pack.type)], by_group)
        return ops.reshape(ops.move_dim(blocks, 0, node.rank - 1), node.shape)


def _paired_images(x: Node) -> Node:
    """Pack two bf16 elements into each word: one from each half of the batch."""
    half, zeros = ceil_div(x.shape[0], 2), [0] * x.rank
    bits = ops.pad(ops.convert(ops.bitcast(x, "ui16"), "ui32"), 0, zeros, [x.shape[0] % 2, *zeros[1:]])
    return ops.slice_dim(bits, 0, 0, half) | ops.slice_dim(bits, 0, half, 2 * half) * 2**16


def _is_thin(node: Node) -> bool:
    is_dense = node.attrs["rhs_dilation"][-1] == node.attrs["feature_group_count"] == 1
    return is_dense and node.operands[0].shape[-1] < _FEWEST_WORDS_IN_RUN


def _lines(node: Node, x: Node) -> tuple[Node, Windows]:
    """Treat the taps along one image line as a single run, for few channels. The padding is made explicit."""
    x, attrs = padded(node, x), node.attrs
    *image, width, channels = x.shape[1:]
    *strides, stride = attrs["window_strides"]
    sizes = (*image, width * channels), 1, node.shape[1:-1], (*node.operands[1].shape[:-3], 1)
    zeros, ones = (0,) * (x.rank - 2), (1,) * (x.rank - 2)
    return x, Windows(*sizes, (*strides, stride * channels), attrs["rhs_dilation"], zeros, ones)


def _unpadded(x: Node) -> tuple[Node, Sequence[int]]:
    """Strip a zero padding from the images of `x`. Return them, and the width of the leading padding."""
    if x.op == "convert":
        inner, border = _unpadded(x.operands[0])
        return (x if inner is x.operands[0] else ops.convert(inner, x.dtype)), border
    if x.op == "pad" and ops.splat_value(x.operands[1]) == 0 and not any(x.attrs["interior_padding"]):
        low, high = x.attrs["edge_padding_low"], x.attrs["edge_padding_high"]
        if min(*low, *high) >= 0 and not any((low[0], low[-1], high[0], high[-1])):
            return x.operands[0], low[1:-1]
    return x, [0] * (x.rank - 2)


def _windows(node: Node, x: Node) -> tuple[Node, Windows]:
    attrs, spreads = node.attrs, node.attrs["lhs_dilation"]
    x, border = _unpadded(x)
    padding = tuple(
        low + more * spread for (low, _), more, spread in zip(attrs["padding"], border, spreads, strict=True)
    )
    sizes = x.shape[1:-1], x.shape[-1], node.shape[1:-1], node.operands[1].shape[:-2]
    return x, Windows(*sizes, attrs["window_strides"], attrs["rhs_dilation"], padding, spreads)


def is_large_pooling(node: Node) -> bool:
    """Whether `node` pools channels-last images."""
    if not is_plain_pooling(node) or node.rank < 3 or node.shape[-1] < _FEWEST_COLUMNS:
        return False
    x, window = node.operands[0], node.attrs["window_dimensions"]
    padding, strides = node.attrs.get("padding", [(0, 0)]), node.attrs.get("window_strides", [1])
    keeps_ends = all((window[d], strides[d], *padding[d]) == (1, 1, 0, 0) for d in (0, -1))
    is_large = node.size * math.prod(window) >= _FEWEST_POOLED and max(x.size, node.size) < _MOST_ELEMENTS
    return keeps_ends and is_large and math.prod(window) <= MOST_TAPS


def _iterations(loop: Node) -> int:
    return trip_count(loop) or 1


def is_loop_with_candidate(node: Node) -> bool:
    return node.op == "while" and any(is_candidate(x, _iterations(node)) for x in node.regions[1].nodes)


def is_candidate(node: Node, repeats: int = 1) -> bool:
    """Whether `node` is worth a kernel, if it runs this many times in a call."""
    if node.op not in ops.MATRIX or node.type != TensorType(node.shape, "f32") or not node.size:
        return False
    x, y = node.operands
    if not {x.dtype, y.dtype} <= {"f32", "bf16"} or not x.size:
        return False
    if node.op == "convolution" and max(x.size, y.size, node.size) >= _MOST_ELEMENTS:
        return False
    if node.op == "dot_general":
        depth = math.prod(x.shape[d] for d in node.attrs["dot_dimension_numbers"].contracting(0))
    elif sums_images(node):
        depth = y.size // node.shape[-1]
    else:
        depth = y.size // node.shape[-1]
        is_plain = node.attrs["dimension_numbers"] == channels_last(node.rank)
        is_plain = is_plain and node.attrs["batch_group_count"] == 1 and "window_reversal" not in node.attrs
        if not is_plain or math.prod(y.shape[: -3 if _is_thin(node) else -2]) > MOST_TAPS:
            return False
    groups = node.attrs.get("feature_group_count", 1) * node.attrs.get("batch_group_count", 1)
    fewest = _FEWEST_PRODUCTS if node.op == "dot_general" else _FEWEST_WINDOW_PRODUCTS
    fewest = _FEWEST_GROUPED_PRODUCTS if groups > 1 else fewest
    return depth > 1 and (
        node.size * depth * min(repeats, _MOST_REPEATS) >= fewest or y.size >= _FEWEST_WEIGHTS
    )
