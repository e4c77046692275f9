"""The flags of `neuronx-cc compile`. One table drives the parser, the help and the compatibility page."""

import argparse
import difflib
import logging
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from typing import Any, NoReturn

from localneuron import differences, settings
from localneuron.compiler.errors import BAD_GRAPH, BAD_USAGE, CompileError
from localneuron.targets import releases
from localneuron.targets.chips import TARGETS, Chip
from localneuron.targets.releases import Release

PIPELINE_CORES = "--neuroncore-pipeline-cores"
FP8_FLAG = "--experimental-unsafe-fp8e4m3fn-as-fp8e4m3"

TUNING_FLAG = differences.IgnoredOption(
    "The flags of `neuronx-cc` and `neuron-cc` that tune the optimiser, such as `--model-type` and `-O`",
    "They change the device's speed and memory, and the predictions do not model that.",
)
UNDOCUMENTED_FLAG = differences.PossibleRefusal(
    "A flag of the compiler's `internal` and `experimental` families, which we cannot check.", "public log"
)
LNC_WITHOUT_TRN2 = differences.PossibleRefusal(
    "`--logical-nc-config=2` for Trn1 or Inf2. From 2.27 it is refused, with `NCC_EARG001`.",
    "manual",
    fix="Leave the flag out, or compile for trn2.",
)
ONE_SUBGRAPH_FLAG = differences.PossibleRefusal(
    "Two internal flags that fail, with `NCC_EDVR003` and `NCC_EDVR004`, if the compiler splits the graph.",
    "manual",
    fix="Leave the flag out.",
)
_NEED_ONE_SUBGRAPH = {
    "--disable-internal-call-graph": "EDVR003",
    "--internal-disable-dram-allocation": "EDVR004",
}
DOWNCASTS = ("dot", "scatter", "all_reduce", "reduce_scatter", "pow")

differences.Harmless(
    "With no release named, integers wrap when narrowed and are never computed in fp32. A value that the "
    "device would change in either way is reported. The faults that only later release notes reveal are not. "
    "Name 2.24 to get the device's values, and those reports."
)
UNNAMED = replace(
    releases.FIRST,
    adds_booleans_as_or=True,
    divides_integers_exactly=True,
    masked_softmax_is_nan=False,
    infinite_sum_is_nan=False,
)


def current_release() -> Release:
    """The release that new options are for. The passes know only that of their options."""
    return releases.selected() if settings.RELEASE.get() or settings.IMPLIED_RELEASE.get() else UNNAMED


def release_of_compiler(version: object) -> Release:
    return next(
        (each for each in (UNNAMED, *releases.RELEASES.values()) if each.neuronx_cc == version), UNNAMED
    )


differences.Matched("`trace` reads `NEURON_CC_FLAGS` too, ahead of `compiler_args`.", "inferred")


