"""`neuron-cc`: compile a TensorFlow, MXNet or XLA model to a NEFF for Inf1."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from localneuron import differences
from localneuron.cli.command import run_command
from localneuron.cli.compiler_output import version_text, write_neff
from localneuron.compiler import operators
from localneuron.compiler.inf1 import flags
from localneuron.targets import releases

REMOTE_FILE = differences.NotBuilt(
    "`neuron-cc` on a URI other than `file://`",
    "It exits with an error, since only local files are read. Download the file first.",
)

if TYPE_CHECKING:
    from localneuron.compiler.program import Program

_FILES = {
    "TENSORFLOW": (1, "a frozen GraphDef or a SavedModel's folder"),
    "MXNET": (2, "a symbol's .json file and a .params file"),
    "XLA": (1, "one HLO protobuf"),
}


def _parser() -> argparse.ArgumentParser:
    parser = flags.Parser(prog="neuron-cc", description="Inf1's compiler, as localneuron simulates it.")
    parser.add_argument("--version", "-V", action="store_true", help="Print the version.")
    parser.add_argument("--verbose", help="As for compile.")
    commands = parser.add_subparsers(dest="command", metavar="<command>")
    compiling = commands.add_parser("compile", help="Compile a model to a NEFF.", allow_abbrev=False)
    compiling.add_argument("files", nargs="+", help="; ".join(f"{k}: {v[1]}" for k, v in _FILES.items()))
    flags.add_flags(compiling)
    listing = commands.add_parser("list-operators", help="List the operators that Inf1 takes.")
    listing.add_argument("--framework", type=str.upper, choices=flags.FRAMEWORKS, required=True)
    return parser


def _paths(framework: str, names: list[str]) -> list[Path]:
    count, what = _FILES[framework]
    if len(names) != count:
        raise flags.usage_error(f"the {framework} framework takes {what}, and was given {names or 'nothing'}")
    paths = [name.removeprefix("file://") for name in names]
    if remote := [path for path in paths if "://" in path]:
        raise REMOTE_FILE.error(
            f"Cannot fetch {remote[0]}", cause="only local files are read", fix="Download it."
        )
    return [Path(path) for path in paths]


def _read(framework: str, paths: list[Path], config_text: str | None) -> "Program":
    from localneuron.compiler import workdir

    config = flags.IoConfig({}, []) if config_text is None else flags.read_io_config(config_text)
    if framework == "MXNET":
        from localneuron.frontends.mxnet.compiling import program_of_files

        return program_of_files(paths, config)
    if framework == "TENSORFLOW":
        if not config.outputs:
            raise flags.usage_error("the TENSORFLOW framework needs --io-config, with at least one output")
        from localneuron.frontends.tensorflow.files import program_of

        return program_of(str(paths[0]), config.inputs, config.outputs)
    return workdir.read_program(paths[0])


def _compile(arguments: Sequence[str]) -> int:
    options, names, config = flags.parse_command(arguments)
    if not options.framework:
        raise flags.usage_error("the following arguments are required: --framework")
    paths = _paths(options.framework, names)

    # Imported late, so that a usage error or --version answers at once.
    from localneuron.compiler.errors import CompileError
    from localneuron.compiler.pipeline import compile_program, reporting

    with reporting(options, always_dots=True):
        try:
            program = _read(options.framework, paths, config)
        except CompileError as error:
            raise error.of_inf1() from None
        compiled = compile_program(program, options)
        write_neff(compiled, options.output)
    return 0


def _run(arguments: list[str]) -> int:
    # --verbose may stand before the command.
    first = arguments[0] if arguments else ""
    at = 2 if first == "--verbose" else int(first.startswith("--verbose="))
    if arguments[at : at + 1] == ["compile"] and {"-h", "--help"}.isdisjoint(arguments):
        return _compile(arguments[:at] + arguments[at + 1 :])
    given = _parser().parse_args(arguments)
    if not given.version and not given.command:
        raise flags.usage_error("name a command: compile or list-operators", "See `neuron-cc --help`.")
    print(
        version_text(f"Neuron Compiler version {releases.selected().neuron_cc}")
        if given.version
        else "\n".join(sorted(operators.INF1_BY_FRAMEWORK[given.framework]))
    )
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(list(sys.argv[1:] if arguments is None else arguments)))


if __name__ == "__main__":
    sys.exit(main())
