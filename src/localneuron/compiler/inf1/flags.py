"""The flags of `neuron-cc compile`, and the JSON of its `--io-config`."""

import argparse
import json
import math
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from localneuron import differences
from localneuron.compiler import flags
from localneuron.compiler.errors import BAD_USAGE, CompileError
from localneuron.compiler.flags import PIPELINE_CORES, TUNING, Options, make_flag, make_switch, verbosity
from localneuron.graph.types import ELEMENT_TYPES, TensorType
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
_TUNING_SWITCHES = ("--batching_en", "--rematerialization_en", "--spill_dis", "--static-weights")
_TUNING_VALUES = ("--sb_size", "--enable-replication", "--tensor-layout-heuristics")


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
    make_switch(
        "--enable-saturate-infinity", "Infinities that enter a matmul become the largest finite value."
    ),
    make_switch("--enable-fast-loading-neuron-binaries", "No effect: NEFFs are uncompressed."),
    make_switch("--enable-fast-context-switch", TUNING),
    make_flag("--optlevel -O", TUNING, type=int, usual=2),
    *(make_switch(name, TUNING) for name in _TUNING_SWITCHES),
    *(make_flag(name, TUNING, metavar="VALUE") for name in _TUNING_VALUES),
    make_flag(
        "--pipeline", "No effect: it chooses the stages whose files are kept.", "public log", nargs="+"
    ),
)


def usage_error(message: str, fix: str = "") -> CompileError:
    fix = fix or "See `neuron-cc compile --help` for the flags and their values."
    cause = "a compiler argument is wrong"
    return CompileError(BAD_USAGE, f"neuron-cc: error: {message}", cause=cause, fix=fix).of_inf1()


class Parser(flags.Parser):
    usage_error = staticmethod(usage_error)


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
    given, rest = parser.parse_flags(words, FLAGS)
    return _options(given), rest, given.io_config


def parse(words: Sequence[str] = ()) -> Options:
    """Parse the flags of a framework's compile, where every word must be a flag or its value."""
    options, stray, _ = parse_command(words)
    if stray:
        raise usage_error(f"unrecognized arguments: {' '.join(stray)}")
    return options


differences.Harmless(
    "A NEFF's tensors are `input0` and `output0` onwards, in the order of `--io-config`.", "manual"
)

MAX_BYTES = 2**22
MAX_RANK = 32
MAX_ELEMENTS = 2**40
_TYPES = {numpy.name: name for numpy, name in ELEMENT_TYPES.items()}
_EXAMPLE = 'Write it as {"inputs": {"data": [[1, 3, 224, 224], "float32"]}, "outputs": ["name"]}.'


class IoConfig(NamedTuple):
    inputs: dict[str, TensorType]
    outputs: list[str]


def _invalid_config(why: str) -> CompileError:
    return usage_error(f"argument --io-config: {why}", _EXAMPLE)


def _config_text(text: str) -> str | bytes:
    if text.lstrip().startswith("{"):
        return text
    path = Path(text.removeprefix("file://"))
    try:
        if not path.is_file():
            raise _invalid_config(f"{reprlib.repr(text)} is neither a JSON object nor a local file")
        if path.stat().st_size > MAX_BYTES:
            raise _invalid_config(f"{path} has over {MAX_BYTES} bytes")
        return path.read_bytes()
    except OSError as error:
        raise _invalid_config(f"cannot read {reprlib.repr(text)}: {error.strerror}") from None


def _input_type(name: str, entry: Any) -> TensorType:
    match entry:
        case [list(shape), str(dtype)] if all(type(size) is int and size > 0 for size in shape):
            if len(shape) > MAX_RANK or math.prod(shape) > MAX_ELEMENTS:
                raise _invalid_config(f"the input {name!r} has over {MAX_RANK} dimensions or 2**40 elements")
            if dtype not in _TYPES:
                raise _invalid_config(f"the input {name!r} has the unknown type {reprlib.repr(dtype)}")
            return TensorType(tuple(shape), _TYPES[dtype])
    raise _invalid_config(f"the input {name!r} needs sizes above 0 and a type, and has {reprlib.repr(entry)}")


def read_io_config(text: str) -> IoConfig:
    """Parse `--io-config`, whose value is JSON or the name of a JSON file."""
    contents = _config_text(text)
    try:
        config = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise _invalid_config(f"it is not JSON ({error})") from None
    match config:
        case {"inputs": dict(inputs), "outputs": list(outputs)} if all(isinstance(x, str) for x in outputs):
            return IoConfig({name: _input_type(name, entry) for name, entry in inputs.items()}, outputs)
    raise _invalid_config('it needs an object "inputs" and a list of names "outputs"')
