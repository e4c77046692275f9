"""Host-side collectives, such as `xm.rendezvous`. They run outside any graph, so they work in a trial run."""

import io
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

import torch

from localneuron import differences, settings
from localneuron.errors import HostError
from localneuron.frontends.torch.distributed import membership
from localneuron.frontends.torch.xla import steps, transfers, world
from localneuron.frontends.torch.xla.refusals import DeviceUnpicklingError

_NO_WEIGHTS = differences.Refusal(
    "`xm.mesh_reduce` takes only what `torch.load` reads by default, so no NumPy value or class of yours.",
    "real library",
    fix="Send tensors and Python's plain values, or name the class to torch.serialization.add_safe_globals.",
    raises=DeviceUnpicklingError,
)
differences.Matched(
    "The `tag` of `xm.rendezvous` and `xm.mesh_reduce` is never compared. A hang's report shows it.",
    "real library",
)


def rendezvous(tag: str, payload: bytes = b"", replicas: Iterable[int] = ()) -> list[bytes]:
    """Mark a step, wait for every worker, and return their payloads in rank order."""
    if (ranks := sorted(replicas)) and ranks != world.group():
        raise ValueError("Only global rendezvous is supported")
    if not isinstance(payload, bytes):
        raise TypeError(f"`payload` must be bytes, not {type(payload)}")
    steps.mark_step()
    return _gather(tag, payload, world.group())


def xla_rendezvous(
    payload: bytes = b"", ordinals: Iterable[int] | None = None, tag: str | None = None
) -> Any:
    return rendezvous(tag or "", payload, ordinals or ())


def _gather(tag: str, payload: bytes, ranks: Sequence[int]) -> list[bytes]:
    return membership.member().gather(tag, payload, tuple(ranks)) if len(ranks) > 1 else [payload]


def _serialize(value: Any) -> bytes:
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def _deserialize(payload: bytes, allows_code: bool) -> Any:
    """Load a payload. `allows_code` and PyTorch's variables apply only among authenticated ranks."""
    if world.world_size() == 1 or membership.member().is_authenticated:
        return torch.load(io.BytesIO(payload), weights_only=False if allows_code else None)
    try:
        return torch.load(io.BytesIO(payload), weights_only=True)
    except pickle.UnpicklingError as error:
        raise HostError(
            f"Another rank sent {_rejected_class(error)}, and unpickling that could run any code",
            cause="the ranks share no secret, so none has proved that it belongs to this job",
            fix=f"Set {settings.JOB_SECRET.name} to the same random text on every node.",
        ) from None


def _rejected_class(error: pickle.UnpicklingError) -> str:
    named = re.search(r"GLOBAL (\S+)", str(error))
    return named[1] if named else "an object"


def gather_objects(tag: str, value: Any, ranks: Sequence[int]) -> list[Any]:
    """Gather a Python value from `ranks`, which are in ascending order, without marking a step."""
    return [_deserialize(payload, allows_code=True) for payload in _gather(tag, _serialize(value), ranks)]


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    """Apply `reduce_fn` to the list of every worker's `data`, whose tensors arrive on the CPU."""
    payloads = rendezvous(tag, _serialize(transfers.maybe_convert_to_cpu(data)))
    try:
        values = [_deserialize(payload, allows_code=False) for payload in payloads]
    except pickle.UnpicklingError as error:
        cause = (
            f"torch-xla reads each rank's data with torch.load, which does not allow {_rejected_class(error)}"
        )
        _NO_WEIGHTS.refuse("Weights only load failed.", cause=cause)
        values = [_deserialize(payload, allows_code=True) for payload in payloads]
    return reduce_fn(values)


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    """Call `target` with CPU copies of `data` on these ranks. The others only compute it."""
    is_chosen = world.global_ordinal() in ordinals
    data = transfers.maybe_convert_to_cpu(data, convert=is_chosen)
    result = target(*data) if is_chosen else None
    rendezvous("torch_xla.core.xla_model.do_on_ordinals")
    return result


def master_print(*args: Any, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    if world.is_master_ordinal(local=local):
        print(*args, file=fd or sys.stdout, flush=flush)
