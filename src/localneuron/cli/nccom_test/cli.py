"""The command line of `nccom-test`: check the options, run each size, and print the table."""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from localneuron import differences, settings
from localneuron.analysis.units import in_bytes
from localneuron.cli.command import add_version_argument, run_command, whole_number
from localneuron.cli.workers import take_cores
from localneuron.errors import DeviceError, InputError
from localneuron.files import read_text, write_text
from localneuron.simulations import current_simulation
from localneuron.targets import releases

OPERATIONS = {
    **dict.fromkeys(("all_reduce", "allr"), "all_reduce"),
    **dict.fromkeys(("all_gather", "allg"), "all_gather"),
    **dict.fromkeys(("reduce_scatter", "redsct"), "reduce_scatter"),
    **dict.fromkeys(("sendrecv", "permute"), "collective_permute"),
    **dict.fromkeys(("alltoall", "alltoallv"), "all_to_all"),
    **dict.fromkeys(("all_gatherv", "allgv"), "all_gather"),
}
_VARIABLE_SIZE = ("alltoallv", "all_gatherv", "allgv")
DATATYPES = {
    **{f"{sign}int{bits}": f"{sign}i{bits}" for bits in (8, 16, 32) for sign in ("u", "")},
    "fp16": "f16",
    "bf16": "bf16",
    "fp32": "f32",
}
STATISTIC = re.compile(r"avg|min|max|p(100|\d\d?(\.\d+)?)")
_LARGEST, _MOST_SIZES = 2**40, 10_000
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) *([kmgt]?)i?b?", re.IGNORECASE)
differences.Matched(
    "`nccom-test` prints `time:avg(us)`, and a GB of 10^9 bytes, as the newer samples do.", "manual"
)
differences.Matched(
    "`nccom-test -s` names statistics, or else hosts. Every statistic is the one predicted time.", "inferred"
)
differences.Matched(
    "`nccom-test -r 2` runs on Trn2 with a warning, although a job of two workers is refused."
)
differences.Matched(
    "With a release before 2.31 named, `nccom-test` cuts its times to whole microseconds.", "manual"
)
differences.NotBuilt(
    "`nccom-test`: fp8, Slurm, SBUF, streams, coalescing and custom replica groups",
    "A usage error. The ranks are threads of one process, and only plain collectives in HBM are timed.",
)
differences.Harmless("`nccom-test` has no animation for `--non-interactive` to turn off.", "manual")

_SHOWN_SIZES = ("total_input_size(B)", "total_output_size(B)")
_SPEEDS = ("algbw(GB/s)", "busbw(GB/s)")


