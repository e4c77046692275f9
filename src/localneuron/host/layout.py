"""The layout pass, which makes convolutions channels-last and removes the transposes around them.

A convolution is given channels-last tensors, between transposes. Transposes are then pushed forward through
the operators that do not mind, until they cancel or fold into a matmul.
"""

import dataclasses
from collections.abc import Sequence

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rewrite
from localneuron.host.convolution import channels_last_convolution

Permutation = tuple[int, ...]

# Attributes that have an entry for each dimension, and those that name dimensions.
_PER_DIMENSION = {
    "pad": ("edge_padding_low", "edge_padding_high", "interior_padding"),
    "slice": ("start_indices", "limit_indices", "strides"),
    "reduce_window": ("window_dimensions", "window_strides", "window_dilations", "padding", "base_dilations"),
    "concatenate": (),
    "reverse": (),
}


def _permuted(values: Sequence, permutation: Permutation) -> tuple:
    return tuple(values[d] for d in permutation)


def _transposed(x: Node, permutation: Permutation) -> Node:
    """Transpose `x`. If it is a broadcast, the transpose is folded into it."""
    if x.op != "broadcast_in_dim":
        return ops.transpose(x, permutation)
    source = x.operands[0]
    positions = [permutation.index(d) for d in x.attrs["broadcast_dimensions"]]
    ordered = ops.transpose(source, sorted(range(source.rank), key=positions.__getitem__))
    return ops.broadcast_in_dim(ordered, _permuted(x.shape, permutation), sorted(positions))


def _is_channels_first(permutation: Permutation) -> bool:
    rank = len(permutation)
    return rank > 2 and permutation == (0, rank - 1, *range(1, rank - 1))


def _is_taps_last(permutation: Permutation) -> bool:
    """Whether this gives a convolution's weight gradient, which is best transposed once for all its users."""
    rank = len(permutation)
    return rank > 2 and permutation == (rank - 1, rank - 2, *range(rank - 2))


def _pushed_through(node: Node) -> Node | None:
    """Move the transposes of `node`'s operands to its result, if that is possible."""
    tensors = [x for x in node.operands if x.rank and x.op != "broadcast_in_dim"]
    permutations = [x.attrs["permutation"] for x in tensors if x.op == "transpose"]
    if not permutations:
        return None
    agreed = len(permutations) == len(tensors) and len(set(permutations)) == 1
    outer = next(filter(_is_channels_first, permutations), None)
    if outer is None:
        if not agreed or node.op not in ops.ELEMENTWISE or _is_taps_last(permutations[0]):
            return None
        outer = permutations[0]
    inner = ops.inverse_permutation(outer)
    operands = [_transposed(x, inner) if x.rank else x for x in node.operands]
    if node.op == "reduce":
        return _reduced(node, operands, outer)
    attrs = {
        name: _permuted(node.attrs[name], inner)
        for name in _PER_DIMENSION.get(node.op, ())
        if name in node.attrs
    }
    if node.op == "concatenate":
        attrs = {"dimension": outer[node.attrs["dimension"]]}
    if node.op == "reverse":
        attrs = {"dimensions": tuple(sorted(outer[d] for d in node.attrs["dimensions"]))}
    result = node.clone(operands, node.type._replace(shape=_permuted(node.shape, inner)), **attrs)
    return ops.transpose(result, outer)


def _before_reshape(node: Node) -> Node | None:
    """Push a transpose through a reshape and an elementwise operator, as in scaled attention heads."""
    tensors = {x for x in node.operands if ops.splat_value(x) is None}
    if len(tensors) != 1 or (x := tensors.pop()).op != "reshape" or x.operands[0].op != "transpose":
        return None
    (moved,), values = x.operands, map(ops.splat_value, node.operands)
    operands = [
        moved if value is None else ops.full(moved.shape, value, y.dtype)
        for y, value in zip(node.operands, values, strict=True)
    ]
    pushed = _pushed_through(node.clone(operands, node.type._replace(shape=moved.shape)))
    return None if pushed is None else ops.reshape(pushed, node.shape)


def _reduced(node: Node, operands: list[Node], outer: Permutation) -> Node:
    dims = node.attrs["dimensions"]
    kept = [outer[d] for d in range(len(outer)) if d not in dims]
    type = node.type._replace(shape=tuple(operands[0].shape[d] for d in sorted(kept)))
    result = node.clone(operands, type, dimensions=tuple(sorted(outer[d] for d in dims)))
    return ops.transpose(result, [sorted(kept).index(d) for d in kept])


