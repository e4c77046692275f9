"""The command line of `neuron-explorer` and of `neuron-profile`, which it replaced, and `inspect`."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

from localneuron import differences
from localneuron.cli.command import add_version_argument, run_command
from localneuron.cli.neuron_profile import capturing, viewing
from localneuron.errors import DeviceError, InputError
from localneuron.masking import mask_command
from localneuron.settings import observing
from localneuron.targets import releases

_NO_SUCH_COMMAND = 127  # A shell's status.
_ANALYZE = differences.NotBuilt(
    "`neuron-profile analyze`, which ended in 2.28",
    "It serves Neuron's TensorBoard plugin, which is not built either. Use `view --output-format "
    "summary-text`.",
)
differences.Matched(
    "`neuron-explorer` exists from 2.27, and `neuron-profile` up to 2.29. With no release named, both do.",
    "manual",
)
differences.Matched(
    "`inspect --capture-system-profiles` and `--capture-device-profiles` turn those off.", "manual"
)


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    is_explorer = parser.get_default("is_explorer")
    parser.add_argument(
        "-o", "--output-dir", default="." if is_explorer else "./output", help="default: %(default)s"
    )
    kept = "the latest events of each core" if is_explorer else "the first events of each process"
    parser.add_argument("-n", "--num-trace-events", help=f"keep so many of {kept}")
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
            raise ValueError("there is none, as in: inspect python app.py")
    except ValueError as error:
        raise InputError("Invalid command", cause=str(error)) from None
    os.environ[observing.RT_INSPECT_ENABLE.name] = "1"
    os.environ[observing.RT_INSPECT_OUTPUT_DIR.name] = os.path.abspath(args.output_dir)
    os.environ[observing.RT_INSPECT_SYSTEM.name] = f"{not args.capture_system_profiles:d}"
    mode = "0" if args.capture_device_profiles else observing.RT_INSPECT_DEVICE.get() or "1"
    os.environ[observing.RT_INSPECT_DEVICE.name] = mode
    if args.num_trace_events is not None:
        limit = observing.RT_INSPECT_EVENTS_PER_CORE if args.is_explorer else observing.RT_INSPECT_MAX_EVENTS
        os.environ[limit.name] = args.num_trace_events
        limit.get()
    print(
        f'INFO[0000] Running command "{shlex.join(mask_command(command))}" with profiling enabled',
        file=sys.stderr,
    )
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}", cause=str(error.strerror)) from None


def _refuse_analyze() -> None:
    fix = "Use view --output-format summary-text."
    if (release := releases.selected()).has_profile_analyze:
        raise _ANALYZE.error(
            "neuron-profile analyze is not built", cause="nor is the plugin that it serves", fix=fix
        )
    raise DeviceError("Unknown command `analyze'", cause=f"Neuron {release.name} no longer has it", fix=fix)


def _show_schema() -> int:
    import yaml

    from localneuron.observe.profiles import tables

    print(yaml.safe_dump(tables.schema(), sort_keys=False), end="")
    return 0


def _run(name: str, argv: Sequence[str] | None) -> int:
    is_explorer, release = name == "neuron-explorer", releases.named()
    if release and not (release.has_neuron_explorer if is_explorer else release.has_neuron_profile):
        other = "neuron-profile" if is_explorer else "neuron-explorer"
        cause, fix = (
            f"Neuron {release.name} does not ship it",
            f"Use {other}, which takes the same arguments.",
        )
        print(DeviceError(f"{name}: command not found", cause=cause, fix=fix), file=sys.stderr)
        return _NO_SUCH_COMMAND
    parser = argparse.ArgumentParser(prog=name, description="The device's times are predicted.")
    add_version_argument(parser)
    rows = [
        ("capture", "Execute a NEFF, and write its profile.", capturing.add_arguments, capturing.run),
        ("view", "Show a profile, or write it in another format.", viewing.add_arguments, viewing.run),
        ("inspect", "Run a command with profiling on.", _add_inspect_arguments, _inspect),
    ]
    if is_explorer:
        parser.add_argument("--show-profile-schema", action="store_true", help="describe the Parquet tables")
        rows += [
            (
                "recommend",
                "Say what would make a NEFF faster.",
                viewing.add_recommend_arguments,
                viewing.recommend,
            )
        ]
    commands = parser.add_subparsers(metavar="<command>")
    for word, summary, add_arguments, action in rows:
        command = commands.add_parser(word, help=summary, description=summary)
        command.set_defaults(action=action, is_explorer=is_explorer)
        add_arguments(command)
    words = sys.argv[1:] if argv is None else list(argv)
    if words[:1] == ["analyze"] and not is_explorer:
        _refuse_analyze()
    args = parser.parse_args(words)
    if is_explorer and args.show_profile_schema:
        return _show_schema()
    if "action" not in args:
        parser.error("the following arguments are required: <command>")
    return args.action(args)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run("neuron-profile", argv))


def explorer_main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run("neuron-explorer", argv))
