"""The compiler's result: everything that a NEFF holds."""

from dataclasses import dataclass

from localneuron.compiler.cost import Schedule
from localneuron.compiler.flags import PIPELINE_CORES
from localneuron.compiler.memory import MemoryPlan
from localneuron.compiler.program import Program
from localneuron.targets.chips import TARGETS, Chip
from localneuron.targets.releases import Release


@dataclass(frozen=True)
class Compiled:
    program: Program
    target: str
    lnc_size: int
    flags: tuple[str, ...]
    memory: MemoryPlan
    schedule: Schedule
    release: Release  # The one that compiled it.

    @property
    def chip(self) -> Chip:
        return TARGETS[self.target]

    @property
    def pipeline_cores(self) -> int:
        """The number of cores that one copy of the model spans. `memory` is the plan for each of them."""
        counts = (flag.removeprefix(f"{PIPELINE_CORES}=") for flag in self.flags)
        return next((max(int(count), 1) for count in counts if count.isdecimal() and len(count) < 4), 1)
