"""The options of `neuron-cc compile`."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from localneuron import differences
from localneuron.compiler.errors import BAD_USAGE, CompileError
from localneuron.compiler.flags import (
    PIPELINE_CORES,
    TUNING,
    Options,
    make_flag,
    note_tuning,
    suggestion,
    verbosity,
)
from localneuron.targets.chips import INF1
from localneuron.targets.instances import largest_of

differences.Matched(
    "`neuron-cc` casts every fp32 operator to bf16, unless `--fast-math` says otherwise.", "manual"
)

FRAMEWORKS = ("TENSORFLOW", "MXNET", "XLA")

# For each `--fp32-cast`: which operators are cast, to what, and the format of a fast transpose.
_CASTS = {
    "all": ("all", "bf16", None),
    "all-fp16": ("all", "fp16", None),
    "matmult": ("matmult", "bf16", "fp16"),
    "matmult-bf16": ("matmult", "bf16", "bf16"),
    "matmult-fp16": ("matmult", "fp16", "fp16"),
}
_PRESETS = {"all": ("fp32-cast-all", "fast-relayout"), "none": ("fp32-cast-matmult-bf16", "no-fast-relayout")}
_CAST_WORDS = tuple(f"fp32-cast-{name}" for name in _CASTS)
_RELAYOUTS = ("fast-relayout", "no-fast-relayout")


def _cores(text: str) -> int:
    most = largest_of(INF1).cores
    if not text.isdecimal() or len(text) > 9 or not 1 <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of cores from 1 to {most}")
    return int(text)


FLAGS = (
    make_flag("--framework", "The input's format.", type=str.upper, choices=FRAMEWORKS),
    make_flag("--io-config", "The inputs' shapes and types, and the outputs: JSON, or a file of it."),
    make_flag("--output", "The NEFF to write (default: out.neff).", metavar="FILE"),
    make_flag(
        f"{PIPELINE_CORES} --num-neuroncores", "The cores that the model spans.", type=_cores, metavar="N"
    ),
    make_flag(
        "--fast-math",
        "Which fp32 operators are rounded, and whether transposes are (default: all).",
        nargs="+",
        action="extend",
        choices=[*_PRESETS, *_CAST_WORDS, *_RELAYOUTS],
    ),
    make_flag(
        "--fp32-cast", "The older spelling of the cast. It wins over --fast-math.", choices=list(_CASTS)
    ),
    make_flag("--verbose", "What to print: DEBUG, INFO, WARN or ERROR.", type=verbosity),
    make_flag("--logfile", "A log to write.", "public log", metavar="FILE"),
    make_flag(
        "--enable-saturate-infinity",
        "Infinities that enter a matmul become the largest finite value.",
        action="store_true",
    ),
    make_flag(
        "--enable-fast-loading-neuron-binaries", "No effect: NEFFs are uncompressed.", action="store_true"
    ),
    make_flag("--enable-fast-context-switch", TUNING, action="store_true"),
    make_flag("--optlevel -O", TUNING, type=int, usual=2),
    *(
        make_flag(name, TUNING, action="store_true")
        for name in ("--batching_en", "--rematerialization_en", "--spill_dis", "--static-weights")
    ),
    *(
        make_flag(name, TUNING, metavar="VALUE")
        for name in ("--sb_size", "--enable-replication", "--tensor-layout-heuristics")
    ),
    make_flag(
        "--pipeline", "No effect: it chooses the stages whose files are kept.", "public log", nargs="+"
    ),
)


def usage_error(message: str, fix: str = "") -> CompileError:
    fix = fix or "See `neuron-cc compile --help` for the flags and their values."
    cause = "a compiler argument is wrong"
    return CompileError(BAD_USAGE, f"neuron-cc: error: {message}", cause=cause, fix=fix).of_inf1()


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise usage_error(message)


def add_flags(parser: argparse.ArgumentParser) -> None:
    for flag in FLAGS:
        parser.add_argument(*flag.names, help=flag.effect, **flag.keywords)


def _one_of(given: Sequence[str], rivals: Sequence[str], default: str) -> str:
    chosen = [word for word in rivals if word in given]
    if len(chosen) > 1:
        raise usage_error(f"argument --fast-math: {' and '.join(chosen)} are mutually exclusive")
    return chosen[0] if chosen else default


def _options(given: argparse.Namespace) -> Options:
    words = given.fast_math or ()
    cast, relayout = _PRESETS[_one_of(words, list(_PRESETS), "all")]
    cast, relayout = _one_of(words, _CAST_WORDS, cast), _one_of(words, _RELAYOUTS, relayout)
    operators, type, relayout_type = _CASTS[given.fp32_cast or cast.removeprefix("fp32-cast-")]
    return Options(
        framework=given.framework,
        target=INF1,
        auto_cast=operators,
        auto_cast_type=type,
        enable_saturate_infinity=given.enable_saturate_infinity,
        output=given.output or "out.neff",
        logfile=given.logfile,
        verbose=Options.verbose if given.verbose is None else given.verbose,
        pipeline_cores=given.neuroncore_pipeline_cores or 1,
        relayout_type=relayout_type if relayout == "fast-relayout" else None,
    )


def parse_command(words: Sequence[str]) -> tuple[Options, list[str], str | None]:
    """Return the options, the words that are not flags, and the value of `--io-config`."""
    parser = Parser(prog="neuron-cc compile", allow_abbrev=False, add_help=False)
    add_flags(parser)
    given, rest = parser.parse_known_args(list(words))
    for word in (word for word in rest if word.startswith("-")):
        raise usage_error(f"unrecognized arguments: {word}", suggestion(word, FLAGS))
    note_tuning(given, FLAGS)
    return _options(given), rest, given.io_config


def parse(words: Sequence[str] = ()) -> Options:
    """Parse the flags of a framework's compile, where every word must be a flag or its value."""
    options, stray, _ = parse_command(words)
    if stray:
        raise usage_error(f"unrecognized arguments: {' '.join(stray)}")
    return options
