"""A device profile, and its file. Any producer of timed instructions can write one:

rows = [Instruction("tensor", 0, 148, "MATMUL", Source("kernel.py", 33), flops=2**22)]
write("profile.ntff", DeviceProfile("kernel", "trn1", rows, neff=neff_id(neff_bytes)))
"""

import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from localneuron import differences, stored
from localneuron.compiler.neff.header import Header
from localneuron.errors import InputError, Source
from localneuron.files import atomic_write
from localneuron.stored import amount, count
from localneuron.targets.chips import TARGETS

differences.NotBuilt(
    "Reading an NTFF or a system profile of the real SDK",
    "Their formats are not published. The error says whose file it is.",
)

FORMAT_VERSION = 1
MAX_BYTES = 2**30  # Unpacked, which is some ten million instructions.
# Each engine's label in the timeline, from top to bottom.
ENGINES = {
    "collectives": "CC-core",
    "dma": "DMA",
    "sync": "Sync",
    "gpsimd": "GpSimd",
    "scalar": "Scalar",
    "vector": "Vector",
    "tensor": "TensorMatrix",
}

_SHORTEST_NS = 1e-9  # Rates are divided by the duration, and must stay finite.
_MARK = b"localneuron NTFF"
_HEADER = struct.Struct("<16sI")


class Instruction(NamedTuple):
    """One row of the timeline, in predicted nanoseconds from the start. Rows of one engine may overlap."""

    engine: str  # One of `ENGINES`.
    start: float
    duration: float
    opcode: str
    source: Source | None = None
    operands: str = ""
    flops: int = 0  # Of a matmul.
    read_bytes: int = 0  # From HBM.
    write_bytes: int = 0
    hlo_name: str = ""


class NeffTensor(NamedTuple):
    name: str
    role: str
    type: str
    nbytes: int


@dataclass(frozen=True)
class DeviceProfile:
    """The profile of one execution on one core."""

    name: str
    target: str  # As `neuronx-cc --target` takes it.
    instructions: Sequence[Instruction]
    neff: str = ""  # Its `neff_id`. A profile without one goes with any NEFF.
    total_ns: float = 0  # If the execution outlasts its last instruction.
    lnc_size: int = 1
    device: int = 0
    nc: int = 0
    rank: int | None = None
    spilled_bytes: int = 0
    tensors: Sequence[NeffTensor] = ()
    memory: Mapping[str, int] = field(default_factory=dict)  # Bytes of HBM, by category.
    scratchpad: Sequence[int] = ()  # Bytes in use, in equal steps of time.
    error: str = ""  # The error that the execution ended with, if any.

    @property
    def duration(self) -> float:
        return max(self.total_ns, max((row.start + row.duration for row in self.instructions), default=0))


def neff_id(neff: bytes | memoryview) -> str:
    """Read a NEFF's id from its bytes, of which the first 1,024 are enough."""
    return Header.unpack(neff).uuid.hex()


def encode(profile: DeviceProfile) -> bytes:
    sources: dict[Source | None, int] = {None: 0}
    table = {each.name: getattr(profile, each.name) for each in fields(profile)}
    table["instructions"] = [
        (*row[:4], sources.setdefault(row.source, len(sources)), *row[5:]) for row in profile.instructions
    ]
    table["sources"] = list(sources)
    text = json.dumps(table, separators=(",", ":"), default=lambda number: number.item())  # NumPy's.
    return _HEADER.pack(_MARK, FORMAT_VERSION) + zlib.compress(text.encode(), 1)


def write(path: str | os.PathLike[str], profile: DeviceProfile) -> None:
    with atomic_write(path) as file:
        file.write(encode(profile))


def damaged(path: str | os.PathLike[str], cause: str) -> InputError:
    return InputError(f"Invalid profile: {os.fspath(path)}", cause=cause, fix="Capture the profile again.")


def read(path: str | os.PathLike[str]) -> DeviceProfile:
    try:
        with open(path, "rb") as file:
            head = file.read(_HEADER.size)
            if len(head) < _HEADER.size or not head.startswith(_MARK):
                raise damaged(path, "it is no NTFF of localneuron's; those of the real SDK cannot be read")
            packed = file.read(MAX_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read the profile {os.fspath(path)}", cause=str(error.strerror)) from None
    if (version := _HEADER.unpack(head)[1]) != FORMAT_VERSION:
        raise damaged(path, f"it has format {version}, and this version reads format {FORMAT_VERSION}")
    try:
        text = (stream := zlib.decompressobj()).decompress(packed, MAX_BYTES)
        if not stream.eof:
            raise ValueError(f"it is cut short, or unpacks to over {MAX_BYTES:,} bytes")
        return _parse(json.loads(text))
    except (zlib.error, *stored.MALFORMED) as error:
        raise damaged(path, f"it is damaged: {str(error)[:200]}") from None


def _parse(table: dict[str, Any]) -> DeviceProfile:
    sources = list(map(stored.source, table["sources"]))
    rows = []
    for engine, start, duration, opcode, source, operands, *amounts, hlo_name in table["instructions"]:
        if engine not in ENGINES:
            raise ValueError(f"there is no engine {engine!r}")
        flops, nread, written = map(amount, amounts)
        timed = engine, amount(start), amount(duration), str(opcode), sources[source]
        rows.append(Instruction(*timed, str(operands), flops, nread, written, str(hlo_name)))
    if table["target"] not in TARGETS or table["lnc_size"] not in (1, 2):
        raise ValueError(f"there is no target {table['target']!r} with cores of size {table['lnc_size']!r}")
    profile = DeviceProfile(
        instructions=rows,
        rank=None if table["rank"] is None else count(table["rank"]),
        tensors=[NeffTensor(str(a), str(b), str(c), amount(n)) for a, b, c, n in table["tensors"]],
        memory={name: amount(size) for name, size in table["memory"].items()},
        scratchpad=list(map(amount, table["scratchpad"])),
        name=str(table["name"]),
        target=table["target"],
        neff=str(table["neff"]),
        error=str(table["error"]),
        **{key: amount(table[key]) for key in ("total_ns", "spilled_bytes")},
        **{key: count(table[key]) for key in ("lnc_size", "device", "nc")},
    )
    if 0 < profile.duration < _SHORTEST_NS:
        raise ValueError(f"it lasts {profile.duration} ns")
    return profile
