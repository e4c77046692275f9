"""A minimal protobuf encoder and decoder, so that our few messages need no protobuf dependency."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

Value = int | float | str | bytes | None


@lru_cache(maxsize=2**16)
def varint(number: int) -> bytes:
    number &= 2**64 - 1
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def field(number: int, value: Value) -> bytes:
    """Encode one field. An int is a varint, a float is a double, and None is left out."""
    if value is None:
        return b""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def packed(number: int, values: Iterable[int]) -> bytes:
    """Encode a repeated field of integers."""
    return field(number, b"".join(map(varint, values)) or None)


def message(fields: dict[int, Value]) -> bytes:
    return b"".join(field(number, value) for number, value in fields.items())


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for length, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return number, at + length + 1
    raise ValueError("a protobuf message is cut short")


def _string_places(data: bytes) -> Iterator[tuple[int, int, int, int]]:
    """For each string or inner message: its number, its start, the start of its content, and its end."""
    at = 0
    while (start := at) < len(data):
        key, at = _read_varint(data, at)
        if key & 7 in (1, 5):
            at += 8 if key & 7 == 1 else 4
            continue
        value, at = _read_varint(data, at)
        if key & 7 == 2:
            yield key >> 3, start, at, at + value
            at += value


def strings(data: bytes) -> dict[int, list[bytes]]:
    """A message's strings and inner messages, by field number. Its numbers are skipped."""
    found = defaultdict(list)
    for number, _, content, end in _string_places(data):
        found[number].append(data[content:end])
    return found


def replace_strings(data: bytes, path: tuple[int, ...], change: Callable[[bytes], bytes]) -> bytes:
    """Apply `change` to each string that the field numbers in `path` lead to."""
    if not path:
        return change(data)
    parts, copied = [], 0
    for number, start, content, end in _string_places(data):
        if number == path[0]:
            parts += [data[copied:start], field(number, replace_strings(data[content:end], path[1:], change))]
            copied = end
    return b"".join([*parts, data[copied:]])
