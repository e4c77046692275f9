"""The command line, and `inspect`, which only sets variables."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

from localneuron import differences
from localneuron.cli.command import run_command
from localneuron.cli.neuron_profile import capturing, viewing
from localneuron.errors import InputError
from localneuron.masking import mask_command
from localneuron.settings import observing
from localneuron.targets import releases

differences.Matched(
    "`inspect --capture-system-profiles` and `--capture-device-profiles` turn those off.",
    "manual",
)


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
        ("capture", "Execute a NEFF, and write its profile.", capturing.add_arguments, capturing.run),
        ("view", "Show a profile, or write it in another format.", viewing.add_arguments, viewing.run),
        ("inspect", "Run a command with profiling on.", _add_inspect_arguments, _inspect),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        add_arguments(command)
        command.set_defaults(action=action)
    args = parser.parse_args(argv)
    return run_command(lambda: args.action(args))
