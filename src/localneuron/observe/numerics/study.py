"""A numerics study: one graph that can be run again under any choice of casts, dtypes and rounding."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from localneuron.compiler import flags
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.flags import Options
from localneuron.compiler.inf1 import flags as inf1_flags
from localneuron.compiler.passes.cast import auto_cast, saturate
from localneuron.compiler.passes.expand import expand
from localneuron.compiler.pipeline import demote
from localneuron.compiler.program import Program
from localneuron.errors import NotBuiltError
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import NUMPY_TYPES, is_narrow_float
from localneuron.host import progress, xla
from localneuron.host.checks import Checked
from localneuron.host.interpreter import Library
from localneuron.host.program import HostProgram
from localneuron.host.rounding import scrambled
from localneuron.observe.numerics import rewrites
from localneuron.observe.numerics.rewrites import with_recorded_collectives
from localneuron.observe.numerics.step_structure import StepStructure
from localneuron.targets.formats import CAST_FORMATS

Arguments = list[xla.Buffer]
Summary = Callable[[Node], list[Node]]  # What is kept of one value.

_MOST_INTERPRETED_ELEMENTS = 2**26
_INF1_CASTS: list[Mapping] = [
    {"auto_cast": operators, "auto_cast_type": name, "relayout_type": None}
    for operators, name in (("all", "fp16"), ("matmult", "bf16"), ("matmult", "fp16"))
]


class Variant(NamedTuple):
    options: Options
    dtypes: tuple[tuple[str, str], ...] = ()  # The program's own types that give way to others.
    is_update_only: bool = False  # They give way in the optimizer alone, as with master weights.
    is_stochastic: bool = False


class Fix(NamedTuple):
    flags: str
    change: str  # To the program itself.
    error: float  # The error that remains with this fix.


def _options_of(compiled: Compiled) -> Options:
    words = compiled.flags
    return (
        inf1_flags.parse(words)
        if compiled.chip.uses_neuron_cc
        else flags.parse_exactly(words, release=compiled.release)[0]
    )


def _summarized(graph: Graph, summary: Summary) -> Graph:
    """Replace each output by its summary, which comes right after it, so that the value need not be kept."""
    summaries: dict[Node, list[Node]] = {}

    def build(node: Node, operands: list[Node]) -> Node:
        copy = node.clone(operands)
        if node in graph.output_set:
            summaries[copy] = summary(copy)
        return copy

    outputs = rebuild(graph, graph.inputs, build)
    return Graph(graph.inputs, [x for y in outputs for x in summaries.get(y) or summary(y)])


class Study:
    # A front end's prebuilt kernels. Most variants run once or twice, which would not repay a build.
    library: ClassVar[Library | None] = None

    def __init__(self, graph: Graph, options: Options) -> None:
        """Study `graph`, which has none of the compiler's casts."""
        self.parameters = len(graph.inputs)
        self.graph, self.exchanged = with_recorded_collectives(graph)
        has_matrices = any(node.op in ops.MATRIX for node in self.graph.walk())
        if options.auto_cast == "matmult" and not has_matrices and not options.relayout_type:
            options = replace(options, auto_cast="none")
        types = {type.dtype for node in (*graph.inputs, *graph.walk()) for type in node.result_types}
        self._own_types = sorted(filter(is_narrow_float, types))
        self.device = Variant(options)
        self.exact = Variant(replace(options, auto_cast="none"), tuple((t, "f32") for t in self._own_types))
        self._hosts: dict[Hashable, tuple[HostProgram, Arguments]] = {}

    @classmethod
    def of_recording(cls, program: Program, compiled: Compiled) -> "Study":
        options = _options_of(compiled)
        return cls(demote(expand(program, options), options).graph, options)

    @classmethod
    def of_neff(cls, graph: Graph, compiled: Compiled) -> "Study":
        options = _options_of(compiled)
        return cls(rewrites.without_casts(graph, options), options)

    @cached_property
    def structure(self) -> StepStructure:
        return StepStructure(self.graph)

    @property
    def has_short_range(self) -> bool:
        """Whether it computes anything in fp16 or fp8, which underflow long before fp32 does."""
        options = self.device.options
        is_cast = options.auto_cast != "none" and CAST_FORMATS[options.auto_cast_type].exponent_bits < 8
        return is_cast or any(dtype != "bf16" for dtype in self._own_types)

    def replayed(self, arrays: Sequence[np.ndarray]) -> Arguments:
        """Turn the collectives' recorded results into the arguments that replace them."""
        if [x.shape for x in arrays] != [node.shape for node in self.exchanged]:
            raise NotBuiltError("This graph cannot be run again", cause="its collectives were not recorded")
        with np.errstate(all="ignore"):
            pairs = zip(arrays, self.exchanged, strict=True)
            return [xla.from_numpy(x.astype(NUMPY_TYPES[node.dtype], copy=False)) for x, node in pairs]

    def run(
        self,
        variant: Variant,
        values: Sequence[Node],
        arguments: Arguments,
        summary: Summary | None = None,
        seed: int = 0,
    ) -> list[np.ndarray]:
        """Compute `values`, which are nodes of `graph`, or else the `summary` of each."""
        with progress.shown(f"Comparing the numerics of {len(self.graph.nodes):,} operators with fp32"):
            return self._run(variant, values, arguments, summary, seed)

    def _run(
        self,
        variant: Variant,
        values: Sequence[Node],
        arguments: Arguments,
        summary: Summary | None,
        seed: int,
    ) -> list[np.ndarray]:
        key = variant, tuple(values), summary
        if key not in self._hosts:
            graph = self._varied(*key)
            # Built code computes a long attention in tiles. Stochastic rounding takes many trials.
            is_large = any(x.size > _MOST_INTERPRETED_ELEMENTS for x in graph.nodes if x.op in ops.MATRIX)
            library = None if is_large or variant.is_stochastic else self.library
            host = HostProgram(Checked(graph, []), [], variant.is_stochastic, {}, library)
            self._hosts[key] = host, host.prepare({})
        host, salts = self._hosts[key]
        seeds = [xla.from_numpy(np.array(scrambled(seed), np.uint32))] if variant.is_stochastic else []
        return list(map(xla.to_numpy, host.run(arguments + seeds + salts)[0]))

    def _varied(self, variant: Variant, values: Sequence[Node], summary: Summary | None) -> Graph:
        kept = self.structure.up_to_backward if variant.is_update_only else ()
        program = Program.of(rewrites.retyped(Graph(self.graph.inputs, values), dict(variant.dtypes), kept))
        graph = auto_cast(saturate(program, variant.options), variant.options).graph
        return _summarized(graph, summary) if summary else graph

    def first_fix(self, error_of: Callable[[Variant], float], limit: float) -> Fix | None:
        """Run the candidates, those that cost the least speed first, until one keeps within `limit`."""
        used = self.device.options.code_flags()
        for variant in dict.fromkeys(self._candidates()):
            if variant != self.device and (error := error_of(variant)) <= limit:
                words = " ".join(word for word in variant.options.code_flags() if word not in used)
                change = "float32" if variant.dtypes == self.exact.dtypes else "bfloat16 in place of float16"
                return Fix(words, change if variant.dtypes else "", error)
        return None

    def _candidates(self) -> Iterator[Variant]:
        options = self.device.options
        if "f16" in self._own_types:
            yield Variant(options, (("f16", "bf16"),))
        changes: list[Mapping] = []
        if options.auto_cast == "all":
            changes += [{"enable_mixed_precision_accumulation": True}, {"auto_cast": "matmult"}]
        if options.auto_cast != "none":
            changes += [{"auto_cast": "matmult", "auto_cast_type": name} for name in ("bf16", "fp16", "tf32")]
        for change in _INF1_CASTS if options.uses_neuron_cc else [*changes, {"auto_cast": "none"}]:
            yield Variant(replace(options, **change))
        yield Variant(options, self.exact.dtypes)
        if not options.uses_neuron_cc:  # Inf1 multiplies no matrices in fp32.
            yield self.exact
