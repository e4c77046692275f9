"""The cost model, which predicts a graph's time on the device from its shapes, in linear time."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from localneuron.compiler import memory
from localneuron.compiler.cost.fusion import fuse
from localneuron.compiler.cost.stages import Stage
from localneuron.compiler.cost.tiling import EFFICIENT_TRANSFER_BYTES
from localneuron.compiler.cost.timing import Machine, Workload, time_stages
from localneuron.compiler.program import Program
from localneuron.graph.ir import Graph
from localneuron.targets.chips import MiB

__all__ = ["INSTRUCTION_BYTES", "Machine", "Schedule", "estimate", "projections_of", "stages_of"]

INSTRUCTION_BYTES = 64
_DESCRIPTOR_BYTES = 32  # Of one transfer: 16 that say where to read, and 16 that say where to write.
# The next three are read off the runtime's memory tables that users have published.
_MOST_RING_BYTES = 1536 * MiB  # Larger tensors move in longer transfers.
_COLLECTIVE_COPIES = 4  # It sends and receives through two buffers each.
_MOST_COLLECTIVE_BYTES = 128 * MiB  # A larger tensor passes through them in parts.


@dataclass(frozen=True)
class Schedule:
    """The predicted seconds of one execution. An engine's figure is its busy time at its published rate."""

    tensor: float
    vector: float
    scalar: float
    dma: float
    flops: int
    instructions: int
    collectives: float = 0.0
    elapsed: float = 0.0  # With stalls and waits. The earliest NEFFs lack it.

    @property
    def seconds(self) -> float:
        """The time on the device, without the launch and the transfers to and from the host."""
        return max(self.elapsed, self.tensor, self.vector, self.scalar, self.dma)


# `check` profiles the graph that has just been compiled.
_stages = weakref.WeakKeyDictionary[Graph, tuple[Hashable, list[Stage]]]()


def stages_of(program: Program, machine: Machine) -> list[Stage]:
    """Return the program's stages, which the caller must not change."""
    chip = machine.instance.chip
    wanted = chip, machine.lnc_size, *(parameter.role for parameter in program.parameters)
    key, stages = _stages.pop(program.graph, (None, []))
    if key != wanted:
        stages = fuse(program, chip, machine.lnc_size)
        _stages[program.graph] = wanted, stages
    return stages


def projections_of(program: Program) -> int:
    return sum(map(memory.is_projection, program.graph.nodes))


def _instructions(stages: Sequence[Stage]) -> int:
    return sum(stage.instructions * stage.runs for stage in stages)  # The compiler unrolls loops.


def schedule_of(stages: Sequence[Stage], machine: Machine) -> Schedule:
    workload = Workload.of(stages)
    timing = time_stages(workload, machine)
    tensor, vector, scalar, dma = (workload.runs @ workload.amounts / machine.rates).tolist()
    flops = sum(stage.flops * stage.runs for stage in stages)
    collectives = float(timing.collectives.sum())
    return Schedule(tensor, vector, scalar, dma, flops, _instructions(stages), collectives, timing.seconds)


def _dma_ring_bytes(stages: Sequence[Stage]) -> int:
    """The runtime builds the descriptors of spills and collectives when it loads a graph.

    Those of weights, inputs and outputs are generated as the graph runs, and take no memory.
    """
    moved = sum((s.spilled + (s.collective.nbytes if s.collective else 0)) * s.runs for s in stages)
    return min(int(moved // EFFICIENT_TRANSFER_BYTES) * _DESCRIPTOR_BYTES, _MOST_RING_BYTES)


def _collective_bytes(stages: Sequence[Stage]) -> int:
    sizes = (s.collective.nbytes for s in stages if s.collective and s.collective.ranks > 1)
    return min(_COLLECTIVE_COPIES * max(sizes, default=0), _MOST_COLLECTIVE_BYTES)


def plan_of(
    program: Program, live: list[memory.Buffer], stages: Sequence[Stage], machine: Machine
) -> memory.MemoryPlan:
    sbuf_bytes = machine.instance.chip.engines.sbuf_bytes * machine.lnc_size
    plan = memory.plan(program, live, sbuf_bytes, _instructions(stages) * INSTRUCTION_BYTES)
    return replace(plan, dma_rings=_dma_ring_bytes(stages), collectives=_collective_bytes(stages))


def estimate(program: Program, machine: Machine) -> tuple[memory.MemoryPlan, Schedule]:
    """Predict the memory and the time of a program that has been through the passes."""
    stages = stages_of(program, machine)
    live = memory.buffers(program.graph, memory.weight_nodes(program))
    return plan_of(program, live, stages, machine), schedule_of(stages, machine)
