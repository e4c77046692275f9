"""Find the regions of an interpreted graph that are worth machine code of their own.

A region is one operator with the elementwise operators and views that only it uses. Repeated layers and
near-equal graphs have equal regions, which are built once. The choice depends on the graph alone, and never
on what has been built before, so a graph's bits do not either.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from localneuron.graph import ops, printer
from localneuron.graph.ir import Graph, Node, reachable

VIEWS = frozenset({"bitcast_convert", "broadcast_in_dim", "reshape", "slice", "transpose"})
_COPIED = VIEWS | {"constant", "iota"}  # Each region that uses one has its own.
_FUSED = ops.ELEMENTWISE | {"concatenate", "pad", "reverse"}
_FEWEST_ELEMENTS = 2**16
_DEEPEST = 100

# Rough costs on one core, in seconds. They only have to tell a small model from a large one.
_SAVED_PER_ELEMENT, _SAVED_PER_MULTIPLY, _SAVED_PER_BATCHED_MULTIPLY = 0.5e-9, 0.4e-11, 2e-11
_BUILD, _BUILD_PER_OPERATOR, _BUILD_PER_MATMUL = 0.025, 0.001, 0.03
_LEAST_SAVED = 0.4  # In all. The first build has costs of its own.
_EXPECTED_EXECUTIONS = 3


class Region(NamedTuple):
    root: Node
    inputs: list[Node]
    nodes: list[Node]  # In program order, so the root is last.
    signature: Hashable

    def graph(self) -> Graph:
        new = {node: ops.parameter(node.type) for node in self.inputs}
        parameters = list(new.values())
        for node in self.nodes:
            new[node] = node.clone([new[x] for x in node.operands])
        return Graph(parameters, new[self.root].results())


def _region(root: Node, is_inside: Callable[[Node], bool]) -> Region:
    behind = reachable([root], lambda node: node is not root and not is_inside(node))
    nodes = [node for node in behind if node is root or is_inside(node)]
    # Numbered by first use, since layers differ in the order in which their inputs were made.
    names: dict[Node, int] = {}
    inputs, steps = [], list[Hashable]()
    for node in nodes:
        for x in node.operands:
            if x not in names:
                names[x] = len(names)
                inputs.append(x)
                steps.append(x.type)
        names[node] = len(names)
        bodies = tuple(map(printer.fingerprint, node.regions))
        steps.append((node.op, node.type, *node.attrs.items(), bodies, *(names[x] for x in node.operands)))
    return Region(root, inputs, nodes, tuple(steps))


def alone(node: Node) -> Region:
    """Return the region of one operator, for which the library has no kernel."""
    return _region(node, lambda x: ops.splat_value(x) is not None)


def _multiplications(node: Node) -> int:
    if node.op == "convolution":
        kernel = node.operands[1]
        taps = kernel.size // max(kernel.shape[node.attrs["dimension_numbers"].kernel[0]], 1)
        return node.size * taps // math.prod(node.attrs["lhs_dilation"])
    summed = node.attrs["dot_dimension_numbers"].contracting(0)
    return node.size * math.prod(node.operands[0].shape[d] for d in summed)


def _saved_seconds(node: Node) -> float:
    if node.op in ops.MATRIX:
        is_batched = node.op == "dot_general" and node.attrs["dot_dimension_numbers"].batch(0)
        return _multiplications(node) * (_SAVED_PER_BATCHED_MULTIPLY if is_batched else _SAVED_PER_MULTIPLY)
    if node.op == "reduce":
        return node.operands[0].size * _SAVED_PER_ELEMENT
    return node.size * _SAVED_PER_ELEMENT if node.op in _FUSED else 0.0


def _build_seconds(region: Region) -> float:
    is_matmul = region.root.op in ops.MATRIX
    return _BUILD + _BUILD_PER_OPERATOR * len(region.nodes) + _BUILD_PER_MATMUL * is_matmul


def _is_large(node: Node) -> bool:
    if node.is_tuple or node.regions:
        return False
    if node.op in ops.MATRIX:
        return _multiplications(node) >= 64 * _FEWEST_ELEMENTS
    if node.op == "reduce":
        return node.operands[0].size >= _FEWEST_ELEMENTS
    return node.op in _FUSED and node.size >= _FEWEST_ELEMENTS


def _may_join(node: Node, root: Node, depth: int) -> bool:
    if root.op in ops.MATRIX:  # Any other operator would only make more distinct matmuls to build.
        return node.op == "convert" and depth == 1
    return node.op in _FUSED and depth < _DEEPEST


def _roots(graph: Graph) -> dict[Node, Node]:
    """Map each large operator to the root of its region."""
    roots: dict[Node, Node] = {}
    # The regions that use each value, with the longest way to their roots. None stands for any other user.
    users: dict[Node, dict[Node | None, int]] = {x: {None: 0} for x in graph.outputs}
    for node in reversed(graph.nodes):
        own = users.pop(node, {})
        if node.op in VIEWS:
            passed = own
        elif _is_large(node):
            user, depth = next(iter(own.items()))
            if user is None or len(own) > 1 or not _may_join(node, user, depth):
                user, depth = node, 0
            roots[node], passed = user, {user: depth + 1}
        else:
            passed = {None: 0}
        for x in node.operands:
            if x.op != "parameter":
                known = users.setdefault(x, {})
                for user, depth in passed.items():
                    known[user] = max(depth, known.get(user, 0))
    return roots


def worth_building(graph: Graph) -> dict[Node, Region]:
    """Return, by root, the regions whose machine code saves more in a few executions than it costs."""
    total = sum(_saved_seconds(node) for node in graph.nodes if _is_large(node))
    if total * _EXPECTED_EXECUTIONS < _LEAST_SAVED:
        return {}
    roots = _roots(graph)

    def is_inside(root: Node, node: Node) -> bool:
        while node.op == "reshape":  # That of an input is free outside, and inside would set regions apart.
            node = node.operands[0]
        return node.op in _COPIED or roots.get(node) is root

    regions = [_region(node, partial(is_inside, node)) for node, root in roots.items() if node is root]
    copies = Counter(region.signature for region in regions)

    def pays(region: Region) -> bool:
        saved = sum(map(_saved_seconds, region.nodes))
        if region.root.op not in ops.MATRIX:  # Machine code makes one pass too.
            saved -= _saved_seconds(region.root)
        return saved * copies[region.signature] * _EXPECTED_EXECUTIONS > _build_seconds(region)

    return {region.root: region for region in regions if pays(region)}
