"""Fit the constants, and score each family of models with constants that were fitted without it."""

import argparse
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import least_squares

from calibration import decoders, saved, traced
from calibration.cases import Case, Kind
from calibration.decoders import Verdict
from localneuron.targets import fitted
from localneuron.targets.calibration import Calibration

_SPREADS = {
    Kind.SERVING_MEMORY: "memory_spread",
    Kind.TRAINING_MEMORY: "memory_spread",
    Kind.TTFT: "ttft_spread",
    Kind.TPOT: "tpot_spread",
    Kind.CALL: "spread",
    Kind.TRAINING: "training_spread",
}
_MEMORY = Kind.SERVING_MEMORY, Kind.TRAINING_MEMORY
_COUNTS = "measurements", "served_measurements"
_SET = "dma_efficiency", "transfer_seconds", "barrier_seconds", *_COUNTS, *_SPREADS.values()
_ALL = tuple(field.name for field in fields(Calibration) if field.name not in _SET)
_FIRST = 2  # The generation with most measurements. Its constants are the priors of the others.
_FREE = {
    _FIRST: _ALL,
    1: ("tensor_efficiency", "vector_efficiency", "packed_efficiency", "launch_seconds"),
    3: tuple(name for name in _ALL if name not in ("execution_seconds", "network_hop_seconds")),
}
_NAMES = {1: "Inf1", 2: "Inf2, Trn1", 3: "Trn2"}
# Shares cannot pass 1, and even the best matmul kernels leave the array idle for a tenth of the time.
_HIGHEST = {name: 1.0 for name in _ALL if name.endswith(("_efficiency", "_wait"))} | {
    "tensor_efficiency": 0.9
}
# How far the logarithms of like measurements scatter. A figure that is much further off counts less and less.
_NOISE = {
    Kind.CALL: 0.05,
    Kind.TPOT: 0.08,
    Kind.TTFT: 0.15,
    Kind.TRAINING: 0.15,
    Kind.COLLECTIVE: 0.15,
}
_PRIOR_WIDTH = 0.7  # Of the logarithm of a constant.
_FIGURES_IN_A_FAMILY = 12  # A family with more figures of one kind weighs no more than this many.
_COVERAGE = 0.92  # A little over nine in ten, since the figures of a family err together.
_FEW_FAMILIES = 4  # So few say little about the next family.
_FEWEST_FOR_A_RANGE = 9
_UNTESTED = 1.5  # Widens the first generation's range, for one with too few figures to have its own.
_STEP = 1e-4


class Score(NamedTuple):
    case: Case
    predicted: float
    spread: float = math.nan

    @property
    def error(self) -> float:
        return abs(self.predicted / self.case.measured - 1)

    @property
    def factor(self) -> float:
        return math.exp(abs(math.log(self.predicted / self.case.measured)))


class _Problem:
    """The constants of one generation, as logarithms, against its figures."""

    def __init__(self, known: Sequence[Case], prior: Calibration, free: Sequence[str]) -> None:
        self.known, self.prior, self.free = known, prior, free
        self.start = np.log([getattr(prior, name) for name in free])
        self.highest = np.log([_HIGHEST.get(name, np.inf) for name in free])
        self.noise = np.array([_NOISE[case.kind] for case in known])
        sizes = Counter((case.kind, case.family) for case in known)
        self.weights = np.array([min(_FIGURES_IN_A_FAMILY / sizes[x.kind, x.family], 1) for x in known])

    def constants(self, logs: np.ndarray) -> Calibration:
        values = dict(zip(self.free, np.exp(logs).tolist(), strict=True))
        return replace(self.prior, **values)

    def misses(self, logs: np.ndarray) -> np.ndarray:
        constants = self.constants(logs)
        return np.log([case.predicted(constants) / case.measured for case in self.known])

    def slopes(self, logs: np.ndarray) -> np.ndarray:
        here = self.misses(logs)
        return np.column_stack(
            [(self.misses(logs + step) - here) / _STEP for step in np.eye(len(logs)) * _STEP]
        )

    def improved(self, logs: np.ndarray, slopes: np.ndarray, without: str = "") -> np.ndarray:
        """One Gauss-Newton step: the best constants if each miss were linear in them."""
        misses, weights = self.misses(logs), self.weights * [case.family != without for case in self.known]

        def residuals(new: np.ndarray) -> np.ndarray:
            scaled = (misses + slopes @ (new - logs)) / self.noise
            robust = np.sign(scaled) * np.sqrt(weights * np.log1p(scaled**2))  # Cauchy's loss.
            # The last term keeps the step short enough for the slopes to hold.
            return np.concatenate([robust, (new - self.start) / _PRIOR_WIDTH, new - logs])

        first = np.minimum(logs, self.highest - _STEP)
        return least_squares(residuals, first, bounds=(-np.inf, self.highest), ftol=1e-6).x


def _is_fitted(case: Case) -> bool:
    # Trn2's traced models come from one report, at batch 1. They set its range, and no constant.
    return case.kind in _NOISE and (case.kind, case.version) != (Kind.CALL, 3)


def _fit(every: Sequence[Case], prior: Calibration, free: Sequence[str]) -> tuple[Calibration, list[Score]]:
    """Return one generation's constants, and each case's score with its family left out."""
    problem = _Problem(list(filter(_is_fitted, every)), prior, free)
    logs = problem.start
    for _ in range(6):
        slopes = problem.slopes(logs)
        logs = problem.improved(logs, slopes)
    scores = []
    for family in dict.fromkeys(case.family for case in every):
        held = logs
        for _ in range(3):
            held = problem.improved(held, slopes, without=family)
        constants = problem.constants(held)
        scores += [Score(case, case.predicted(constants)) for case in every if case.family == family]
    return problem.constants(logs), scores


