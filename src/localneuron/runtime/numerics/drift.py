"""Run a graph beside its fp32 twin, layer by layer. Where they part, try fixes until one works."""

import math
from dataclasses import dataclass, replace

from localneuron.errors import Source
from localneuron.runtime.numerics import probes
from localneuron.runtime.numerics.probes import Reading
from localneuron.runtime.numerics.study import Arguments, Fix, Study, Variant

_JUMP = 4  # An error is out of line when it is this many times the largest before it.


@dataclass(frozen=True)
class Drift:
    layers: list[tuple[Source | None, float]]  # With each one's error.
    error: float  # The largest in any result. Infinite after an overflow.
    culprit: int | None = None  # A position in `layers`, if the error is over the limit.
    fix: Fix | None = None  # None is looked for after an overflow, which has a study of its own.
    has_nan: bool = False  # In a result, even in fp32.


def measure(study: Study, arguments: Arguments, limit: float) -> Drift | None:
    """None if the graph's forward pass computes no floats."""
    if not (chosen := probes.probes_of(study)):
        return None

    def read(variant: Variant) -> list[Reading]:
        values = [probe.value for probe in chosen]
        return probes.readings(study.run(variant, values, arguments, probes.sample_and_peak))

    def errors_of(variant: Variant) -> list[float]:
        return list(map(probes.error_of, read(variant), expected))

    def final(errors: list[float]) -> float:
        return max(error for error, probe in zip(errors, chosen, strict=True) if probe.is_result)

    expected = read(study.exact)
    errors = errors_of(study.device)
    layers = [(probe.value.source, error) for probe, error in zip(chosen, errors, strict=True)]
    has_nan = any(x.peak == math.inf and probe.is_result for x, probe in zip(expected, chosen, strict=True))
    drift = Drift(layers, final(errors), has_nan=has_nan)
    if drift.error <= limit:
        return drift
    if drift.error == math.inf:
        return replace(drift, culprit=errors.index(math.inf))
    fix = study.first_fix(lambda variant: final(errors_of(variant)), limit / 2)
    return replace(drift, culprit=_culprit(errors, drift.error, limit), fix=fix)


def _culprit(errors: list[float], final: float, limit: float) -> int:
    """The first layer whose error is out of line, or else the first that is over the limit."""
    before = 0.0
    for position, error in enumerate(errors):
        if error > max(_JUMP * before, limit / 2, min(final, 1) / 100):
            return position
        before = max(before, error)
    return next(position for position, error in enumerate(errors) if error > limit)
