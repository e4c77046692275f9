"""The collective operators, built on the four transfers that every transport has."""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from localneuron import events
from localneuron.device.collectives import calls
from localneuron.device.collectives.divergence import Divergence
from localneuron.device.collectives.job import Job
from localneuron.errors import HostError, user_source
from localneuron.graph.collectives import group_of
from localneuron.graph.ir import Node

_LARGEST_PACKED = 2**18  # Bytes. Smaller tensors travel together, since each transfer has a fixed cost.


class Channel(Protocol):
    """A transport between some ranks, in ascending order. Arrays are flat, and sums are deterministic."""

    def all_reduce(self, combiner: str, array: np.ndarray) -> None: ...

    def broadcast(self, array: np.ndarray, root: int) -> None: ...

    def all_gather(self, out: np.ndarray, array: np.ndarray) -> None: ...

    def all_to_all(
        self, out: np.ndarray, array: np.ndarray, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        """`received` and `sent` count the elements from and for each rank."""


Transport = Callable[[tuple[int, ...]], Channel]


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def all_reduce(channel: Channel, combiner: str, arrays: list[np.ndarray]) -> None:
    """Reduce contiguous arrays of one type in place."""
    if combiner in ("maximum", "minimum") and arrays[0].dtype.kind == "f":
        # A transport's own comparison may drop a NaN, depending on the rank that holds it.
        marks = [np.array(np.isnan(x), x.dtype) for x in arrays]
        _combine(channel, "add", marks)
        for x, mark in zip(arrays, marks, strict=True):
            x[mark > 0] = np.nan
    _combine(channel, combiner, arrays)


def _combine(channel: Channel, combiner: str, arrays: list[np.ndarray]) -> None:
    small = [x.reshape(-1) for x in arrays if x.nbytes <= _LARGEST_PACKED]
    if any(x.size for x in small):
        channel.all_reduce(combiner, packed := np.concatenate(small))
        for x, part in zip(small, np.split(packed, np.cumsum([x.size for x in small])), strict=False):
            x[:] = part
    for x in arrays:
        if x.nbytes > _LARGEST_PACKED:
            channel.all_reduce(combiner, x.reshape(-1))


def _gathered(channel: Channel, arrays: list[np.ndarray], count: int) -> list[np.ndarray]:
    """All-gather each array along a new first dimension."""
    packed = _bytes(arrays[0]) if len(arrays) == 1 else np.concatenate([_bytes(x) for x in arrays])
    rows = np.empty((count, packed.size), np.uint8)
    channel.all_gather(rows.reshape(-1), packed)
    columns = np.split(rows, np.cumsum([x.nbytes for x in arrays]), 1)
    return [
        np.ascontiguousarray(column).view(x.dtype).reshape(count, *x.shape)
        for x, column in zip(arrays, columns, strict=False)
    ]


def perform(
    node: Node, arrays: list[np.ndarray], channel: Channel, group: tuple[int, ...], rank: int
) -> list[np.ndarray]:
    attrs, x, ascending = node.attrs, arrays[0], sorted(group)
    places = [ascending.index(each) for each in group]
    if not any(array.size for array in arrays):
        return [np.empty(type.shape, x.dtype) for type in node.result_types]
    match node.op:
        case "all_reduce":
            all_reduce(channel, attrs["combiner"], arrays)
            return arrays
        case "collective_broadcast":
            channel.broadcast(_bytes(x), places[0])
            return arrays
        case "reduce_scatter":
            # As gloo's own does it, and so with the bits that an all-reduce gives.
            all_reduce(channel, attrs["combiner"], arrays)
            return [np.split(x, len(group), attrs["scatter_dimension"])[group.index(rank)]]
        case "all_gather":
            stacks = _gathered(channel, arrays, len(group))
            return [np.concatenate([stack[at] for at in places], attrs["all_gather_dim"]) for stack in stacks]
        case "all_to_all":
            parts = np.split(x, len(group), attrs["split_dimension"])
            sent = np.stack([parts[group.index(each)] for each in ascending])
            received, sizes = np.empty_like(sent), [parts[0].nbytes] * len(group)
            channel.all_to_all(_bytes(received), _bytes(sent), sizes, sizes)
            return [np.concatenate([received[at] for at in places], attrs["concat_dimension"])]
    pairs, out = attrs["source_target_pairs"], np.zeros_like(x)
    incoming = [x.nbytes * ((each, rank) in pairs) for each in ascending]
    outgoing = [x.nbytes * ((rank, each) in pairs) for each in ascending]
    channel.all_to_all(_bytes(out)[: sum(incoming)], _bytes(x)[: sum(outgoing)], incoming, outgoing)
    return [out]


class GraphExchange:
    """Runs the collectives of one execution. `recorded` has them with their current source lines."""

    def __init__(
        self,
        job: Job,
        transport: Transport,
        recorded: Sequence[Node],
        divergence: Divergence,
        bus: events.EventBus,
    ) -> None:
        self._bus = bus
        self._job, self._transport, self._recorded, self._divergence = job, transport, recorded, divergence

    def begin(self, count: int) -> None:
        recorded = self._recorded[:count]
        groups = [group_of(node, self._job.rank, self._job.size) for node in recorded]
        made = list(map(calls.of_node, recorded, groups))
        self._by_group: dict[str, list[calls.Call]] = {}
        for call in made:
            self._by_group.setdefault(call.group, []).append(call)
        self._next = zip(made, groups, strict=True)

    def compare(self, count: int) -> None:
        """In a dry run, meet each group once, to fail as an execution would if the ranks' calls differ."""
        self.begin(count)
        for spans, group in {call.group: group for call, group in self._next}.items():
            made = self._by_group[spans]
            whole = made[0]._replace(digest=_digest(repr([call.digest for call in made]).encode()))
            with self._job.in_step():
                self._job.meet(whole, self._job.running(group), made)

    def perform(self, node: Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
        (call, group), started = next(self._next), time.perf_counter()
        ranks = tuple(sorted(group))
        # A setting can change the type that a rank holds its tensors in.
        call = call._replace(digest=f"{call.digest} {arrays[0].dtype}")
        with self._job.in_step():
            arrivals = self._job.meet(call, ranks, self._by_group[call.group], **self._divergence.own())
            results = perform(node, arrays, self._transport(ranks), group, self._job.rank)
        if call.digest.startswith(self._by_group[call.group][0].digest):
            self._divergence.check(dict(zip(ranks, arrivals, strict=True)))
        nbytes = sum(x.nbytes for x in arrays)
        self._bus.emit(events.Collective(node.op, nbytes, ranks, time.perf_counter() - started))
        return results


def gather(job: Job, transport: Transport, tag: str, payload: bytes, ranks: tuple[int, ...]) -> list[bytes]:
    """Return the payloads of `ranks`, which are in ascending order.

    The transport takes any caller, so each payload must match the digest that its rank announced.
    """
    with job.in_step():
        call = calls.of_rendezvous(tag, ranks, user_source())
        arrivals = job.meet(call, ranks, size=len(payload), content=_digest(payload))
        longest = max(arrival.size for arrival in arrivals)
        if not longest:
            return [b""] * len(ranks)
        padded = np.frombuffer(bytearray(payload.ljust(longest)), np.uint8)
        (rows,) = _gathered(transport(ranks), [padded], len(ranks))
        payloads = [row[: arrival.size].tobytes() for row, arrival in zip(rows, arrivals, strict=True)]
        for rank, arrival, received in zip(ranks, arrivals, payloads, strict=True):
            if _digest(received) != arrival.content:
                cause = f"what arrived is not what rank {rank} sent, so another process may pose as it"
                raise HostError(f"The transfer for {call.what} failed", cause=cause)
    return payloads


def _digest(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()
