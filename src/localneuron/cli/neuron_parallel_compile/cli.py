"""The command line of `neuron_parallel_compile`."""

import argparse
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from localneuron.cli.command import run_command
from localneuron.compiler import flags

LOGGER = logging.getLogger("NEURON_PARALLEL_COMPILE")  # For programs that wrap this command.

_BOTH = "collect-and-compile"
_WITH_SCRIPT = (_BOTH, "collect", "analyze")
_WITHOUT_SCRIPT = ("compile", "scan", "scan-with-failed", "clean", "clear-locks", "clear-neffs")


def get_hlos_from_run_log(trial_run_log: str | os.PathLike[str]) -> list[str]:
    """List the graphs that a trial run collected, from its log. The command itself needs no log."""
    text = Path(trial_run_log).read_text(errors="replace")
    return list(dict.fromkeys(re.findall(r"Extracting graphs \((.+)\) for ahead-of-time", text)))


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="neuron_parallel_compile",
        description="Collect a script's graphs in a trial run, and compile them into the cache side by side.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--command", choices=_WITH_SCRIPT + _WITHOUT_SCRIPT, default=_BOTH, help="default: %(default)s")
    add("--num_parallel", type=_count, metavar="N", help="workers (default: one for each CPU and 2 GiB)")
    add("--node_id", type=int, default=0, metavar="N", help="this machine, among those that share the cache")
    add("--world_size", type=_count, default=1, metavar="N", help="the machines that share the cache")
    add("--static_schedule", action="store_true", help="compile only this machine's share of the graphs")
    add("--parallel_compile_workdir", metavar="FOLDER", help="where to keep temporary files")
    add("--log_level", type=flags.verbosity, default=logging.INFO, help="info, warning or error")
    add("--analyze-output", default="model_analysis_result", metavar="FOLDER", help="default: %(default)s")
    add("--analyze-verbosity", type=int, choices=[1, 2], default=2, help="1 also lists HLO instructions")
    add("script", nargs=argparse.REMAINDER, metavar="[NAME=VALUE ...] COMMAND", help="a short training run")
    return parser


def _take_assignments(words: list[str]) -> list[str]:
    """Remove leading `NAME=VALUE` words and set them in this process, since they may name the cache."""
    words = words[1:] if words[:1] == ["--"] else words
    while words and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
        os.environ[assignment[1]] = assignment[2]
        words = words[1:]
    return words


def _run(arguments: Sequence[str]) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    args.script = _take_assignments(args.script)
    if not 0 <= args.node_id < args.world_size:
        parser.error(f"--node_id must be from 0 to {args.world_size - 1}, one less than --world_size")
    if not args.script and args.command == _BOTH:
        parser.print_help()
        return 0
    if not args.script and args.command in _WITH_SCRIPT:
        parser.error(f"--command {args.command} needs a script to run, as in: python train.py")

    # Imported late, so that a usage error or --help answers at once.
    from localneuron.cli.neuron_parallel_compile import commands

    # So that a scheduler's SIGTERM stops the script and the workers too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return commands.run(args)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(sys.argv[1:] if arguments is None else arguments))
