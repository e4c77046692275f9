"""The instruction list of a kernel: buffers, strided accesses to them, and instructions."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localneuron.errors import Source
from localneuron.graph.types import Shape
from localneuron.kernels.formats import ITEMSIZES

HBM, SBUF, PSUM = SPACES = "hbm", "sbuf", "psum"
# `EITHER` is the less busy of the vector and scalar engines. `FREE` is for what the compiler folds away.
TENSOR, VECTOR, SCALAR, GPSIMD, DMA, EITHER, FREE = ENGINES = (
    "tensor", "vector", "scalar", "gpsimd", "dma", "either", "free",
)  # fmt: skip

Affine = tuple[int, tuple[int, ...]]  # A constant, and a step for each axis.
# Holds where, in any one of its rows, every form is at least 0.
Condition = tuple[tuple[Affine, ...], ...]


class Buffer:
    """A block of memory with `partitions` rows of `row` elements. In HBM it has one row."""

    __slots__ = ("__weakref__", "address", "data", "dtype", "partitions", "row", "source", "space", "touched")

    def __init__(
        self,
        space: str,
        dtype: str,
        partitions: int,
        row: int,
        source: Source | None = None,
        address: tuple[int, int] | None = None,
        data: bytes | None = None,
    ) -> None:
        self.space, self.dtype, self.partitions, self.row, self.source = space, dtype, partitions, row, source
        self.address = address  # The first partition and byte, if the kernel chose them.
        self.data = data  # Of a constant.
        self.touched = -1  # The last step that used it, for the checker.

    @property
    def row_bytes(self) -> int:
        return self.row * ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.partitions * self.row_bytes


class Gather(NamedTuple):
    """An indirect index: it adds `step` times a tile's values, from `low` to `high`, to the addresses."""

    indices: "Access"
    step: int
    low: int
    high: int


class Access(NamedTuple):
    """A strided view of a buffer, in elements of `dtype`. On chip, axis 0 runs over partitions."""

    buffer: Buffer
    dtype: str
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    gathers: tuple[Gather, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        """The number of elements in each partition."""
        return math.prod(self.shape[1:])

    @property
    def first_partition(self) -> int:
        buffer = self.buffer
        return self.offset * ITEMSIZES[self.dtype] // buffer.row_bytes + (buffer.address or (0,))[0]

    def _reach(self) -> tuple[int, int]:
        """Return the bytes that the free axes span, counted from the start of the first partition."""
        itemsize = ITEMSIZES[self.dtype]
        low = high = self.offset * itemsize % self.buffer.row_bytes
        if len(self.shape) == 2 and self.strides[1] == 1:
            return low, low + self.shape[1] * itemsize
        for size, stride in zip(self.shape[1:], self.strides[1:], strict=True):
            if stride > 0:
                high += (size - 1) * stride * itemsize
            else:
                low += (size - 1) * stride * itemsize
        return low, high + itemsize

    @property
    def stays_in_partition(self) -> bool:
        low, high = self._reach()
        return low >= 0 and high <= self.buffer.row_bytes

    @property
    def is_by_partition(self) -> bool:
        """Whether only the first axis runs over partitions, and consecutively. A stride of 0 repeats one."""
        step = self.strides[0] * ITEMSIZES[self.dtype]
        return (self.shape[0] == 1 or step in (0, self.buffer.row_bytes)) and self.stays_in_partition

    def byte_range(self) -> tuple[int, int]:
        """Return the range of bytes that an on-chip access spans within each partition."""
        if self.gathers:
            return 0, self.buffer.row_bytes
        low, high = self._reach()
        return max(low, 0), min(high, self.buffer.row_bytes)

    def flat_range(self) -> tuple[int, int]:
        """Return the range of bytes that an access spans in HBM."""
        if self.gathers or min(self.strides, default=0) < 0:
            return 0, self.buffer.nbytes
        last = self.offset + sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return self.offset * ITEMSIZES[self.dtype], (last + 1) * ITEMSIZES[self.dtype]


Operand = Access | bool | int | float | None


class Instruction(NamedTuple):
    """One operation of one engine, with its destinations, sources and parameters."""

    op: str  # A key of `semantics.OPERATIONS`.
    engine: str
    dsts: tuple[Access | None, ...]
    srcs: tuple[Operand, ...]
    params: tuple[Any, ...]
    source: Source | None
    keep: Condition | None = None  # The elements that take part, where they do not form a box.
    combine: str | None = None  # An operator that folds the result into what the destination holds.
    by_rows: bool = False  # Each source counts as [partitions, elements], whatever its shape.

    def reads(self) -> list[Access]:
        found = [x for x in self.srcs if type(x) is Access]
        for access in (*found, *self.dsts):
            if access and access.gathers:
                found += [gather.indices for gather in access.gathers]
        return found

    def accesses(self) -> list[Access]:
        return self.reads() + [x for x in self.dsts if x]


# The instructions that steer an instance. Those between a `LOOP` and its `REPEAT` run while the loop's source
# is not zero. A loop's parameter is the number of trips that the timer assumes.
BARRIER, COLLECTIVE, LOOP, REPEAT = CONTROL = "barrier", "collective", "loop", "repeat"


class Instance(NamedTuple):
    """One program of the launch grid."""

    core: int  # The physical core within a logical one.
    instructions: list[Instruction]


@dataclass(eq=False)
class Kernel:
    """The instructions of each instance of a launch grid, with the kernel's inputs and outputs."""

    name: str
    inputs: list[Access]
    outputs: list[Access]
    instances: list[Instance]
    # The instances in the grid for each one here. Above 1, the kernel is a sample that can only be timed.
    sampling: float = 1.0
    # Of the top-level `nki`: its instances are the cores of one logical core, and a hazard is an error.
    is_strict: bool = False
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return sum(len(instance.instructions) for instance in self.instances)


def _unrolled(instructions: Iterator[Instruction]) -> list[Instruction]:
    found: list[Instruction] = []
    for instruction in instructions:
        if instruction.op == REPEAT:
            break
        if instruction.op == LOOP:
            found += _unrolled(instructions) * instruction.params[0]
        else:
            found.append(instruction)
    return found


def in_order(instances: list[Instance]) -> Iterator[tuple[int, Instruction]]:
    """Yield each instruction with its instance's number. Instances take turns up to each barrier.

    A run-time loop makes the trips that the timer assumes.
    """
    running = [(number, iter(_unrolled(iter(x.instructions)))) for number, x in enumerate(instances)]
    while running:
        waiting = []
        for number, instructions in running:
            for instruction in instructions:
                yield number, instruction
                if instruction.op == BARRIER:
                    waiting.append((number, instructions))
                    break
        running = waiting


def dense_strides(shape: Shape) -> tuple[int, ...]:
    if len(shape) == 2:
        return shape[1], 1
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reshaped_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """Return the strides that give these elements the shape `wanted`, if there are any."""
    runs: list[list[int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    found, left, stride = [], 1, 1
    for size in reversed(wanted):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        found.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(found))
