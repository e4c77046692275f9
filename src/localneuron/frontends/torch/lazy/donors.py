"""Buffer donation: a script gives up a tensor, so that a result of the next graph can take its memory."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from localneuron.frontends.torch.lazy import stats
from localneuron.frontends.torch.lazy.cells import Leaf
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.step_graph import StepGraph
from localneuron.frontends.torch.lazy.tensor import cell


@dataclass
class _Donation:
    donors: weakref.WeakSet[DeviceData] = field(default_factory=weakref.WeakSet)
    is_outside_steps: bool = False  # Otherwise only a step takes a donor's memory.


_donation = _Donation()


def set_buffer_donation(tensor: Tensor, should_donate: bool) -> bool:
    """Mark or unmark a donor. Return False if the tensor is pending, and so has no buffer yet."""
    data = cell(tensor).base.value
    if isinstance(data, DeviceData):
        (_donation.donors.add if should_donate else _donation.donors.discard)(data)
        stats.counters["XlaSetBufferDonation"] += 1
    return isinstance(data, DeviceData)


def get_buffer_donation(tensor: Tensor) -> bool:
    return cell(tensor).base.value in _donation.donors


def has_no_data(tensor: Tensor) -> bool:
    """Whether the tensor is a placeholder, or a donor whose buffer has been taken."""
    data = cell(tensor).base.value
    if isinstance(data, DeviceData):
        return data.buffer.array is not None and data.buffer.array.is_deleted()
    return isinstance(data, Leaf) and data.data.is_meta


def allow_outside_steps(enabled: bool) -> None:
    _donation.is_outside_steps = bool(enabled)


def is_allowed_outside_steps() -> bool:
    return _donation.is_outside_steps


@contextmanager
def alias_with_buffer_donor_config(should_alias: bool = True) -> Iterator[bool]:
    outer = is_allowed_outside_steps()
    allow_outside_steps(should_alias)
    try:
        yield outer
    finally:
        allow_outside_steps(outer)


def with_donors(aliases: dict[int, int], graph: StepGraph, is_step: bool) -> dict[int, int]:
    """Extend `aliases`, giving each donated input's buffer to a free output of the same type."""
    if not _donation.donors or not (is_step or _donation.is_outside_steps):
        return aliases
    for position, leaf in enumerate(graph.leaves.values()):
        if leaf in _donation.donors and leaf.size and position not in aliases.values():
            fitting = (
                i for i, node in enumerate(graph.outputs) if graph.stored_type(node) == leaf.buffer.type
            )
            if (index := next((i for i in fitting if i not in aliases), None)) is not None:
                aliases = aliases | {index: position}
    return aliases
