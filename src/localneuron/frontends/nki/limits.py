"""The hardware's limits on one instruction, which the device's compiler enforces after tracing."""

from localneuron import differences
from localneuron.frontends.nki.errors import KernelError, assigned_at
from localneuron.frontends.nki.reporting import Reporter
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import DMA, FREE, HBM, PSUM, SBUF, Access, Instruction
from localneuron.targets.chips import Chip
from localneuron.targets.scratchpads import MOVING_COLUMNS, PSUM_BANK_BYTES, first_partitions, partition_bytes

STRIDED = "A tile's partitions are accessed with a stride, or along a free axis"
_MOST_COLUMNS, _LONGEST_STRIDE = 2**16, 2**15 - 1
_SURELY_FITTING = 2**15  # Elements of any type, in a partition of any chip.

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


def check(report: Reporter, instruction: Instruction, chip: Chip) -> None:
    if instruction.engine in (DMA, FREE) or instruction.op == "seed":
        return
    elements = 0
    for x in (*instruction.srcs, *instruction.dsts):
        if type(x) is Access and (buffer := x.buffer).space != HBM:
            row = buffer.row
            elements += row
            is_small = row <= (MOVING_COLUMNS if buffer.space == PSUM else _MOST_COLUMNS)
            if not (is_small and x.offset < row and x.strides == (row, 1)) or buffer.address:
                _check_partitions(report, instruction, x)
                _check_free_axes(report, instruction, x)
    if elements > _SURELY_FITTING:
        _check_room(report, instruction, partition_bytes(chip.engines))


def _check_partitions(report: Reporter, instruction: Instruction, x: Access) -> None:
    if x.gathers or not x.size:
        return
    first, count, source = x.first_partition, x.shape[0], instruction.source
    if not x.is_by_partition:
        if not x.strides[0] * ITEMSIZES[x.dtype] % x.buffer.row_bytes and x.stays_in_partition:
            cause = "an engine reads and writes consecutive partitions, one for each of its lanes"
            report.refuse_compiling(_PARTITION_STRIDE, STRIDED, cause=cause, source=source)
    elif first not in (legal := first_partitions(count)):
        cause = f"an engine's operand of {count} partitions can start only at {list(legal)}"
        text = f"Invalid access of {count} partitions starting at partition {first}"
        if source in report.masked_starts:
            text = f"A mask makes an operand start at partition {first}"
            fix = "Compute all the rows, and mask the store instead."
            report.once(_MAY_BE_SPLIT.warn, text, cause=cause, fix=fix, source=source)
        elif instruction.op == "memset":  # Two of the manual's examples fill a tile row by row.
            report.once(_MAY_BE_SPLIT.warn, text, cause=cause, fix=_FIRST_PARTITION.fix, source=source)
        else:
            report.refuse_compiling(
                _FIRST_PARTITION, f"BIR verification failed: {text}", cause=cause, source=source
            )


def _check_free_axes(report: Reporter, instruction: Instruction, x: Access) -> None:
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
    report.once(
        _MAY_BE_SPLIT.warn,
        "An operand exceeds what one instruction can address",
        cause=f"it has {what}. The compiler may refuse it",
        fix="Split it into smaller tiles.",
        source=instruction.source,
    )


def _check_room(report: Reporter, instruction: Instruction, capacity: int) -> None:
    reads, writes = (
        list(dict.fromkeys(x.buffer for x in operands if type(x) is Access and x.buffer.space == SBUF))
        for operands in (instruction.srcs, instruction.dsts)
    )
    # These two name their destination as a source only to keep the elements that they leave alone.
    tiles = [x for x in reads if x not in writes or instruction.op not in ("select", "shuffle")] + writes
    sizes = [x.row_bytes for x in tiles]
    # A tile that cannot fit by itself has to be split, and one with an address has its room already.
    if sum(sizes) <= capacity or max(sizes) > capacity or any(x.address for x in tiles):
        return
    parts = ", ".join(f"{assigned_at(x.source) or 'tmp'}: {x.row_bytes}" for x in tiles)
    opcode = instruction.op.title().replace("_", "")
    report.refuse_compiling(
        _OPERANDS_FIT,
        f"[GCA035] Instruction with opcode: {opcode} couldn't be allocated in SB. Total Accessed Bytes per "
        f"partition by instruction: {sum(sizes)}. Total SB Partition Size: {capacity}",
        cause=f"all the tiles that it touches must be in SBUF, whole, at once. Their bytes are {parts}",
        source=instruction.source,
    )
