"""A CPU kernel for the elementwise operators that no other kernel has taken, and the pass that fuses them.

XLA makes one pass over memory for each result, and hands a part to a second thread too late to gain by it.
"""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.host.cpu_kernels import views
from localneuron.host.cpu_kernels.base import CpuKernel, ceil_div, cpu_kernel_of
from localneuron.host.cpu_kernels.formula import Formula, VectorWriter
from localneuron.host.cpu_kernels.fusion import (
    FLOATS,
    Region,
    is_cheap,
    is_elementwise,
    merged,
    whole_operands,
)
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.vectors import Processor

_TASK_ELEMENTS, _TASK_ELEMENTS_IF_LONG, _MOST_SHORT_TERMS = 2**13, 2**11, 16


@dataclass(frozen=True)
class Elementwise(CpuKernel):
    """Computes a formula that has no reduction. A result may be stored over an input of the same layout."""

    rows: int
    formula: Formula

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        formula, lanes = self.formula, self.processor.lanes
        size = _TASK_ELEMENTS if len(formula.terms) <= _MOST_SHORT_TERMS else _TASK_ELEMENTS_IF_LONG
        height, across = ceil_div(size, formula.columns), ceil_div(formula.columns, size)
        top, left = task // across * height, task % across * size
        for index in code.range((self.rows - top).at_most(height)):
            of_row = VectorWriter(formula, buffers, self.processor, top + index, left, None)
            for number in (n for n, term in enumerate(formula.terms) if not term.varies_along_rows):
                of_row.value(number)
            for step in code.range((formula.columns - left).at_most(size), lanes):
                count = formula.columns - left - step if formula.columns % lanes else None
                place = VectorWriter(formula, buffers, self.processor, top + index, left + step, count)
                place.known = dict(of_row.known)
                place.store_all()
        return ceil_div(self.rows, height) * across


_FEWEST_ELEMENTS, _FEWEST_ELEMENTS_IN_LOOP, _FEWEST_COLUMNS = 2**12, 2**7, 8
_GOOD_RUN = 16  # An input that has only shorter ones is better stored.
_FEWEST_COPIED = 2**15
_MOST_NODES = 28  # With three operands each, they stay within a kernel's number of buffers.
_MOST_TRIVIAL_NODES = 2
# XLA computes an operand of these in their own loop, and only the elements that they read.
_FUSING_USERS = ops.ELEMENTWISE | frozenset(
    "bitcast_convert dynamic_slice dynamic_update_slice gather pad reduce reverse scatter slice".split()
)
_FUSED_SOURCES = ops.ELEMENTWISE | ops.MOVEMENT - {"concatenate"} | {"bitcast_convert", "iota"}


@dataclass(eq=False)
class _Group:
    """The nodes of one kernel, last first. Those that it does not store may belong to other groups too."""

    serial: int  # The kernel's place in the program.
    nodes: list[Node] = field(default_factory=list)
    stored: list[Node] = field(default_factory=list)


def _is_fused_by_xla(graph: Graph, node: Node, taken: Container[Node]) -> bool:
    """Whether XLA would compute `node` in the loops of its users. `taken` are the nodes of our kernels."""

    def fuses(user: Node) -> bool:
        if user.op == "transpose" and user.attrs["permutation"][-1] != user.rank - 1:
            return False  # XLA would not vectorize the loop.
        if user.op in ("reshape", "transpose") or (user.op == "slice" and 2 * user.size >= node.size):
            return _is_fused_by_xla(graph, user, taken)
        return user.op in _FUSING_USERS and user not in taken

    users = set(graph.users[node])
    return node not in graph.output_set and (len(users) == 1 or is_cheap(node)) and all(map(fuses, users))


def _groups(graph: Graph, excluded: Container[Node], fewest: int) -> list[_Group]:
    """Put each operator in the kernel that needs it first, or in all that do if it is cheap."""
    groups, taken = list[_Group](), set[Node]()
    readers = defaultdict[Node, set[_Group | Node]](set)
    for node in reversed(graph.nodes):
        takers: set[_Group | Node] = {node}
        is_large = not node.is_tuple and node.size >= fewest and node not in excluded
        if is_large and (node.op == "reshape" or is_elementwise(node)):
            own = {x for x in readers[node] if isinstance(x, _Group) and len(x.nodes) < _MOST_NODES}
            is_read_outside = node in graph.output_set or own != readers[node]
            if node.op == "reshape" or (is_cheap(node) and not is_read_outside):
                takers = {*own, node} if is_read_outside else {*own}
            elif own or not _is_fused_by_xla(graph, node, taken):
                first = min(readers[node], key=lambda x: x.serial, default=None)
                if not isinstance(first, _Group) or first not in own:
                    groups.append(first := _Group(node.serial))
                if node in graph.output_set or readers[node] != {first}:
                    first.stored.append(node)
                takers = {first}
        for taker in takers:
            if isinstance(taker, _Group):
                taker.nodes.append(node)
                taken.add(node)
        for x in node.operands:
            readers[x] |= takers
    return groups