def _respaced(node: Node) -> Node | None:
    """Push a transpose through a reshape or broadcast of the spatial dimensions, such as `flatten(2)`."""
    x = node.operands[0]
    if x.op != "transpose" or not _is_channels_first(x.attrs["permutation"]):
        return None
    if node.rank < 3 or node.shape[:2] != x.shape[:2]:
        return None
    outer = (0, node.rank - 1, *range(1, node.rank - 1))
    shape = (node.shape[0], *node.shape[2:], node.shape[1])
    if node.op == "reshape":
        return ops.transpose(ops.reshape(x.operands[0], shape), outer)
    dims = node.attrs["broadcast_dimensions"]
    if tuple(dims[:2]) != (0, 1):
        return None
    inner = 0, *(d - 1 for d in dims[2:]), node.rank - 1
    return ops.transpose(ops.broadcast_in_dim(x.operands[0], shape, inner), outer)


def _without_units(node: Node) -> Node | None:
    """Push a transpose through a broadcast or a reduction that adds or drops dimensions of size one.

    An upsampling and its gradient have those between the batch and the channels.
    """
    x, is_sum = node.operands[0], node.op == "reduce"
    shape, dims = (
        (x.shape, node.attrs["dimensions"]) if is_sum else (node.shape, node.attrs["broadcast_dimensions"])
    )
    kept = [d for d, size in enumerate(shape) if size != 1 or (d in dims) != is_sum]
    if len(kept) == len(shape):
        return None
    shape, dims = _permuted(shape, tuple(kept)), tuple(kept.index(d) for d in dims if d in kept)
    if not is_sum:
        spread = ops.broadcast_in_dim(x, shape, dims)
        pushed = _respaced(spread) if spread.op == node.op else None
        return None if pushed is None else ops.reshape(pushed, node.shape)
    pushed = _respaced(x) if (x := ops.reshape(x, shape)).op == "reshape" else None
    return (
        None if pushed is None else _pushed_through(node.clone([pushed, node.operands[1]], dimensions=dims))
    )


def _gathered(node: Node) -> Node | None:
    """Push a transpose through a pick of whole rows or columns of images, as in an interpolation."""
    (x, indices), numbers = node.operands, node.attrs["dimension_numbers"]
    if x.op != "transpose" or not _is_channels_first(outer := x.attrs["permutation"]):
        return None
    if indices.shape[1:] != (1,) or node.rank != x.rank or (dim := numbers.start_index_map[0]) < 2:
        return None
    positions = ops.reshape(indices, indices.shape[:1])
    if ops.take(x, dim, positions).attrs != node.attrs:
        return None
    return ops.transpose(ops.take(x.operands[0], outer[dim], positions), outer)


def _folded_into(dot: Node) -> Node:
    """Fold transposes of matrices into the matmul's dimension numbers, so that no weight is copied."""
    operands, dims = list(dot.operands), dot.attrs["dot_dimension_numbers"]
    for side, name in enumerate(("lhs_contracting_dimensions", "rhs_contracting_dimensions")):
        x = operands[side]
        if x.op == "transpose" and x.rank == 2 and len(dims.contracting(side)) == 1 and not dims.batch(side):
            operands[side] = x.operands[0]
            dims = dataclasses.replace(dims, **{name: (1 - dims.contracting(side)[0],)})
    return dot.clone(operands, dot_dimension_numbers=dims)


def lay_out(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if node.op == "convolution":
            return channels_last_convolution(node)
        if node.op == "dot_general":
            return _folded_into(node)
        if node.op == "transpose":
            return _transposed(node.operands[0], node.attrs["permutation"])
        if node.op == "gather":
            return _gathered(node)
        may_have_units = node.op in ("broadcast_in_dim", "reduce") and not node.is_tuple
        if may_have_units and (pushed := _without_units(node)) is not None:
            return pushed
        if node.op == "reshape" and node.operands[0].op == "reshape":
            node = ops.reshape(node.operands[0], node.shape)
            return _respaced(node) if node.op == "reshape" else node
        if node.op in ("broadcast_in_dim", "reshape"):
            return _respaced(node)
        if node.op in ops.ELEMENTWISE and (pushed := _before_reshape(node)) is not None:
            return pushed
        if not node.is_tuple and (
            node.op in ops.ELEMENTWISE or node.op in _PER_DIMENSION or node.op == "reduce"
        ):
            return _pushed_through(node)
        return None

    return rewrite(graph, rule)
