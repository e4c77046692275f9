"""The host's vector registers, and fp32 and bf16 values in them."""

import struct
from dataclasses import dataclass

import numpy as np

from localneuron.host.cpu_kernels.llvm import Function, Index, Value, Variable, vector

WORD = 4  # Bytes. A word is one fp32 number, or two bf16 ones that follow each other.
HIGH_HALF = -(2**16)
_QUIET = 2**22
_STORED = {"f32": "i32", "bf16": "i16", "i1": "i8"}


@dataclass(frozen=True)
class Processor:
    lanes: int
    registers: int
    multiplies_bf16: bool = False

    @property
    def floats(self) -> str:
        return vector(self.lanes, "float")

    @property
    def words(self) -> str:
        return vector(self.lanes, "i32")

    @property
    def features(self) -> str:
        wide = ",+avx512f,+avx512bw,+avx512dq,+avx512vl" if self.lanes == 16 else ""
        return f"+avx2,+fma,+bmi2{wide}{',+avx512bf16' if self.multiplies_bf16 else ''}"


def first_lanes(code: Function, lanes: int, count: Index) -> Value:
    numbers = Value(code, vector(lanes, "i32"), f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")
    return numbers < code.index(count).at_most(lanes).cast("trunc", "i32").spread(lanes)


def load_part(address: Value, type: str, count: Index | None) -> Value:
    """A vector of integers. The lanes from `count` on are zero, and their memory is not read."""
    if count is None:
        return address.load(type)
    code = address.code
    zeros = code.constant(0, type)
    name, mask = f"llvm.masked.load.v{zeros.lanes}{zeros.element}.p0", first_lanes(code, zeros.lanes, count)
    return code.call(type, name, address, code.constant(2, "i32"), mask, zeros)


def store_part(address: Value, value: Value, count: Value | None) -> None:
    if count is None:
        return address.store(value)
    code, is_part = address.code, count < value.lanes
    with code.when(is_part.equals(0)):  # Some processors are slow at any store with a mask.
        address.store(value)
    with code.when(is_part):
        name, mask = (
            f"llvm.masked.store.v{value.lanes}{value.element}.p0",
            first_lanes(code, value.lanes, count),
        )
        code.call("void", name, value, address, code.constant(2, "i32"), mask)


def load(address: Value, dtype: str, lanes: int, count: Value | None) -> Value:
    """Floats as fp32, or truth values."""
    code, type = address.code, vector(lanes, _STORED[dtype])
    if count is None:
        bits = address.load(type)
    else:
        loaded, is_part = Variable(code.constant(0, type)), count < lanes
        with code.when(is_part.equals(0)):
            loaded.set(address.load(type))
        with code.when(is_part):
            loaded.set(load_part(address, type, count))
        bits = loaded.get()
    return bits.compare("icmp ne", 0) if dtype == "i1" else as_floats(bits)


def store(address: Value, x: Value, dtype: str, count: Value | None) -> None:
    """To be stored as bf16, `x` must have been rounded."""
    bits = x.cast("bitcast", "i32")
    store_part(address, bits if dtype == "f32" else (bits >> 16).cast("trunc", "i16"), count)


def same(like: Value, number: float) -> Value:
    """A vector of fp32 with one number in each lane."""
    bits = struct.unpack("Q", struct.pack("d", float(np.float32(number))))[0]
    return Value(like.code, like.type, f"splat (float 0x{bits:016X})")


def as_floats(bits: Value) -> Value:
    return (bits if bits.element == "i32" else bits.cast("zext", "i32") << 16).cast("bitcast", "float")


def rounded_to_bf16(x: Value) -> Value:
    """To nearest, with ties to even."""
    bits = x.cast("bitcast", "i32")
    nearest = bits + 0x7FFF + ((bits >> 16) & 1)
    return as_floats(x.compare("fcmp uno", x).select(bits | _QUIET, nearest) & HIGH_HALF)


def multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.code.call(x.type, f"llvm.fma.v{x.lanes}f32", x, y, total)


def multiply_add_pairs(x: Value, y: Value, total: Value) -> Value:
    """`x` and `y` are words of bf16. Both products of a word are added to its lane."""
    halves = vector(2 * x.lanes, "bfloat")
    return x.code.call(
        total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, x.bitcast(halves), y.bitcast(halves)
    )


def prefetch(address: Value) -> None:
    """Into the second cache."""
    code = address.code
    code.call("void", "llvm.prefetch.p0", address, *(code.constant(n, "i32") for n in (0, 2, 1)))


def transposed(rows: list[Value]) -> list[Value]:
    """Each round swaps the two off-diagonal quarters of every square of twice `half`."""
    lanes = len(rows)
    for half in (2**power for power in range(lanes.bit_length() - 1)):
        upper = [lane + lanes - half if lane & half else lane for lane in range(lanes)]
        lower = [pick + half for pick in upper]
        rows = [
            rows[row - half].shuffle(rows[row], lower)
            if row & half
            else rows[row].shuffle(rows[row + half], upper)
            for row in range(lanes)
        ]
    return rows
