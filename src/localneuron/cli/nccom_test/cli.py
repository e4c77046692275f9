"""The command line and the table."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from localneuron import differences
from localneuron.analysis.units import in_bytes
from localneuron.cli.command import run_command
from localneuron.cli.nccom_test import plan
from localneuron.cli.workers import take_cores
from localneuron.errors import DeviceError
from localneuron.files import atomic_write
from localneuron.simulations import current_simulation

differences.Matched(
    "`nccom-test` prints `time:avg(us)`, and a GB of 10^9 bytes, as the newer samples do.",
    "manual",
)
differences.Matched(
    "`nccom-test -s` names statistics, or else hosts. Every statistic is the one predicted time.",
    "inferred",
)
differences.Matched(
    "`nccom-test -r 2` runs on Trn2 with a warning, although a job of two workers is refused."
)
differences.Harmless(
    "`nccom-test` has no animation for `--non-interactive` to turn off.",
    "manual",
)

_SHOWN_SIZES = ("total_input_size(B)", "total_output_size(B)")
_SPEEDS = ("algbw(GB/s)", "busbw(GB/s)")


def _count(low: int, high: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high:,}")
        return int(text)

    return whole_number


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nccom-test", description="Predict the speed of collectives.")
    add = parser.add_argument
    add("operations", nargs="+", choices=plan.OPERATIONS, metavar="operation", help="%(choices)s")
    add("-r", "--nworkers", type=_count(2, 2**16), required=True, help="the ranks of all nodes together")
    add("-N", "--nnodes", type=_count(1, 2**16), default=1)
    add("-b", "--minbytes", type=plan.size, default="32M", help="default: %(default)s")
    add("-e", "--maxbytes", type=plan.size, default="32M", help="default: %(default)s")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("-i", "--stepbytes", type=plan.size, help="default: a tenth of the range")
    steps.add_argument("-f", "--stepfactor", type=plan.size)
    add("-n", "--iters", type=_count(1, 10**6), default=20)
    add("-w", "--warmup_iters", type=_count(0, 10**6), default=5)
    add("-d", "--datatype", choices=plan.DATATYPES, default="uint8")
    add("-c", "--check", action="store_true", help="compare each rank's result with the right one")
    add("--hosts", nargs="+", help="default: those in ~/hosts. They are counted, and never contacted")
    add("--stats", nargs="+", type=plan.statistic, default=["avg"], help="time columns: avg, p50, p99 ...")
    add("-s", nargs="+", dest="stats_or_hosts", metavar="WORD", help="--stats, or else --hosts")
    add("--non-interactive", action="store_true", help="no effect: there is no animation")
    add("--report-to-json-file", metavar="PATH")
    add("--show-input-output-size", action="store_true", help="add each rank's sizes")
    add("--debug", action="store_true", help="say what is done at each size")
    args = parser.parse_intermixed_args(argv)
    if words := vars(args).pop("stats_or_hosts"):  # The manual gives -s both meanings.
        setattr(args, "stats" if all(map(plan.STATISTIC.fullmatch, words)) else "hosts", words)
    return run_command(lambda: _run(args))


def _line(names: Sequence[str], cells: Iterable[Any]) -> str:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    widths = (max(len(name), 10 if name == "size(B)" else 6) + 3 for name in names)
    return "".join(f" {text:>{width}}" for text, width in zip(texts, widths, strict=False))


def _run(args: argparse.Namespace) -> int:
    sizes = plan.sizes(args)
    plan.check_nodes(args)
    cores = take_cores(args.nworkers // args.nnodes, args.nworkers, "--nworkers")

    from localneuron.cli.nccom_test.trial import MOST_BYTES, MOST_RANKS, Trial

    print(
        f"[localneuron] Times are predicted for {current_simulation().instance.type.name}.", file=sys.stderr
    )
    stats = [f"time:{statistic}(us)" for statistic in dict.fromkeys(args.stats)]
    names = ["size(B)", "count(elems)", *_SHOWN_SIZES * args.show_input_output_size, "type", *stats, *_SPEEDS]
    results: list[dict[str, Any]] = []
    errors = 0
    for name in args.operations:
        print(_line(names, names), flush=True)
        op, dtype, first = plan.OPERATIONS[name], plan.DATATYPES[args.datatype], len(results)
        for trial in dict.fromkeys(Trial.of(op, size, dtype, args.nworkers) for size in sizes):
            try:
                trial.execute(cores, args.warmup_iters + args.iters)
            except DeviceError as error:
                print(f"{_line(names, [trial.nbytes])}    Failure running neuron-bench", flush=True)
                print(error, file=sys.stderr)
                errors += 1
                continue
            if trial.can_move:
                trial.move(args.check)
            if args.debug:
                print(f"{trial}: {'moved' if trial.can_move else 'predicted only'}", file=sys.stderr)
            seconds, node = trial.seconds(args.nnodes), trial.node()
            speed = trial.nbytes / seconds / 1e9
            shown = (node.operands[0].type.nbytes, node.type.nbytes) * args.show_input_output_size
            times = *[round(seconds * 1e6, 2)] * len(stats), speed, speed * trial.bus_factor
            print(
                _line(names, cells := (trial.nbytes, trial.elements, *shown, args.datatype, *times)),
                flush=True,
            )
            extras = {"operation": name, "data_moved": trial.can_move}
            results.append(dict(zip(names, cells, strict=True)) | extras)
        if speeds := [row["busbw(GB/s)"] for row in results[first:]]:
            print(f"Avg bus bandwidth:\t{statistics.fmean(speeds):.4f}GB/s", flush=True)
    if unmoved := [row["size(B)"] for row in results if not row["data_moved"]]:
        limit = f"{in_bytes(MOST_BYTES)} or {MOST_RANKS} ranks in all"
        print(
            f"[localneuron] From {min(unmoved)} B no data was moved or checked: over {limit}.",
            file=sys.stderr,
        )
    if args.report_to_json_file:
        report = {"results": results, "config": vars(args), "figures": "predicted"}
        with atomic_write(args.report_to_json_file) as file:
            file.write(json.dumps(report, indent=2).encode())
    if errors:
        print(f"{errors} errors found - test failed")
    return 1 if errors else 0
