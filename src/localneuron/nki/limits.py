"""The hardware's limits on one instruction, which the device's compiler enforces after tracing."""

from typing import TYPE_CHECKING

from localneuron import differences
from localneuron.hardware.scratchpads import PSUM_BANK_BYTES, first_partitions, partition_bytes
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import DMA, FREE, HBM, PSUM, SBUF, Access, Instruction
from localneuron.nki.errors import KernelError, assigned_at

if TYPE_CHECKING:
    from localneuron.nki.trace import Trace

STRIDED = "A tile's partitions are accessed with a stride, or along a free axis"
_MOST_COLUMNS, _LONGEST_STRIDE = 2**16, 2**15 - 1

_FIRST_PARTITION = differences.Refusal(
    "An engine's operand starts at partition 0, or at 64 if it has up to 64 partitions, or at 32 or 96 if it "
    "has up to 32. DMA may start anywhere.",
    "public log",
    fix="Keep those rows in a tile of their own, or move them with nisa.dma_copy, which can start anywhere.",
    raises=KernelError,
)
_PARTITION_STRIDE = differences.Refusal(
    "An engine's operand lies in consecutive partitions, in rising order.",
    "manual",
    fix="Rearrange the rows in the load from HBM, or use nisa.nc_transpose.",
    raises=KernelError,
)
_OPERANDS_FIT = differences.Refusal(
    "The whole SBUF tiles that one instruction touches must fit a partition together, and one that is both "
    "read and written counts twice (`GCA035`).",
    "public log",
    fix="Declare smaller tiles, each in the loop that uses it.",
    raises=KernelError,
)
_MAY_BE_SPLIT = differences.PossibleRefusal(
    "An operand beyond what one instruction can address, which the compiler may split: "
    "over 64K elements in a partition, a stride over 32,767, a PSUM tile wider than a bank, or a "
    "fill or a masked operand that starts at another partition.",
    "manual",
)
differences.Matched(
    "An operand may have more than the 4 free dimensions that one instruction has, as in AWS's interpolation "
    "kernels.",
    "public client",
)


def check(trace: "Trace", instruction: Instruction) -> None:
    if instruction.engine in (DMA, FREE) or instruction.op == "seed":
        return
    nbytes = 0
    for x in (*instruction.srcs, *instruction.dsts):
        if type(x) is Access and (buffer := x.buffer).space != HBM:
            nbytes += buffer.row_bytes
            is_plain = len(x.shape) == 2 and x.strides == (buffer.row, 1) and x.offset < buffer.row
            is_small = buffer.row <= (PSUM_BANK_BYTES // 4 if buffer.space == PSUM else _MOST_COLUMNS)
            if not (is_plain and is_small) or (buffer.address and buffer.address[0]):
                _check_partitions(trace, instruction, x)
                _check_free_axes(trace, instruction, x)
    if nbytes > partition_bytes(trace.chip.engines) and not trace.direct:
        _check_room(trace, instruction)


def _check_partitions(trace: "Trace", instruction: Instruction, x: Access) -> None:
    if x.gathers or not x.size:
        return
    first, count, source = x.first_partition, x.shape[0], instruction.source
    if not x.is_by_partition:
        if not x.strides[0] * ITEMSIZES[x.dtype] % x.buffer.row_bytes and x.stays_in_partition:
            cause = "an engine reads and writes consecutive partitions, one for each of its lanes"
            trace.refuse_compiling(_PARTITION_STRIDE, STRIDED, cause=cause, source=source)
    elif first not in (legal := first_partitions(count)):
        cause = f"an engine's operand of {count} partitions can start only at {list(legal)}"
        text = f"Invalid access of {count} partitions starting at partition {first}"
        if source in trace.masked_starts:
            text = f"A mask makes an operand start at partition {first}"
            fix = "Compute all the rows, and mask the store instead."
            trace.once(_MAY_BE_SPLIT.warn, text, cause=cause, fix=fix, source=source)
        elif instruction.op == "memset":  # Two of the manual's examples fill a tile row by row.
            trace.once(_MAY_BE_SPLIT.warn, text, cause=cause, fix=_FIRST_PARTITION.fix, source=source)
        else:
            trace.refuse_compiling(
                _FIRST_PARTITION, f"BIR verification failed: {text}", cause=cause, source=source
            )


def _check_free_axes(trace: "Trace", instruction: Instruction, x: Access) -> None:
    if instruction.op == "memset":  # The compiler splits a fill of any size.
        return
    strides = [abs(stride) for size, stride in zip(x.shape[1:], x.strides[1:], strict=True) if size > 1]
    if x.buffer.space == PSUM and x.buffer.row_bytes > PSUM_BANK_BYTES:
        what = f"a PSUM tile of {x.buffer.row} elements in each partition, and a bank holds 512 of fp32"
    elif x.columns > _MOST_COLUMNS:
        what = f"{x.columns} elements in each partition, and an instruction takes {_MOST_COLUMNS}"
    elif (stride := max(strides, default=0)) > _LONGEST_STRIDE:
        what = f"a stride of {stride} elements, and an instruction's is at most {_LONGEST_STRIDE}"
    else:
        return
    trace.once(
        _MAY_BE_SPLIT.warn,
        "An operand exceeds what one instruction can address",
        cause=f"it has {what}. The compiler may refuse it",
        fix="Split it into smaller tiles.",
        source=instruction.source,
    )


def _check_room(trace: "Trace", instruction: Instruction) -> None:
    capacity = partition_bytes(trace.chip.engines)
    reads, writes = (
        list(dict.fromkeys(x.buffer for x in operands if type(x) is Access and x.buffer.space == SBUF))
        for operands in (instruction.srcs, instruction.dsts)
    )
    # These two name their destination as a source only to keep the elements that they leave alone.
    tiles = [x for x in reads if x not in writes or instruction.op not in ("select", "shuffle")] + writes
    sizes = [x.row_bytes for x in tiles]
    # A tile that cannot fit by itself has to be split, and then its parts decide.
    if sum(sizes) <= capacity or max(sizes) > capacity:
        return
    parts = ", ".join(f"{assigned_at(x.source) or 'tmp'}: {x.row_bytes}" for x in tiles)
    opcode = instruction.op.title().replace("_", "")
    trace.refuse_compiling(
        _OPERANDS_FIT,
        f"[GCA035] Instruction with opcode: {opcode} couldn't be allocated in SB. Total Accessed Bytes per "
        f"partition by instruction: {sum(sizes)}. Total SB Partition Size: {capacity}",
        cause=f"all the tiles that it touches must be in SBUF, whole, at once. Their bytes are {parts}",
        source=instruction.source,
    )
