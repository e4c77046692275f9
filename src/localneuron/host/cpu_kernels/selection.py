"""Choose the matmuls and convolutions that our CPU kernels compute. Small or unusual ones stay with XLA."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import Shape, TensorType, itemsize
from localneuron.host import hoist
from localneuron.host.convolution import channels_last, padded, sums_images
from localneuron.host.cpu_kernels import views
from localneuron.host.cpu_kernels.base import ceil_div
from localneuron.host.cpu_kernels.depthwise import Depthwise, DepthwiseGradient
from localneuron.host.cpu_kernels.formula import Formula
from localneuron.host.cpu_kernels.matmul import Matmul, Pack
from localneuron.host.cpu_kernels.vectors import WORD, Processor
from localneuron.host.cpu_kernels.views import Axis, Strided, View, Windows

# Below these, building a kernel takes longer than thousands of calls would save.
_FEWEST_PRODUCTS = 2**20
_FEWEST_DEPTHWISE_PRODUCTS = 2**16
_FEWEST_WEIGHTS = 2**16
_FEWEST_COLUMNS = 8
_FEWEST_ROWS_TO_PACK_FOR = 24  # Where a matrix must be packed in every call.
_MOST_TAPS = 512
_FEWEST_WORDS_IN_RUN = 8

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


def _packed(processor: Processor, stored: Node, batch: Axis, lines: Axis, depth: Axis) -> tuple[Node, Axis]:
    """Pack the matrices, and return them with their batch axis. A broadcast matrix is packed only once."""
    distinct = tuple(part for part in batch if part[1])
    sizes = (n for axis in (lines, depth) for n in (views.size_of(axis), views.stride_of(axis) or 0))
    # Any other matrix is rounded for free by the operator that makes it.
    is_weight = (
        stored.op == "convert" and stored.operands[0].op == "parameter" and stored.operands[0].dtype == "f32"
    )
    source = stored.operands[0] if is_weight else stored
    pack = Pack(processor, source.dtype, stored.dtype, distinct, *sizes)
    counts = [size if stride else 1 for size, stride in batch]
    axis = tuple(
        (size, math.prod(counts[n + 1 :]) if stride else 0) for n, (size, stride) in enumerate(batch)
    )
    return pack.node([source], pack.type), axis


class KernelSelector:
    """Replaces each suitable matmul or convolution with a call of a CPU kernel."""

    def __init__(self, processor: Processor, weight_bytes: Mapping[Node, int], leaves_bf16: bool) -> None:
        self._processor, self._weight_bytes, self._leaves_bf16 = processor, weight_bytes, leaves_bf16

    def build(self, node: Node, operands: list[Node]) -> Node:
        regions = None
        if node.op == "while":
            inner = KernelSelector(self._processor, {}, self._leaves_bf16)
            regions = tuple(Graph(r.inputs, rebuild(r, r.inputs, inner.build)) for r in node.regions)
        copy = node.clone(operands, regions=regions)
        if not is_candidate(node):
            return copy
        if sums_images(node):
            is_dense = node.attrs["batch_group_count"] == 1
            return self._kernel_gradient(copy) if is_dense else self._depthwise_gradient(copy)
        method = self.matmul if node.op == "dot_general" else self._convolution
        chosen = method(copy, self._weight_bytes.get(node.operands[1]))
        return copy if chosen is None else chosen

    def _in_best_types(self, x: Node, y: Node, run: int) -> tuple[Node, Node]:
        """Convert the operands to the fastest types. bf16 is read in pairs, so `run` must be even for it."""
        y = ops.convert(y, "f32") if run % 2 else _narrow(y)
        is_paired = self._processor.multiplies_bf16 and y.dtype == _narrow(x).dtype == "bf16"
        return _narrow(x) if is_paired else ops.convert(x, "f32"), y

    def _is_worth_packing(self, packed: Node, rows: int, weight_bytes: int | None) -> bool:
        is_packed_once = weight_bytes is not None and packed.type.nbytes <= hoist.room_for(weight_bytes)
        return is_packed_once or rows >= _FEWEST_ROWS_TO_PACK_FOR

    def matmul(self, node: Node, weight_bytes: int | None) -> Node | None:
        dims, processor = node.attrs["dot_dimension_numbers"], self._processor
        depth = math.prod(node.operands[0].shape[d] for d in dims.contracting(0))
        x, y = self._in_best_types(node.operands[0], node.operands[1], depth)
        sides = [(dims.batch(n), dims.free(n, z.rank), dims.contracting(n)) for n, z in enumerate((x, y))]
        if self._leaves_bf16 and x.dtype == "bf16":
            return None
        if x.dtype != y.dtype and views.stride_of(_matrix_view(x, *sides[0], True)[3]) != 1:
            y = ops.convert(y, "f32")  # The rows are packed too, and must have as many words.
        (stored, batch, rows, along) = _matrix_view(x, *sides[0], True)
        right = _matrix_view(y, *sides[1], False)
        packed, packed_batch = _packed(processor, *right)
        counts = views.size_of(batch), views.size_of(rows), views.size_of(right[2])
        if counts[2] < _FEWEST_COLUMNS or not self._is_worth_packing(packed, counts[1], weight_bytes):
            return None
        if has_packed_inputs := views.stride_of(along) != 1:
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

    def _convolution(self, node: Node, weight_bytes: int | None) -> Node | None:
        x, kernel = node.operands
        groups, channels, columns = node.attrs["feature_group_count"], x.shape[-1], node.shape[-1]
        rows, weights = node.size // columns, ops.reshape(kernel, (-1, columns))
        if 1 < groups == channels == columns:
            x, windows = _windows(node, _narrow(x))
            depthwise = Depthwise(
                self._processor, rows=rows, formula=Formula(columns), inputs=windows, input_dtype=x.dtype
            )
            return depthwise.node([x, weights], node.type)
        if groups > 1 or columns < _FEWEST_COLUMNS:
            return None
        is_thin = channels < _FEWEST_WORDS_IN_RUN and node.attrs["rhs_dilation"][-1] == 1
        x, kernel = self._in_best_types(x, kernel, channels * (kernel.shape[-3] if is_thin else 1))
        packed, _ = _packed(
            self._processor, *_matrix_view(ops.reshape(kernel, weights.shape), [], [1], [0], False)
        )
        if not self._is_worth_packing(packed, rows, weight_bytes):
            return None
        x, windows = _lines(node, x) if is_thin else _windows(node, x)
        product = Matmul(
            self._processor,
            batches=1,
            rows=rows,
            formula=Formula(columns),
            inputs=windows,
            input_dtype=x.dtype,
            run=packed.shape[2] // windows.taps,
            packed_dtype=kernel.dtype,
            packed_batch=(),
        )
        return product.node([x, packed], node.type)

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
        """Compute a weight gradient as a matmul that has a row for each tap and input channel."""
        x, grad = map(_narrow, node.operands)
        is_paired = self._processor.multiplies_bf16 and x.dtype == grad.dtype == "bf16" and x.shape[0] > 1
        x, grad = (_paired_images(y) if is_paired else ops.convert(y, "f32") for y in (padded(node, x), grad))
        dtype, columns = "bf16" if is_paired else "f32", node.shape[-1]
        # An element is a word here.
        word, strides = WORD // itemsize(dtype), [math.prod(x.shape[d + 1 :]) for d in range(x.rank)]

        def axis(counts: Shape, steps: Sequence[int]) -> Axis:
            return tuple(
                (n, step * apart * word) for n, step, apart in zip(counts, steps, strides, strict=False)
            )

        rows = axis((1, *node.shape[:-1]), (0, *node.attrs["window_strides"], 1))
        *runs, (run, apart) = axis(grad.shape[:-1], (1, *node.attrs["rhs_dilation"]))
        pack = Pack(self._processor, "f32", "f32", (), columns, 1, grad.size // columns, columns)
        product = Matmul(
            self._processor,
            batches=1,
            rows=node.size // columns,
            formula=Formula(columns),
            inputs=Strided((), views.joined([rows]), views.joined([tuple(runs)])),
            input_dtype=dtype,
            words_apart=apart // word,
            run=run,
            packed_dtype=dtype,
            packed_batch=(),
        )
        return product.node([x, pack.node([grad], pack.type)], node.type)


def _paired_images(x: Node) -> Node:
    """Pack two bf16 elements into each word: one from each half of the batch."""
    half, zeros = ceil_div(x.shape[0], 2), [0] * x.rank
    bits = ops.convert(ops.bitcast(ops.pad(x, 0, zeros, [x.shape[0] % 2, *zeros[1:]]), "ui16"), "ui32")
    return ops.slice_dim(bits, 0, 0, half) | ops.slice_dim(bits, 0, half, 2 * half) * 2**16


def _lines(node: Node, x: Node) -> tuple[Node, Windows]:
    """Treat the taps along one image line as a single run, for few channels. The padding is made explicit."""
    x, attrs = padded(node, x), node.attrs
    *image, width, channels = x.shape[1:]
    *strides, stride = attrs["window_strides"]
    sizes = (*image, width * channels), 1, node.shape[1:-1], (*node.operands[1].shape[:-3], 1)
    return x, Windows(*sizes, (*strides, stride * channels), attrs["rhs_dilation"], (0,) * (x.rank - 2))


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
    attrs, zeros = node.attrs, [0] * node.rank
    x, border = _unpadded(ops.pad(x, 0, zeros, zeros, (0, *(step - 1 for step in attrs["lhs_dilation"]), 0)))
    padding = tuple(low + more for (low, _), more in zip(attrs["padding"], border, strict=True))
    sizes = x.shape[1:-1], x.shape[-1], node.shape[1:-1], node.operands[1].shape[:-2]
    return x, Windows(*sizes, attrs["window_strides"], attrs["rhs_dilation"], padding)


def is_candidate(node: Node) -> bool:
    if node.op not in ops.MATRIX or node.type != TensorType(node.shape, "f32") or not node.size:
        return False
    x, y = node.operands
    if not {x.dtype, y.dtype} <= {"f32", "bf16"} or not x.size:
        return False
    if node.op == "dot_general":
        depth = math.prod(x.shape[d] for d in node.attrs["dot_dimension_numbers"].contracting(0))
    elif sums_images(node):
        depth = y.size // node.shape[-1]
    else:
        depth = y.size // node.shape[-1]
        is_plain = node.attrs["dimension_numbers"] == channels_last(node.rank)
        is_plain = is_plain and node.attrs["batch_group_count"] == 1 and "window_reversal" not in node.attrs
        if not is_plain or math.prod(y.shape[:-2]) > _MOST_TAPS:
            return False
    groups = node.attrs.get("feature_group_count", 1) * node.attrs.get("batch_group_count", 1)
    fewest = _FEWEST_DEPTHWISE_PRODUCTS if groups > 1 else _FEWEST_PRODUCTS
    return depth > 1 and (node.size * depth >= fewest or y.size >= _FEWEST_WEIGHTS)


def select_kernels(graph: Graph, fixed: Sequence[int], processor: Processor, leaves_bf16: bool) -> Graph:
    """Replace matmuls and convolutions with CPU kernels. With `leaves_bf16`, XLA keeps bf16 matmuls."""
    selector = KernelSelector(processor, hoist.fixed_values(graph, fixed) if fixed else {}, leaves_bf16)
    return Graph(graph.inputs, rebuild(graph, graph.inputs, selector.build))
