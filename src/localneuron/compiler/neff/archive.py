"""A NEFF's tar archive: the names of its members, and a reader that is safe on untrusted files."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from localneuron.compiler.neff.header import invalid

# Raise this with any change to what a member holds, and keep reading the older ones.
FORMAT_VERSION = 1

MANIFEST = "localneuron.json"
GRAPHS = "kelf-a.json"
TENSORS = "sg00/def.json"
GRAPH = "sg00/graph.stablehlo"
MEMORY = "sg00/memory.json"
SCHEDULE = "sg00/schedule.json"
WEIGHTS = "sg00/weights.bin"

# The host computes on mapped weights in place, which needs them aligned.
WEIGHT_ALIGNMENT = 64


MAX_MEMBERS = 20_000
MAX_EXPANSION = 200  # Unpacked bytes for each packed one, beyond the allowance.
_ALLOWANCE = 256 * 2**20
_LARGEST_READ = 2**20  # Bounds what a member's own header can make tarfile allocate.


class _Bounded(io.RawIOBase):
    """A stream that refuses to give more than `limit` bytes in all, or too many at once."""

    def __init__(self, stream: Any, limit: int) -> None:
        self._stream, self._limit = stream, limit

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _LARGEST_READ:
            raise invalid("a member's header is too large")
        self._check(self.tell() + size)
        return self._stream.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._check(offset)
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def _check(self, position: int) -> None:
        if position > self._limit:
            raise invalid(f"its archive would unpack to over {MAX_EXPANSION} times its size")


class _ViewStream(io.RawIOBase):
    """Reads a buffer without copying it whole, as BytesIO would."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._data[self._position :][: size if size >= 0 else None])
        self._position += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def tell(self) -> int:
        return self._position


def is_compressed(data: memoryview) -> bool:
    return data[:2] == b"\x1f\x8b"


@contextmanager
def opened(data: memoryview) -> Iterator[tuple[tarfile.TarFile, list[tarfile.TarInfo]]]:
    """Yield the archive and its files. Every member is checked before any is read."""
    raw: Any = _ViewStream(data)
    limit = len(data) * MAX_EXPANSION + _ALLOWANCE
    stream: Any = _Bounded(gzip.GzipFile(fileobj=raw) if is_compressed(data) else raw, limit)
    try:
        with tarfile.TarFile(fileobj=stream) as archive:
            yield archive, list(_checked_files(archive, limit if is_compressed(data) else len(data)))
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RecursionError) as error:
        raise invalid(f"its archive cannot be read ({error})") from None


def _checked_files(archive: tarfile.TarFile, limit: int) -> Iterator[tarfile.TarInfo]:
    for count, member in enumerate(archive, 1):
        path = PurePosixPath(member.name)
        if count > MAX_MEMBERS:
            raise invalid(f"its archive has over {MAX_MEMBERS} members")
        if path.is_absolute() or ".." in path.parts or "\0" in member.name:
            raise invalid(f"the member {member.name!r} would land outside the archive's folder")
        if member.isdir():
            continue
        if not member.isreg() or member.issparse() or not path.parts:
            raise invalid(f"the member {member.name!r} is a link or a special file")
        if member.size < 0 or member.offset_data + member.size > limit:
            raise invalid(
                f"the member {member.name!r} claims {member.size} bytes, more than the file can hold"
            )
        yield member
