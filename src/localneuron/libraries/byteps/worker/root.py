"""A worker's root: its last rank, which gathers each tensor and talks to the scheduler and servers."""

import os
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from localneuron import settings
from localneuron.libraries.byteps import compressors, tensors
from localneuron.libraries.byteps.job import RankInfo
from localneuron.libraries.byteps.logs import listed, log
from localneuron.libraries.byteps.net import addresses, security, wire
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.membership import Handlers, Hub, Link, Member
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.worker.follower import SharedMemory
from localneuron.libraries.byteps.worker.observer import Observer
from localneuron.libraries.byteps.worker.pipeline import Exchange, Part, Pipeline
from localneuron.libraries.byteps.worker.transfer import Transfer


@dataclass(slots=True)
class _Tensor:
    """A named tensor and each local rank's queue of transfers, which are exchanged in order."""

    name: str
    queues: list[deque[Transfer]]
    declared_by: set[int]
    number: int | None = None
    parts: list[Part] | None = None
    is_busy: bool = False


class Root:
    def __init__(self, loop: Loop, place: RankInfo, observer: Observer, generation: int) -> None:
        self._loop, self._place = loop, place
        self._registry, self._stalls = tensors.TensorRegistry(), tensors.StallDetector()
        self._tensors: dict[str, _Tensor] = {}
        self._incomplete: dict[str, float] = {}  # Since when each has waited for local ranks; oldest first.
        self._memories: dict[int, SharedMemory] = {}
        self._left: set[int] = set()
        self._link: Link | None = None
        self._hub: Hub | None = None
        self._endpoint = ""
        self.has_ended = False
        self._pipeline = Pipeline(loop, place, observer)
        secret = self._join_scheduler() if place.job.servers else None
        if place.local_size > 1:
            secret = secret or security.job_secret()
            self._endpoint = addresses.local_endpoint(place, secret, generation)
            self._hub = Hub(
                loop,
                f"{place.local_role} {place.local_rank}",
                secret,
                {place.local_role: place.local_size - 1},
                place.terms(),
                {"ready": self._on_ready, "leave": lambda member: self._on_leave(member.number)},
                self._remove_socket_file,
            )
            loop.call_soon(self._listen)  # In the loop, from where a failure reaches the scheduler.
            loop.tickers.append(self._report_stall)

    def _join_scheduler(self) -> bytes:
        job = self._place.job
        scheduler = addresses.scheduler_address(job)
        secret, address = security.job_secret(scheduler), addresses.own_address(job)
        handlers: Handlers = {
            "servers": self._on_servers,
            "declared": self._on_declared,
            "end": self._end,
        }
        self._link = Link(
            self._loop, "the scheduler", addresses.endpoint(scheduler, job.port), secret, handlers
        )
        self._link.join("worker", self._place.worker, address, self._place.terms())
        return secret

    def _listen(self) -> None:
        assert self._hub is not None
        names = f"{settings.DMLC_WORKER_ID.name} and {settings.BYTEPS_LOCAL_RANK.name}"
        self._hub.listen(self._endpoint, f"Another process may have a duplicate {names}")

    @property
    def has_joined(self) -> bool:
        return self._pipeline.is_ready and (self._hub is None or self._hub.is_complete)

    def reserve(self, name: str) -> None:
        if self._link is None:
            self._registry.reserve(name)
        else:
            self._link.send("reserve", name=name)

    def start(self, transfer: Transfer) -> None:
        self._gather(self._place.local_rank, transfer)

    def leave(self) -> None:
        self._on_leave(self._place.local_rank)

    def fail(self, text: str) -> None:
        if self._link is not None:
            self._link.fail(text)
        if self._hub is not None:
            self._hub.fail(text)
            self._hub.notify_late_joiners()

    def end_if_no_scheduler(self) -> None:
        """End the job if nothing was sent and no scheduler ever answered."""
        if self._link is not None and not self._link.is_welcome and len(self._left) == self._place.local_size:
            log.warning("Nothing was sent, and no scheduler has answered")
            self._end()

    def close(self) -> None:
        self._pipeline.close()
        self._remove_socket_file()
        for memory in self._memories.values():
            memory.close()

    def _remove_socket_file(self) -> None:
        if self._endpoint.startswith("ipc:///"):
            with suppress(OSError):
                os.unlink(self._endpoint.removeprefix("ipc://"))

    def _on_ready(
        self,
        member: Member,
        name: str,
        kind: int,
        dtype: int,
        length: int,
        divisor: int,
        compressor: str,
        memory: str,
        offset: int,
    ) -> None:
        hub = self._hub
        assert hub is not None
        try:
            transfer_kind, element = Kind(kind), wire.DTYPES[dtype]
            lossy = compressors.parse(compressor) if compressor else None
        except (ValueError, IndexError) as error:
            raise wire.MalformedError(str(error)) from None
        if member.number not in self._memories:
            self._memories[member.number] = SharedMemory(memory)
        slot = self._memories[member.number].array(offset, element, length)
        transfer = Transfer(name, transfer_kind, slot, slot, divisor, compressor=lossy)
        transfer.on_done = lambda done: hub.send(member, "done", offset=offset, number=done.number)
        self._gather(member.number, transfer)

    def _gather(self, local_rank: int, transfer: Transfer) -> None:
        name = transfer.name
        tensor = self._tensors.get(name)
        if tensor is None:
            tensor = self._tensors[name] = _Tensor(
                name, [deque() for _ in range(self._place.local_size)], set()
            )
        if local_rank not in tensor.declared_by:
            self._declare(tensor, local_rank, transfer.form)
        tensor.queues[local_rank].append(transfer)
        self._advance(tensor)

    def _declare(self, tensor: _Tensor, local_rank: int, form: str) -> None:
        rank = self._place.describe(local_rank)
        self._registry.check(tensor.name, form, rank)
        tensor.declared_by.add(local_rank)
        if local_rank != self._place.local_rank:
            return  # Keys follow the order of the root's own calls, which no race can change.
        if self._link is None:
            tensor.number = self._registry.reserve(tensor.name)
        else:
            self._link.send("declare", name=tensor.name, form=form, rank=rank)

    def _on_declared(self, name: str, number: int) -> None:
        self._tensors[name].number = number
        self._advance(self._tensors[name])

    def _on_servers(self, servers: list[dict[str, Any]]) -> None:
        self._pipeline.connect(servers)
        for tensor in self._tensors.values():
            self._advance(tensor)

    def _advance(self, tensor: _Tensor) -> None:
        if not all(tensor.queues):
            if any(tensor.queues):
                self._incomplete.setdefault(tensor.name, time.monotonic())
                self._check_abandoned(tensor)
            return
        self._incomplete.pop(tensor.name, None)
        if tensor.is_busy or tensor.number is None or not self._pipeline.is_ready:
            return
        transfers = [queue[0] for queue in tensor.queues]
        if tensor.parts is None:
            tensor.parts = self._pipeline.cut(tensor.name, tensor.number, transfers[-1].values)
        if len(transfers) > 1:
            senders = ((self._place.describe(r), t.kind, t.compressor) for r, t in enumerate(transfers))
            if how := tensors.find_mismatch(senders, needs_source=self._link is None):
                raise tensors.disputed(tensor.name, how)
        source = next((each for each in transfers if each.kind in (Kind.OFFER, Kind.SEED)), None)
        tensor.is_busy = True
        kind = (source or transfers[0]).kind
        self._pipeline.run(Exchange(transfers, kind, source, partial(self._finish, tensor)), tensor.parts)

    def _finish(self, tensor: _Tensor) -> None:
        assert tensor.number is not None
        tensor.is_busy = False
        for queue in tensor.queues:
            queue.popleft().finish(tensor.number)
        if any(tensor.queues):
            self._loop.call_soon(partial(self._advance, tensor), wake=False)

    def _absent(self, tensor: _Tensor) -> list[int]:
        return [local_rank for local_rank, queue in enumerate(tensor.queues) if not queue]

    def _check_abandoned(self, tensor: _Tensor) -> None:
        if self._left and (gone := self._left.intersection(self._absent(tensor))):
            raise tensors.abandoned(tensor.name, self._place.describe(min(gone)))

    def _report_stall(self) -> None:
        for name, since in self._incomplete.items():
            if seconds := self._stalls.overdue(since):
                absent = listed([self._place.describe(rank) for rank in self._absent(self._tensors[name])])
                log.warning("%s", self._stalls.warning(name, absent, seconds))
            break

    def _on_leave(self, local_rank: int) -> None:
        self._left.add(local_rank)
        for name in self._incomplete:
            self._check_abandoned(self._tensors[name])
        if len(self._left) == self._place.local_size:
            if self._link is None:
                self._end()
            else:
                self._link.send("leave")

    def _end(self) -> None:
        self.has_ended = True
        if self._hub is not None:
            self._hub.end()
