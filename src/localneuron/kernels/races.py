"""Find races between the two cores of a logical core, in the HBM that they share.

Between two barriers the first core runs before the second. The order matters, and so is a race, if the second
reads what only the first wrote, or changes what the first read or wrote. Writing one value twice is none.
Where only one core writes, the other may not care what it reads, so such a race is only a suspicion at first.
"""

from dataclasses import dataclass, field

import numpy as np

from localneuron.errors import Source
from localneuron.kernels.errors import assigned_at, report_hazard
from localneuron.kernels.ir import HBM, Access, Buffer, Kernel
from localneuron.kernels.memory import UNSIGNED, Memory, strided

_Places = np.ndarray | None


@dataclass
class _Marks:
    """What has happened to each byte of a buffer since the last barrier."""

    read: np.ndarray  # By the first core.
    written: np.ndarray  # By the first core, and not by the second since.
    first: dict[bool, Source | None] = field(default_factory=dict)  # The line of its last write, and read.
    # Once the second core writes over the first's marks: the bytes before that, the access and its line.
    conflict: tuple[np.ndarray, Access, Source | None] | None = None
    overwritten: np.ndarray | None = None  # `written`, as it was then.


def _shared(kernel: Kernel) -> set[Buffer]:
    """Return the buffers that both cores use and one writes."""
    if "shared" not in kernel.memo:
        lists = [instance.instructions for instance in kernel.instances]
        used = [{x.buffer for instruction in each for x in instruction.accesses()} for each in lists]
        written = {x.buffer for each in lists for instruction in each for x in instruction.dsts if x}
        kernel.memo["shared"] = {x for x in written.intersection(*used) if x.space == HBM}
    return kernel.memo["shared"]


def _is_marked(flags: np.ndarray, access: Access, places: _Places, keep: _Places) -> bool:
    dtype = UNSIGNED[access.dtype]
    if places is None:
        return bool(strided(flags, dtype, access).max())
    return bool(flags.view(dtype)[places if keep is None else places[keep]].any())


def _mark(flags: np.ndarray, access: Access, places: _Places, keep: _Places, is_set: bool) -> None:
    dtype = UNSIGNED[access.dtype]
    value = np.iinfo(dtype).max * is_set
    if places is None:
        strided(flags, dtype, access)[...] = value
    else:
        flags.view(dtype)[places if keep is None else places[keep]] = value


class Races:
    def __init__(self, kernel: Kernel, memory: Memory) -> None:
        self.core = 0
        self._shared, self._memory = _shared(kernel), memory
        self._marks: dict[Buffer, _Marks] = {}
        self.suspicions: dict[Source | None, tuple[Buffer, str]] = {}

    def _note(
        self, access: Access, places: _Places, keep: _Places, source: Source | None, writes: bool
    ) -> None:
        if (marks := self._marks.get(buffer := access.buffer)) is None:
            marks = self._marks[buffer] = _Marks(*np.zeros((2, buffer.nbytes), np.uint8))
        _mark(marks.written if writes else marks.read, access, places, keep, True)
        marks.first[writes] = source

    def read(self, access: Access, places: _Places, keep: _Places, source: Source | None) -> None:
        if access.buffer not in self._shared:
            return
        if self.core == 0:
            self._note(access, places, keep, source, False)
        elif (marks := self._marks.get(access.buffer)) and _is_marked(marks.written, access, places, keep):
            what = f"reads here what core 0 writes, at {marks.first[True]}"
            self.suspicions.setdefault(source, (access.buffer, what))

    def write(self, access: Access, places: _Places, keep: _Places, source: Source | None) -> None:
        if access.buffer not in self._shared:
            return
        if self.core == 0:
            self._note(access, places, keep, source, True)
        elif (marks := self._marks.get(access.buffer)) and any(
            _is_marked(flags, access, places, keep) for flags in (marks.read, marks.written)
        ):
            if marks.conflict is None:
                marks.conflict = self._memory.bytes_of(access).copy(), access, source
                marks.overwritten = marks.written.copy()
            _mark(marks.written, access, places, keep, False)

    def synchronize(self) -> None:
        """End a stretch between barriers."""
        for buffer, marks in self._marks.items():
            if marks.conflict and marks.overwritten is not None:
                before, access, source = marks.conflict
                changed = before != self._memory.bytes_of(access)
                if marks.overwritten[changed].any():
                    report_race(source, buffer, f"overwrites here what core 0 writes, at {marks.first[True]}")
                elif marks.read[changed].any():
                    what = f"overwrites here what core 0 reads, at {marks.first[False]}"
                    self.suspicions.setdefault(source, (buffer, what))
        self._marks.clear()


def report_race(source: Source | None, buffer: Buffer, what: str) -> None:
    name = assigned_at(buffer.source)
    report_hazard(
        f"The two cores race on {f'`{name}`' if name else 'a tensor'} in shared HBM",
        cause=f"core 1 {what}, and no barrier lies between them",
        fix="Give each core its own part by nl.program_id(0), or put nki.lnc.core_barrier between.",
        source=source,
    )
