"""Asynchronous training: a rank steps on its own, pushes the change, and takes the servers' weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.torch.pending import Pending, check
from localneuron.libraries.byteps.worker import basics

differences.Harmless(
    "An asynchronous total starts from rank 0's weights.",
    "real library",
)


@contextmanager
def exchanging_changes(named: Sequence[tuple[str, Tensor]]) -> Iterator[None]:
    """Around an optimizer's step."""
    seeded = basics.engine().seeded
    named = [(f"AsyncParam.{name}", parameter) for name, parameter in named if parameter.requires_grad]
    before = [parameter.detach().clone() for _, parameter in named]
    yield
    started = []
    with torch.no_grad():
        for index, ((name, parameter), old) in enumerate(zip(named, before, strict=True)):
            if name not in seeded:
                check(parameter, Kind.SUM)
                seeded.add(name)
                started.append(Pending(old, old, name, Kind.SEED, priority=-index))
            started.append(Pending(parameter - old, parameter, name, Kind.ADD, priority=-index))
        for pending in started:
            pending.wait()
