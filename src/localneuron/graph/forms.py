"""Group a graph's operators by form: the operator's name, its types and its attributes.

Layers repeat, so a graph has few forms. What depends on the form alone is worked out once for each.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from localneuron.graph.ir import Graph, Node


class Forms(NamedTuple):
    numbers: list[int]  # For each of the graph's nodes, a position in `examples`.
    examples: list[Node]  # The first node of each form. One with regions has a form of its own.


_known = weakref.WeakKeyDictionary[Graph, Forms]()


def of(graph: Graph) -> Forms:
    if (forms := _known.get(graph)) is None:
        forms = _known[graph] = _grouped(graph)
    return forms


def _grouped(graph: Graph) -> Forms:
    known: dict[Hashable, int] = {}
    numbers, examples = [], list[Node]()
    for node in graph.nodes:
        key: Hashable
        match operands := node.operands:  # This is a compile's most frequent loop.
            case _ if node.regions:
                key = node
            case (x, y):
                key = node.op, node.type, x.type, y.type, *node.attrs.items()
            case (x,):
                key = node.op, node.type, x.type, *node.attrs.items()
            case _:
                key = node.op, node.type, *[x.type for x in operands], *node.attrs.items()
        numbers.append(number := known.setdefault(key, len(examples)))
        if number == len(examples):
            examples.append(node)
    return Forms(numbers, examples)


def matching(graph: Graph, test: Callable[[Node], object]) -> Iterator[Node]:
    """Yield the operators of `graph.walk()` that pass `test`.

    The test may depend only on a node's form, and on the framework's operator that its source names.
    """
    answers: dict[Hashable, object] = {}
    for node, number in zip(graph.nodes, of(graph).numbers, strict=True):
        key = number, node.source and node.source.operator
        if (answer := answers.get(key)) is None:
            answer = answers[key] = bool(test(node))
        if answer:
            yield node
        for region in node.regions:
            yield from matching(region, test)


def has(graph: Graph, test: Callable[[Node], object]) -> bool:
    return next(matching(graph, test), None) is not None
