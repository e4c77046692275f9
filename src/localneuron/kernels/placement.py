"""Move tiles that a kernel placed into one buffer for SBUF and one for PSUM, so that they really overlap."""

from typing import Any

from localneuron.kernels.errors import NkiValidationError
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import PSUM, SBUF, Access, Buffer, Instruction
from localneuron.targets.chips import PARTITIONS, Engines
from localneuron.targets.scratchpads import PSUM_BYTES, partition_bytes


class SharedMemory:
    """One core's SBUF and PSUM."""

    def __init__(self, engines: Engines) -> None:
        sizes = {SBUF: partition_bytes(engines), PSUM: PSUM_BYTES}
        self._whole = {x: Buffer(x, "ui8", PARTITIONS, size, address=(0, 0)) for x, size in sizes.items()}

    def moved(self, instruction: Instruction) -> Instruction:
        dsts, srcs = tuple(map(self._access, instruction.dsts)), tuple(map(self._access, instruction.srcs))
        return instruction._replace(dsts=dsts, srcs=srcs)

    def _access(self, x: Any) -> Any:
        if type(x) is not Access:
            return x
        if x.gathers:
            x = x._replace(gathers=tuple(g._replace(indices=self._access(g.indices)) for g in x.gathers))
        if (address := x.buffer.address) is None:
            return x
        whole, itemsize = self._whole[x.buffer.space], ITEMSIZES[x.dtype]
        if address[1] % itemsize:
            raise NkiValidationError(
                f"A tile at byte {address[1]} is not aligned for elements of {itemsize} bytes",
                cause="an element's address is a multiple of its size",
                fix="Round the address up.",
            )
        old, new = x.buffer.row_bytes // itemsize, whole.row // itemsize
        partition, column = divmod(x.offset, old)
        offset = (address[0] + partition) * new + address[1] // itemsize + column
        gathers = tuple(g if g.step % old else g._replace(step=g.step // old * new) for g in x.gathers)
        return Access(whole, x.dtype, offset, x.shape, (x.strides[0] // old * new, *x.strides[1:]), gathers)
