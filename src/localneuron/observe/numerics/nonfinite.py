"""Find the NaNs and infinities in an execution's outputs, their origin, and whether fp32 has them too."""

import math
from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from localneuron.graph import ops
from localneuron.graph.ir import Node, reachable
from localneuron.graph.types import ELEMENT_TYPES, is_float
from localneuron.observe.numerics.drift import MASK_VALUE, is_mask
from localneuron.observe.numerics.step_structure import holds_floats
from localneuron.observe.numerics.study import Arguments, Fix, Study, Variant

_MOST_PROBES = 2048
_ELEMENTS_IN_CACHE = 2**17
_LARGEST_ERROR_OF_A_FIX = 0.05

Peaks = dict[Node, float]  # The largest magnitude in each value, or NaN.


class NonFinite(IntEnum):
    """The worst element of a tensor."""

    FINITE = 0
    MINUS_INFINITY = 1
    INFINITY = 2
    NAN = 3


class Origin(NamedTuple):
    # "rounding" if fp32 is finite there, "program" if it is not, and "input" if the graph only passes it on.
    cause: Literal["rounding", "program", "input"]
    node: Node
    peak: float = 0.0  # The largest true magnitude at a rounding's origin.
    position: int | None = None  # Of the input that brought it.


def worst_in(array: np.ndarray) -> NonFinite:
    """Classify a tensor's worst element. As integers, infinities sort between numbers and NaNs."""
    if not array.size or not is_float(ELEMENT_TYPES[array.dtype]):
        return NonFinite.FINITE
    array = array.astype(np.float32) if array.itemsize == 1 else array
    signed, unsigned = f"i{array.itemsize}", f"u{array.itemsize}"
    flat, high, low = array.reshape(-1), 0, 0
    for start in range(0, flat.size, _ELEMENTS_IN_CACHE):  # The second pass then reads no memory.
        part = flat[start : start + _ELEMENTS_IN_CACHE]
        high, low = max(high, int(part.view(signed).max())), max(low, int(part.view(unsigned).max()))
    plus, minus = np.array([math.inf, -math.inf], array.dtype).view(unsigned).tolist()
    if high > plus or low > minus:
        return NonFinite.NAN
    return (
        NonFinite.INFINITY if high == plus else NonFinite.MINUS_INFINITY if low == minus else NonFinite.FINITE
    )


def _overflows(actual: np.ndarray, expected: np.ndarray) -> bool:
    where = ~np.isfinite(actual) & np.isfinite(expected)
    return not is_mask(actual[where].astype(np.float32), expected[where].astype(np.float32)).all()


def overflowed(
    study: Study, arguments: Arguments, outputs: Sequence[np.ndarray], suspects: Collection[int]
) -> list[int]:
    """List the outputs among `suspects` that have an element which is finite only in fp32."""
    if study.exact == study.device and not study.exchanged:
        return []
    expected = study.run(study.exact, study.graph.outputs, arguments)
    return [index for index in suspects if _overflows(outputs[index], expected[index])]


def changes_integers(study: Study, arguments: Arguments, outputs: Sequence[np.ndarray]) -> bool:
    """Return whether integer outputs, such as tokens, differ from fp32's. They cannot show a NaN."""
    indices = [index for index, x in enumerate(outputs) if not is_float(ELEMENT_TYPES[x.dtype])]
    if study.structure.backward or not indices:
        return False
    expected = study.run(study.exact, study.graph.outputs, arguments)
    return not all(np.array_equal(outputs[index], expected[index]) for index in indices)


def fix_for(study: Study, arguments: Arguments, indices: Sequence[int]) -> Fix | None:
    """Look for a fix that keeps the outputs at `indices` from overflowing."""

    def joined(variant: Variant) -> np.ndarray:
        outputs = study.run(variant, study.graph.outputs, arguments)
        return np.concatenate([outputs[index].astype(np.float32).ravel() for index in indices])

    def error_of(variant: Variant) -> float:
        if _overflows(actual := joined(variant), expected):
            return math.inf
        counts = np.isfinite(actual) & (np.abs(expected) < MASK_VALUE)
        wanted = expected[counts].astype(np.float64)
        return float(np.linalg.norm(actual[counts] - wanted) / (np.linalg.norm(wanted) or 1))

    expected = joined(study.exact)
    return study.first_fix(error_of, _LARGEST_ERROR_OF_A_FIX)