@dataclass(frozen=True)
class Options:
    framework: str | None = None
    target: str = ""
    auto_cast: str = "matmult"
    auto_cast_type: str = "bf16"
    logical_nc_config: int | None = None
    enable_mixed_precision_accumulation: bool = False
    enable_saturate_infinity: bool = False
    reinterprets_fp8: bool = False
    native_int64: str = "default"
    implicit_integer_downcast: str = "default"
    disable_hlo_operand_type_check: str = ""
    release: Release = field(default_factory=current_release, repr=False)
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
    def uses_neuron_cc(self) -> bool:
        return bool(self.target) and self.chip.uses_neuron_cc

    @property
    def lnc_size(self) -> int:
        sizes = self.chip.lnc_sizes
        return self.logical_nc_config if self.logical_nc_config in sizes else sizes[0]

    @property
    def has_integer_flags(self) -> bool:
        return "--native-int64" in self.release.new_flags

    @property
    def keeps_int64(self) -> bool:
        """Whether int64 is computed exactly, and not as int32."""
        is_wanted = {"default": self.release.native_int64, "enabled": True}.get(self.native_int64, False)
        return is_wanted and bool(self.target) and self.chip.has_gen3_instructions

    @property
    def may_keep_int64(self) -> bool:
        """Whether an unconfirmed default would compute int64 exactly."""
        is_open = self.native_int64 == "default" and "native_int64" in self.release.unconfirmed
        return is_open and bool(self.target) and self.chip.has_gen3_instructions

    @property
    def downcasts(self) -> Sequence[str]:
        """The operators that may compute their integers in a narrower type."""
        default = DOWNCASTS if self.release.downcasts_integers else ()
        words = {"default": default, "all": DOWNCASTS, "none": ()}
        return words.get(self.implicit_integer_downcast, self.implicit_integer_downcast.split(","))

    @property
    def may_refuse_downcasts(self) -> bool:
        """Whether an unconfirmed default would permit none."""
        return (
            self.implicit_integer_downcast == "default" and "downcasts_integers" in self.release.unconfirmed
        )

    @property
    def loses_integers(self) -> bool:
        """Whether downcasts and saturation give the device's values, or are only reported."""
        return self.release is not UNNAMED

    def code_flags(self) -> list[str]:
        """The flags that affect the compiled code, in a canonical spelling."""
        if self.uses_neuron_cc:
            return self._inf1_flags()
        switches = ("enable_mixed_precision_accumulation", "enable_saturate_infinity")
        choices = {name: getattr(self, name) for name in ("native_int64", "implicit_integer_downcast")}
        is_turned_off = (
            self.release.mixed_precision_accumulation and not self.enable_mixed_precision_accumulation
        )
        return [
            f"--target={self.target}",
            f"--logical-nc-config={self.lnc_size}",
            f"--auto-cast={self.auto_cast}",
            f"--auto-cast-type={self.auto_cast_type}",
            *(f"--{name.replace('_', '-')}" for name in switches if getattr(self, name)),
            *["--disable-mixed-precision-accumulation"] * is_turned_off,
            *(f"--{name.replace('_', '-')}={value}" for name, value in choices.items() if value != "default"),
            *[f"--internal-hlo2tensorizer-options={FP8_FLAG}"] * self.reinterprets_fp8,
        ]

    def _inf1_flags(self) -> list[str]:
        cast = f"{self.auto_cast}-{self.auto_cast_type}"
        is_short = cast == "all-bf16" or (cast, self.relayout_type) == ("matmult-bf16", "fp16")
        is_lossless = self.auto_cast == "matmult" and not self.relayout_type
        return [
            f"--fp32-cast={self.auto_cast if is_short else cast}",
            *["--fast-math=no-fast-relayout"] * is_lossless,
            *["--enable-saturate-infinity"] * self.enable_saturate_infinity,
            f"{PIPELINE_CORES}={self.pipeline_cores}",
        ]


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    effect: str
    evidence: str  # Where the flag is known from: the manual, or a public log.
    keywords: dict[str, Any]
    usual: Any = None  # The value that is the same as leaving the flag out.

    @property
    def destination(self) -> str:
        return self.names[0].lstrip("-").replace("-", "_")


def make_flag(names: str, effect: str, evidence: str = "manual", usual: Any = None, **keywords: Any) -> Flag:
    return Flag(tuple(names.split()), effect, evidence, keywords, usual)


def make_switch(names: str, effect: str, evidence: str = "manual") -> Flag:
    return make_flag(names, effect, evidence, action="store_true")


def _with_synonyms(**synonyms: str) -> Callable[[str], str]:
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


def _downcasts(text: str) -> str:
    names = [name.strip() for name in text.lower().split(",")]
    if names not in (["default"], ["all"], ["none"]) and not set(names) <= set(DOWNCASTS):
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r} (choose from default, all, none, or a list of {', '.join(DOWNCASTS)})"
        )
    return ",".join(sorted(set(names)))


TUNING = "No effect: it tunes the vendor's optimiser, and changes no value."


