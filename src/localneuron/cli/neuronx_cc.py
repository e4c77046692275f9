"""`neuronx-cc`: compile an HLO protobuf to a NEFF."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from localneuron import settings
from localneuron.cli.command import run_command
from localneuron.cli.compiler_output import version_text, write_neff
from localneuron.compiler import flags, operators
from localneuron.targets import releases

_DEFAULT_LOG = "log-neuron-cc.txt"


def _parser() -> argparse.ArgumentParser:
    parser = flags.Parser(prog="neuronx-cc", description="The Neuron compiler, as localneuron simulates it.")
    parser.add_argument("--version", "-V", action="store_true", help="Print the version.")
    commands = parser.add_subparsers(dest="command", metavar="<command>")
    compiling = commands.add_parser("compile", help="Compile a model to a NEFF.", allow_abbrev=False)
    compiling.add_argument(
        "model", help="An HLO protobuf, or the model folder of a trace's compiler_workdir."
    )
    flags.add_flags(compiling)
    listing = commands.add_parser("list-operators", help="List the operators that the real compiler lists.")
    listing.add_argument("--framework", "-framework", type=str.upper, choices=["XLA"], required=True)
    return parser


def _compile(arguments: Sequence[str]) -> int:
    options, models = flags.parse_exactly([*settings.CC_FLAGS.get(), *arguments], logfile=_DEFAULT_LOG)
    required = {"<model_files>": models, "--framework": options.framework, "--target": options.target}
    if missing := [name for name, value in required.items() if not value]:
        raise flags.usage_error(f"the following arguments are required: {', '.join(missing)}")
    if len(models) > 1:
        raise flags.usage_error(
            f"the XLA framework takes one model file, not {len(models)}: {' '.join(models)}"
        )

    # Imported late, so that a usage error or --version answers at once.
    from localneuron.compiler import workdir
    from localneuron.compiler.pipeline import compile_program, reporting
    from localneuron.compiler.refusals import warn_of_possible_refusals

    with reporting(options, always_dots=True):
        compiled = compile_program(workdir.read_program(Path(models[0])), options)
        warn_of_possible_refusals(compiled)
        write_neff(compiled, options.output)
    return 0


def _run(arguments: Sequence[str]) -> int:
    if arguments[:1] == ["compile"] and {"-h", "--help"}.isdisjoint(arguments):
        return _compile(arguments[1:])
    given = _parser().parse_args(arguments)
    if not given.version and not given.command:
        raise flags.usage_error("name a command: compile or list-operators", "See `neuronx-cc --help`.")
    print(
        version_text(f"NeuronX Compiler version {releases.selected().neuronx_cc}")
        if given.version
        else "\n".join(operators.LISTED)
    )
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(list(sys.argv[1:] if arguments is None else arguments)))


if __name__ == "__main__":
    sys.exit(main())
