"""The compiler's result: everything that a NEFF holds."""

from dataclasses import dataclass

from localneuron.compiler.cost import Schedule
from localneuron.compiler.memory import MemoryPlan
from localneuron.compiler.program import Program
from localneuron.hardware.chips import TARGETS, Chip


@dataclass(frozen=True)
class Compiled:
    program: Program
    target: str
    lnc_size: int
    flags: tuple[str, ...]
    memory: MemoryPlan
    schedule: Schedule

    @property
    def chip(self) -> Chip:
        return TARGETS[self.target]
