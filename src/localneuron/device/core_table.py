"""The file that an instance's processes share: which process holds each physical core, and its memory use.

Ownership is a POSIX record lock. The kernel drops one when its holder dies, a forked child does not inherit
it, and asking who holds it takes no lock. Its one trap is that closing *any* descriptor of the file drops all
of the process's locks, so each table is opened once and stays open.

Three ranges of offsets are locked, whatever the file's length: a byte for each core that is owned, a byte for
each core whose record its present owner wrote, and a byte for each memory bank that is being booked.
"""

import fcntl
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from localneuron import system
from localneuron.device import state
from localneuron.device.instance import Instance
from localneuron.locks import fork_safe
from localneuron.masking import mask_command
from localneuron.runtime_log import printable
from localneuron.targets.instances import InstanceType

FILE_NAME = "cores"
COUNTERS = 14

_OWNED, _PUBLISHED, _BANKS = 0, 4096, 8192
_VERSION = b"LNC1"
_BODY = struct.Struct(f"<4s{COUNTERS}Q")
_RECORD_BYTES = 128  # The body, its CRC-32, and room to spare.


class Holder(NamedTuple):
    pid: int  # 0 for a process in another PID namespace.
    command: str


def describe(pid: int) -> Holder:
    import psutil  # Only an error or a tool pays for this import.

    try:
        words = psutil.Process(pid).cmdline() if pid else []
    except (psutil.Error, OSError):
        words = []
    command = mask_command([os.fsencode(word).decode(errors="backslashreplace") for word in words])
    return Holder(pid, printable(" ".join(command)) or "unknown")


class CoreTable:
    def __init__(self, folder: str, instance_type: InstanceType) -> None:
        self.folder, self.instance_type = folder, instance_type
        self.mine: set[int] = set()  # The kernel never reports a process's locks to itself.
        self._fd = state.open_file(folder, FILE_NAME)

    def holder(self, core: int) -> int | None:
        """The PID of the process that owns a physical core."""
        return os.getpid() if core in self.mine else self._locker(_OWNED + core)

    def counters(self, core: int) -> tuple[int, ...]:
        """Return what a core's owner last published, or zeros if it has died or the record is damaged."""
        if core in self.mine or self._locker(_PUBLISHED + core) is not None:
            for _ in range(3):  # A read can overlap a write.
                record = os.pread(self._fd, _BODY.size + 4, core * _RECORD_BYTES)
                if record.startswith(_VERSION) and record == _sealed(record[: _BODY.size]):
                    return _BODY.unpack_from(record)[1:]
        return (0,) * COUNTERS

    def publish(self, core: int, counters: Sequence[int]) -> None:
        body = _BODY.pack(_VERSION, *counters, *[0] * (COUNTERS - len(counters)))
        # A full disk costs others their view of this core, which is no reason to fail a load or a finalizer.
        with suppress(OSError):
            os.pwrite(self._fd, _sealed(body), core * _RECORD_BYTES)

    def take(self, cores: Sequence[int]) -> bool:
        """Take all of these physical cores, which are in ascending order, or none of them."""
        try:
            # One lock for each run, so that racing processes never split a run between them.
            for first, count in _runs(cores):
                self._lock(_OWNED + first, count)
            for core in cores:
                self.publish(core, ())
                self._lock(_PUBLISHED + core)
            self.mine.update(cores)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            raise state.unusable(self.folder, f"its file system cannot lock: {error.strerror}") from None
        finally:
            if not self.mine:
                self.give_up()
        return True

    def give_up(self) -> None:
        self.mine.clear()
        with suppress(OSError):
            fcntl.lockf(self._fd, fcntl.LOCK_UN, _BANKS, _OWNED)

    @contextmanager
    def bank_turn(self, bank: int) -> Iterator[None]:
        """Lock a memory bank against other processes' allocations."""
        try:
            state.wait_for_lock(lambda: self._lock(_BANKS + bank))
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _BANKS + bank)

    def follow_path(self) -> None:
        """Move to the file that other processes would open now, in case ours was deleted or replaced."""
        if self.mine:
            return
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), os.lstat(os.path.join(self.folder, FILE_NAME))):
                return
        fd = state.open_file(self.folder, FILE_NAME)
        # The descriptor keeps its number, as another thread may be about to read from it.
        os.dup2(fd, self._fd, inheritable=False)
        os.close(fd)

    def _lock(self, offset: int, count: int = 1) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, count, offset)

    def _locker(self, offset: int) -> int | None:
        try:
            return system.lock_holder(self._fd, offset)
        except OSError as error:
            raise state.unusable(self.folder, f"its file system cannot lock: {error.strerror}") from None


class Claim:
    """A process's ownership of some cores, from taking them to giving them back.

    After it ends, objects that still refer to it can publish nothing.
    """

    def __init__(self, table: CoreTable) -> None:
        self.table = table
        self._pid = os.getpid()
        # Also set in a forked child. It is for each execution, where `active`'s system call would show.
        self.has_ended = False
        self.ledger: Any = None  # Of the memory on its cores, from the first booking.

    @property
    def active(self) -> bool:
        # Not left to a fork hook, since a child can run finalizers before its hooks.
        return not self.has_ended and self._pid == os.getpid()

    def publish(self, core: int, counters: Sequence[int]) -> None:
        with _lock:
            if self.active:
                self.table.publish(core, counters)

    def end(self) -> None:
        with _lock:
            if self.active:
                self.has_ended = True
                self.table.give_up()
                if self.ledger:
                    self.ledger.log.close()

    def abandon(self) -> None:
        """End the claim in a forked child, which has none of its parent's locks."""
        self.has_ended = True
        self.table.mine.clear()


_lock = fork_safe(threading.RLock())  # Re-entrant, because a finalizer can publish in the middle of anything.
_tables: dict[str, CoreTable] = {}


def of(instance: Instance) -> CoreTable:
    folder = instance.state_folder
    key = os.path.join(os.path.realpath(os.path.dirname(folder)), os.path.basename(folder))
    with _lock:
        if key in _tables:
            _tables[key].follow_path()
        else:
            _tables[key] = CoreTable(folder, instance.type)
        return _tables[key]


def claim(table: CoreTable, cores: Sequence[int]) -> Claim | None:
    with _lock:
        return Claim(table) if table.take(cores) else None


def _sealed(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")


def _runs(cores: Sequence[int]) -> Iterator[tuple[int, int]]:
    start = 0
    for end in range(1, len(cores) + 1):
        if end == len(cores) or cores[end] != cores[end - 1] + 1:
            yield cores[start], end - start
            start = end
