"""Every rank of a worker but the last. It lays its values in shared memory, and the root does the rest."""

import time

from localneuron.libraries.byteps.job import RankInfo
from localneuron.libraries.byteps.net import addresses, security, wire
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.membership import Link
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.placement import key_of
from localneuron.libraries.byteps.worker.observer import Observer
from localneuron.libraries.byteps.worker.shared_memory import SharedMemory
from localneuron.libraries.byteps.worker.transfer import Transfer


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
        """The root's calls alone number the keys."""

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
