"""Time AWS's own kernels, and compare the predictions with the times that AWS has published for them.

    python -m calibration.kernels FOLDER

FOLDER holds clones of aws-neuron/aws-neuron-sdk and aws-neuron/nki-samples. The kernels are read from the
commits in kernels.csv, and their Python is run.
"""

import argparse
import ast
import csv
import functools
import gc
import io
import itertools
import math
import re
import runpy
import statistics
import subprocess
import sys
import tarfile
import textwrap
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from localneuron import settings
from localneuron.frontends.nki import recording as older
from localneuron.frontends.nki.language.loops import spmd_dim
from localneuron.frontends.nki.toplevel import dtypes, recording, versions
from localneuron.frontends.nki.toplevel.kernel import Kernel
from localneuron.kernels import ir, stored
from localneuron.kernels.schedule import schedule_at
from localneuron.settings.kernels import NKI_STRICT
from localneuron.targets.chips import TARGETS, TRAINIUM
from localneuron.targets.kernel_rates import KernelRates, rates_of

# The factor of one step in the search for each of Trn1's constants.
_STEPS = {"descriptor_seconds": 1.1, "run_seconds": 1.1, "start_cycles": 1.2, "launch_seconds": 1.1}
_STEPS["channel_share"] = 2
_PRIOR_WEIGHT = 0.002  # Of one step away from a prior, against a family's mean error.
_BOUND_WEIGHT = 10  # Of the share by which a time exceeds what AWS's own test allows.
_FITTED_INSTRUCTIONS = 900  # The search times only the start of a kernel, and scales that.
_TIE = 1.02  # Published times that are closer than this have no order.
_CODE_BLOCK = re.compile(r"^\.\. code-block:: python\n((?:\n| +.*\n)+)", re.MULTILINE)


@dataclass(eq=False)
class Row:
    fields: dict[str, str]
    kernel: ir.Kernel

    def __getitem__(self, column: str) -> str:
        return self.fields[column]

    @property
    def published(self) -> float:
        return float(self["microseconds"] or "nan")

    @property
    def is_measured(self) -> bool:
        return self["kind"].startswith("measured")

    @property
    def bound(self) -> float:
        """The time that AWS's own test allows, if there is one."""
        return self.published * {"bound": 1, "measured+5%": 1.05}.get(self["kind"], math.nan)

    @functools.cached_property
    def start(self) -> ir.Kernel:
        first = self.kernel.instances[0]
        return replace(self.kernel, instances=[ir.Instance(0, first.instructions[:_FITTED_INSTRUCTIONS])])


def _function(folder: Path, fields: dict[str, str], scratch: Path) -> Any:
    """Load a kernel. `name:2` is the third of that name among a page's code blocks."""
    path, top = Path(fields["path"]), scratch / fields["commit"]
    if not (top / path).exists():
        command = ["git", "-C", folder / fields["repository"], "archive", fields["commit"], path.parent]
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
            archive.extractall(top, filter="data")
    path, (name, _, number) = top / path, fields["function"].partition(":")
    if number:
        blocks = [x for x in _CODE_BLOCK.findall(path.read_text()) if f"def {name}(" in x]
        (path := path.with_name(f"{name}_{number}.py")).write_text(textwrap.dedent(blocks[int(number)]))
    sys.path.append(str(path.parent))  # For the modules beside it.
    return runpy.run_path(str(path))[name]


def _recorded(kernel: Any, fields: dict[str, str]) -> ir.Kernel:
    tensors: list[older.Argument] = []

    def argument(value: Any) -> Any:
        if not isinstance(value, str) or "[" not in value:
            return value
        dtype, *shape = re.findall(r"\w+", value)
        tensors.append(older.Argument(len(tensors), tuple(map(int, shape)), dtypes.FORMATS[dtype]))
        return tensors[-1]

    args, target = tuple(map(argument, ast.literal_eval(fields["arguments"]))), fields["target"]
    keywords = ast.literal_eval(fields["keywords"] or "{}")
    if isinstance(kernel, Kernel):
        launch = recording.Launch(kernel.func, args, keywords, tensors, target, versions.selected(), 1, False)
        return recording.record(launch).kernel
    grid = tuple(spmd_dim(int(size)) for size in fields["grid"].split())
    call = older.Call(kernel.func, args, keywords, tensors, grid, TARGETS[target], kernel.options)
    return older.record(call).kernel


def read_rows(folder: Path, recordings: Path | None) -> list[Row]:
    rows = []
    with TemporaryDirectory() as scratch, Path(__file__).with_suffix(".csv").open(newline="") as file:
        for number, fields in enumerate(csv.DictReader(file)):
            kept = recordings and recordings / f"{number}.txt"
            if kept and kept.exists():
                rows.append(Row(fields, stored.decode(kept.read_text())))
                continue
            with warnings.catch_warnings(action="ignore"), settings.temporarily(NKI_STRICT.name, "0"):
                rows.append(Row(fields, _recorded(_function(folder, fields, Path(scratch)), fields)))
            if kept:
                kept.write_text(stored.encode(rows[-1].kernel))
    return rows