# These steer the compile cache. `trace` and the `neuronx-cc` command accept them, and use no cache.
CACHE_FLAGS = (
    make_flag("--cache_dir", "The compile cache: a folder, or `s3://bucket/prefix`.", metavar="URL"),
    make_flag(
        "--cache_size", "Evict stale cache entries above this many bytes (default: 100 GB).", type=_amount
    ),
    make_flag("--cache_ttl", "Days without use after which an entry is stale (default: 30).", type=_amount),
    make_switch("--no_cache", "Compile each lazy graph, and store nothing."),
    make_switch("--retry_failed_compilation", "Compile a graph again although its failure is cached."),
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
        "--target",
        "The chip to compile for.",
        type=_with_synonyms(),
        choices=[t for t, chip in TARGETS.items() if not chip.uses_neuron_cc],
    ),
    make_flag(
        "--auto-cast",
        "Which fp32 operators are rounded: those on the tensor engine, all, or none (the default from 2.27).",
        type=_with_synonyms(matmul="matmult"),
        choices=["matmult", "all", "none"],
    ),
    make_flag(
        "--auto-cast-type",
        "The format that they are rounded to (default: bf16).",
        type=_with_synonyms(),
        choices=["bf16", "fp16", "tf32", "fp8_e4m3"],
    ),
    make_flag(
        "--logical-nc-config -lnc --lnc",
        "Physical cores in a logical one, on trn2 and trn3 (default: 2).",
        type=int,
        choices=[1, 2],
    ),
    make_switch(
        "--enable-mixed-precision-accumulation",
        "Under `--auto-cast=all`, sums and the statistics made from them stay in fp32. The default from "
        "2.27.",
    ),
    make_flag(
        "--disable-mixed-precision-accumulation",
        "From 2.27. Turns that off.",
        action="store_false",
        dest="enable_mixed_precision_accumulation",
    ),
    make_flag(
        "--native-int64",
        "From 2.32. `enabled` computes int64 exactly, on trn2 and trn3. Otherwise it is int32.",
        type=_with_synonyms(),
        choices=["default", "enabled", "disabled"],
    ),
    make_flag(
        "--implicit-integer-downcast",
        "From 2.32. The operators that may lose integers' precision: all, none, or a list of "
        f"{', '.join(DOWNCASTS)}.",
        type=_downcasts,
        metavar="LIST",
    ),
    make_flag(
        "--disable-hlo-operand-type-check",
        "From 2.27. With `evrf_035`, a matmul of int64 gives no warning of that code.",
        "public client",
        type=_with_synonyms(),
        metavar="CODE",
    ),
    make_flag(
        "--activation-funcs-on-gpsimd",
        "From 2.34. No effect: activation functions are the host's, whichever engine computes them.",
        metavar="LIST",
    ),
    make_switch(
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
        type=_with_synonyms(**{"transformer-inference": "transformer", "cnn-training": "generic"}),
        choices=["generic", "transformer", "unet-inference"],
        usual="generic",
    ),
    make_flag(
        "--distribution-strategy --distribution_strategy",
        TUNING,
        type=_with_synonyms(nemo="llm-training"),
        choices=["generic", "llm-training"],
        usual="generic",
    ),
    make_flag("--optlevel -O", TUNING, type=int, choices=[1, 2, 3], usual=2),
    make_switch("--enable-experimental-O1", TUNING),
    make_switch("--enable-fast-context-switch", TUNING),
    make_switch("--disable-dge", TUNING),
    make_flag("--num-parallel-jobs", "No effect: a compile is one job.", type=int),
    make_switch("--enable-fast-loading-neuron-binaries", "No effect: NEFFs are always uncompressed."),
    make_flag("--tensorizer-options", TUNING, "public log"),
    make_flag("--layer-unroll-factor", TUNING, "public log", type=int),
    make_flag("--hbm-scratchpad-page-size", TUNING, "public log", type=int),
    make_flag("--execute-repetition", TUNING, "public client", type=int, usual=1),
    make_flag(
        "--pipeline", "No effect: it chooses the stages whose files are kept.", "public log", nargs="+"
    ),
    make_flag(
        "--temp-dir", "No effect: a compile has no temporary files.", "public client", metavar="FOLDER"
    ),
    *CACHE_FLAGS,
)

# The real compiler has many more flags of these families than any list that we could check them against.
UNDOCUMENTED_PREFIXES = tuple(
    f"--{verb}{family}-"
    for family in ("internal", "experimental")
    for verb in ("", "no-", "enable-", "disable-")
)


def usage_error(message: str, fix: str = "") -> CompileError:
    fix = fix or "See `neuronx-cc compile --help` for the flags and their values."
    return CompileError(BAD_USAGE, f"neuronx-cc: error: {message}", cause="a compiler flag is wrong", fix=fix)


class Parser(argparse.ArgumentParser):
    usage_error = staticmethod(usage_error)

    def error(self, message: str) -> NoReturn:
        raise self.usage_error(message)

    def parse_flags(
        self, words: Sequence[str], known: Sequence[Flag]
    ) -> tuple[argparse.Namespace, list[str]]:
        """Parse `words`, refuse unknown flags, and note those that only tune the real optimiser."""
        for word in (word for word in words if word.startswith("-") and word.endswith("=--")):
            self.error(f"argument {word[:-3]}: expected one argument")  # argparse would give an empty list.
        given, rest = self.parse_known_args(list(words))
        for word in (word for word in rest if word.startswith("-")):
            names = [name for flag in known for name in flag.names]
            near = difflib.get_close_matches(word.partition("=")[0], names, n=1)
            raise self.usage_error(
                f"unrecognized arguments: {word}", f"Did you mean {near[0]}?" if near else ""
            )
        for flag in known:
            if flag.effect is TUNING and getattr(given, flag.destination, None) not in (
                None,
                False,
                flag.usual,
            ):
                TUNING_FLAG.note(flag.names[0])
        return given, rest


def add_flags(parser: argparse.ArgumentParser) -> None:
    for flag in FLAGS:
        parser.add_argument(*flag.names, help=flag.effect, default=argparse.SUPPRESS, **flag.keywords)


def split(arguments: str | Sequence[str | os.PathLike[str] | int] | None) -> list[str]:
    """Split `compiler_args` into words. They are never handed to a shell."""
    if not isinstance(arguments, str):
        return [word for item in arguments or () for word in _words(str(item))]
    try:
        return shlex.split(arguments)
    except ValueError as error:
        raise usage_error(f"compiler_args {arguments!r}: {error}", "Balance the quotes.") from None


