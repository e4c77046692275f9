"""The header that every NEFF starts with, ours or a real one."""

import hashlib
import struct
from typing import NamedTuple

from localneuron.errors import DeviceError

SIZE = 1024
VERSION = (2, 0)
MARK = b"localneuron"  # How our `neff_build_version` starts.
MARK_OFFSET = 40

_LAYOUT = struct.Struct("<5Q128sI32s16s256sI64sQI468s")


class NeffError(DeviceError):
    """The bytes are not a NEFF that this runtime can load."""


class NeffVersionError(NeffError):
    """The NEFF is newer than the runtime."""


def invalid(cause: str, fix: str = "Copy the file again, or compile the model again.") -> NeffError:
    return NeffError("Invalid NEFF", cause=cause, fix=fix)


class Header(NamedTuple):
    pkg_version: int = 2
    header_size: int = SIZE
    data_size: int = 0
    neff_version_major: int = VERSION[0]
    neff_version_minor: int = VERSION[1]
    neff_build_version: bytes = b""
    num_tpb: int = 1
    hash: bytes = b""  # SHA-256 of the archive.
    uuid: bytes = b""  # In ours, a digest of the rest of the header, so that it too is checked.
    name: bytes = b""
    requested_tpb_count: int = 1
    tpb_per_node: bytes = b"\x01"
    feature_bits: int = 0
    lnc_size: int = 1
    padding: bytes = b""

    @classmethod
    def unpack(cls, data: bytes | memoryview) -> "Header":
        if len(data) < SIZE:
            raise invalid(f"it has {len(data)} bytes, and a NEFF's header alone has {SIZE}")
        header = cls(*_LAYOUT.unpack(data[:SIZE]))
        if header.header_size != SIZE:
            raise invalid("it does not start with a NEFF header")
        return header

    def pack(self) -> bytes:
        return _LAYOUT.pack(*self)

    def digest(self) -> bytes:
        return hashlib.sha256(self._replace(uuid=b"").pack()).digest()[:16]

    def check_size(self, file_size: int) -> None:
        if self.data_size != file_size - SIZE:
            raise invalid(
                f"its header promises {self.data_size} bytes of data, and it has {file_size - SIZE}"
            )


def text_of(field: bytes) -> str:
    """Decode a text field, and replace any control character that a terminal would act on."""
    return "".join(c if c.isprintable() else "?" for c in field.rstrip(b"\0").decode(errors="replace"))
