"""`capture`: check its options, have the NEFF executed, and write the profiles and outputs."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from localneuron import differences, settings
from localneuron.errors import InputError
from localneuron.files import atomic_write, make_folder, read_text
from localneuron.observe.profiles import ntff, trace
from localneuron.observe.profiles.profiler import Profiler
from localneuron.settings import observing
from localneuron.simulations import current_events, current_simulation

if TYPE_CHECKING:
    import numpy as np

differences.Harmless(
    "`capture --single-io` counts the memory of one shared buffer, and still gives the right outputs.",
    "manual",
)

_MOST_WORKERS, _MOST_EXECUTIONS = 1024, 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--neff", default="file.neff", help="default: %(default)s")
    add("-s", "--session-file", default="profile.ntff", help="default: %(default)s")
    add("--ignore-exec-errors", action="store_true", help="write the profile even if the execution fails")
    add("--num-exec", type=int, help="how often to execute")
    add("--profile-nth-exec", type=int, metavar="N", help="write NAME_exec_N.ntff, or at 0 no profile")
    add(
        "-t",
        "--capture-type",
        choices=("profile", "systrace"),
        default="profile",
        help="default: %(default)s",
    )
    add("--systrace-get-event-types", action="store_true", help="list the events of a systrace")
    add("--systrace-event-filter", action="append", default=[], metavar="EVENT", help="default: all")
    add(
        "--exec-mode",
        choices=("sync", "async", "async-wait"),
        help="no effect: the device's time is the same",
    )
    add("--disable-profile", action="store_true", help="only load and execute")
    add("--single-io", action="store_true", help="let the inputs and outputs share their device memory")
    add("--single-io-threshold", type=int, default=0, metavar="BYTES", help="but not those up to this size")
    add("--save-output", action="store_true", help="write each output's bytes to a file of its name")
    add("--save-output-npy", action="store_true", help="write each output to NAME.npy")
    add("--check-output-determinism", action="store_true", help="fail if two executions' outputs differ")
    add("-m", "--multi-input", metavar="PATH", help="a file with a line of inputs for each worker")
    add("--enable-dge-notifs", action="store_true", help="no effect: every profile has its DMA rows")
    add("-r", "--collectives-workers-per-node", type=int, help="write NAME_rank_I.ntff for each")
    add("-i", "--collectives-profile-id", default="all", help="the one worker to profile (default: all)")
    add("--collectives-worker-count", type=int, help="on all nodes together")
    add("--collectives-worker-start-id", type=int, default=0, help="the rank of this node's first")
    add("inputs", nargs="*", metavar="NAME FILE", help="an input and its .npy or raw file (default: zeros)")


def _within(option: str, value: int | None, default: int, low: int, high: int) -> int:
    if not low <= (value := default if value is None else value) <= high:
        raise InputError(f"Invalid {option}", cause=f"it is {value}, and must be from {low} to {high:,}")
    return value


def _input_files(args: argparse.Namespace, workers: int) -> list[dict[str, str]]:
    lists = [args.inputs]
    if args.multi_input:
        if args.inputs:
            raise InputError("Invalid inputs", cause="--multi-input excludes inputs on the command line")
        try:
            lists = list(
                filter(None, map(shlex.split, read_text(args.multi_input, "input list").splitlines()))
            )
            if len(lists) != workers:
                raise ValueError(f"it has {len(lists)} lines, and there are {workers} workers")
        except ValueError as error:
            raise InputError(f"Invalid --multi-input: {args.multi_input}", cause=str(error)) from None
    if any(len(words) % 2 for words in lists):
        raise InputError("Invalid inputs", cause="they come in pairs, as in: input0 x.npy input1 y.npy")
    return [dict(zip(words[::2], words[1::2], strict=True)) for words in lists]


def _start_systrace(args: argparse.Namespace) -> Path:
    events = ",".join(args.systrace_event_filter)
    try:
        if events:
            observing.event_names(events)
    except ValueError as error:
        raise InputError("Invalid --systrace-event-filter", cause=str(error)) from None
    with settings.temporarily(observing.RT_INSPECT_TYPES.name, events):
        profiler, instance = current_events().observer(Profiler), current_simulation().instance
        return profiler.start(instance, Path(args.session_file).parent, device=False).folder


def _save_outputs(args: argparse.Namespace, outputs: "list[np.ndarray]", mark: str) -> None:
    import numpy as np

    for index, array in enumerate(outputs):
        if args.save_output:
            with atomic_write(f"output{index}{mark}") as file:
                file.write(array.tobytes())
        if args.save_output_npy:
            with atomic_write(f"output{index}{mark}.npy") as file:
                np.save(file, array)


def run(args: argparse.Namespace) -> int:
    if args.systrace_get_event_types:
        print("\n".join(type for type in trace.TYPES if type != "framework"))
        return 0
    from localneuron.cli.neuron_profile.execution import Request, open_neff, profile_neff

    artifact, per_node = open_neff(args.neff), args.collectives_workers_per_node
    # What is not given follows from the number of ranks that the NEFF's collectives join.
    usual = min(
        args.collectives_worker_count or artifact.ranks, len(current_simulation().instance.visible_cores)
    )
    local = _within("--collectives-workers-per-node", per_node, max(usual, 1), 1, _MOST_WORKERS)
    everyone = max(local, artifact.ranks)
    count = _within(
        "--collectives-worker-count", args.collectives_worker_count, everyone, local, _MOST_WORKERS
    )
    first = _within("--collectives-worker-start-id", args.collectives_worker_start_id, 0, 0, count - local)
    nth = _within("--profile-nth-exec", args.profile_nth_exec, 1, 0, _MOST_EXECUTIONS)
    times = _within("--num-exec", args.num_exec, max(nth, 1), max(nth, 1), _MOST_EXECUTIONS)
    ranks, wanted = range(first, first + local), args.collectives_profile_id
    if wanted != "all" and not (wanted.isdecimal() and int(wanted) < count):
        raise InputError("Invalid --collectives-profile-id", cause=f"the workers are 0 to {count - 1}")
    threshold = _within("--single-io-threshold", args.single_io_threshold, 0, 0, 2**63)
    checks = args.ignore_exec_errors, args.check_output_determinism
    request = Request(
        _input_files(args, local), ranks, count, times, *checks, threshold if args.single_io else None
    )
    kind = None if args.disable_profile or not nth else args.capture_type
    folder = _start_systrace(args) if kind == "systrace" else None
    path, is_job = Path(args.session_file), per_node is not None or count > 1
    for rank, (profile, outputs) in zip(ranks, profile_neff(artifact, request), strict=True):
        _save_outputs(args, outputs, mark := f"_rank_{rank}" * is_job)
        if kind == "profile" and (wanted == "all" or int(wanted) == rank):
            mark += f"_exec_{nth}" * (args.profile_nth_exec is not None)
            target = make_folder(path.parent) / f"{path.stem}{mark}{path.suffix}"
            ntff.write(target, replace(profile, rank=rank if is_job else None))
            print(f"Wrote the predicted profile {target}")
    if folder:
        print(f"Wrote the system profile {folder}")
    return 0
