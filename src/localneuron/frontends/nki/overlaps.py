"""Directly allocated tiles that share addresses.

Each tile has a buffer of its own. Before one is read, whatever other tiles have since written over it is
copied in, so that the kernel reads what the device would.
"""

import itertools
import weakref

import numpy as np

from localneuron import differences
from localneuron.frontends.nki.errors import KernelError
from localneuron.frontends.nki.reporting import Reporter
from localneuron.kernels.ir import FREE, PSUM, SBUF, Access, Buffer, Instruction
from localneuron.targets.chips import PARTITIONS, Engines
from localneuron.targets.scratchpads import PSUM_BYTES, QUADRANT, partition_bytes

_TEXT = "A directly allocated tile is read after another tile has overwritten it"
_FIX = "Give tiles that are live together addresses of their own, as with more tiles in mod_alloc."
_IN_SBUF = differences.WrongResult(
    "Directly allocated SBUF tiles that overlap overwrite each other.", "manual", fix=_FIX
)
_IN_PSUM = differences.Refusal(
    "Directly allocated PSUM tiles cannot be live in one bank together (`SCH713`).",
    "manual",
    fix=_FIX,
    raises=KernelError,
)


def _bytes_of(buffer: Buffer, rows: range, columns: range) -> Access:
    """`rows` and `columns` are addresses."""
    assert buffer.address
    offset = (rows.start - buffer.address[0]) * buffer.row_bytes + columns.start - buffer.address[1]
    return Access(buffer, "ui8", offset, (len(rows), len(columns)), (buffer.row_bytes, 1))


class Owners:
    """Which tile last wrote each byte of each quadrant, and when. A tile's id is when it first wrote."""

    def __init__(self, engines: Engines) -> None:
        capacities = {SBUF: partition_bytes(engines), PSUM: PSUM_BYTES}
        self._maps = {
            space: np.zeros((2, PARTITIONS // QUADRANT, nbytes), np.int32)
            for space, nbytes in capacities.items()
        }
        self._born: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self._latest: dict[tuple, Buffer] = {}  # At each place. Its contents must outlive its last use.
        self._clock = itertools.count(1)

    def _under(self, access: Access) -> tuple[np.ndarray, int, int]:
        """Its part of the map, and that part's first quadrant and byte."""
        buffer = access.buffer
        assert buffer.address
        first, count = access.first_partition, access.shape[0]
        if not access.is_by_partition:
            first, count = buffer.address[0], buffer.partitions
        low, high = (buffer.address[1] + end for end in access.byte_range())
        quadrants = slice(first // QUADRANT, (first + count - 1) // QUADRANT + 1)
        return self._maps[buffer.space][:, quadrants, low:high], quadrants.start, low

    def add(self, report: Reporter, instruction: Instruction) -> list[Instruction]:
        """The copies that must run before `instruction`."""
        copies = []
        for access in instruction.reads() + [x for x in instruction.dsts if x and instruction.combine]:
            if access.buffer.address and (born := self._born.get(access.buffer)):
                (owners, times), quadrant, low = self._under(access)
                if (is_lost := (owners != born) & (times > born)).any():
                    _tell(report, access.buffer, instruction)
                    copies += self._copies(access.buffer, owners * is_lost, quadrant, low, instruction)
        for written in instruction.dsts:
            if written and (buffer := written.buffer).address:
                now, under = next(self._clock), self._under(written)[0]
                under[0], under[1] = self._born.setdefault(buffer, now), now
                self._latest[buffer.space, buffer.address, buffer.partitions, buffer.row_bytes] = buffer
        return copies

    def _copies(
        self, victim: Buffer, owners: np.ndarray, quadrant: int, low: int, reader: Instruction
    ) -> list[Instruction]:
        writers, copies = {born: buffer for buffer, born in self._born.items()}, []
        for top, row in zip(itertools.count(quadrant * QUADRANT, QUADRANT), owners, strict=False):
            edges = [0, *(np.flatnonzero(np.diff(row)) + 1).tolist(), len(row)]
            for start, stop in itertools.pairwise(edges):
                if writer := writers.get(int(row[start])):
                    ends = (x.address[0] + x.partitions for x in (victim, writer) if x.address)
                    place = range(top, min(top + QUADRANT, *ends)), range(low + start, low + stop)
                    dst, src = _bytes_of(victim, *place), _bytes_of(writer, *place)
                    copies.append(Instruction("copy", FREE, (dst,), (src,), (), reader.source))
        return copies


def _tell(report: Reporter, buffer: Buffer, reader: Instruction) -> None:
    assert buffer.address
    partition, byte = buffer.address
    cause = (
        f"the tile from {buffer.source} lies at partition {partition}, byte {byte} of "
        f"{buffer.space.upper()}, which another one used meanwhile"
    )
    if buffer.space == PSUM:
        text = f"[SCH713] Violation of accumulation group interleaving. {_TEXT}"
        report.refuse_compiling(_IN_PSUM, text, cause=cause, source=reader.source)
    else:
        report.once(
            _IN_SBUF.report, _TEXT, cause=f"{cause}, so it holds that one's bytes", source=reader.source
        )
