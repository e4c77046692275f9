"""The options of `neuronx-cc compile`, declared once."""

import argparse
import difflib
import logging
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, NoReturn

from localneuron import settings
from localneuron.compiler.errors import BAD_USAGE, CompileError
from localneuron.errors import warn
from localneuron.hardware.chips import INF1, TARGETS, Chip

PIPELINE_CORES = "--neuroncore-pipeline-cores"


@dataclass(frozen=True)
class Options:
    framework: str | None = None
    target: str = ""
    auto_cast: str = "matmult"
    auto_cast_type: str = "bf16"
    logical_nc_config: int | None = None
    enable_mixed_precision_accumulation: bool = False
    enable_saturate_infinity: bool = False
    output: str = "file.neff"
    logfile: str | None = None
    verbose: int = logging.WARNING
    # Only Inf1's compiler sets these.
    pipeline_cores: int = 1
    relayout_type: str | None = None  # The format that a transpose passes through, if it is lossy.

    @property
    def chip(self) -> Chip:
        return TARGETS[self.target]

    @property
    def lnc_size(self) -> int:
        sizes = self.chip.lnc_sizes
        return self.logical_nc_config if self.logical_nc_config in sizes else sizes[0]

    def code_flags(self) -> list[str]:
        """The flags that decide the compiled code, in one fixed spelling."""
        if self.target == INF1:
            return self._inf1_flags()
        switches = ("enable_mixed_precision_accumulation", "enable_saturate_infinity")
        return [
            f"--target={self.target}",
            f"--logical-nc-config={self.lnc_size}",
            f"--auto-cast={self.auto_cast}",
            f"--auto-cast-type={self.auto_cast_type}",
            *(f"--{name.replace('_', '-')}" for name in switches if getattr(self, name)),
        ]

    def _inf1_flags(self) -> list[str]:
        cast = f"{self.auto_cast}-{self.auto_cast_type}"
        is_short = cast == "all-bf16" or (cast, self.relayout_type) == ("matmult-bf16", "fp16")
        is_lossless = self.auto_cast == "matmult" and not self.relayout_type
        return [
            f"--fp32-cast={self.auto_cast if is_short else cast}",
            *["--fast-math=no-fast-relayout"] * is_lossless,
            f"{PIPELINE_CORES}={self.pipeline_cores}",
        ]


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    effect: str
    evidence: str  # Where the flag is known from: the manual, or a public log.
    keywords: dict[str, Any]


def make_flag(names: str, effect: str, evidence: str = "manual", **keywords: Any) -> Flag:
    return Flag(tuple(names.split()), effect, evidence, keywords)


def suggestion(word: str, known: Sequence[Flag]) -> str:
    near = difflib.get_close_matches(word.partition("=")[0], [name for f in known for name in f.names], n=1)
    return f"Did you mean {near[0]}?" if near else ""


def _switch(names: str, effect: str, evidence: str = "manual") -> Flag:
    return make_flag(names, effect, evidence, action="store_true")


def _spelt(**synonyms: str) -> Callable[[str], str]:
    return lambda text: synonyms.get(text.lower(), text.lower())


_LEVELS = {"debug": 10, "info": 20, "warning": 30, "warn": 30, "error": 40, "critical": 50}


def verbosity(text: str) -> int:
    if text.isdecimal():
        return int(text)
    if text.lower() not in _LEVELS:
        raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose from {', '.join(_LEVELS)})")
    return _LEVELS[text.lower()]


