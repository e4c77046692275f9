"""Run a graph beside its fp32 twin, layer by layer. Where they part, try cures until one works."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from localneuron.compiler import flags
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.flags import Options
from localneuron.compiler.inf1 import flags as inf1_flags
from localneuron.compiler.passes.cast import auto_cast, saturate
from localneuron.compiler.passes.demote import demote
from localneuron.compiler.passes.expand import expand
from localneuron.compiler.program import Program
from localneuron.errors import Source
from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Graph
from localneuron.hardware.chips import INF1
from localneuron.runtime.host import xla
from localneuron.runtime.host.checks import Checked
from localneuron.runtime.host.program import HostProgram
from localneuron.runtime.numerics import probes
from localneuron.runtime.numerics.probes import Reading

_JUMP = 4  # An error is out of line when it is this many times the largest before it.
_TO_FP32 = (("bf16", "f32"), ("f16", "f32"))
_INF1_CASTS: list[Mapping] = [
    {"auto_cast": operators, "auto_cast_type": name, "relayout_type": None}
    for operators, name in (("all", "fp16"), ("matmult", "bf16"), ("matmult", "fp16"))
]


class Variant(NamedTuple):
    options: Options
    dtypes: tuple[tuple[str, str], ...] = ()  # The program's own types that give way to others.


class Cure(NamedTuple):
    flags: str
    change: str  # To the program itself.
    error: float


@dataclass(frozen=True)
class Drift:
    layers: list[tuple[Source | None, float]]  # With each one's error.
    error: float  # The largest in any result. Infinite after an overflow.
    culprit: int | None = None  # A position in `layers`, if the error is over the limit.
    peak: float = 0.0  # The largest true magnitude up to the culprit.
    cure: Cure | None = None
    first_nan: int | None = None  # Where NaNs that reach a result begin, even in fp32.


def _types_in(graph: Graph) -> set[str]:
    return {type.dtype for node in (*graph.inputs, *graph.nodes) for type in node.result_types}


def _uncast(compiled: Compiled, options: Options) -> tuple[Graph, Options]:
    """For a NEFF that was loaded. Narrow parameters show that its narrow types are the model's own."""
    graph = compiled.program.graph
    if options.auto_cast == "none" or any(node.dtype in dict(_TO_FP32) for node in graph.inputs):
        return graph, replace(options, auto_cast="none")
    return probes.retyped(graph, dict(_TO_FP32)), options


class Study:
    def __init__(self, compiled: Compiled, recorded: Program | None) -> None:
        """`recorded` is the program before the compiler's passes, if it is known."""
        words = compiled.flags
        self._options = inf1_flags.parse(words) if compiled.target == INF1 else flags.parse_exactly(words)[0]
        if recorded is None:
            graph, self._options = _uncast(compiled, self._options)
        else:
            graph = demote(expand(recorded, self._options), self._options).graph
        self.parameters = len(graph.inputs)
        # With parameters of its own, it keeps none of the user's tensors alive.
        fresh = [ops.parameter(node.type) for node in graph.inputs]
        self._graph, self._probes = probes.probed(Graph(fresh, rewrite.apply(graph, fresh)))
        if self._options.auto_cast == "matmult" and not any(n.op in ops.MATRIX for n in self._graph.walk()):
            self._options = replace(self._options, auto_cast="none")  # The same graph, built only once.
        self._own_types = _types_in(self._graph) & dict(_TO_FP32).keys()
        self._hosts: dict[Variant, HostProgram] = {}

    def _read(self, variant: Variant, arguments: list[xla.Buffer]) -> list[Reading]:
        if variant not in self._hosts:
            program = Program.of(probes.retyped(self._graph, dict(variant.dtypes)))
            program = auto_cast(saturate(program, variant.options), variant.options)
            self._hosts[variant] = HostProgram(Checked(probes.summarised(program.graph), []), [], aliases={})
        return probes.readings([xla.copy_to_numpy(x) for x in self._hosts[variant].run(arguments)[0]])

    def _exact(self) -> Variant:
        return Variant(replace(self._options, auto_cast="none"), _TO_FP32 if self._own_types else ())

    def _final(self, errors: list[float]) -> float:
        return max(error for error, probe in zip(errors, self._probes, strict=True) if probe.is_result)

    def measure(self, arguments: list[xla.Buffer], limit: float) -> Drift | None:
        """None if the graph computes no floats."""
        if not self._probes:
            return None
        expected = self._read(self._exact(), arguments)

        def errors_of(variant: Variant) -> list[float]:
            return list(map(probes.error_of, self._read(variant, arguments), expected))

        errors = errors_of(Variant(self._options))
        layers = [(probe.source, error) for probe, error in zip(self._probes, errors, strict=True)]
        drift = Drift(layers, self._final(errors), first_nan=self._first_nan(expected))
        if drift.error <= limit:
            return drift
        culprit = _culprit(errors, drift.error, limit)
        peak = max((reading.peak for reading in expected[: culprit + 1] if reading.is_ordinary), default=0.0)
        tried = (
            Cure(words, change, self._final(errors_of(variant))) for words, change, variant in self._cures()
        )
        return replace(
            drift, culprit=culprit, peak=peak, cure=next((c for c in tried if c.error <= limit / 2), None)
        )

    def _first_nan(self, expected: list[Reading]) -> int | None:
        has_nan = [bool(np.isnan(reading.sample).any()) for reading in expected]
        reaches = any(nan and probe.is_result for nan, probe in zip(has_nan, self._probes, strict=True))
        return has_nan.index(True) if reaches else None

    def _cures(self) -> Iterator[tuple[str, str, Variant]]:
        """Those that cost the least speed come first."""
        options = self._options
        changes: list[Mapping] = []
        if options.auto_cast == "all":
            changes += [{"enable_mixed_precision_accumulation": True}, {"auto_cast": "matmult"}]
        if options.auto_cast != "none":
            changes += [{"auto_cast": "matmult", "auto_cast_type": name} for name in ("bf16", "fp16", "tf32")]
        changes = _INF1_CASTS if options.target == INF1 else [*changes, {"auto_cast": "none"}]
        candidates = [Variant(replace(options, **change)) for change in changes]
        own = [Variant(options, (("f16", "bf16"),))] * ("f16" in self._own_types)
        own += [Variant(options, _TO_FP32)] * bool(self._own_types)
        exact = [self._exact()] * (options.target != INF1)  # Inf1 multiplies no matrices in fp32.
        for variant in dict.fromkeys([*own[:-1], *candidates, *own[-1:], *exact]):
            if variant != Variant(options):
                words = [word for word in variant.options.code_flags() if word not in options.code_flags()]
                change = {(): "", _TO_FP32: "float32"}.get(variant.dtypes, "bfloat16 in place of float16")
                yield " ".join(words), change, variant


def _culprit(errors: list[float], final: float, limit: float) -> int:
    """The first layer whose error is out of line, or else the first that is over the limit."""
    if final == math.inf:
        return errors.index(math.inf)
    before = 0.0
    for position, error in enumerate(errors):
        if error > max(_JUMP * before, limit / 2, min(final, 1) / 100):
            return position
        before = max(before, error)
    return next(position for position, error in enumerate(errors) if error > limit)
