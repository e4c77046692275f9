"""Merge the writes or sums that fill a buffer slice by slice. XLA would build a kernel for each offset."""

import operator
from typing import NamedTuple

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild, rewrite

_FEWEST_WRITES = 8
_MOST_WRITES_PASSED = 8
_MOST_OPERANDS = 8  # Of one concatenation. Equal small ones share their code.


def write_starts(node: Node) -> list[int] | None:
    """Return where a `dynamic_update_slice` writes, if that is constant and within the buffer."""
    if node.op != "dynamic_update_slice":
        return None
    starts = [ops.splat_value(x) for x in node.operands[2:]]
    room = [whole - part for whole, part in zip(node.shape, node.operands[1].shape, strict=True)]
    known = [x for x, most in zip(starts, room, strict=True) if isinstance(x, int) and 0 <= x <= most]
    return known if len(known) == node.rank else None


def _side(before: Node, after: Node) -> tuple[int, bool] | None:
    """Return the dimension in which two writes adjoin, and whether the later one comes first there."""
    old, new = write_starts(before), write_starts(after)
    if old is None or new is None:
        return None
    spans = zip(old, before.operands[1].shape, new, after.operands[1].shape, strict=True)
    differing = [(dim, span) for dim, span in enumerate(spans) if span[:2] != span[2:]]
    if len(differing) != 1:
        return None
    dim, (a, a_size, b, b_size) = differing[0]
    return (dim, b < a) if a + a_size == b or b + b_size == a else None


def _runs(graph: Graph) -> dict[Node, tuple[list[Node], tuple[int, bool]]]:
    """Find the runs of adjoining writes of which only the last is read, by that last one."""
    runs: dict[Node, tuple[list[Node], tuple[int, bool]]] = {}
    for node in graph.nodes:
        if node.op != "dynamic_update_slice":
            continue
        before = node.operands[0]
        if len(graph.users[before]) == 1 and before not in graph.output_set and (side := _side(before, node)):
            if before not in runs:
                runs[node] = [before, node], side
            elif runs[before][1] == side:
                runs[node] = runs.pop(before)
                runs[node][0].append(node)
    return {last: run for last, run in runs.items() if len(run[0]) >= _FEWEST_WRITES}


def _read_past_writes(node: Node) -> Node | None:
    """Read a slice from the write that holds it, or from before the writes that miss it."""
    if node.op != "slice" or not node.size:
        return None
    x, lows, highs = node.operands[0], node.attrs["start_indices"], node.attrs["limit_indices"]
    for _ in range(_MOST_WRITES_PASSED):
        if (starts := write_starts(x)) is None:
            break
        firsts, ends = ([at - start for at, start in zip(y, starts, strict=True)] for y in (lows, highs))
        spans = list(zip(firsts, ends, x.operands[1].shape, strict=True))
        if all(first >= 0 and end <= size for first, end, size in spans):
            return ops.slice_(x.operands[1], firsts, ends, node.attrs["strides"])
        if all(first < size and end > 0 for first, end, size in spans):
            break
        x = x.operands[0]
    return node.clone([x])


class _Pieces(NamedTuple):
    """A sum of tensors that are padded with zeros along one dimension, and of at most one other."""

    dim: int | None
    starts: dict[int, Node]
    rest: Node | None = None


def _as_pieces(x: Node) -> _Pieces:
    if x.op == "pad" and not any(x.attrs["interior_padding"]):
        (part, zero), starts = x.operands, x.attrs["edge_padding_low"]
        is_within = min(*starts, *x.attrs["edge_padding_high"]) >= 0
    elif is_within := (starts := write_starts(x)) is not None:
        zero, part = x.operands[:2]
    if is_within and part.size and ops.splat_value(zero) == 0:
        dims = [d for d in range(x.rank) if part.shape[d] != x.shape[d]]
        if len(dims) == 1:
            return _Pieces(dims[0], {starts[dims[0]]: part})
    return _Pieces(None, {}, x)


def _join_padded_sums(graph: Graph) -> Graph:
    """Replace a sum of padded slices that fill a tensor, as in a split's gradient, by a concatenation."""
    sums: dict[Node, _Pieces] = {}

    def rule(node: Node) -> Node | None:
        if node.op != "add":
            return None
        left, right = (sums.get(x) or _as_pieces(x) for x in node.operands)
        dims = {x.dim for x in (left, right) if x.dim is not None}
        rests = [x.rest for x in (left, right) if x.rest is not None]
        if len(dims) != 1 or len(rests) > 1 or left.starts.keys() & right.starts.keys():
            return None
        pieces = _Pieces(dim := dims.pop(), dict(sorted((left.starts | right.starts).items())), *rests)
        ends = [start + x.shape[dim] for start, x in pieces.starts.items()]
        if [0, *ends] == [*pieces.starts, node.shape[dim]]:
            joined = ops.concatenate(list(pieces.starts.values()), dim)
            return joined + rests[0] if rests else joined
        if len(ends) < _MOST_OPERANDS and all(map(operator.le, ends, list(pieces.starts)[1:])):
            sums[node] = pieces
        return None

    has_any = any(
        node.op == "add" and any(_as_pieces(x).starts for x in node.operands) for node in graph.nodes
    )
    return rewrite(graph, rule, deep=False) if has_any else graph


def merge_slice_writes(graph: Graph) -> Graph:
    """Replace each long run of adjoining writes by one write of a concatenation.

    Writes that are only read back, as when the gates of a recurrent cell change in place, are dropped.
    """
    if any(node.op == "slice" and write_starts(node.operands[0]) is not None for node in graph.nodes):
        graph = rewrite(graph, _read_past_writes, deep=False)
    graph = _join_padded_sums(graph)
    if not (runs := _runs(graph)):
        return graph
    new_operands: dict[Node, list[Node]] = {}

    def build(node: Node, operands: list[Node]) -> Node:
        new_operands[node] = operands
        if node not in runs:
            return node.clone(operands)
        writes, (dim, is_descending) = runs[node]
        ordered = writes[::-1] if is_descending else writes
        parts = [new_operands[write][1] for write in ordered]
        while len(parts) > 1:
            groups = range(0, len(parts), _MOST_OPERANDS)
            parts = [ops.concatenate(parts[at : at + _MOST_OPERANDS], dim) for at in groups]
        return ops.update_slice(new_operands[writes[0]][0], parts[0], new_operands[ordered[0]][2:])

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build))
