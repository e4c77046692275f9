"""A per-user record of the NEFFs that are known to be safe to parse in-process.

The record is a fixed table of hashes. It needs no lock and never grows: a hash that is lost or torn costs
its NEFF's next load a child process, and nothing else.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from localneuron.device import instance, state
from localneuron.errors import HostError, witnessing

_HASH_BYTES = 32


@contextmanager
def _table() -> Iterator[int]:
    fd = state.open_file(os.path.join(instance.home_folder(), "neffs"), "sha256")
    try:
        yield fd
    finally:
        os.close(fd)


def _offset(digest: bytes) -> int:
    return int.from_bytes(digest[:2], "big") * _HASH_BYTES


def has(digest: bytes) -> bool:
    with suppress(HostError, OSError), witnessing(), _table() as fd:
        return os.pread(fd, _HASH_BYTES, _offset(digest)) == digest
    return False


def add(digest: bytes) -> None:
    with suppress(HostError, OSError), witnessing(), _table() as fd:
        os.pwrite(fd, digest, _offset(digest))
