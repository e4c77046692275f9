"""Measure drift: compare a graph with its fp32 reference layer by layer, and try fixes where they differ."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from localneuron.errors import Source
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.observe.numerics.step_structure import holds_floats, is_backward
from localneuron.observe.numerics.study import Arguments, Fix, Study, Variant

_MOST_PROBES = 256
_MOST_SAMPLED = 4096  # Elements of one layer.
_FEWEST_ELEMENTS = 3  # The relative error of one or two numbers is large whenever they lie near zero.
MASK_VALUE = 1e30  # Larger magnitudes stand for infinity.
# What programs write for minus infinity: anything below the first, or about one of the others.
_LOW_MASK, _USUAL_MASKS = -0.99e8, (-65504, -2 * 65504, -1e5, -1e6, -1e7)
_JUMP = 4  # An error is out of line when it is this many times the largest before it.


class Probe(NamedTuple):
    value: Node
    is_result: bool


class Reading(NamedTuple):
    sample: np.ndarray
    peak: float  # Of the whole tensor. It is infinite if that holds a NaN or plus infinity.

    @property
    def is_ordinary(self) -> bool:
        return self.peak < MASK_VALUE


def is_mask(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Mark the elements whose infinity stands for a large mask value in fp32, and so does no harm."""
    is_low = (expected < _LOW_MASK) | np.any([np.isclose(expected, x, rtol=0.005) for x in _USUAL_MASKS], 0)
    return ((actual == -math.inf) & is_low) | ((actual == math.inf) & (expected >= MASK_VALUE))


def _forward_values(study: Study) -> list[Node]:
    """List the forward values before any collective. Gradients are often zero but for rounding."""
    graph, exchanged = study.graph, set(study.exchanged)
    first_exchange = min((node.serial for node in exchanged), default=math.inf)

    def is_forward(node: Node) -> bool:
        return node.serial < first_exchange and not is_backward(node.source)

    variable = set(graph.inputs)
    for node in itertools.takewhile(is_forward, graph.nodes):
        if not variable.isdisjoint(node.operands):
            variable.add(node)
    return [node for node in graph.nodes if node in variable and holds_floats(node)]