def _source(x: Node, sliced: bool) -> Node:
    """Return what must be stored for a kernel to read `x`."""
    view = views.view_of(x, sliced)
    return view.stored if all(stride <= 1 for _, stride in view.along(range(x.rank))[-1:]) else x


def _region(graph: Graph, group: _Group, stored: Container[Node]) -> Region | None:
    """Give the group the longest rows that each input has a stride for. Return None if XLA does better."""
    inputs = {x for node in group.nodes for x in node.operands}.difference(group.nodes)
    columns = size = group.nodes[0].size
    for x in (x for x in inputs if x.size > 1):
        ends = (view.along(range(x.rank))[-1] for view in views.choices(x))
        runs = [run for run, stride in ends if stride <= 1]
        columns = math.gcd(columns, next((run for run in runs if run >= _GOOD_RUN), max(runs, default=size)))
    is_joined = all(user.op == "concatenate" for x in group.stored for user in graph.users[x])
    sources = [
        _source(x, sliced=not is_joined) for y in group.nodes for x in whole_operands(y) if x in inputs
    ]
    only_adds_a_pass = sum(x.op != "reshape" for x in group.nodes) <= _MOST_TRIVIAL_NODES and all(
        x.op in _FUSED_SOURCES and x not in stored for x in sources
    )
    if columns < _FEWEST_COLUMNS or only_adds_a_pass or all(x.op == "gather" for x in sources):
        return None
    return Region(graph, group.nodes[::-1], size // columns, columns)


def _unconverted(x: Node) -> Node:
    """Return `x` without a rounding that comes before its transpose, and that the copy can make."""
    if x.op in ("reshape", "transpose"):
        inner = _unconverted(x.operands[0])
        return x.clone([inner], x.type._replace(dtype=inner.dtype))
    return x.operands[0] if x.op == "convert" and x.operands[0].dtype == "f32" else x


def _is_copy(x: Node) -> bool:
    """Whether `x` must be copied from a stored tensor, in runs that a kernel can read."""
    if x.op == "reshape":
        return _is_copy(x.operands[0])
    if x.op not in ("broadcast_in_dim", "slice", "transpose") or x.dtype not in FLOATS:
        return False
    if x.size < _FEWEST_COPIED:
        return False
    view = views.view_of(x, sliced=True)
    run, stride = view.along(range(x.rank))[-1]
    source = views.view_of(_unconverted(x), sliced=True).stored
    is_worth_storing = source.op in ("custom_call", "result") or source.size < x.size
    return stride == 1 and run >= _FEWEST_COLUMNS and is_worth_storing


def with_explicit_copies(graph: Graph) -> Graph:
    """Make each copy between kernels an elementwise operator: a conversion, if only to its own type."""
    copies = {x for node in graph.nodes if cpu_kernel_of(node) for x in node.operands if _is_copy(x)}

    def build(node: Node, operands: list[Node]) -> Node:
        copy = node.clone(operands)
        return Node("convert", [_unconverted(copy)], node.type) if node in copies else copy

    return Graph(graph.inputs, rebuild(graph, graph.inputs, build)) if copies else graph


def fuse_elementwise(
    graph: Graph, processor: Processor, excluded: Container[Node], is_in_loop: bool
) -> Graph:
    """Fuse large elementwise operators into kernels, but for those in `excluded`."""
    fewest = _FEWEST_ELEMENTS_IN_LOOP if is_in_loop else _FEWEST_ELEMENTS
    groups = {group.nodes[0]: group for group in _groups(graph, excluded, fewest)}
    stored = {x for group in groups.values() for x in group.stored}
    regions = {last: region for last, group in groups.items() if (region := _region(graph, group, stored))}

    def build(region: Region, new: Mapping[Node, Node]) -> dict[Node, Node]:
        formula, inputs, exits = region.formula(new, None, groups[region.nodes[-1]].stored)
        call = Elementwise(processor, region.rows, formula).node(inputs, *(x.type for x in exits))
        return dict(zip(exits, call.results(), strict=True))

    return merged(graph, regions, build) if regions else graph
