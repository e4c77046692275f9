"""What device memory is used for, and the words in which the runtime says that it has run out."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from localneuron import differences
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status

differences.Harmless("The layout of the out-of-memory table and of the allocation log is ours.")


class Category(Enum):
    """The values are the report's headings. The order is that of the published counters: add at the end."""

    MODEL_CODE = "Model Code"
    CONSTANTS = "Model Constants"
    TENSORS = "Tensors"
    SCRATCHPAD = "Shared Scratchpad"
    RUNTIME = "Runtime"
    DMA_RINGS = "DMA Rings"
    COLLECTIVES = "Collectives"


class Row(NamedTuple):
    label: str
    sizes: Mapping[Category, int]


class Shortage(NamedTuple):
    owner: str
    device: int
    nc: int
    category: Category  # The first part of the booking that did not fit,
    size: int  # and that part's bytes.
    needed: int  # The bytes that the whole booking would add.
    free: int
    bank_bytes: int
    rows: Sequence[Row]
    csv_path: str | None


def format_bytes(size: int) -> str:
    for unit, scale in (("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if size >= scale:
            return f"{size / scale:.3f}{unit}"
    return f"{size}B"


def out_of_memory(shortage: Shortage) -> NrtError:
    """Log the device's report, and return the error to raise."""
    text = f"Failed to alloc DEVICE memory: {shortage.size}"
    place = f"ND {shortage.device}:NC {shortage.nc}"
    detail = (
        f"Failed to allocate {format_bytes(shortage.size)} "
        f"(alignment: none, usage: {shortage.category.value.lower()}) on {place}"
    )
    log("ERROR", "TDRV", "dmem_alloc_internal", text)
    log("ERROR", "TDRV", "log_dev_mem", f"{detail}\nPredicted use of this memory:\n{_table(shortage.rows)}")
    if shortage.csv_path:
        log("ERROR", "TDRV", "dml_dump", f"Wrote nrt memory alloc debug info to {shortage.csv_path}")

    in_use = sorted(shortage.rows[0].sizes.items(), key=lambda item: -item[1])
    uses = ", ".join(f"{category.value.lower()} {format_bytes(size)}" for category, size in in_use if size)
    return NrtError(
        Status.RESOURCE,
        f"{text}\n{detail}",
        cause=f"{shortage.owner} needs a predicted {shortage.needed:,} bytes on {place}, where "
        f"{shortage.free:,} of {format_bytes(shortage.bank_bytes)} are free. In use: {uses}",
        fix="Drop models or tensors that are no longer needed, use a smaller batch or a 16-bit type, "
        "or spread the work over more cores.",
    )


def _table(rows: Sequence[Row]) -> str:
    lines = [["", "TOTAL", *(category.value for category in Category)]]
    for label, sizes in rows:
        amounts = [sizes.get(category, 0) for category in Category]
        lines.append([label, *map(format_bytes, (sum(amounts), *amounts))])
    label_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        " | ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]) for label, *cells in lines
    )
