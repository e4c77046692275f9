"""The command line of `neuron-profile`, with its `capture` and `inspect` commands."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from localneuron import differences
from localneuron.cli.command import run_command
from localneuron.cli.neuron_profile import viewing
from localneuron.errors import InputError
from localneuron.files import make_folder
from localneuron.masking import mask_command
from localneuron.observe.profiles import ntff
from localneuron.settings import observing
from localneuron.simulations import current_simulation
from localneuron.targets import releases

_MOST_WORKERS, _MOST_EXECUTIONS = 1024, 100_000
differences.Matched(
    "`inspect --capture-system-profiles` and `--capture-device-profiles` turn those off.", "manual"
)


def _add_capture_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--neff", required=True)
    add("-s", "--session-file", default="profile.ntff", help="default: %(default)s")
    add("--ignore-exec-errors", action="store_true", help="write the profile even if the execution fails")
    add("--num-exec", type=int, help="how often to execute")
    add("--profile-nth-exec", type=int, metavar="N", help="write NAME_exec_N.ntff")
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


def _capture(args: argparse.Namespace) -> int:
    from localneuron.cli.neuron_profile.execution import open_neff, profile_neff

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
    nth = _within("--profile-nth-exec", args.profile_nth_exec, 1, 1, _MOST_EXECUTIONS)
    times = _within("--num-exec", args.num_exec, nth, nth, _MOST_EXECUTIONS)
    ranks, wanted = range(first, first + local), args.collectives_profile_id
    if wanted != "all" and not (wanted.isdecimal() and int(wanted) < count):
        raise InputError("Invalid --collectives-profile-id", cause=f"the workers are 0 to {count - 1}")
    if len(args.inputs) % 2:
        raise InputError("Invalid inputs", cause="they come in pairs, as in: input0 x.npy input1 y.npy")
    inputs = dict(zip(args.inputs[::2], args.inputs[1::2], strict=True))
    profiles = profile_neff(artifact, inputs, ranks, count, times, args.ignore_exec_errors)
    path, is_job = Path(args.session_file), per_node is not None or count > 1
    make_folder(path.parent)
    for rank, profile in zip(ranks, profiles, strict=True):
        if wanted == "all" or int(wanted) == rank:
            marks = f"_rank_{rank}" * is_job + f"_exec_{nth}" * (args.profile_nth_exec is not None)
            target = path.parent / f"{path.stem}{marks}{path.suffix}"
            ntff.write(target, replace(profile, rank=rank if is_job else None))
            print(f"Wrote the predicted profile {target}")
    return 0


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output-dir", default="./output", help="default: %(default)s")
    parser.add_argument("-n", "--num-trace-events", help="the most events of each process")
    # These two do turn the profiles off, whatever their names say.
    parser.add_argument("--capture-system-profiles", action="store_true", help="leave out the system profile")
    parser.add_argument("--capture-device-profiles", action="store_true", help="leave out device profiles")
    parser.add_argument("userscript", nargs=argparse.REMAINDER, help="the command to run")


def _inspect(args: argparse.Namespace) -> int:
    command = args.userscript[1:] if args.userscript[:1] == ["--"] else args.userscript
    try:
        if len(command) == 1 and not os.path.exists(command[0]):
            command = shlex.split(command[0])
        if not command or not command[0]:
            raise ValueError("there is none, as in: neuron-profile inspect python app.py")
    except ValueError as error:
        raise InputError("Invalid command", cause=str(error)) from None
    os.environ[observing.RT_INSPECT_ENABLE.name] = "1"
    os.environ[observing.RT_INSPECT_OUTPUT_DIR.name] = os.path.abspath(args.output_dir)
    os.environ[observing.RT_INSPECT_SYSTEM.name] = f"{not args.capture_system_profiles:d}"
    os.environ[observing.RT_INSPECT_DEVICE.name] = f"{not args.capture_device_profiles:d}"
    if args.num_trace_events is not None:
        os.environ[observing.RT_INSPECT_MAX_EVENTS.name] = args.num_trace_events
        observing.RT_INSPECT_MAX_EVENTS.get()
    print(
        f'INFO[0000] Running command "{shlex.join(mask_command(command))}" with profiling enabled',
        file=sys.stderr,
    )
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}", cause=str(error.strerror)) from None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="neuron-profile", description="The device's times are predicted.")
    parser.add_argument(
        "-v", "--version", action="version", version=f"%(prog)s {releases.selected().tools}+localneuron"
    )
    commands = parser.add_subparsers(required=True, metavar="<command>")
    for name, summary, add_arguments, action in (
        ("capture", "Execute a NEFF, and write its profile.", _add_capture_arguments, _capture),
        ("view", "Show a profile, or write it in another format.", viewing.add_arguments, viewing.run),
        ("inspect", "Run a command with profiling on.", _add_inspect_arguments, _inspect),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        add_arguments(command)
        command.set_defaults(action=action)
    args = parser.parse_args(argv)
    return run_command(lambda: args.action(args))
