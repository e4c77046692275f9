"""Sends and receives. A send's bytes leave at once, but it ends only when its receive has been posted.

As on the device, two ranks take their transfers in the order of posting, and those of one batch together.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from localneuron import differences
from localneuron.device.collectives import hangs
from localneuron.device.collectives.calls import Call, line_of
from localneuron.device.collectives.job import Arrival
from localneuron.device.collectives.observed import RECEIVE, SEND, Posted
from localneuron.errors import user_source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.native import operators, runtime
from localneuron.frontends.torch.native.distributed import collectives, timing
from localneuron.frontends.torch.native.distributed.collectives import Group

_NOT_CONTIGUOUS = differences.Refusal(
    "The `neuron` backend sends and receives only contiguous tensors. The wording is ours.",
    "manual",
    fix="Send tensor.contiguous(), and receive into a contiguous tensor.",
)
_TO_ITSELF = differences.Refusal(
    "On the `neuron` backend a rank can send to itself only within one `batch_isend_irecv`.",
    "manual",
    fix="Post the send and its receive in one dist.batch_isend_irecv, or copy the tensor.",
)
_NEEDS_EFA = differences.PossibleRefusal(
    "Sends and receives need EFA even on one node, and so may fail on an instance that cannot join others.",
    "manual",
    fix="Use a full-size instance, and install EFA on it.",
)
_TAGS = differences.PossibleRefusal(
    "The `neuron` backend pairs sends with receives in order, as NCCL does. Tags that differ only warn.",
    fix="Receive in the order of sending.",
)
differences.Matched(
    "Two ranks that each post a send before their receive, outside `batch_isend_irecv`, cannot go on.",
    "manual",
)


class _Order(NamedTuple):
    """A transfer's tag, and its place among its rank's transfers in the other direction."""

    tag: int
    before: int  # Those of earlier batches.
    through: int  # And of its own batch.


class Transfer(dist.Work):
    def __init__(self, group: Group, peer: int, tensor: Tensor, is_send: bool, tag: int) -> None:
        super().__init__()
        self.group, self.peer, self.is_send, self.tag = group, peer, is_send, tag
        self.tensor: Tensor | None = tensor  # Until the transfer ends.
        self.link, self.operands = _link(group, peer), operators.describe([tensor])
        self.line = line_of(user_source())
        self.journaled: Posted | None = None

    def wait(self, timeout: Any = None) -> bool:
        self.link.advance(self, waits=True)
        timing.wait_for(self.journaled)
        _unwaited.discard(self)
        return True

    def is_completed(self) -> bool:
        self.link.advance(self, waits=False)
        return self.tensor is None


class _Pending(NamedTuple):
    transfer: Transfer
    call: Call
    arrival: Arrival
    number: int


_unwaited: set[Transfer] = set()  # C++ holds only a work's base, so this keeps the rest alive.
_unfinished: set["_Link"] = set()
_batch: ContextVar[list[Transfer] | None] = ContextVar("batch", default=None)


class _Link:
    """A group's transfers between this rank and one other."""

    def __init__(self, group: Group, peer: int) -> None:
        self._group, self._pair = group, (group.ranks[group.place], group.ranks[peer])
        self._counts = {True: 0, False: 0}  # Sends and receives so far.
        self._pending: dict[bool, deque[_Pending]] = {True: deque(), False: deque()}

    def post(self, batch: list[Transfer]) -> None:
        if self._pair[0] == self._pair[1]:
            return _copy_within(batch)
        before = dict(self._counts)
        for transfer in batch:
            self._counts[transfer.is_send] += 1
        for transfer in batch:
            other = not transfer.is_send
            self._post(transfer, _Order(transfer.tag, before[other], self._counts[other]))
        _unfinished.add(self)

    def _post(self, transfer: Transfer, order: _Order) -> None:
        tensor, member, peer = transfer.tensor, self._group.member, self._pair[1]
        assert tensor is not None and member
        name, (source, target) = (SEND, self._pair) if transfer.is_send else (RECEIVE, self._pair[::-1])
        channel = f"{source} to {target} in {self._group.name}"
        if not tensor.is_cpu:
            timing.launch(name, transfer.operands, "collective_permute", tensor.nbytes, self._pair)
            transfer.journaled = timing.post(name, channel, tuple(sorted(self._pair)), [tensor])
        call = Call(
            channel,
            f"{name} of {transfer.operands} {'to' if transfer.is_send else 'from'} rank {peer}",
            f"{tensor.dtype} {tensor.numel()}",
            transfer.line,
        )
        has_data = transfer.is_send and collectives.is_moved(tensor.dtype, tensor.numel())
        data = collectives.flat(tensor).view(torch.uint8).numpy().tobytes() if has_data else b""
        arrival = Arrival(call.digest, 0, counts=order, payload=data)
        number = member.job.arrive(call, self._pair, arrival)
        self._pending[transfer.is_send].append(
            _Pending(transfer, call, arrival._replace(payload=b""), number)
        )

    def advance(self, last: Transfer | None, waits: bool) -> None:
        """End the transfers up to `last`, or all. Without `waits`, only those that the peer has posted."""
        for queue in [self._pending[last.is_send]] if last else self._pending.values():
            while queue and not (last and last.tensor is None):
                assert self._group.member
                if not waits and not self._group.member.job.has_arrived(queue[0].call, self._pair[1]):
                    break
                self._end(queue[0])
                queue.popleft().transfer.tensor = None
        if not any(self._pending.values()):
            _unfinished.discard(self)

    def _end(self, posted: _Pending) -> None:
        transfer, call, own, number = posted
        assert self._group.member and transfer.tensor is not None
        job = self._group.member.job
        with job.in_step():
            theirs = job.wait_for(call, self._pair, own, number)[1]
            ours, other = _Order(*own.counts), _Order(*theirs.counts)
            if ours.before > other.through or other.before > ours.through:
                job.fail(lambda standings: hangs.of_order(call, self._pair, standings))
        if ours.tag != other.tag:
            cause = f"the {call.what} has the tag {ours.tag}, and meets one with the tag {other.tag}"
            _TAGS.warn("Tags do not choose which send a receive gets", cause=cause)
        if theirs.payload:
            with private.plain_dispatch():
                collectives.fill(
                    transfer.tensor, torch.frombuffer(theirs.payload, dtype=transfer.tensor.dtype)
                )