def _spread(scores: Sequence[Score], name: str, version: int, without: str = "") -> float:
    """The factor that covers the held-out errors, as in conformal prediction."""
    alike = [x for x in scores if _SPREADS.get(x.case.kind) == name and x.case.family != without]
    if name != "memory_spread":  # Memory has few figures, so the generations share its range.
        alike = [x for x in alike if x.case.version == version]
        if len(alike) < _FEWEST_FOR_A_RANGE and version != _FIRST:
            worse = sorted(score.factor for score in alike)[-2:-1]  # All but the worst.
            return max([_spread(scores, name, _FIRST, without) * _UNTESTED, *worse])
    logs, families = np.log([score.factor for score in alike]), len({x.case.family for x in alike})
    if families > _FEW_FAMILIES:
        return math.exp(np.quantile(logs, _COVERAGE, method="weibull"))
    # Student's prediction interval, with a degree of freedom for each family.
    own = math.exp(np.sqrt(np.mean(logs**2)) * stats.t.ppf((1 + _COVERAGE) / 2, families))
    # So few cannot show that it is narrower than the first generation's range, or than the prior.
    is_first = name == "memory_spread" or version == _FIRST
    return max(own, getattr(Calibration(), name) if is_first else _spread(scores, name, _FIRST, without))


def calibrate(every: Sequence[Case]) -> tuple[dict[int, Calibration], list[Score]]:
    """Return the constants by core version, and the held-out scores."""
    constants: dict[int, Calibration] = {}
    scores: list[Score] = []
    for version, free in _FREE.items():
        own = [case for case in every if case.version == version]
        constants[version], held = _fit(own, constants.get(_FIRST, Calibration()), free)
        scores += held
    for version, each in constants.items():
        counts = Counter(case.kind for case in every if case.version == version)
        constants[version] = replace(
            each,
            **{name: _spread(scores, name, version) for name in _SPREADS.values()},
            measurements=counts[Kind.CALL],
            served_measurements=counts[Kind.TTFT] + counts[Kind.TPOT],
        )
    ranged = [
        x._replace(spread=_spread(scores, name, x.case.version, x.case.family))
        if (name := _SPREADS.get(x.case.kind))
        else x
        for x in scores
    ]
    return dict(sorted(constants.items())), ranged


def table(constants: dict[int, Calibration], scores: Sequence[Score], verdicts: Sequence[Verdict]) -> str:
    lines = [
        "| Figure | Chips | Rows | Families | Median error | Worst error | Range | In range |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for kind in Kind:
        for version in (None,) if kind in _MEMORY else _FREE:
            if not (each := [x for x in scores if x.case.kind is kind and version in (None, x.case.version)]):
                continue
            errors, ranged = [score.error for score in each], "| none | "
            if kind in _SPREADS:
                spread = getattr(constants[version or _FIRST], _SPREADS[kind])
                ranged = f"| {spread:.2f} | {statistics.mean(x.factor <= x.spread for x in each):.0%} "
            counts = f"{len(each)} | {len({score.case.family for score in each})}"
            lines.append(
                f"| {kind} | {_NAMES.get(version, 'all')} | {counts} | {statistics.median(errors):.0%} "
                f"| {max(errors):.0%} {ranged}|"
            )
    wrong = [verdict for verdict in verdicts if verdict.fitted != (verdict.share <= 1)]
    inside = statistics.mean(x.factor <= x.spread for x in scores if x.case.kind in _SPREADS)
    lines += [
        "",
        f"In all, {inside:.0%} of the figures lie in their range.",
        f"Of {len(verdicts)} runs that are known to fit or not to fit, {len(wrong)} are predicted wrongly.",
    ]
    lines += [f"- {x.label}: {x.share:.0%} of the memory is predicted." for x in wrong]
    return "\n".join(lines)


def _module(constants: dict[int, Calibration]) -> str:
    lines = [
        f'"""{fitted.__doc__}"""',
        "",
        "from localneuron.targets.calibration import Calibration",
        "",
        "FITTED = {",
    ]
    for version, each in constants.items():
        values = (f"        {name}={value:.3g},".replace("e+", "e") for name, value in asdict(each).items())
        lines += [f"    {version}: Calibration(", *values, "    ),"]
    return "\n".join([*lines, "}", ""])


def published() -> tuple[list[Case], list[Verdict]]:
    figures = list(decoders.figures())
    cases = [*traced.cases(), *(case for each in figures for case in each.cases)]
    return cases, [verdict for each in figures for verdict in each.verdicts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the constants that localneuron uses")
    parser.add_argument("--rows", action="store_true", help="print every figure")
    parser.add_argument("--graphs", type=Path, help="a folder that keeps the recorded graphs between runs")
    args = parser.parse_args()
    if args.graphs:
        args.graphs.mkdir(parents=True, exist_ok=True)
        saved.folder = args.graphs
    cases, verdicts = published()
    constants, scores = calibrate(cases)
    for case, predicted, _ in (
        sorted(scores, key=lambda x: (x.case.kind, x.case.version)) if args.rows else ()
    ):
        scale, unit = (2**-30, "GiB") if case.kind in _MEMORY else (1e3, "ms")
        figures = f"{case.measured * scale:10.3f} {predicted * scale:10.3f} {unit}"
        print(
            f"{case.kind:<21}{case.instance:<15}{case.label:<75}{figures} "
            f"{predicted / case.measured - 1:+5.0%}"
        )
    print(table(constants, scores, verdicts))
    if args.write:
        Path(fitted.__file__).write_text(_module(constants))


if __name__ == "__main__":
    main()
