"""Choose the matmuls and convolutions that our CPU kernels compute. Small or unusual ones stay with XLA."""

import math
from collections import Counter
from collections.abc import Sequence

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import apply, rebuild, substitute, trip_count
from localneuron.graph.types import TensorType, itemsize
from localneuron.host import hoist
from localneuron.host.convolution import MOST_TAPS, channels_last, is_plain_pooling, sums_images
from localneuron.host.cpu_kernels import views
from localneuron.host.cpu_kernels.base import cpu_kernel_of
from localneuron.host.cpu_kernels.convolutions import (
    convolution_call,
    depthwise_gradient_call,
    is_thin,
    pooling_call,
    weight_gradient_call,
)
from localneuron.host.cpu_kernels.formula import Formula
from localneuron.host.cpu_kernels.matmul import Matmul
from localneuron.host.cpu_kernels.operands import (
    Dims,
    in_best_types,
    matrix_view,
    narrow,
    packed_matrices,
    unrounded,
)
from localneuron.host.cpu_kernels.packing import Pack, PackTaps
from localneuron.host.cpu_kernels.vectors import WORD, Processor
from localneuron.host.cpu_kernels.views import Strided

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
_MOST_ELEMENTS = 2**31  # Of images, whose pixels are counted in 32 bits.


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
            return pooling_call(self._processor, copy)
        if not is_candidate(node, self._repeats):
            return copy
        if sums_images(node):
            is_depthwise = 1 < node.attrs["batch_group_count"] == operands[0].shape[-1] == node.shape[-1]
            return (
                depthwise_gradient_call(self._processor, copy)
                if is_depthwise
                else weight_gradient_call(self._processor, copy)
            )
        if node.op == "convolution":
            chosen = convolution_call(self._processor, copy)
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

    def matmul(
        self, node: Node, weight_bytes: int | None = None, all_rows: int = 0, ends_in_zero: bool = False
    ) -> Node | None:
        """`all_rows` counts the rows of every matmul that has the same right side.

        With `ends_in_zero`, each row of the left side is followed by a zero, so bf16 can have an odd depth.
        """
        dims, processor = node.attrs["dot_dimension_numbers"], self._processor
        depth = math.prod(node.operands[0].shape[d] for d in dims.contracting(0))
        if ends_in_zero and self._processor.multiplies_bf16 and narrow(node.operands[0]).dtype == "bf16":
            view = views.view_of(node.operands[1])
            across, down = view.along(dims.free(1, len(view.axes))), view.along(dims.contracting(1))
            depth += depth % 2 if across and views.stride_of(across) == 1 and len(down) == 1 else 0
        x, y = in_best_types(processor, node.operands[0], node.operands[1], depth)
        sides = [(dims.batch(n), dims.free(n, z.rank), dims.contracting(n)) for n, z in enumerate((x, y))]
        if x.dtype != y.dtype and views.stride_of(matrix_view(x, *sides[0], True)[3]) != 1:
            y = ops.convert(y, "f32")  # The rows are packed too, and must have as many words.
        (stored, batch, rows, along) = matrix_view(x, *sides[0], True)
        right = matrix_view(y, *sides[1], False)
        packed, packed_batch = packed_matrices(processor, *right)
        counts = views.size_of(batch), views.size_of(rows), views.size_of(right[2])
        is_packed_once = weight_bytes is not None and packed.type.nbytes <= hoist.room_for(weight_bytes)
        has_packed_inputs = views.stride_of(along) != 1
        fewest_rows = _FEWEST_TRANSPOSED_ROWS if has_packed_inputs else _FEWEST_ROWS_TO_PACK_FOR
        is_rounded_anyway = unrounded(right[0]) is not right[0]  # Packing is then no further pass.
        is_worth_packing = is_packed_once or is_rounded_anyway or max(counts[1], all_rows) >= fewest_rows
        if counts[2] < _FEWEST_COLUMNS or not is_worth_packing:
            return None
        if has_packed_inputs:
            stored, batch = packed_matrices(processor, stored, batch, rows, along)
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
        if not is_plain or math.prod(y.shape[: -3 if is_thin(node) else -2]) > MOST_TAPS:
            return False
    groups = node.attrs.get("feature_group_count", 1) * node.attrs.get("batch_group_count", 1)
    fewest = _FEWEST_PRODUCTS if node.op == "dot_general" else _FEWEST_WINDOW_PRODUCTS
    fewest = _FEWEST_GROUPED_PRODUCTS if groups > 1 else fewest
    return depth > 1 and (
        node.size * depth * min(repeats, _MOST_REPEATS) >= fewest or y.size >= _FEWEST_WEIGHTS
    )