def _peak(x: Node) -> list[Node]:
    """Reduce a value to its largest magnitude, as float bits, among which a NaN is the largest."""
    return [ops.reduce("maximum", ops.bitcast(ops.convert(x, "f32"), "i32") & (2**31 - 1), range(x.rank))]


def peaks_of(study: Study, variant: Variant, arguments: Arguments) -> Peaks:
    """Measure the largest magnitude of each input and of each framework operator's result, in order."""
    graph = study.graph

    def is_result(node: Node) -> bool:
        is_last = node in graph.output_set or any(user.source != node.source for user in graph.users[node])
        return is_last and node.op not in ("broadcast_in_dim", "constant", "reshape", "transpose")

    results = [node for node in graph.nodes if holds_floats(node) and is_result(node)]
    values = [*filter(holds_floats, graph.inputs[: study.parameters])]
    values += results[:: math.ceil(len(results) / _MOST_PROBES) or 1]
    bits = np.array(study.run(variant, values, arguments, _peak), np.int32)
    return dict(zip(values, bits.view(np.float32).tolist(), strict=True))


def _nonfinite_path(study: Study, indices: Sequence[int], peaks: Peaks) -> list[Node]:
    """List, in order, the nodes through which a NaN or an infinity may have reached these outputs."""

    def is_clean(node: Node) -> bool:
        is_other = not node.is_tuple and not is_float(node.dtype)
        return math.isfinite(peaks[node]) if node in peaks else is_other and node.op != "bitcast_convert"

    behind = reachable((study.graph.outputs[index] for index in indices), is_clean)
    return [node for node in behind if not is_clean(node)]


def _first(nodes: Sequence[Node], condition: Callable[[Node], bool]) -> Node | None:
    return next(filter(condition, nodes), None)


def rounding_origin(study: Study, arguments: Arguments, indices: Sequence[int]) -> Origin:
    """Find where rounding first makes the outputs at `indices` overflow."""
    actual, expected = (peaks_of(study, variant, arguments) for variant in (study.device, study.exact))

    def is_worse(node: Node) -> bool:
        return math.isfinite(expected[node]) or (math.isnan(actual[node]) and math.isinf(expected[node]))

    worse = [node for node in _nonfinite_path(study, indices, actual) if node in actual and is_worse(node)]
    # A mask that rounds to infinity is to blame only if nothing else is.
    node = _first(worse, lambda x: expected[x] < MASK_VALUE and math.isinf(actual[x]))
    node = _first(worse, lambda x: True) if node is None else node
    if node is not None:
        return Origin("rounding", node, expected[node])
    # It does not come again, so it is another rank's, or the chance of stochastic rounding.
    return Origin("input" if study.exchanged else "rounding", study.graph.outputs[indices[0]])


def program_origin(
    study: Study, arguments: Arguments, indices: Sequence[int], blames_infinite_inputs: bool
) -> Origin | None:
    """Find the origin of values that are not finite in fp32 either, or None if they are deliberate."""
    peaks = peaks_of(study, study.exact, arguments)
    trail, positions = (
        _nonfinite_path(study, indices, peaks),
        {x: i for i, x in enumerate(study.graph.inputs)},
    )
    variable = study.structure.computed_from(study.graph.inputs)
    masked: set[Node] = set()  # Their infinities were put there on purpose.
    for node in trail:
        is_nan = math.isnan(peaks.get(node, 0))
        if node in positions and node in peaks:
            if is_nan or blames_infinite_inputs:
                user = _first(trail, lambda x, given=node: given in x.operands)  # type: ignore[misc]
                return Origin("input", node if user is None else user, position=positions[node])
            masked.add(node)
        elif node.op == "constant":
            masked.update([node] * (worst_in(node.attrs["value"].array) != NonFinite.FINITE))
        # A reduction's start value is no element of its result.
        elif not is_nan and not masked.isdisjoint(node.operands[: 1 if "reduce" in node.op else None]):
            masked.add(node)
        elif node in peaks and node in variable:
            return Origin("program", node)
    return None
