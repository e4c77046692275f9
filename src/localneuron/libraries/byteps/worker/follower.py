"""A worker's other ranks, which pass their tensors to the root through shared memory."""

import mmap
import os
import time
from collections import defaultdict
from functools import partial

import numpy as np

from localneuron import system
from localneuron.libraries.byteps.job import JobError, RankInfo
from localneuron.libraries.byteps.net import addresses, security, wire
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.membership import Link
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.tensors import key_of
from localneuron.libraries.byteps.worker.observer import Observer
from localneuron.libraries.byteps.worker.transfer import Transfer

_SMALLEST_SLOT = 64


class SharedMemory:
    """A growable file that ranks map. It ends with its processes, and unwritten pages are free."""

    def __init__(self, path: str | None = None) -> None:
        """Create a new one, or open another process's at `path`."""
        try:
            if path is None:
                created = system.SharedFile("byteps")
                self._file, self.path, self._close = created.fd, created.path, created.close
            else:
                self._file, self.path = os.open(path, os.O_RDWR), path
                self._close = partial(os.close, self._file)
        except OSError as error:
            raise JobError(
                f"A worker's ranks cannot share memory: {error}. Run them as one user, in one container"
            ) from None
        self._bytes = np.empty(0, np.uint8)
        self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)

    def allocate(self, nbytes: int) -> int:
        size = _slot_size(nbytes)
        if self._free[size]:
            return self._free[size].pop()
        offset, self._end = self._end, self._end + size
        if self._end > self._bytes.size:
            os.ftruncate(self._file, 2 * self._end)
            self._map()
        return offset

    def free(self, offset: int, nbytes: int) -> None:
        self._free[_slot_size(nbytes)].append(offset)

    def array(self, offset: int, dtype: np.dtype, length: int) -> np.ndarray:
        end = offset + length * dtype.itemsize
        if end > self._bytes.size:
            self._map()
        return self._bytes[offset:end].view(dtype)

    def close(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._close()

    def _map(self) -> None:
        """Map the file again. Arrays of an earlier mapping keep that alive, and see the same bytes."""
        self._bytes = np.frombuffer(mmap.mmap(self._file, 0), np.uint8)


def _slot_size(nbytes: int) -> int:
    return max(_SMALLEST_SLOT, 1 << (nbytes - 1).bit_length())


class Follower:
    def __init__(self, loop: Loop, place: RankInfo, observer: Observer, generation: int) -> None:
        secret = security.job_secret(*([addresses.scheduler_address(place.job)] if place.job.servers else []))
        endpoint = addresses.local_endpoint(place, secret, generation)
        self._observer, self._memory = observer, SharedMemory()
        self._waiting: dict[int, tuple[Transfer, float, float]] = {}
        root = f"{place.local_role} {place.local_size - 1}"
        self._link = Link(loop, root, endpoint, secret, {"done": self._on_done})
        self._link.join(place.local_role, place.local_rank, "", place.terms())

    @property
    def has_joined(self) -> bool:
        return self._link.is_welcome

    @property
    def has_ended(self) -> bool:
        return self._link.has_ended

    def reserve(self, name: str) -> None:
        """Do nothing: only the root's calls number the keys."""

    def start(self, transfer: Transfer) -> None:
        values, started = transfer.values, time.time()
        offset = self._memory.allocate(values.nbytes)
        if transfer.kind is not Kind.TAKE:
            self._memory.array(offset, values.dtype, values.size)[:] = values
        self._waiting[offset] = transfer, started, time.time()
        self._link.send(
            "ready",
            name=transfer.name,
            kind=transfer.kind,
            dtype=wire.DTYPES.index(values.dtype),
            length=values.size,
            divisor=transfer.divisor,
            compressor=transfer.compressor.text if transfer.compressor else "",
            memory=self._memory.path,
            offset=offset,
        )

    def leave(self) -> None:
        self._link.send("leave")

    def fail(self, text: str) -> None:
        self._link.fail(text)

    def close(self) -> None:
        self._memory.close()

    def _on_done(self, offset: int, number: int) -> None:
        transfer, started, copied = self._waiting.pop(offset)
        result, answered = transfer.result, time.time()
        if transfer.kind not in (Kind.OFFER, Kind.SEED):
            result[:] = self._memory.array(offset, result.dtype, result.size)
        self._memory.free(offset, result.nbytes)
        if self._observer.watches_stages:
            key = key_of(number, 0)
            self._observer.span(transfer, key, "COPYD2H", started, copied)
            self._observer.span(transfer, key, "COORDINATE_PUSH", copied, answered)
            self._observer.span(transfer, key, "COPYH2D", answered, time.time())
        transfer.finish(number)
