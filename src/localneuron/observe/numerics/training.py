"""Measure gradient underflow and the share of weight updates that rounding loses, and try the fixes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from localneuron.device.executions import Tag
from localneuron.errors import Source
from localneuron.graph.types import ELEMENT_TYPES, NUMPY_TYPES, is_narrow_float
from localneuron.observe.numerics import drift, nonfinite
from localneuron.observe.numerics.step_structure import Update
from localneuron.observe.numerics.study import Arguments, Fix, Study, Variant
from localneuron.targets.formats import CAST_FORMATS

_SMALLEST_NORMAL_FP16 = 2.0**-14
NOTABLE_SHARE = 0.1
# Stochastic rounding keeps an update only on average, so a small step is run until enough weights have moved.
_ENOUGH_MOVES, _MOST_TRIALS, _MOST_ELEMENTS_IN_TRIALS = 400, 4096, 2 * 10**8


class Underflow(NamedTuple):
    share: float
    elements: int  # Of the gradients that are not zero in fp32.
    source: Source | None = None  # This and the rest are known only for a notable share.
    peak: float = 0.0  # The largest true magnitude there.
    fix: Fix | None = None


def measure_underflow(study: Study, arguments: Arguments) -> Underflow | None:
    """Measure the share of gradients that underflows. Each counts by its size, as Adam normalises it."""
    gradients = study.structure.gradients
    if not gradients:
        return None
    expected = [np.abs(x) for x in study.run(study.exact, gradients, arguments, drift.sample_of)]
    sizes = [node.size if 0 < x.max() < np.inf else 0 for node, x in zip(gradients, expected, strict=True)]
    if not any(sizes):
        return None

    def share_under(variant: Variant) -> float:
        actual = study.run(variant, gradients, arguments, drift.sample_of)
        rows = zip(sizes, actual, expected, strict=True)
        return float(sum(size * true[got == 0].sum() / true.sum() for size, got, true in rows if size)) / sum(
            sizes
        )

    share = share_under(study.device)
    if share < NOTABLE_SHARE:
        return Underflow(share, sum(sizes))
    return Underflow(
        share,
        sum(sizes),
        *_underflow_origin(study, arguments),
        study.first_fix(share_under, NOTABLE_SHARE / 10),
    )


def _underflow_origin(study: Study, arguments: Arguments) -> tuple[Source | None, float]:
    """Find the first value of the backward pass that is all zero, or else is subnormal."""
    actual, expected = (
        nonfinite.peaks_of(study, variant, arguments) for variant in (study.device, study.exact)
    )
    values = [node for node in expected if node in study.structure.backward and expected[node] > 0]
    vanished = [node for node in values if actual[node] == 0]
    small = [node for node in values if expected[node] < _SMALLEST_NORMAL_FP16]
    node = [*vanished, *small, *values, *study.structure.gradients][0]
    return node.source, expected.get(node, 0.0)


class Weight(NamedTuple):
    update: Update
    tag: Tag
    old: np.ndarray
    new: np.ndarray

    @property
    def has_moved(self) -> bool:
        bits = f"u{self.new.itemsize}"
        return not np.array_equal(self.old.astype(self.new.dtype, copy=False).view(bits), self.new.view(bits))


@dataclass
class UpdateLoss:
    """How much of one step's weight update rounding loses. Sizes are sums of magnitudes."""

    wanted: float = 0.0  # The size of the update that the optimizer computes.
    lost: float = 0.0  # That of its part for the elements that stay where they were.
    elements: int = 0
    moved: int = 0
    moved_in_fp32: int = 0
    worst: str = ""  # The weight that loses the most.
    dtype: str = ""  # The type that it is rounded to.
    is_at_peak: bool = False  # The step was one of a warm-up, and its update was scaled to the peak rate.


def _rounded_to(variant: Variant, new: np.ndarray) -> str:
    options, dtype = variant.options, ELEMENT_TYPES[new.dtype]
    is_cast = options.auto_cast == "all" and dtype == "f32"
    return CAST_FORMATS[options.auto_cast_type].storage if is_cast else dtype


def can_lose(study: Study, weights: Sequence[Weight]) -> bool:
    return any(is_narrow_float(_rounded_to(study.device, weight.new)) for weight in weights)