def _amount(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


TUNING = "No effect: it tunes the vendor's optimiser, and changes no value."

# These steer the compile cache. `trace` and the `neuronx-cc` command accept them, and use no cache.
CACHE_FLAGS = (
    make_flag("--cache_dir", "The compile cache: a folder, or `s3://bucket/prefix`.", metavar="URL"),
    make_flag(
        "--cache_size", "Evict stale cache entries above this many bytes (default: 100 GB).", type=_amount
    ),
    make_flag("--cache_ttl", "Days without use after which an entry is stale (default: 30).", type=_amount),
    _switch("--no_cache", "Compile each lazy graph, and store nothing."),
    _switch("--retry_failed_compilation", "Compile a graph again although its failure is cached."),
    make_flag("--log_level", "What the cache logs: info (the default), warning or error.", type=verbosity),
    make_flag(
        "--dump --compile_workdir",
        "Also write each lazy graph's HLO and NEFF to this folder.",
        "public log",
        metavar="FOLDER",
    ),
)

FLAGS = (
    make_flag("--framework", "The input's format.", type=str.upper, choices=["XLA"]),
    make_flag(
        "--target", "The chip to compile for.", type=_spelt(), choices=[t for t in TARGETS if t != INF1]
    ),
    make_flag(
        "--auto-cast",
        "Which fp32 operators are rounded: those on the tensor engine (the default), all, or none.",
        type=_spelt(matmul="matmult"),
        choices=["matmult", "all", "none"],
    ),
    make_flag(
        "--auto-cast-type",
        "The format that they are rounded to (default: bf16).",
        type=_spelt(),
        choices=["bf16", "fp16", "tf32", "fp8_e4m3"],
    ),
    make_flag(
        "--logical-nc-config -lnc --lnc",
        "Physical cores in a logical one, on trn2 (default: 2).",
        type=int,
        choices=[1, 2],
    ),
    _switch(
        "--enable-mixed-precision-accumulation",
        "Under `--auto-cast=all`, sums and the statistics made from them stay in fp32.",
    ),
    _switch(
        "--enable-saturate-infinity",
        "Infinities that enter the tensor engine become the largest finite value. No effect on trn2.",
    ),
    make_flag("--output", "The NEFF to write (default: file.neff).", metavar="FILE"),
    make_flag("--logfile", "The log to write (the command's default: log-neuron-cc.txt).", metavar="FILE"),
    make_flag("--verbose", "What to print: debug, info, warning, error or critical.", type=verbosity),
    make_flag(
        "--model-type",
        TUNING,
        # The manual lists neither, but samples set them.
        type=_spelt(**{"transformer-inference": "transformer", "cnn-training": "generic"}),
        choices=["generic", "transformer", "unet-inference"],
    ),
    make_flag(
        "--distribution-strategy --distribution_strategy",
        TUNING,
        type=_spelt(nemo="llm-training"),
        choices=["generic", "llm-training"],
    ),
    make_flag("--optlevel -O", TUNING, type=int, choices=[1, 2, 3]),
    _switch("--enable-experimental-O1", TUNING),
    _switch("--enable-fast-context-switch", TUNING),
    _switch("--disable-dge", TUNING),
    make_flag("--num-parallel-jobs", "No effect: a compile is one job.", type=int),
    _switch("--enable-fast-loading-neuron-binaries", "No effect: NEFFs are always uncompressed."),
    make_flag("--tensorizer-options", TUNING, "public log"),
    make_flag("--layer-unroll-factor", TUNING, "public log", type=int),
    make_flag("--hbm-scratchpad-page-size", TUNING, "public log", type=int),
    make_flag("--pipeline", TUNING, "public log", nargs="+"),
    *CACHE_FLAGS,
)

# The real compiler has many more flags of these families than any list that we could check them against.
UNDOCUMENTED_PREFIXES = ("--internal-", "--enable-internal-", "--disable-internal-")


def usage_error(message: str, fix: str = "") -> CompileError:
    fix = fix or "See `neuronx-cc compile --help` for the flags and their values."
    return CompileError(BAD_USAGE, f"neuronx-cc: error: {message}", cause="a compiler flag is wrong", fix=fix)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise usage_error(message)


def add_flags(parser: argparse.ArgumentParser) -> None:
    for flag in FLAGS:
        parser.add_argument(*flag.names, help=flag.effect, default=argparse.SUPPRESS, **flag.keywords)


def split(arguments: str | Sequence[str | os.PathLike[str] | int] | None) -> list[str]:
    """`compiler_args` as words. Nothing here or later hands them to a shell."""
    if not isinstance(arguments, str):
        return [word for item in arguments or () for word in _words(str(item))]
    try:
        return shlex.split(arguments)
    except ValueError as error:
        raise usage_error(f"compiler_args {arguments!r}: {error}", "Balance the quotes.") from None


def _words(item: str) -> list[str]:
    """Lists often hold `--flag value` as one item. `--flag=a value` is one word, as it is for a process."""
    first, *rest = item.split(maxsplit=1) or [""]
    return split(item) if rest and first.startswith("-") and "=" not in first else [item] if first else []


def parse(arguments: Sequence[str], **defaults: Any) -> tuple[Options, list[str]]:
    """The options that `NEURON_CC_FLAGS` and then `arguments` give, and the words that are no flags."""
    return parse_exactly([*settings.CC_FLAGS.get(), *arguments], **defaults)


@cache
def _parser() -> Parser:
    parser = Parser(prog="neuronx-cc compile", allow_abbrev=False, add_help=False)
    add_flags(parser)
    return parser


def parse_exactly(words: Sequence[str], **defaults: Any) -> tuple[Options, list[str]]:
    given, rest = _parser().parse_known_args(list(words))
    for word in rest:
        if word.startswith(UNDOCUMENTED_PREFIXES):
            warn(
                f"The compiler flag {word} has no effect here",
                cause="it is one of the vendor's internal flags",
            )
        elif word.startswith("-"):
            raise usage_error(f"unrecognized arguments: {word}", suggestion(word, FLAGS))
    known = {field.name: getattr(given, field.name) for field in fields(Options) if field.name in given}
    return Options(**{**defaults, **known}), [word for word in rest if not word.startswith("-")]