def probes_of(study: Study, activations: Collection[int] = ()) -> list[Probe]:
    """Choose the values to compare: the last of each line of each module, in order."""
    values = _forward_values(study)
    computed = [node for node in values if node.op not in ops.MOVEMENT or node.op == "gather"]
    runs = (list(run) for _, run in itertools.groupby(computed, lambda n: n.source and n.source[:3]))
    ends = [next((node for node in reversed(run) if node.size >= _FEWEST_ELEMENTS), run[-1]) for run in runs]
    results = {*[node for node in ends if node.size >= _FEWEST_ELEMENTS][-1:], *ends[-1:]}
    outputs = {x for index, x in enumerate(study.graph.outputs) if index not in activations}
    results.update(list(filter(outputs.__contains__, values))[-_MOST_PROBES // 8 :])
    chosen = sorted({*ends[:: math.ceil(len(ends) / _MOST_PROBES) or 1], *results}, key=lambda n: n.serial)
    return [Probe(node, node in results) for node in chosen]


def sample_of(x: Node) -> list[Node]:
    stride = math.ceil(x.size / _MOST_SAMPLED)
    while math.gcd(stride, x.size) > 1:  # Or the sample would keep to a few columns.
        stride += 1
    return [ops.slice_dim(ops.reshape(ops.convert(x, "f32"), (-1,)), 0, 0, x.size, stride)]


def sample_and_peak(x: Node) -> list[Node]:
    flat = ops.reshape(ops.convert(x, "f32"), (-1,))
    sizes = ops.select(ops.unary("is_finite", flat), ops.absolute(flat), math.inf)
    return [*sample_of(x), ops.reduce("maximum", ops.select(ops.eq(flat, -math.inf), 0, sizes), [0])]


def readings(outputs: list[np.ndarray]) -> list[Reading]:
    return [Reading(sample, float(peak)) for sample, peak in zip(outputs[::2], outputs[1::2], strict=True)]


def error_of(actual: Reading, expected: Reading) -> float:
    """Return the relative L2 error, which is infinite where rounding has made an infinity or a NaN."""
    if expected.is_ordinary and actual.peak == math.inf:
        return math.inf
    counts = (np.abs(expected.sample) < MASK_VALUE) & ~is_mask(actual.sample, expected.sample)
    wanted, got = expected.sample[counts].astype(np.float64), actual.sample[counts].astype(np.float64)
    if not np.isfinite(got).all():
        return math.inf
    scale = np.linalg.norm(wanted)
    return float(np.linalg.norm(got - wanted) / scale) if scale and len(wanted) >= _FEWEST_ELEMENTS else 0.0


@dataclass(frozen=True)
class Drift:
    layers: list[tuple[Source | None, float]]  # With each one's error.
    error: float  # The largest in any result. Infinite after an overflow.
    culprit: int | None = None  # A position in `layers`, if the error is over the limit.
    fix: Fix | None = None  # None is looked for after an overflow, which has a study of its own.
    has_nan: bool = False  # In a result, even in fp32.
    gradient_error: float | None = None  # Of all gradients as one vector, if compared and finite.


class _Comparison:
    def __init__(
        self, study: Study, chosen: list[Probe], arguments: Arguments, gradients: Sequence[Node] = ()
    ) -> None:
        self._study, self._probes, self._arguments, self._gradients = study, chosen, arguments, gradients
        found = self._read(study.exact, gradients)
        self.expected, self._expected_gradients = found[: len(chosen)], found[len(chosen) :]

    def _read(self, variant: Variant, gradients: Sequence[Node] = ()) -> list[Reading]:
        values = [*(probe.value for probe in self._probes), *gradients]
        return readings(self._study.run(variant, values, self._arguments, sample_and_peak))

    def errors_of(self, variant: Variant) -> list[float]:
        return list(map(error_of, self._read(variant), self.expected))

    def device_errors(self) -> tuple[list[float], float | None]:
        """Return the error of each probe on the device, and that of the gradients."""
        found = [*self.expected, *self._expected_gradients]
        if self._study.device != self._study.exact:
            found = self._read(self._study.device, self._gradients)
        errors, squares = list(map(error_of, found, self.expected)), np.zeros(2)
        gradients = zip(self._gradients, found[len(errors) :], self._expected_gradients, strict=True)
        with np.errstate(all="ignore"):
            for node, got, true in gradients:
                wanted = true.sample.astype(np.float64)
                squares += node.size * np.square([got.sample - wanted, wanted]).mean(1)
            error = math.sqrt(squares[0] / squares[1])
        return errors, error if math.isfinite(error) else None

    def largest_in_results(self, figures: list[float]) -> float:
        return max(figure for figure, probe in zip(figures, self._probes, strict=True) if probe.is_result)

    def fix(self, limit: float) -> Fix | None:
        return self._study.first_fix(lambda each: self.largest_in_results(self.errors_of(each)), limit / 2)


def _own_gradients(study: Study) -> list[Node]:
    """List the gradients, unless they rest on a collective, which one rank cannot repeat in fp32."""
    return study.structure.gradients if study.structure.up_to_backward.isdisjoint(study.exchanged) else []


def measure(
    study: Study,
    arguments: Arguments,
    limit: float,
    activations: Collection[int] = (),
    with_gradients: bool = False,
) -> Drift | None:
    """Measure a graph's drift from fp32. Return None if its forward pass computes no floats.

    The outputs at `activations` are saved for a backward pass, and do not count as results.
    """
    if not (chosen := probes_of(study, activations)):
        return None
    comparison = _Comparison(study, chosen, arguments, _own_gradients(study) if with_gradients else ())
    errors, gradient_error = comparison.device_errors()
    layers = [(probe.value.source, error) for probe, error in zip(chosen, errors, strict=True)]
    has_nan = comparison.largest_in_results([reading.peak for reading in comparison.expected]) == math.inf
    drift = Drift(
        layers, comparison.largest_in_results(errors), has_nan=has_nan, gradient_error=gradient_error
    )
    if drift.error <= limit:
        return drift
    if drift.error == math.inf:
        return replace(drift, culprit=errors.index(math.inf))
    return replace(drift, culprit=_culprit(errors, drift.error, limit), fix=comparison.fix(limit))


def fix_for(study: Study, arguments: Arguments, limit: float) -> Fix | None:
    """Look for a fix for an overflow that `measure` found."""
    return _Comparison(study, probes_of(study), arguments).fix(limit)


def _culprit(errors: list[float], final: float, limit: float) -> int:
    """Find the first layer whose error jumps, or else the first that is over the limit."""
    before = 0.0
    for position, error in enumerate(errors):
        if error > max(_JUMP * before, limit / 2, min(final, 1) / 100):
            return position
        before = max(before, error)
    return next(position for position, error in enumerate(errors) if error > limit)
