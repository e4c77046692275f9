"""`localneuron`: our own commands, apart from the vendor's."""

import argparse
import sys
from collections.abc import Sequence

from localneuron import version
from localneuron.cli import (
    check,
    compatibility,
    demo,
    doctor,
    install,
    libnrt,
    place,
    ps,
    replay,
    run,
    size,
    sysfs,
)
from localneuron.cli.command import run_command

# Each has `add_arguments` and `run`, and imports no framework until it runs.
_COMMANDS = {
    "demo": (demo, "Trace, save, reload and run a model, and check a faulty script."),
    "check": (check, "Say whether a script would compile, fit and stay accurate, and how fast it would be."),
    "size": (size, "Rank the instances that hold a language model, from its Hugging Face config."),
    "run": (run, "Run a command on a private instance."),
    "ps": (ps, "Run a command as a BytePS job on this host: a scheduler, servers and workers."),
    "replay": (replay, "Execute an HLO snapshot again, and compare with its recorded outputs."),
    "place": (place, "Say whether Kubernetes' Neuron scheduler would place a pod on an instance type."),
    "sysfs": (sysfs, "Bring the driver's sysfs tree up to date, and print its folder."),
    "libnrt": (libnrt, "Write the runtime's headers and libraries, for C, C++ and LibTorch programs."),
    "install": (install, "Install optimum-neuron or vLLM beside localneuron, with no CUDA download."),
    "doctor": (doctor, "Explain the environment: instance, versions, clashes, held cores and folders."),
    "compatibility": (compatibility, "Print what is built, what has no effect and what is not built."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="localneuron", description="AWS Neuron without the hardware.")
    parser.add_argument("--version", action="version", version=f"localneuron {version.LOCALNEURON}")
    commands = parser.add_subparsers(required=True, metavar="<command>")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(action=module.run)
    args = parser.parse_args(arguments)
    return run_command(lambda: args.action(args))


if __name__ == "__main__":
    sys.exit(main())
