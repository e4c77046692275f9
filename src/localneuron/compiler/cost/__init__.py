"""The cost model, which predicts a graph's time on the device from its shapes, in linear time."""

from collections.abc import Sequence
from dataclasses import dataclass

from localneuron.compiler import memory
from localneuron.compiler.cost.stages import Stage, fuse
from localneuron.compiler.cost.timing import Machine, Workload, time_stages
from localneuron.compiler.program import Program

__all__ = ["INSTRUCTION_BYTES", "Machine", "Schedule", "estimate", "stages_of"]

INSTRUCTION_BYTES = 64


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


def stages_of(program: Program, machine: Machine) -> list[Stage]:
    return fuse(program, machine.instance.chip, machine.lnc_size)


def schedule_of(stages: Sequence[Stage], machine: Machine) -> Schedule:
    workload = Workload.of(stages)
    timing = time_stages(workload, machine)
    tensor, vector, scalar, dma = (workload.runs @ workload.amounts / machine.rates).tolist()
    flops = sum(stage.flops * stage.runs for stage in stages)
    # The compiler unrolls loops.
    instructions = sum(stage.instructions * stage.runs for stage in stages)
    collectives = float(timing.collectives.sum())
    return Schedule(tensor, vector, scalar, dma, flops, instructions, collectives, timing.seconds)


def plan_of(
    program: Program, live: list[memory.Buffer], schedule: Schedule, machine: Machine
) -> memory.MemoryPlan:
    sbuf_bytes = machine.instance.chip.engines.sbuf_bytes * machine.lnc_size
    return memory.plan(program, live, sbuf_bytes, schedule.instructions * INSTRUCTION_BYTES)


def estimate(program: Program, machine: Machine) -> tuple[memory.MemoryPlan, Schedule]:
    """Predict the memory and the time of a program that has been through the passes."""
    schedule = schedule_of(stages_of(program, machine), machine)
    live = memory.buffers(program.graph, memory.weight_nodes(program))
    return plan_of(program, live, schedule, machine), schedule
