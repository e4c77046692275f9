"""Turn a graph into one that gives a sample of each layer's result, under any choice of number formats."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from localneuron.errors import BACKWARD, Source
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import is_float

_MOST_PROBES = 256
_MOST_SAMPLED = 4096  # Elements of one layer.
_FEWEST_ELEMENTS = 3  # The relative error of one or two numbers is large whenever they lie near zero.
_MASK_VALUE = 1e30  # Larger magnitudes stand for infinity.
_KEEP_THEIR_TYPES = frozenset({"bitcast_convert", "constant", "rng_bit_generator"})


class Probe(NamedTuple):
    source: Source | None
    is_result: bool


class Reading(NamedTuple):
    sample: np.ndarray
    is_finite: bool  # These two are of the whole tensor.
    peak: float

    @property
    def is_ordinary(self) -> bool:
        return self.is_finite and self.peak < _MASK_VALUE


def _forward_values(graph: Graph) -> list[Node]:
    """Gradients are often zero but for rounding, and a collective cannot run again on one rank alone."""

    def is_forward(node: Node) -> bool:
        return node.op not in ops.COLLECTIVES and not (node.source and node.source.module == BACKWARD)

    variable = set(graph.inputs)
    for node in itertools.takewhile(is_forward, graph.nodes):
        if not variable.isdisjoint(node.operands):
            variable.add(node)
    return [n for n in graph.nodes if n in variable and not n.is_tuple and is_float(n.dtype) and n.size]


def _summary(x: Node) -> list[Node]:
    flat = ops.reshape(ops.convert(x, "f32"), (-1,))
    stride = math.ceil(x.size / _MOST_SAMPLED)
    while math.gcd(stride, x.size) > 1:  # Or the sample would keep to a few columns.
        stride += 1
    peak = ops.reduce("maximum", ops.select(ops.unary("is_finite", flat), ops.absolute(flat), math.inf), [0])
    return [ops.slice_dim(flat, 0, 0, x.size, stride), peak]


def probed(graph: Graph) -> tuple[Graph, list[Probe]]:
    """A graph whose outputs are the last value of each line of each module, in order."""
    values = _forward_values(graph)
    computed = [node for node in values if node.op not in ops.MOVEMENT or node.op == "gather"]
    runs = (list(run) for _, run in itertools.groupby(computed, lambda n: n.source and n.source[:3]))
    ends = [next((node for node in reversed(run) if node.size >= _FEWEST_ELEMENTS), run[-1]) for run in runs]
    results = {*[node for node in ends if node.size >= _FEWEST_ELEMENTS][-1:], *ends[-1:]}
    results.update(list(filter(set(graph.outputs).__contains__, values))[-_MOST_PROBES // 8 :])
    chosen = sorted({*ends[:: math.ceil(len(ends) / _MOST_PROBES) or 1], *results}, key=lambda n: n.serial)
    return Graph(graph.inputs, chosen), [Probe(node.source, node in results) for node in chosen]


def summarised(graph: Graph) -> Graph:
    """Its outputs become a sample and a peak for each."""
    return Graph(graph.inputs, [part for output in graph.outputs for part in _summary(output)])


def readings(outputs: list[np.ndarray]) -> list[Reading]:
    pairs = zip(outputs[::2], outputs[1::2], strict=True)
    return [Reading(sample, math.isfinite(peak), float(peak)) for sample, peak in pairs]


def error_of(actual: Reading, expected: Reading) -> float:
    """The relative L2 error. It is infinite where rounding has made an infinity or a NaN."""
    if expected.is_ordinary and not actual.is_finite:
        return math.inf
    counts = np.abs(expected.sample) < _MASK_VALUE
    wanted, got = expected.sample[counts].astype(np.float64), actual.sample[counts].astype(np.float64)
    if not np.isfinite(got).all():
        return math.inf
    scale = np.linalg.norm(wanted)
    return float(np.linalg.norm(got - wanted) / scale) if scale and len(wanted) >= _FEWEST_ELEMENTS else 0.0


def retyped(graph: Graph, dtypes: Mapping[str, str]) -> Graph:
    """The same computation with other element types. Its parameters keep theirs."""

    def mapped(x: Node) -> Node:
        return ops.convert(x, dtypes.get(x.dtype, x.dtype))

    def build(node: Node, operands: list[Node]) -> Node | list[Node]:
        if node.op == "convert":
            return ops.convert(operands[0], dtypes.get(node.dtype, node.dtype))
        if node.is_tuple or node.regions or node.op in _KEEP_THEIR_TYPES:
            before = [ops.convert(new, old.dtype) for new, old in zip(operands, node.operands, strict=True)]
            return list(map(mapped, node.clone(before).results()))
        return node.clone(operands, node.type._replace(dtype=dtypes.get(node.dtype, node.dtype)))

    return Graph(graph.inputs, rebuild(graph, list(map(mapped, graph.inputs)), build))
