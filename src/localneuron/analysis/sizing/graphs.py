"""Record a rank's graphs, and ask the compiler for their memory and time.

A deep model's graph is never recorded. Each kind of layer is recorded in a shallow model, and what it adds
there is counted as often as the model has that layer.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from localneuron.analysis.prediction import options_for
from localneuron.analysis.sizing import flash
from localneuron.analysis.sizing.quantization import Precision
from localneuron.analysis.sizing.rank import Rank
from localneuron.analysis.sizing.structure import Layer, Structure
from localneuron.compiler import cost, memory
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.stages import Stage
from localneuron.compiler.cost.timing import Workload, time_stages
from localneuron.compiler.flags import FP8_FLAG
from localneuron.compiler.limits import MOST_INSTRUCTIONS, LargeTensor, large_tensors
from localneuron.compiler.memory import MemoryPlan
from localneuron.compiler.program import Program
from localneuron.frontends.torch.trace import record
from localneuron.libraries.decoder.graphs import Gradients
from localneuron.libraries.decoder.layout import Layout
from localneuron.libraries.decoder.mlp import EXPERT_BLOCK, MoeMlp
from localneuron.libraries.nxd.grid import recording_as

_MOST_EXPERT_BYTES = 512 * 2**20


class Step(NamedTuple):
    """What one graph does."""

    degree: int
    precision: Precision
    batch: int
    tokens: int
    cache_length: int = 0  # 0 for a forward and backward pass.
    recompute: str = ""
    lora_rank: int = 0


@dataclass(eq=False)
class _Shallow:
    """The graph of a model with a few layers. No pass that it meets depends on the chip."""

    program: Program
    weight_bytes: int
    cache_bytes: int
    trained: int  # Parameters.
    flash_tokens: int  # The sequence's length if attention is a kernel's, else 0.
    experts: tuple[tuple[int, int], ...]  # For each mixture that a kernel runs: its experts, and each's rows.
    _stages: dict[Any, list[Stage]] = field(default_factory=dict)

    @cached_property
    def live(self) -> list[memory.Buffer]:
        graph = self.program.graph
        live = memory.buffers(graph, memory.weight_nodes(self.program))
        return [self._blockwise(flash.as_kept(buffer, graph, self.flash_tokens)) for buffer in live]

    def _blockwise(self, buffer: memory.Buffer) -> memory.Buffer:
        """The experts' kernel works block by block, and never holds every expert's padded rows."""
        leading = buffer.node.result_types[0].shape[:-1]
        is_padded = any(leading in ((count, rows), (count, rows + 1)) for count, rows in self.experts)
        return buffer._replace(nbytes=min(buffer.nbytes, _MOST_EXPERT_BYTES)) if is_padded else buffer

    @cached_property
    def projections(self) -> int:
        return cost.projections_of(self.program)

    @cached_property
    def peak_bytes(self) -> int:
        return max(memory.live_bytes(self.program.graph, self.live))

    def stages(self, machine: Machine) -> list[Stage]:
        if (key := _core(machine)) not in self._stages:
            self._stages[key] = cost.stages_of(self.program, machine)
        return self._stages[key]


def _core(machine: Machine) -> tuple[int, int]:
    return machine.instance.chip.core_version, machine.lnc_size


def _record(model: Structure, layers: Sequence[Layer], step: Step, machine: Machine) -> _Shallow:
    options, dtype = options_for(machine.instance, [FP8_FLAG]), step.precision.dtype
    inputs = tuple(torch.empty(step.batch, step.tokens, dtype=torch.int32, device="meta") for _ in range(3))
    if step.cache_length:
        layout = Layout(dtype, for_inference=True)
    else:
        layout = Layout(dtype, sequence_parallel=step.tokens % step.degree == 0)
    with recording_as(0, step.degree):
        with torch.device("meta"):
            rank = Rank(model, layers, step.precision, layout)
            cache_bytes = rank.hold(step.batch, step.cache_length) if step.cache_length else 0
            if step.lora_rank:
                rank.add_adapters(step.lora_rank)
        if step.cache_length:
            aliases = {state: index for index, state in enumerate(rank.states(), 1)}
            program = record(rank, inputs[:2], options, aliases, separate_weights=True)
        else:
            program = record(
                Gradients(rank, partial(rank.loss, step.recompute)), inputs, options, separate_weights=True
            )
    trained = sum(x.numel() for x in rank.parameters() if x.requires_grad)
    is_flash = step.recompute != "none" and flash.is_used(step.tokens, is_training=not step.cache_length)
    mixtures = (x for x in rank.modules() if isinstance(x, MoeMlp) and step.cache_length)
    experts = tuple(
        (x.count, EXPERT_BLOCK + step.batch * step.tokens * x.active // x.count) for x in mixtures
    )
    return _Shallow(program, rank.weight_bytes(), cache_bytes, trained, step.tokens * is_flash, experts)


class Graph:
    """A graph of the whole depth on one kind of core, as a weighted sum of shallow ones."""

    def __init__(self, terms: dict[_Shallow, float], machine: Machine, keeps_activations: bool) -> None:
        self._terms, self._keeps_activations = terms, keeps_activations
        self.stages = [
            replace(stage, runs=stage.runs * times)  # type: ignore[arg-type]
            for shallow, times in terms.items()
            for stage in shallow.stages(machine)
            if times
        ]
        self.workload = Workload.of(self.stages)
        self.weight_bytes, self.cache_bytes, self.trained = map(
            self._total, ("weight_bytes", "cache_bytes", "trained")
        )
        self.instructions = round(sum(stage.instructions * stage.runs for stage in self.stages))

    def _total(self, name: str) -> int:
        return round(sum(getattr(shallow, name) * times for shallow, times in self._terms.items()))

    @cached_property
    def projections(self) -> int:
        return self._total("projections")

    @cached_property
    def large_tensor(self) -> LargeTensor | None:
        """A tensor that the compiler refuses for its size, if there is one."""
        return next((tensor for shallow in self._terms for tensor in large_tensors(shallow.program)), None)

    def device_seconds(self, machine: Machine) -> float:
        return time_stages(self.workload, machine).seconds

    def plan(self, machine: Machine, saved_bytes: int | None = None) -> MemoryPlan:
        """Plan the graph's memory. `saved_bytes` replaces what the layers keep for the backward pass."""
        fullest = max(self._terms, key=lambda shallow: shallow.peak_bytes)
        live, nodes = fullest.live, fullest.program.graph.nodes
        if self._keeps_activations:
            more = (self.peak_bytes if saved_bytes is None else saved_bytes) - fullest.peak_bytes
            live = [*live, memory.Buffer(nodes[0], more, 0, len(nodes) - 1)]
        plan = cost.plan_of(fullest.program, live, self.stages, machine)
        # Kernels have loops, and the libraries have a deep model compiled a few layers at a time.
        code = min(round(plan.code), MOST_INSTRUCTIONS * cost.INSTRUCTION_BYTES)
        return replace(plan, code=code, resident=self.weight_bytes + self.cache_bytes)

    @property
    def peak_bytes(self) -> int:
        return max(self._total("peak_bytes"), *(shallow.peak_bytes for shallow in self._terms))


