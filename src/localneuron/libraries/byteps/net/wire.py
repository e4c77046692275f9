"""The data protocol between workers and servers: a header, raw values and a compressor's options."""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from localneuron.libraries.byteps import arithmetic, compressors
from localneuron.libraries.byteps.compressors import Compressor

VERSION = 1
_MAGIC = b"BPS"
_HEADER = struct.Struct("<3sBBB2xQQQqd")
_MOST_OPTION_BYTES = 1024
_CIPHER_BYTES = 64  # CURVE adds 33 to a frame, and ZeroMQ's limit on its size counts them.
_CHEAPER_TO_COPY = 65536
_NO_VALUES = np.empty(0, np.uint8)

_NAMES = "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 bool complex64 complex128"
DTYPES = tuple(map(np.dtype, _NAMES.split()))
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class MalformedError(ValueError):
    """An invalid message. It is dropped, and the job goes on."""


class Kind(IntEnum):
    HELLO = 0  # `key` is the worker, and `priority` whether it has a window. The server echoes it.
    SUM = 1
    OFFER = 2  # A broadcast, from the worker that has the values.
    TAKE = 3  # A broadcast, from each other worker.
    SEED = 4  # The weights from which an asynchronous total starts.
    ADD = 5  # A change to that total.
    RESULT = 6  # The answer to a push is its pull.
    DONE = 7  # The answer, where the worker needs no values.
    WANTED = 8  # Other workers wait for this key.


_KINDS = tuple(Kind)
_WITH_VALUES = frozenset((Kind.SUM, Kind.OFFER, Kind.SEED, Kind.ADD, Kind.RESULT))
IN_ROUNDS = frozenset((Kind.SUM, Kind.OFFER, Kind.TAKE))


class Packet(NamedTuple):
    kind: Kind
    key: int
    round: int = 0
    dtype: np.dtype = DTYPES[0]
    length: int = 0  # Elements, before any compression.
    priority: int = 0
    rate: float = 0.0  # The learning rate, for error feedback; 0 if there is none.
    values: np.ndarray = _NO_VALUES  # Bytes, if compressed.
    compressor: Compressor | None = None

    def __str__(self) -> str:
        return f"{self.kind.name} key {self.key}, round {self.round}, {self.values.nbytes} bytes"

    def answer(self, kind: Kind, values: np.ndarray = _NO_VALUES) -> "Packet":
        compressor = self.compressor if kind is Kind.RESULT else None
        return Packet(kind, self.key, self.round, self.dtype, self.length, 0, 0.0, values, compressor)


def largest_frame(partition_bytes: int) -> int:
    """Return the largest valid frame's size. Top-k can spend eight bytes on a two-byte value."""
    return 4 * partition_bytes + _CIPHER_BYTES


def encode(packet: Packet) -> list[Any]:
    kind, key, round, dtype, length, priority, rate, values, compressor = packet
    header = _HEADER.pack(_MAGIC, VERSION, kind, _DTYPE_CODES[dtype], key, round, length, priority, rate)
    frames = [header, values.tobytes() if values.nbytes < _CHEAPER_TO_COPY else values.view(np.uint8)]
    return frames if compressor is None else [*frames, compressor.text.encode()]


def decode(frames: Sequence[Any], partition_bytes: int) -> Packet:
    """Parse and check a packet. Its values share the frame's memory."""
    if not 2 <= len(frames) <= 3 or len(frames[0]) != _HEADER.size:
        raise MalformedError("it has no header")
    magic, version, kind_code, dtype_code, key, round, length, priority, rate = _HEADER.unpack(frames[0])
    if magic != _MAGIC or version != VERSION:
        raise MalformedError(f"it is not of protocol {VERSION}")
    if kind_code >= len(_KINDS) or dtype_code >= len(DTYPES) or not math.isfinite(rate):
        raise MalformedError("its header holds an unknown value")
    kind, dtype, compressor = _KINDS[kind_code], DTYPES[dtype_code], None
    if length * dtype.itemsize > partition_bytes:
        raise MalformedError("it is larger than a partition")
    if len(frames) == 2:
        if len(frames[1]) != (length * dtype.itemsize if kind in _WITH_VALUES else 0):
            raise MalformedError("its length is not the one in its header")
        values = np.frombuffer(frames[1], dtype)
    else:
        if kind not in (Kind.SUM, Kind.RESULT) or not length or not arithmetic.is_float(dtype):
            raise MalformedError("only sums of floats are compressed")
        compressor, values = _compressor(frames[2]), np.frombuffer(frames[1], np.uint8)
        if not compressor.is_valid(values, length):
            raise MalformedError("its compressed values do not fit its header")
    return Packet(kind, key, round, dtype, length, priority, rate, values, compressor)


def _compressor(frame: Any) -> Compressor:
    if len(frame) > _MOST_OPTION_BYTES:
        raise MalformedError("its compressor's options are too long")
    try:
        return compressors.parse(bytes(frame).decode())
    except ValueError as error:
        raise MalformedError(f"its compressor is not valid: {error}") from None
