"""Compute attention a block of rows at a time, so that its scores stay in cache.

The pattern is any large stack of matrices that a matmul makes, row-wise operators change and a second matmul
consumes. Each row is computed exactly as before; the whole stack just never exists.
"""

import math

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rewrite
from localneuron.graph.types import Shape

_SMALLEST_STACK = 2**22  # Elements. Anything smaller fits in cache as it is.
_SMALLEST_MATRIX = 2**16  # Anything smaller would spend its time on the loop.
_TILE = 2**19
_DEEPEST_CHAIN = 100


def is_stacked_matmul(node: Node) -> bool:
    if node.op != "dot_general":
        return False
    dims, rank = node.attrs["dot_dimension_numbers"], node.rank
    leading = tuple(range(rank - 2))
    same_ranks = all(x.rank == rank for x in node.operands)
    return same_ranks and dims.batch(0) == dims.batch(1) == leading and dims.contracting(0) == (rank - 1,)


class _Tile:
    """Builds the operators that compute one block of rows of one matrix of `scores`."""

    def __init__(self, scores: Node, height: int, step: Node) -> None:
        self.rows, self.columns = scores.shape[-2:]
        self.size, self.height = scores.size, height
        blocks = -(-self.rows // height)
        self.matrix = step / blocks
        # The last block may overlap the one before it, and computes those rows again.
        self.first_row = ops.minimum((step - self.matrix * blocks) * height, self.rows - height)
        self.matmuls: list[Node] = []
        self._known: dict[tuple[Node, bool], Node] = {}

    def _is_whole(self, x: Node) -> bool:
        return x.size == self.size and x.shape[-2:] == (self.rows, self.columns)

    def block(self, x: Node, depth: int = 0) -> Node:
        """Return this tile of a value that has as many elements as the scores."""
        if (x, True) not in self._known:
            self._known[x, True] = self._block(x, depth + 1)
        return self._known[x, True]

    def column(self, x: Node, depth: int) -> Node:
        """Return this tile of a value that has one element for each row."""
        if (x, False) not in self._known:
            self._known[x, False] = self._column(x, depth + 1)
        return self._known[x, False]

    def _block(self, x: Node, depth: int) -> Node:
        shape = (self.height, self.columns)
        if depth > _DEEPEST_CHAIN:
            return self._sliced(x, x.shape)
        if x.op in ops.ELEMENTWISE:
            return x.clone([self.block(y, depth) for y in x.operands], x.type._replace(shape=shape))
        if x.op == "reshape" and self._is_whole(x.operands[0]):
            return self.block(x.operands[0], depth)
        if is_stacked_matmul(x):
            self.matmuls.append(x)
            return self.product(x, self._sliced(x.operands[0], x.operands[0].shape))
        if x.op == "broadcast_in_dim" and list(dims := x.attrs["broadcast_dimensions"]) == sorted(dims):
            source = x.operands[0]
            aligned = tuple(source.shape[dims.index(d)] if d in dims else 1 for d in range(x.rank))
            if aligned == (*x.shape[:-1], 1):
                return ops.broadcast_in_dim(self.column(source, depth), shape, [0])
            part = source if not source.rank else self._sliced(ops.reshape(source, aligned), x.shape)
            return ops.broadcast_to(part, shape)
        return self._sliced(x, x.shape)

    def _column(self, x: Node, depth: int) -> Node:
        type = x.type._replace(shape=(self.height,))
        if (value := ops.splat_value(x)) is not None:
            return ops.full(type.shape, value, x.dtype)
        if depth <= _DEEPEST_CHAIN:
            if x.op in ops.ELEMENTWISE:
                return x.clone([self.column(y, depth) for y in x.operands], type)
            if x.op == "reshape":
                return self.column(x.operands[0], depth)
            if x.op == "reduce":
                rows, start = x.operands
                if self._is_whole(rows) and x.attrs["dimensions"] == (rows.rank - 1,):
                    return x.clone([self.block(rows, depth), start], type, dimensions=(1,))
        stacked = ops.reshape(x, (-1, self.rows, 1))
        return ops.reshape(self._sliced(stacked, stacked.shape), type.shape)

    def _sliced(self, x: Node, whole: Shape, *, by_rows: bool = True) -> Node:
        """This tile's part of `x`, which broadcasts to `whole`, as a matrix."""
        starts: list[Node | int] = [
            0
            if x.shape[d] == 1
            else ops.binary("remainder", self.matrix / math.prod(whole[d + 1 : -2]), size)
            for d, size in enumerate(whole[:-2])
        ]
        cut = by_rows and x.shape[-2] > 1
        sizes = (self.height if cut else x.shape[-2], x.shape[-1])
        part = ops.dynamic_slice(x, [*starts, self.first_row if cut else 0, 0], [1] * len(starts) + [*sizes])
        return ops.reshape(part, sizes)

    def product(self, matmul: Node, rows: Node) -> Node:
        right = matmul.operands[1]
        matrix = self._sliced(right, right.shape, by_rows=False)
        is_transposed = matmul.attrs["dot_dimension_numbers"].contracting(1) == (right.rank - 1,)
        return ops.matmul(rows, ops.transpose(matrix, (1, 0)) if is_transposed else matrix, matmul.dtype)


def _tiled(consumer: Node) -> Node | None:
    scores = consumer.operands[0]
    *_, rows, columns = scores.shape
    if scores.size < _SMALLEST_STACK or rows * columns < _SMALLEST_MATRIX or consumer.shape[-1] * 2 > columns:
        return None
    blocks = -(-rows * columns // _TILE)
    height = -(-rows // blocks)
    matrices = scores.size // (rows * columns)
    tiles = []

    def step(index: Node, result: Node) -> list[Node]:
        tiles.append(tile := _Tile(scores, height, index))
        part = ops.unsqueeze(tile.product(consumer, tile.block(scores)), 0)
        return [ops.update_slice(result, part, [tile.matrix, tile.first_row, 0])]

    empty = ops.full((matrices, *consumer.shape[-2:]), 0, consumer.dtype)
    (result,) = ops.repeat(matrices * -(-rows // height), step, [empty])
    # Each tile reads the right-hand matrices again, which pays only if they are small beside the scores.
    is_attention = tiles[0].matmuls and all(m.operands[0].shape[-1] * 2 <= columns for m in tiles[0].matmuls)
    return ops.reshape(result, consumer.shape) if is_attention else None


def tile_attention(graph: Graph) -> Graph:
    if not any(is_stacked_matmul(node) and node.operands[0].size >= _SMALLEST_STACK for node in graph.walk()):
        return graph
    return rewrite(graph, lambda node: _tiled(node) if is_stacked_matmul(node) and node.rank > 2 else None)