class Graphs:
    """The graphs of one model. Each is recorded once, and fused once for each kind of core."""

    def __init__(self, model: Structure) -> None:
        self.model = model
        self._shallow: dict[tuple, _Shallow] = {}
        self._whole: dict[tuple, Graph] = {}

    def of(self, step: Step, machine: Machine, stages: int = 1) -> Graph:
        """Return a graph of the model, or of the mean one of its pipeline `stages`."""
        if (key := (step, _core(machine), stages)) not in self._whole:
            self._whole[key] = Graph(self._terms(step, machine, stages), machine, not step.cache_length)
        return self._whole[key]

    def _terms(self, step: Step, machine: Machine, stages: int) -> dict[_Shallow, float]:
        def shallow(*layers: Layer) -> _Shallow:
            if (key := (step, layers)) not in self._shallow:
                self._shallow[key] = _record(self.model, layers, step, machine)
            return self._shallow[key]

        # Only a second layer shows what one layer leaves in memory for the next. In decode that is little.
        base = 0 if step.cache_length and step.tokens == 1 else 1
        fraction = -(-self.model.depth // stages) / self.model.depth
        first = max(self.model.layers, key=lambda pair: pair[1])[0]
        terms: Any = Counter({shallow(*[first] * base): 1})
        for layer, count in self.model.layers:
            times = count * fraction - base * (layer == first)
            terms[shallow(*[layer] * (base + 1))] += times
            terms[shallow(*[layer] * base)] -= times
        return dict(terms)