_link = cache(_Link)


def _copy_within(batch: list[Transfer]) -> None:
    sends, receives = (
        [x.tensor for x in batch if x.is_send is kind and x.tensor is not None] for kind in (True, False)
    )
    if [(x.dtype, x.numel()) for x in sends] != [(x.dtype, x.numel()) for x in receives]:
        cause = "the send and the receive are not in one batch, or differ in size or type"
        raise _TO_ITSELF.error("A rank cannot send to itself here", cause=cause)
    for source, target in zip(sends, receives, strict=True):
        target.copy_(source.reshape(target.shape))
    for transfer in batch:
        transfer.tensor = None


@contextmanager
def batch() -> Iterator[None]:
    """Post the block's transfers together, at its end."""
    if _batch.get() is not None:
        yield
        return
    transfers: list[Transfer] = []
    token = _batch.set(transfers)
    try:
        yield
    finally:
        _batch.reset(token)
    with private.plain_dispatch():
        for link in dict.fromkeys(transfer.link for transfer in transfers):
            link.post([transfer for transfer in transfers if transfer.link is link])


def post(group: Group, peer: int, tensor: Tensor, is_send: bool, tag: int) -> Transfer:
    if not 0 <= peer < group.size:
        raise ValueError(f"Invalid peer rank {peer}: the group has {group.size} ranks")
    if group.ranks[peer] not in group.present:
        cause = f"rank {group.ranks[peer]} does not run in this dry run, and a pipeline's stages all differ"
        raise collectives.ABSENT_PEER.error(
            "This transfer has no peer", cause=cause, fix=collectives.START_ALL
        )
    if not tensor.is_contiguous():
        cause = f"this one has the shape {list(tensor.shape)} and the strides {list(tensor.stride())}"
        _NOT_CONTIGUOUS.refuse("Tensors for point-to-point operations must be contiguous", cause=cause)
    if not (instance := runtime.current().simulation.instance.type).joins_other_instances:
        cause = f"they need EFA even on one node, and {instance.name} may have none"
        _NEEDS_EFA.warn("Point-to-point operations may fail during transport setup", cause=cause)
    with batch():
        transfers = _batch.get()
        assert transfers is not None
        transfers.append(transfer := Transfer(group, peer, tensor, is_send, tag))
    _unwaited.add(transfer)
    return transfer


def advance() -> None:
    """End the transfers that their peers have posted, for a program that never waits for them."""
    for link in list(_unfinished):
        link.advance(None, waits=False)
