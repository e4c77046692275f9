"""Run a graph beside its fp32 twin, layer by layer. Where they part, try fixes until one works."""

import math
from dataclasses import dataclass, replace

from localneuron.errors import Source
from localneuron.observe.numerics import probes
from localneuron.observe.numerics.probes import Probe, Reading
from localneuron.observe.numerics.study import Arguments, Fix, Study, Variant

_JUMP = 4  # An error is out of line when it is this many times the largest before it.


@dataclass(frozen=True)
class Drift:
    layers: list[tuple[Source | None, float]]  # With each one's error.
    error: float  # The largest in any result. Infinite after an overflow.
    culprit: int | None = None  # A position in `layers`, if the error is over the limit.
    fix: Fix | None = None  # None is looked for after an overflow, which has a study of its own.
    has_nan: bool = False  # In a result, even in fp32.


class _Comparison:
    def __init__(self, study: Study, chosen: list[Probe], arguments: Arguments) -> None:
        self._study, self._probes, self._arguments = study, chosen, arguments
        self.expected = self._read(study.exact)

    def _read(self, variant: Variant) -> list[Reading]:
        values = [probe.value for probe in self._probes]
        return probes.readings(self._study.run(variant, values, self._arguments, probes.sample_and_peak))

    def errors_of(self, variant: Variant) -> list[float]:
        return list(map(probes.error_of, self._read(variant), self.expected))

    def largest_in_results(self, figures: list[float]) -> float:
        return max(figure for figure, probe in zip(figures, self._probes, strict=True) if probe.is_result)

    def fix(self, limit: float) -> Fix | None:
        return self._study.first_fix(lambda each: self.largest_in_results(self.errors_of(each)), limit / 2)


def measure(study: Study, arguments: Arguments, limit: float) -> Drift | None:
    """None if the graph's forward pass computes no floats."""
    if not (chosen := probes.probes_of(study)):
        return None
    comparison = _Comparison(study, chosen, arguments)
    errors = comparison.errors_of(study.device)
    layers = [(probe.value.source, error) for probe, error in zip(chosen, errors, strict=True)]
    has_nan = comparison.largest_in_results([reading.peak for reading in comparison.expected]) == math.inf
    drift = Drift(layers, comparison.largest_in_results(errors), has_nan=has_nan)
    if drift.error <= limit:
        return drift
    if drift.error == math.inf:
        return replace(drift, culprit=errors.index(math.inf))
    return replace(drift, culprit=_culprit(errors, drift.error, limit), fix=comparison.fix(limit))


def fix_for(study: Study, arguments: Arguments, limit: float) -> Fix | None:
    """For an overflow that `measure` found."""
    return _Comparison(study, probes.probes_of(study), arguments).fix(limit)


def _culprit(errors: list[float], final: float, limit: float) -> int:
    """The first layer whose error is out of line, or else the first that is over the limit."""
    before = 0.0
    for position, error in enumerate(errors):
        if error > max(_JUMP * before, limit / 2, min(final, 1) / 100):
            return position
        before = max(before, error)
    return next(position for position, error in enumerate(errors) if error > limit)
