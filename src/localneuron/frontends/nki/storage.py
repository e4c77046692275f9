"""The memory behind a tensor, and where a kernel may ask for it to be."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from localneuron.errors import Source
from localneuron.frontends.nki.errors import assigned_at
from localneuron.frontends.nki.trace import Trace
from localneuron.graph.types import Shape
from localneuron.kernels.ir import FREE, HBM, PSUM, VECTOR, Access, Buffer, Instruction

Locate = Callable[[tuple[int, ...], int, int], tuple[int, int]]


@dataclass(frozen=True)
class Placement:
    """What `buffer=` takes."""

    space: str
    is_shared: bool = False
    # From a block's index, partitions and bytes in each, to its first partition and byte.
    locate: Locate | None = None


sbuf, psum = Placement("sbuf"), Placement(PSUM)
hbm = private_hbm = Placement(HBM)
shared_hbm = Placement(HBM, is_shared=True)


class Storage:
    """On chip, each block of a tensor is a buffer of its own, made when it is first used."""

    __slots__ = (
        "__weakref__", "addresses", "blocks", "buffers", "dtype", "fill", "first_offset",
        "is_immutable", "is_written", "label", "latest",
        "owners", "partitions", "row", "scope", "source", "space", "valid", "writes",
    )  # fmt: skip

    def __init__(
        self, trace: Trace, space: str, dtype: str, shape: Shape, source: Source | None, blocks: int = 0
    ) -> None:
        self.space, self.dtype, self.scope, self.source = space, dtype, trace.scope, source
        self.blocks = shape[:blocks]
        self.partitions = 1 if space == HBM else shape[blocks]
        self.row = math.prod(shape if space == HBM else shape[blocks + 1 :])
        self.buffers: dict[int, Buffer] = {}
        self.label: str | None = None
        self.addresses: list[tuple[int, int]] | None = None  # Of each block, if the kernel chose them.
        self.fill: tuple[int | float, bool] | None = None  # The first value, and whether that costs time.
        self.valid: Any = None  # The region that a masked instruction wrote, with the shape of its result.
        self.is_immutable = self.is_written = False
        self.first_offset: int | None = None
        # For `hazards`.
        self.writes: dict[Any, Any] | None = None
        self.latest: Any = None
        self.owners: Any = None

    @property
    def name(self) -> str:
        return self.label or assigned_at(self.source) or "tmp"

    def buffer(self, trace: Trace, block: int = 0) -> Buffer:
        buffer = self.buffers.get(block)
        if buffer is None:
            buffer = self.buffers[block] = Buffer(
                self.space, self.dtype, self.partitions, self.row, self.source
            )
            if self.addresses:
                buffer.address = self.addresses[block]
            if self.fill:
                value, is_charged = self.fill
                whole = Access(buffer, self.dtype, 0, (self.partitions, self.row), (self.row, 1))
                trace.emit(
                    Instruction("memset", VECTOR if is_charged else FREE, (whole,), (value,), (), self.source)
                )
        return buffer