def _size(text: str) -> int:
    """Parse a size, in which every unit is a power of 1,024."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is no size such as 8, 512kb or 1G")
    nbytes = int(float(match[1]) * 1024 ** " kmgt".index(match[2].lower() or " "))
    if not 0 < nbytes <= _LARGEST:
        raise argparse.ArgumentTypeError(f"{text} is not from 1 byte to 1T")
    return nbytes


def _statistic(text: str) -> str:
    if not STATISTIC.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not avg, min, max or a percentile such as p99")
    return text


def _sizes(args: argparse.Namespace) -> list[int]:
    if args.minbytes > args.maxbytes:
        cause = f"--minbytes, {args.minbytes}, is above --maxbytes, {args.maxbytes}"
        raise InputError("Invalid sizes", cause=cause, fix="Give both: each is 32M by default.")
    if args.stepfactor == 1:
        raise InputError("Invalid --stepfactor", cause="a factor of 1 never reaches the end")
    step, found = args.stepbytes or max((args.maxbytes - args.minbytes) // 10, 1), [args.minbytes]
    while (
        following := found[-1] * args.stepfactor if args.stepfactor else found[-1] + step
    ) <= args.maxbytes:
        found.append(following)
        if len(found) > _MOST_SIZES:
            raise InputError(
                "Too many sizes", cause=f"there are over {_MOST_SIZES:,}", fix="Take longer steps."
            )
    return found


def _check_nodes(args: argparse.Namespace) -> None:
    here = current_simulation().instance.type
    if here.chip.uses_neuron_cc or (not here.chip.training_degrees and args.nnodes > 1):
        raise DeviceError(
            f"nccom-test does not support {'several nodes of ' * bool(here.target)}{here.name}",
            cause="it runs on one Inf2 instance, or on any number of Trn1, Trn2 or Trn3",
            fix=f"Choose another instance type with {settings.INSTANCE.name}.",
        )
    if args.nworkers % args.nnodes:
        raise InputError(
            "Invalid --nworkers", cause=f"{args.nnodes} nodes cannot share {args.nworkers} equally"
        )
    if args.nnodes == 1:
        return
    if (root := settings.RT_ROOT_COMM_ID).get() is None:
        fix = "Set it to this host and a free port, such as 127.0.0.1:44444."
        raise InputError(f"Several nodes need {root.name}", cause="it is not set", fix=fix)
    listed = Path.home() / "hosts"
    is_read = not args.hosts and (args.hosts_file or listed.exists())
    lines = read_text(args.hosts_file or listed, "hosts file").splitlines() if is_read else []
    hosts = args.hosts or [line for line in lines if line.partition("#")[0].strip()]
    if len(hosts) < args.nnodes:
        cause = f"{args.nnodes} nodes need as many hosts, and {len(hosts)} are named"
        raise InputError("Too few hosts", cause=cause, fix="Name them with --hosts, or in ~/hosts.")


def _check_operations(args: argparse.Namespace) -> None:
    release, instance = current_simulation().release, current_simulation().instance
    for name in filter(_VARIABLE_SIZE.__contains__, args.operations):
        is_gather = OPERATIONS[name] == "all_gather"
        if not (release.has_variable_size_collectives if is_gather else release.tests_alltoallv):
            raise DeviceError(
                f"nccom-test: invalid choice: {name!r}",
                cause=f"Neuron {release.name} does not have that operation yet",
                fix=f"Name a later release in {settings.RELEASE.name}.",
            )
        is_on_one_device = args.nnodes == 1 and args.nworkers <= instance.cores_per_device
        if is_gather and not (instance.chip.has_variable_size_collectives and is_on_one_device):
            raise DeviceError(
                f"{name} is not supported among {args.nworkers} workers on {instance.type.name}",
                cause="it runs only on Trn2 and Trn3, among the cores of one device",
            )


def _time(seconds: float) -> float:
    release = releases.named()
    is_whole = release and not release.prints_fractional_latencies
    return int(seconds * 1e6) if is_whole else round(seconds * 1e6, 2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nccom-test", description="Predict the speed of collectives.")
    add = parser.add_argument
    add("operations", nargs="+", choices=OPERATIONS, metavar="operation", help="%(choices)s")
    add(
        "-r", "--nworkers", type=whole_number(2, 2**16), required=True, help="the ranks of all nodes together"
    )
    add("-N", "--nnodes", type=whole_number(1, 2**16), default=1)
    add("-b", "--minbytes", type=_size, default="32M", help="default: %(default)s")
    add("-e", "--maxbytes", type=_size, default="32M", help="default: %(default)s")
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("-i", "--stepbytes", type=_size, help="default: a tenth of the range")
    steps.add_argument("-f", "--stepfactor", type=_size)
    add("-n", "--iters", type=whole_number(1, 10**6), default=20)
    add("-w", "--warmup_iters", type=whole_number(0, 10**6), default=5)
    add("-d", "--datatype", choices=DATATYPES, default="uint8")
    add("-c", "--check", action="store_true", help="compare each rank's result with the right one")
    add("--variable-size-op-metadata", metavar="PATH", help="JSON: the counts of alltoallv or all_gatherv")
    add("--hosts", nargs="+", help="default: those in ~/hosts. They are counted, and never contacted")
    add("--hosts-file", metavar="PATH", help="a host on each line")
    add("--seed", type=int, help="no effect: the data is one fixed pattern")
    add("-t", "--stats", nargs="+", type=_statistic, default=["avg"], help="time columns: avg, p50, p99 ...")
    add("-s", nargs="+", dest="stats_or_hosts", metavar="WORD", help="--stats, or else --hosts")
    add("--non-interactive", action="store_true", help="no effect: there is no animation")
    add("--report-to-json-file", metavar="PATH")
    add("--show-input-output-size", action="store_true", help="add each rank's sizes")
    add("--debug", action="store_true", help="say what is done at each size")
    add_version_argument(parser)
    # --check may name a kind of data. Ours is one pattern, and an operation may follow the flag too.
    pairs = pairwise(["", *(sys.argv[1:] if argv is None else argv)])
    args = parser.parse_intermixed_args(
        [
            word
            for before, word in pairs
            if not (before in ("-c", "--check") and word in ("random", "all_ones"))
        ]
    )
    if words := vars(args).pop("stats_or_hosts"):  # The manual gives -s both meanings.
        setattr(args, "stats" if all(map(STATISTIC.fullmatch, words)) else "hosts", words)
    return run_command(lambda: _run(args))


def _line(names: Sequence[str], cells: Iterable[Any]) -> str:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    widths = (max(len(name), 10 if name == "size(B)" else 6) + 3 for name in names)
    return "".join(f" {text:>{width}}" for text, width in zip(texts, widths, strict=False))


def _run(args: argparse.Namespace) -> int:
    sizes = _sizes(args)
    _check_nodes(args)
    _check_operations(args)
    cores = take_cores(args.nworkers // args.nnodes, args.nworkers, "--nworkers")

    from localneuron.cli.nccom_test.trial import MOST_BYTES, MOST_RANKS, Trial
    from localneuron.cli.nccom_test.variable import Plan

    print(
        f"[localneuron] Times are predicted for {current_simulation().instance.type.name}.", file=sys.stderr
    )
    stats = [f"time:{statistic}(us)" for statistic in dict.fromkeys(args.stats)]
    names = ["size(B)", "count(elems)", *_SHOWN_SIZES * args.show_input_output_size, "type", *stats, *_SPEEDS]
    results: list[dict[str, Any]] = []
    errors = 0
    for name in args.operations:
        op, dtype, first = OPERATIONS[name], DATATYPES[args.datatype], len(results)
        path = args.variable_size_op_metadata if name in _VARIABLE_SIZE else None
        plan = Plan.read(path, args.nworkers, op == "all_gather") if path else None
        if plan and plan.end > (room := Trial.of(op, sizes[0], dtype, args.nworkers).elements):
            cause = f"the metadata reaches element {plan.end}, and {sizes[0]} bytes hold {room}"
            raise InputError("Invalid sizes", cause=cause, fix="Raise --minbytes.")
        print(_line(names, names), flush=True)
        for trial in dict.fromkeys(Trial.of(op, size, dtype, args.nworkers) for size in sizes):
            try:
                trial.execute(cores, args.warmup_iters + args.iters)
            except DeviceError as error:
                print(f"{_line(names, [trial.nbytes])}    Failure running neuron-bench", flush=True)
                print(error, file=sys.stderr)
                errors += 1
                continue
            if trial.can_move:
                trial.move(args.check, plan)
            if args.debug:
                print(f"{trial}: {'moved' if trial.can_move else 'predicted only'}", file=sys.stderr)
            seconds, node = trial.seconds(args.nnodes, plan), trial.node()
            speed = trial.moved_bytes(plan) / seconds / 1e9
            shown = (node.operands[0].type.nbytes, node.type.nbytes) * args.show_input_output_size
            times = *[_time(seconds)] * len(stats), speed, speed * trial.bus_factor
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
        write_text(args.report_to_json_file, json.dumps(report, indent=2))
    if errors:
        print(f"{errors} errors found - test failed")
    return 1 if errors else 0
