"""Nodes and graphs.

A node is one StableHLO operator and also stands for its value. Operators and attributes have StableHLO's
names. The few of our own are:

- `parameter`: an input of a graph or of a region.
- `result`: one result (`index`) of an operator that has several. That operator's `type` is a plain tuple.
- `erf` and `top_k`, which StableHLO spells as custom calls.
- `call`: a recorded operator, standing for its one region. `rewrite.inline` removes these.
- `combiner`, an attribute that replaces the region of a plain reduction or scatter.
- `captures`, the number of trailing operands that each region takes as extra trailing parameters.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import numpy as np

from localneuron.errors import Source
from localneuron.graph.attributes import Literal
from localneuron.graph.types import NUMPY_TYPES, Shape, TensorType

Ints = Sequence[int]
Scalar = bool | int | float

_serials = itertools.count()
NO_ATTRS: Mapping[str, Any] = MappingProxyType({})


def _operator(op: str, is_reversed: bool = False) -> Callable[[Node, Operand], Node]:
    return (lambda x, y: binary(op, y, x)) if is_reversed else lambda x, y: binary(op, x, y)


def _comparison(direction: str) -> Callable[[Node, Operand], Node]:
    return lambda x, y: compare(direction, x, y)


class Node:
    """One operator and its value. It is immutable once built, apart from `source`.

    `==` tests identity. Use `ops.eq` to compare values.
    """

    __slots__ = ("attrs", "op", "operands", "regions", "serial", "source", "type")

    def __init__(
        self,
        op: str,
        operands: Sequence[Node],
        type: Any,
        attrs: Mapping[str, Any] = NO_ATTRS,
        regions: tuple[Graph, ...] = (),
        source: Source | None = None,
    ) -> None:
        self.op = op
        self.operands = tuple(operands)
        self.type: TensorType = type
        self.attrs = attrs
        self.regions = regions
        self.source = source
        # Operands are always older than their users, so this gives program order.
        self.serial = next(_serials)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def is_tuple(self) -> bool:
        return type(self.type) is tuple

    @property
    def result_types(self) -> tuple[TensorType, ...]:
        types: Any = self.type
        return types if self.is_tuple else (types,)

    @property
    def producer(self) -> Node:
        """The operator that computes this value: itself, unless it is one result of several."""
        return self.operands[0] if self.op == "result" else self

    def results(self) -> list[Node]:
        if type(self.type) is not tuple:
            return [self]
        operands, source = (self,), self.source
        return [Node("result", operands, each, {"index": n}, (), source) for n, each in enumerate(self.type)]

    def clone(
        self,
        operands: Sequence[Node],
        type: Any = None,
        regions: tuple[Graph, ...] | None = None,
        **attrs: Any,
    ) -> Node:
        return Node(
            self.op,
            operands,
            self.type if type is None else type,
            {**self.attrs, **attrs} if attrs else self.attrs,
            self.regions if regions is None else regions,
            self.source,
        )

    def __repr__(self) -> str:
        return f"<{self.op} : {', '.join(map(str, self.result_types))}>"

    def __bool__(self) -> bool:
        raise TypeError("A node has no truth value: use ops.select, or test `is None`")

    __add__ = _operator("add")
    __radd__ = _operator("add", is_reversed=True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", is_reversed=True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", is_reversed=True)
    __truediv__ = _operator("divide")  # On integers this truncates, as StableHLO's does.
    __rtruediv__ = _operator("divide", is_reversed=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lt__, __le__ = _comparison("LT"), _comparison("LE")
    __gt__, __ge__ = _comparison("GT"), _comparison("GE")

    def __neg__(self) -> Node:
        return unary("negate", self)

    def __invert__(self) -> Node:
        return unary("not", self)


Operand = Node | Scalar


def reachable(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """List `outputs` and every node that they need, in program order. The search ends at a `stop` node."""
    seen = set(outputs)
    pending = list(seen)
    for node in pending:  # It grows meanwhile.
        for operand in () if stop and stop(node) else node.operands:
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    pending.sort(key=attrgetter("serial"))
    return pending


class Graph:
    """A function from parameters to outputs. It contains only the nodes that the outputs need."""

    def __init__(self, inputs: Iterable[Node], outputs: Iterable[Node]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)

    @cached_property
    def nodes(self) -> list[Node]:
        """The operators, without the parameters, in program order."""
        return [node for node in reachable(self.outputs) if node.op != "parameter"]

    @cached_property
    def output_set(self) -> frozenset[Node]:
        return frozenset(self.outputs)

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    def dependents(self, roots: Iterable[Node]) -> set[Node]:
        """`roots`, and every node that is computed from one of them."""
        found = set(roots)
        for node in self.nodes:
            if not found.isdisjoint(node.operands):
                found.add(node)
        return found

    def walk(self) -> Iterable[Node]:
        """Yield the operators, including those inside regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


