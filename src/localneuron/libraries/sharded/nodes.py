"""Tensor parallelism across instances: one process on each node, which holds some of the model's ranks.

A node takes cores and device memory only for its own ranks. Its host computes the values of all of them, so
the nodes exchange only a digest of each call, which keeps them in step as the collectives would.
"""

import atexit
import hashlib
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, settings
from localneuron.device import span
from localneuron.device.collectives import exchange
from localneuron.device.cores import Core
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceValueError
from localneuron.libraries import dry_run
from localneuron.simulations import current_simulation
from localneuron.targets.instances import largest_of

# Only a model on several nodes pays for importing the transport.
_MEMBER = "localneuron.frontends.torch.distributed.membership:Member.of_runtime"

_RULES = differences.Refusal(
    "A model that is served from several instances needs `NEURON_RT_ROOT_COMM_ID`, and an instance type "
    "that joins others. The wording is ours.",
    "inferred",
    raises=DeviceValueError,
)
_PARTIAL_NODE = differences.PossibleRefusal(
    "The manual serves a model from several instances only with all of each instance's cores.", "manual"
)
_OTHER_INPUTS = differences.Refusal(
    "Each node of a served model must be given the same inputs. The device fails or gives wrong results, and "
    "we always raise.",
    "manual",
    raises=DeviceValueError,
)


def check_degree(degree: int, local_degree: int, target: str, lnc_size: int) -> None:
    """Refuse a model of `degree` ranks that has `local_degree` of them on each node, if the device would."""
    largest = largest_of(target)
    cores = largest.physical_cores // lnc_size
    if local_degree == degree or degree <= cores:
        return span.check_degree(degree, target, lnc_size)
    text = f"Unsupported topology. Unsupported tensor-parallel degree: {degree}"
    if not largest.joins_other_instances:
        raise _RULES.error(
            text, cause=f"collectives cannot span several {largest.name} instances", fix="Use Trn1."
        )
    span.check_degree(local_degree, target, lnc_size)
    if local_degree != cores:
        cause = f"each node has {local_degree} ranks, and a {largest.name} has {cores} cores"
        _PARTIAL_NODE.warn(
            "A node leaves some of its cores out", cause=cause, fix=f"Give each {cores} ranks."
        )


class _Membership:
    """This process's place among the nodes, which all of its models share."""

    def __init__(self, _: Simulation) -> None:
        self.member: Any = None


@dataclass(frozen=True)
class Nodes:
    number: int  # Of this process's node.
    count: int

    def join(self, core: Core) -> None:
        """Wait for the other nodes. A dry run predicts this node alone."""
        if settings.RT_ROOT_COMM_ID.get() is None:
            raise _RULES.error(
                f"Node {self.number} cannot find the model's other nodes",
                cause=f"{settings.RT_ROOT_COMM_ID.name} is not set",
                fix="Set it to one address of node 0 in every process, such as 127.0.0.1:63423.",
            )
        if dry_run.is_active():
            return
        joined = current_simulation().cache(_Membership)
        if joined.member is None:
            joined.member = pkgutil.resolve_name(_MEMBER)(self.number, self.count, core)
            atexit.register(joined.member.leave, None)
        if (place := (joined.member.job.rank, joined.member.job.size)) != (self.number, self.count):
            cause = f"this process is node {place[0]} of {place[1]}, and not {self.number} of {self.count}"
            raise DeviceValueError("A process's models must span the same nodes", cause=cause)

    def _gather(self, tag: str, payload: bytes) -> list[bytes]:
        if (member := current_simulation().cache(_Membership).member) is None:
            return [payload]
        return exchange.gather(member.job, member.channel, tag, payload, tuple(range(self.count)))

    def from_first(self, x: Tensor) -> Tensor:
        """Return node 0's value of a tensor that every node has."""
        data = self._gather("broadcast", _bytes_of(x))[0]
        return torch.frombuffer(bytearray(data), dtype=x.dtype).view(x.shape)

    def check_call(self, key: str, inputs: Sequence[Tensor]) -> None:
        """Wait until every node makes this call."""
        digest = hashlib.sha256(repr((key, [x.shape for x in inputs])).encode())
        for x in inputs:
            digest.update(_bytes_of(x))
        first, *others = self._gather("forward", digest.digest())
        if differing := [number for number, own in enumerate(others, 1) if own != first]:
            raise _OTHER_INPUTS.error(
                "The model's nodes were given different inputs",
                cause=f"node {differing[0]} does not have node 0's, in a call of {key}",
                fix="Give every node the same prompts, and the same torch.manual_seed if it samples.",
            )


def _bytes_of(x: Tensor) -> bytes:
    return x.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
