"""`localneuron`: our own commands, apart from the vendor's."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from localneuron import version
from localneuron.cli.command import run_command

# Each is a module beside this one, which has `add_arguments` and `run`, and imports no framework until it
# runs.
_COMMANDS = {
    "demo": "Trace, save, reload and run a model, and check a faulty script.",
    "check": "Say whether a script would compile, fit and stay accurate, and how fast it would be.",
    "size": "Rank the instances that hold a language model, from its Hugging Face config.",
    "run": "Run a command on a private instance.",
    "ps": "Run a command as a BytePS job on this host: a scheduler, servers and workers.",
    "replay": "Execute an HLO snapshot again, and compare with its recorded outputs.",
    "place": "Say whether Kubernetes' Neuron scheduler would place a pod on an instance type.",
    "sysfs": "Bring the driver's sysfs tree up to date, and print its folder.",
    "libnrt": "Write the runtime's headers and libraries, for C, C++ and LibTorch programs.",
    "install": "Install optimum-neuron or vLLM beside localneuron, with no CUDA download.",
    "doctor": "Explain the environment: instance, versions, clashes, held cores and folders.",
    "compatibility": "Print what is built, what has no effect and what is not built.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="localneuron", description="AWS Neuron without the hardware.")
    parser.add_argument("--version", action="version", version=f"localneuron {version.LOCALNEURON}")
    commands = parser.add_subparsers(required=True, metavar="<command>")
    arguments = sys.argv[1:] if arguments is None else arguments
    named = next((word for word in arguments if not word.startswith("-")), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == named:  # Importing the others would delay every verdict.
            module = import_module(f"localneuron.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(action=module.run)
    args = parser.parse_args(arguments)
    return run_command(lambda: args.action(args))


if __name__ == "__main__":
    sys.exit(main())