def _words(item: str) -> list[str]:
    """Split a list item such as `--flag value`. `--flag=a value` stays one word, as in a process's argv."""
    first, *rest = item.split(maxsplit=1) or [""]
    return split(item) if rest and first.startswith("-") and "=" not in first else [item] if first else []


@cache
def _parser() -> Parser:
    parser = Parser(prog="neuronx-cc compile", allow_abbrev=False, add_help=False)
    add_flags(parser)
    return parser


def _is_value(word: str) -> bool:
    """Whether a word that follows an undocumented flag is a value of it: neither a flag nor a model."""
    if word.startswith("-"):
        return " " in word.partition("=")[0] or word[1:2].isdecimal()
    return not (os.path.isfile(word) or os.path.isfile(os.path.join(word, "graph.hlo")))


def _undocumented(words: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Separate the undocumented flags, each with its values, from the other words."""
    documented = {name for flag in FLAGS for name in flag.names}
    found: list[list[str]] = []
    others, takes_values = [], False
    for word in words:
        if word.startswith(UNDOCUMENTED_PREFIXES) and word.partition("=")[0] not in documented:
            if takes_values and found[-1][-1].endswith("-options"):  # Those hold other tools' flags.
                found[-1].append(word)
            else:
                found.append([word])
                takes_values = "=" not in word
        elif takes_values and (_is_value(word) or found[-1][-1].endswith("-options")):
            found[-1].append(word)
        else:
            others.append(word)
            takes_values = False
    return found, others


def _has_flag(release: Release, name: str) -> bool:
    if name == "--disable-hlo-operand-type-check":  # No page dates it, but its values are error codes.
        return release.has_error_codes
    return name in release.new_flags or name not in releases.LATEST.new_flags


def _require(release: Release, has: Callable[[Release], bool], what: str, message: str) -> None:
    """Refuse what only a later release has."""
    if not has(release):
        first = next(each.name for each in releases.RELEASES.values() if has(each))
        raise CompileError(
            BAD_USAGE,
            f"neuronx-cc: error: {message}",
            cause=f"{what} came with Neuron {first}, and this is {release.name}",
            fix=f"Leave it out, or name release {first} or later, with --release or {settings.RELEASE.name}.",
        )


def _check_target(options: Options) -> None:
    target, size = options.target, options.logical_nc_config
    message = f"argument --target: invalid choice: {target!r}"
    _require(options.release, lambda each: target in each.targets, f"the target {target}", message)
    if size in (None, *options.chip.lnc_sizes):
        return
    cause = f"{target} has no logical cores of that size"
    if options.release.has_error_codes:
        text = f"[NCC_EARG001] Illegal argument(s): lnc={size} is not supported on {target}, only lnc=1 is."
        raise CompileError(BAD_GRAPH, text, cause=cause, fix=LNC_WITHOUT_TRN2.fix)
    cause += ", and later releases refuse it with NCC_EARG001"
    LNC_WITHOUT_TRN2.warn(f"The compiler may refuse --logical-nc-config={size}", cause=cause)


def parse_exactly(words: Sequence[str], **defaults: Any) -> tuple[Options, list[str]]:
    """Return the options that `words` give, and the words that are not flags. `defaults` may name a release.

    This reads only `words`. A caller that honours `NEURON_CC_FLAGS` puts those first.
    """
    release = defaults.pop("release", None) or current_release()
    undocumented, others = _undocumented(words)
    names = [word.partition("=")[0] for word in others]
    for name in names:
        _require(release, partial(_has_flag, name=name), name, f"unrecognized arguments: {name}")
    given, rest = _parser().parse_flags(others, FLAGS)
    if "--activation-funcs-on-gpsimd" in names:
        TUNING_FLAG.note("--activation-funcs-on-gpsimd")
    known = {each.name: getattr(given, each.name) for each in fields(Options) if each.name in given}
    for text in map(" ".join, undocumented):
        if FP8_FLAG in text:
            known["reinterprets_fp8"] = True
        elif code := _NEED_ONE_SUBGRAPH.get(text):
            cause = f"it fails with NCC_{code} if the compiler splits the graph, as it does a large one"
            ONE_SUBGRAPH_FLAG.warn(f"The compiler may refuse {text}", cause=cause)
        else:
            UNDOCUMENTED_FLAG.warn(
                f"The compiler flag {text} has no effect here",
                cause="it is one of the vendor's internal flags, and its name and values are not checked",
            )
    usual = {
        "auto_cast": release.default_cast,
        "enable_mixed_precision_accumulation": release.mixed_precision_accumulation,
    }
    options = Options(release=release, **{**usual, **defaults, **known})
    if options.target:
        _check_target(options)
    return options, rest
