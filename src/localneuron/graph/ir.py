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
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from localneuron.errors import Source
from localneuron.graph.types import Shape, TensorType

Scalar = bool | int | float

_serials = itertools.count()
_NO_ATTRS: Mapping[str, Any] = MappingProxyType({})


class Node:
    """Immutable once built, apart from `source`. `==` is identity: compare values with `ops.eq`."""

    __slots__ = ("attrs", "op", "operands", "regions", "serial", "source", "type")

    def __init__(
        self,
        op: str,
        operands: Sequence[Node],
        type: Any,
        attrs: Mapping[str, Any] = _NO_ATTRS,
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
        if not self.is_tuple:
            return [self]
        return [
            Node("result", (self,), result, {"index": index}, source=self.source)
            for index, result in enumerate(self.result_types)
        ]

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

    def __add__(self, other: Operand) -> Node:
        return ops.binary("add", self, other)

    def __radd__(self, other: Scalar) -> Node:
        return ops.binary("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return ops.binary("subtract", self, other)

    def __rsub__(self, other: Scalar) -> Node:
        return ops.binary("subtract", other, self)

    def __mul__(self, other: Operand) -> Node:
        return ops.binary("multiply", self, other)

    def __rmul__(self, other: Scalar) -> Node:
        return ops.binary("multiply", other, self)

    def __truediv__(self, other: Operand) -> Node:
        """On integers this truncates, as StableHLO's `divide` does."""
        return ops.binary("divide", self, other)

    def __rtruediv__(self, other: Scalar) -> Node:
        return ops.binary("divide", other, self)

    def __and__(self, other: Operand) -> Node:
        return ops.binary("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return ops.binary("or", self, other)

    def __xor__(self, other: Operand) -> Node:
        return ops.binary("xor", self, other)

    def __neg__(self) -> Node:
        return ops.unary("negate", self)

    def __invert__(self) -> Node:
        return ops.unary("not", self)

    def __lt__(self, other: Operand) -> Node:
        return ops.compare("LT", self, other)

    def __le__(self, other: Operand) -> Node:
        return ops.compare("LE", self, other)

    def __gt__(self, other: Operand) -> Node:
        return ops.compare("GT", self, other)

    def __ge__(self, other: Operand) -> Node:
        return ops.compare("GE", self, other)


Operand = Node | Scalar


def reachable(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that `outputs` need, themselves included, in program order. None behind a `stop` counts."""
    seen = set(outputs)
    pending = list(seen)
    while pending:
        node = pending.pop()
        for operand in () if stop and stop(node) else node.operands:
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return sorted(seen, key=attrgetter("serial"))


class Graph:
    """A function from parameters to outputs. Whatever the outputs do not need is not part of it."""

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

    def walk(self) -> Iterable[Node]:
        """The operators, and those inside their regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


from localneuron.graph import ops  # noqa: E402
