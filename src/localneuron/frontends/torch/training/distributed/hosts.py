"""What the workers tell each other outside any graph. It needs no device, so it works in a trial run too."""

import io
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

import torch

from localneuron.frontends.torch.training import steps, transfers, world
from localneuron.frontends.torch.training.distributed import membership


def rendezvous(tag: str, payload: bytes = b"", replicas: Iterable[int] = ()) -> list[bytes]:
    """Mark a step and wait for every worker. Gives their payloads in rank order."""
    if (ranks := sorted(replicas)) and ranks != world.group():
        raise ValueError("Only global rendezvous is supported")
    if not isinstance(payload, bytes):
        raise TypeError(f"`payload` must be bytes, not {type(payload)}")
    steps.mark_step()
    return membership.member().rendezvous(tag, payload) if world.world_size() > 1 else [payload]


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """`reduce_fn` of a list of every worker's `data`, whose tensors arrive on the CPU."""
    stream = io.BytesIO()
    torch.save(transfers.to_cpu(data), stream)
    payloads = rendezvous(tag, stream.getvalue())
    return reduce_fn([torch.load(io.BytesIO(payload), weights_only=False) for payload in payloads])


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    """Call `target` with CPU copies of `data` on these ranks. The others only compute it."""
    is_chosen = world.global_ordinal() in ordinals
    data = transfers.to_cpu(data, convert=is_chosen)
    result = target(*data) if is_chosen else None
    rendezvous("torch_xla.core.xla_model.do_on_ordinals")
    return result


def master_print(*args: Any, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    if world.is_master_ordinal(local=local):
        print(*args, file=fd or sys.stdout, flush=flush)