def _new_values(study: Study, variant: Variant, arguments: Arguments, seed: int = 0) -> dict[int, np.ndarray]:
    indices = [update.new for update in study.structure.sums]
    values = study.run(variant, [study.graph.outputs[index] for index in indices], arguments, seed=seed)
    return dict(zip(indices, values, strict=True))


def _in_fp32(study: Study) -> Variant:
    """Return the variant with an fp32 optimizer. Under `--auto-cast=all`, everything is fp32."""
    if study.device.options.auto_cast == "all":
        return study.exact
    return Variant(study.device.options, study.exact.dtypes, is_update_only=True)


def _change(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.nan_to_num(new.astype(np.float32) - old.astype(np.float32), posinf=0, neginf=0)


@np.errstate(all="ignore")
def measure_updates(study: Study, arguments: Arguments, weights: Sequence[Weight]) -> UpdateLoss:
    exact, loss, most = _new_values(study, _in_fp32(study), arguments), UpdateLoss(), -1.0
    for weight in weights:
        dtype, rate = _rounded_to(study.device, weight.new), weight.tag.rate
        change, new = _change(exact[weight.update.new], weight.old), weight.new
        if rate and rate.peak > rate.value:
            change, loss.is_at_peak = change * (rate.peak / rate.value), True
            new = weight.old.astype(np.float32) + change
        stays = new.astype(NUMPY_TYPES[dtype]) == weight.old.astype(NUMPY_TYPES[dtype])
        size = np.abs(change)
        lost = (
            0.0
            if study.structure.is_compensated(weight.update)
            else float((size * stays).sum(dtype=np.float64))
        )
        loss.wanted += float(size.sum(dtype=np.float64))
        loss.lost += lost
        loss.elements += change.size
        loss.moved += change.size - int(np.count_nonzero(stays))
        loss.moved_in_fp32 += int(np.count_nonzero(change))
        if lost > most:
            most, loss.worst, loss.dtype = lost, weight.tag.name, dtype
    return loss


@np.errstate(all="ignore")
def kept_by_stochastic_rounding(
    study: Study, arguments: Arguments, weights: Sequence[Weight]
) -> float | None:
    """Measure the mean share of the update that stochastic rounding keeps. None if too few weights moved."""
    exact, variant = _new_values(study, _in_fp32(study), arguments), study.device._replace(is_stochastic=True)
    changes = [_change(exact[weight.update.new], weight.old) for weight in weights]
    wanted = sum(float(np.abs(change).sum(dtype=np.float64)) for change in changes)
    work = sum(type.size for node in study.graph.nodes for type in node.result_types)
    kept, moves, trials = 0.0, 0, 0
    while moves < _ENOUGH_MOVES and trials < min(_MOST_TRIALS, 1 + _MOST_ELEMENTS_IN_TRIALS // work):
        values, trials = _new_values(study, variant, arguments, seed=trials), trials + 1
        for weight, change in zip(weights, changes, strict=True):
            made = _change(values[weight.update.new], weight.old)
            kept += float((made * np.sign(change)).sum(dtype=np.float64))
            moves += int(np.count_nonzero(made))
    return kept / trials / wanted if wanted and moves >= _ENOUGH_MOVES / 20 else None


@np.errstate(all="ignore")
def fix_for_cast(study: Study, arguments: Arguments, weights: Sequence[Weight]) -> Fix | None:
    """Look for flags that stop `--auto-cast=all` from losing the update. Master weights do not help."""
    exact = _new_values(study, study.exact, arguments)
    sizes = [np.abs(_change(exact[weight.update.new], weight.old)) for weight in weights]

    def lost_under(variant: Variant) -> float:
        values, lost = _new_values(study, variant, arguments), 0.0
        for weight, size in zip(weights, sizes, strict=True):
            new = values[weight.update.new]
            dtype = NUMPY_TYPES[_rounded_to(variant, new)]
            lost += float(size[new.astype(dtype) == weight.old.astype(dtype)].sum())
        return lost / sum(float(size.sum()) for size in sizes)

    return study.first_fix(lost_under, NOTABLE_SHARE / 2)