# The builders behind the operators of `Node`. `ops` offers them together with all the others.


def literal(array: np.ndarray) -> Node:
    value = Literal.of(array)
    return Node("constant", (), value.type, {"value": value})


def full(shape: Ints, value: Scalar, dtype: str) -> Node:
    """A tensor of one value. A value outside the type's range overflows as a C cast would."""
    with np.errstate(all="ignore"):
        return broadcast_in_dim(literal(np.array(value).astype(NUMPY_TYPES[dtype])), shape, ())


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Broadcast shapes as NumPy does, but without its limit of 32 dimensions."""
    sizes = [set(each) - {1} for each in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(each) > 1 for each in sizes):
        raise ValueError(f"shape mismatch: {[list(shape) for shape in shapes]} cannot be broadcast together")
    return tuple(int(max(each, default=1)) for each in reversed(sizes))


def aligned_operands(*operands: Operand, shape: Shape = ()) -> list[Node]:
    """Broadcast the operands to one shape, and turn Python scalars into constants."""
    nodes = [x for x in operands if isinstance(x, Node)]
    dtype = nodes[0].dtype
    if any(node.dtype != dtype for node in nodes):
        raise TypeError(f"Operands differ in element type: {nodes}")
    shape = broadcast_shapes(shape, *(node.shape for node in nodes))
    return [broadcast_to(x, shape) if isinstance(x, Node) else full(shape, x, dtype) for x in operands]


def unary(op: str, x: Node) -> Node:
    return Node(op, (x,), TensorType(x.shape, "i1") if op == "is_finite" else x.type)


ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def binary(op: str, x: Operand, y: Operand) -> Node:
    operands = aligned_operands(x, y)
    if operands[0].dtype == "i1":
        op = ON_BOOLEANS.get(op, op)
    return Node(op, operands, operands[0].type)


def compare(direction: str, x: Operand, y: Operand) -> Node:
    operands = aligned_operands(x, y)
    return Node("compare", operands, TensorType(operands[0].shape, "i1"), {"comparison_direction": direction})


def reshape(x: Node, shape: Ints) -> Node:
    """Reshape `x`. One dimension may be -1."""
    shape = tuple(shape)
    if -1 in shape:
        rest = -math.prod(shape)
        shape = tuple((x.size // rest if rest else 0) if size == -1 else size for size in shape)
    if math.prod(shape) != x.size:
        raise ValueError(f"Cannot reshape {x.type} to {shape}")
    if x.op == "reshape":
        x = x.operands[0]
    return x if x.shape == shape else Node("reshape", (x,), TensorType(shape, x.dtype))


def broadcast_in_dim(x: Node, shape: Ints, dims: Iterable[int]) -> Node:
    """Broadcast to `shape`, with dimension i of `x` becoming `dims[i]`."""
    shape, dims = tuple(shape), tuple(dims)
    if x.op == "broadcast_in_dim":
        dims = tuple(dims[d] for d in x.attrs["broadcast_dimensions"])
        x = x.operands[0]
    if x.size == math.prod(shape) and list(dims) == sorted(dims):
        return reshape(x, shape)
    return Node("broadcast_in_dim", (x,), TensorType(shape, x.dtype), {"broadcast_dimensions": dims})


def broadcast_to(x: Node, shape: Ints) -> Node:
    shape = tuple(shape)
    return x if x.shape == shape else broadcast_in_dim(x, shape, range(len(shape) - x.rank, len(shape)))
