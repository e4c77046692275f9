"""What a decoder costs one core. Its layers are alike, so two shallow models tell of any depth."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

from localneuron.compiler import cost, memory
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import Workload, host_seconds, time_stages
from localneuron.compiler.program import Program, Role
from localneuron.libraries.decoder.config import DecoderConfig

_DEPTHS = 2, 3  # The first layer differs from the others, so both have one of those.


@dataclass(frozen=True)
class Footprint:
    """Bytes, but for the last."""

    weights: int
    cache: int
    io: int
    scratchpad: int  # Before SBUF's part is taken off.
    instructions: int


@dataclass(frozen=True)
class DecoderGraph:
    workloads: tuple[Workload, ...]  # At each of `_DEPTHS`.
    footprints: tuple[Footprint, ...]

    @classmethod
    def of(
        cls, record: Callable[[DecoderConfig], Program], config: DecoderConfig, machine: Machine
    ) -> "DecoderGraph":
        measured = [_measure(record(replace(config, layers=depth)), machine) for depth in _DEPTHS]
        return cls(*zip(*measured, strict=True))

    def device_seconds(self, layers: int, machine: Machine) -> float:
        shallow, deep = (time_stages(workload, machine).seconds for workload in self.workloads)
        return shallow + (deep - shallow) * (layers - _DEPTHS[0])

    def call_seconds(self, layers: int, machine: Machine) -> float:
        return self.device_seconds(layers, machine) + host_seconds(self.footprints[0].io, machine)

    def footprint(self, layers: int) -> Footprint:
        pairs = zip(*map(astuple, self.footprints), strict=True)
        return Footprint(
            *(shallow + max(deep - shallow, 0) * (layers - _DEPTHS[0]) for shallow, deep in pairs)
        )


def _measure(program: Program, machine: Machine) -> tuple[Workload, Footprint]:
    stages = cost.stages_of(program, machine)
    plan = memory.plan(program, memory.buffers(program.graph, memory.weight_nodes(program)), 0, 0)
    cache = sum(program.parameters[i].type.nbytes for i in program.indices(Role.STATE))
    instructions = sum(stage.instructions * stage.runs for stage in stages)
    weights = plan.constants + plan.resident - cache
    return Workload.of(stages), Footprint(weights, cache, plan.io, plan.scratchpad, instructions)
