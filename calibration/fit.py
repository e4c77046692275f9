"""Fit the constants, and score each group of models with constants that were fitted without it."""

import argparse
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from calibration import cases, subjects
from calibration.cases import COLLECTIVES, HELD_OUT, INF1, TRAINING, TRN2, Case
from localneuron.targets import fitted
from localneuron.targets.calibration import Calibration

ALL = tuple(
    field.name
    for field in fields(Calibration)
    if field.name not in ("spread", "training_spread", "measurements")
)
# The other generations have few measurements, which can settle only these.
_OF_INF1 = ("tensor_efficiency", "vector_efficiency", "dma_efficiency", "launch_seconds")
_OF_TRN2 = ("collective_seconds", "link_efficiency")
_SHARES = tuple(name for name in ALL if name.endswith(("_efficiency", "_wait")))
_NOISE = 0.15  # Of a logarithm. A figure that is much further off counts less and less.
_PRIOR_WIDTH = 0.7  # Likewise, of a constant.
_FIGURES_IN_A_GROUP = 12  # A group with more weighs no more than this many.
_COVERAGE = 0.9
_UNTESTED = 1.5  # Widens the range of a generation for which nothing can be held out.


class Score(NamedTuple):
    case: Case
    predicted: float
    spread: float

    @property
    def error(self) -> float:
        return abs(self.predicted / self.case.measured - 1)

    @property
    def factor(self) -> float:
        return math.exp(abs(math.log(self.predicted / self.case.measured)))


def fit(known: Sequence[Case], prior: Calibration, free: Sequence[str] = ALL) -> Calibration:
    sizes = Counter(case.group for case in known)
    weights = np.array([min(_FIGURES_IN_A_GROUP / sizes[case.group], 1) for case in known])
    start = np.log([getattr(prior, name) for name in free])

    def candidate(logs: np.ndarray) -> Calibration:
        return replace(prior, **dict(zip(free, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        constants = candidate(logs)
        misses = np.log([case.predicted(constants) / case.measured for case in known]) / _NOISE
        robust = np.sign(misses) * np.sqrt(weights * np.log1p(misses**2))  # Cauchy's loss.
        return np.concatenate([robust, (logs - start) / _PRIOR_WIDTH])

    highest = np.array([0 if name in _SHARES else np.inf for name in free])
    return replace(
        candidate(
            least_squares(
                residuals, np.minimum(start, highest - 0.01), bounds=(-np.inf, highest), ftol=1e-5
            ).x
        ),
        measurements=len(known),
    )


def _scored(group: str, every: Sequence[Case], constants: Calibration) -> list[Score]:
    spread = constants.training_spread if group == TRAINING else constants.spread
    return [Score(case, case.predicted(constants), spread) for case in every if case.group == group]


def _spread(scores: Sequence[Score]) -> float:
    return float(np.quantile([score.factor for score in scores], _COVERAGE))


def calibrate(every: Sequence[Case]) -> tuple[dict[int, Calibration], dict[str, list[Score]]]:
    """The constants by core version, and each group's scores."""

    def of(*groups: str) -> list[Case]:
        return [case for case in every if case.group in groups]

    held = {
        group: _scored(
            group, every, fit(of(COLLECTIVES, *(g for g in HELD_OUT if g != group)), Calibration())
        )
        for group in HELD_OUT
    }
    scores = {}
    for group in HELD_OUT:
        spread = _spread([score for other in HELD_OUT if other != group for score in held[other]])
        scores[group] = [score._replace(spread=spread) for score in held[group]]
    second = fit(of(COLLECTIVES, *HELD_OUT), Calibration())
    second = replace(second, spread=_spread([score for group in held.values() for score in group]))
    second = replace(second, training_spread=_spread(_scored(TRAINING, every, second)))
    wider = replace(
        second, spread=second.spread * _UNTESTED, training_spread=second.training_spread * _UNTESTED
    )
    first, third = fit(of(INF1), wider, _OF_INF1), fit(of(TRN2), wider, _OF_TRN2)
    for group, constants in ((TRAINING, second), (COLLECTIVES, second), (INF1, first), (TRN2, third)):
        scores[group] = _scored(group, every, constants)
    return {1: first, 2: second, 3: third}, scores


def median_error(scores: Sequence[Score]) -> float:
    return statistics.median(score.error for score in scores)


def coverage(scores: Sequence[Score]) -> float:
    return statistics.mean(score.factor <= score.spread for score in scores)


def table(scores: dict[str, list[Score]]) -> str:
    lines = ["| Group | Figures | Median error | Worst error | In range |", "|---|---|---|---|---|"]
    for group, each in scores.items():
        worst = max(score.error for score in each)
        lines.append(
            f"| {group} | {len(each)} | {median_error(each):.0%} | {worst:.0%} | {coverage(each):.0%} |"
        )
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


def every_case() -> list[Case]:
    return [case for row in cases.rows() for case in cases.cases_of(row)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the constants that localneuron uses")
    parser.add_argument("--rows", action="store_true", help="print every figure")
    parser.add_argument("--graphs", type=Path, help="a folder that keeps the recorded graphs between runs")
    args = parser.parse_args()
    if args.graphs:
        args.graphs.mkdir(parents=True, exist_ok=True)
        subjects.saved_in = args.graphs
    constants, scores = calibrate(every_case())
    for score in (score for each in scores.values() for score in each) if args.rows else ():
        case = score.case
        miss = score.predicted / case.measured - 1
        times = f"{case.measured * 1e3:10.3f} {score.predicted * 1e3:10.3f} ms {miss:+5.0%}"
        print(f"{case.group:<12}{case.instance:<15}{case.label:<60}{times}")
    print(table(scores))
    if args.write:
        Path(fitted.__file__).write_text(_module(constants))


if __name__ == "__main__":
    main()