@functools.cache
def _seconds(kernel: ir.Kernel, target: str, rates: KernelRates) -> float:
    return schedule_at(kernel, TARGETS[target], 1, rates).seconds


def predicted(row: Row, rates: KernelRates, is_rough: bool = False) -> float:
    """Return a row's microseconds. A rough time scales the shipped constants' by the kernel's start."""
    target, timed = row["target"], replace(rates, launch_seconds=0)
    if is_rough:
        shipped = replace(rates_of(TARGETS[target]), launch_seconds=0)
        change = _seconds(row.start, target, timed) / _seconds(row.start, target, shipped)
        seconds = _seconds(row.kernel, target, shipped) * change
    else:
        seconds = _seconds(row.kernel, target, timed)
    return (seconds * float(row["scale"]) + rates.launch_seconds) * 1e6


def _loss(row: Row, rates: KernelRates) -> float:
    time = predicted(row, rates, is_rough=True)
    return abs(math.log(time / row.published)) + _BOUND_WEIGHT * max(0, math.log(time / row.bound))


def fit(rows: list[Row]) -> KernelRates:
    """Fit Trn1's constants to measured rows, a step at a time from the priors. Each family counts alike."""
    shipped, families = rates_of(TRAINIUM), defaultdict(list)
    priors = KernelRates(shipped.dma_bytes_per_second)
    for row in rows:
        if row.is_measured and TARGETS[row["target"]] is TRAINIUM:
            families[row["family"]].append(row)

    def rates_at(steps: dict[str, int]) -> KernelRates:
        return replace(
            shipped, **{name: getattr(priors, name) * _STEPS[name] ** n for name, n in steps.items()}
        )

    def loss(steps: dict[str, int]) -> float:
        errors = ([_loss(row, rates_at(steps)) for row in family] for family in families.values())
        return sum(map(statistics.mean, errors)) + _PRIOR_WEIGHT * sum(map(abs, steps.values()))

    best, earlier = dict.fromkeys(_STEPS, 0), None
    while best != earlier:
        earlier = best
        for name, step in itertools.product(reversed(_STEPS), (1, -1, 2, -2)):
            while loss(moved := best | {name: best[name] + step}) < loss(best):
                best = moved
    return rates_at(best)


def _errors(times: dict[Row, float]) -> str:
    errors = [abs(time / row.published - 1) for row, time in times.items()]
    return f"{statistics.median(errors):.0%} | {max(errors):.0%}"


def _is_in_order(series: list[Row], times: dict[Row, float]) -> bool:
    """Whether each version is predicted faster than the earlier ones that it beats."""
    return all(
        times[later] < times[earlier]
        for earlier, later in itertools.combinations(series, 2)
        if not later.published * _TIE > earlier.published
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--rows", action="store_true", help="print each figure with its prediction, and do not fit"
    )
    parser.add_argument("--recordings", type=Path, help="keep the traced kernels in this folder")
    args = parser.parse_args()
    import nki  # noqa: F401  It puts the process on the newest release.

    gc.disable()  # The kernels' millions of objects all live to the end.
    rows = read_rows(args.folder, args.recordings)
    times = {row: predicted(row, rates_of(TARGETS[row["target"]])) for row in rows}
    series, groups = defaultdict(list), defaultdict(list)
    for row in rows:
        series[row["series"]].append(row)
        groups[row["family"], row["target"]] += [row] * row.is_measured
        if args.rows:
            print(
                f"{times[row]:9.1f} {row['microseconds']:>7} {row['kind']:11} {row['function']} "
                f"{row['arguments']}"
            )
    series.pop("")
    wrong = [name for name, versions in series.items() if not _is_in_order(versions, times)]
    print(f"Series in AWS's order: {len(series) - len(wrong)} of {len(series)}", *wrong, sep="\n  not ")
    bounded = {row: times[row] / row.bound for row in rows if not math.isnan(row.bound)}
    met, worst = sum(ratio <= 1 for ratio in bounded.values()), max(bounded.values())
    print(
        f"Within the bound of AWS's test: {met} of {len(bounded)}. The worst is {worst:.2f} times its bound."
    )
    if args.rows:
        return
    print("Fitted to all:", fit(rows))
    print("| Family | Chip | Rows | Median error, held out | Worst | Median error, as shipped | Worst |")
    held_out: dict[Row, float] = {}
    for (family, target), group in groups.items():
        if group:
            is_fitted = TARGETS[target] is TRAINIUM
            rates = (
                fit([x for x in rows if x["family"] != family]) if is_fitted else rates_of(TARGETS[target])
            )
            held_out |= (own := {row: predicted(row, rates) for row in group})
            print(
                f"| {family} | {target} | {len(own)} | {_errors(own)} | "
                f"{_errors({x: times[x] for x in own})} |"
            )
    print(f"| All | | {len(held_out)} | {_errors(held_out)} | {_errors({x: times[x] for x in held_out})} |")


if __name__ == "__main__":
    main()
