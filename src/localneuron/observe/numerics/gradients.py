"""Measure how much of the gradients underflows to zero in fp16 or fp8."""

from typing import NamedTuple

import numpy as np

from localneuron.errors import Source
from localneuron.observe.numerics import nonfinite, probes
from localneuron.observe.numerics.study import Arguments, Fix, Study, Variant

NOTABLE_SHARE = 0.1
_SMALLEST_NORMAL_FP16 = 2.0**-14


class Underflow(NamedTuple):
    share: float
    elements: int  # Of the gradients that are not zero in fp32.
    source: Source | None = None  # This and the rest are known only for a notable share.
    peak: float = 0.0  # The largest true magnitude there.
    fix: Fix | None = None


def measure(study: Study, arguments: Arguments) -> Underflow | None:
    """Each gradient counts by its size and not by its magnitude, since Adam scales every one to about 1."""
    gradients = study.anatomy.gradients
    if not gradients:
        return None
    expected = [np.abs(x) for x in study.run(study.exact, gradients, arguments, probes.sample_of)]
    sizes = [node.size if 0 < x.max() < np.inf else 0 for node, x in zip(gradients, expected, strict=True)]
    if not any(sizes):
        return None

    def share_under(variant: Variant) -> float:
        actual = study.run(variant, gradients, arguments, probes.sample_of)
        rows = zip(sizes, actual, expected, strict=True)
        return float(sum(size * true[got == 0].sum() / true.sum() for size, got, true in rows if size)) / sum(
            sizes
        )

    share = share_under(study.device)
    if share < NOTABLE_SHARE:
        return Underflow(share, sum(sizes))
    return Underflow(
        share, sum(sizes), *_birth(study, arguments), study.first_fix(share_under, NOTABLE_SHARE / 10)
    )


def _birth(study: Study, arguments: Arguments) -> tuple[Source | None, float]:
    """The first value of the backward pass that is zero throughout, or else too small to keep its digits."""
    actual, expected = (
        nonfinite.peaks_of(study, variant, arguments) for variant in (study.device, study.exact)
    )
    values = [node for node in expected if node in study.anatomy.backward and expected[node] > 0]
    vanished = [node for node in values if actual[node] == 0]
    small = [node for node in values if expected[node] < _SMALLEST_NORMAL_FP16]
    node = [*vanished, *small, *values, *study.anatomy.gradients][0]
    return node.source, expected.get(node, 0.0)
