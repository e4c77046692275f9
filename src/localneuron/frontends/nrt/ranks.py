"""The ranks that `nrt_load_collectives` makes. They may be threads of one process, or several processes."""

import atexit
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from localneuron import differences, settings
from localneuron.device.cores import Core
from localneuron.device.model import Model
from localneuron.device.simulation import Simulation
from localneuron.frontends import embedding
from localneuron.host.segments import Exchange
from localneuron.status import NrtError, Status

differences.Matched(
    "A NEFF with collectives executes only if `nrt_load_collectives` has loaded it, and that needs "
    "`NEURON_RT_ROOT_COMM_ID`. Both failures give status 2, which is our choice, as is the wording.",
    "manual",
)
differences.Harmless("The ranks of `nrt_load_collectives` first meet when they execute, not when they load.")

# The transport between ranks is PyTorch's gloo. Only a program with collectives pays for that import.
_MEMBER = "localneuron.frontends.torch.distributed.membership:Member.of_runtime"


def _load_error(model: Model, cause: str, fix: str) -> NrtError:
    text = f"Failed to load NN: {model.name}, err: {Status.INVALID}"
    return NrtError(Status.INVALID, text, cause=cause, fix=fix)


class Rank:
    """One core's place in a job. Its models execute one at a time."""

    def __init__(self, number: int, size: int, core: Core) -> None:
        self.number, self.size, self.core = number, size, core
        self._lock = threading.Lock()
        self._member: Any = None

    @contextmanager
    def exchange(self, model: Model) -> Iterator[Exchange]:
        """Connect one execution to the other ranks. The first one waits for them all."""
        with self._lock:
            if self._member is None:
                self._member = pkgutil.resolve_name(_MEMBER)(self.number, self.size, self.core)
                atexit.register(self.leave)
                embedding.watch_exit()
            self._member.check_rules()
            yield self._member.exchange_for(model.artifact.collectives)

    def leave(self) -> None:
        if member := self._member:
            self._member = None
            member.leave(None)


class Ranks:
    """This process's ranks, by their numbers."""

    def __init__(self, _: Simulation) -> None:
        self.lock = threading.Lock()
        self._ranks: dict[int, Rank] = {}

    def core_of(self, number: int) -> Core | None:
        return rank.core if (rank := self._ranks.get(number)) else None

    def add(self, model: Model, number: int, size: int) -> Rank:
        """Make a loaded model a part of rank `number`, which then keeps that core."""
        if not 0 <= number < size or size < model.artifact.ranks:
            cause = (
                f"it was loaded as rank {number} of {size}, and its collectives name {model.artifact.ranks}"
            )
            raise _load_error(model, cause, "Pass the job's size as g_device_count, and number ranks from 0.")
        if size > 1 and settings.RT_ROOT_COMM_ID.get() is None:
            name = settings.RT_ROOT_COMM_ID.name
            fix = "Set it to one address of rank 0's host in every process, such as 127.0.0.1:46820."
            raise _load_error(model, f"collectives need {name}, which is not set", fix)
        if len(model.cores) > 1:
            raise _load_error(model, "one rank cannot have replicas", "Load the NEFF once for each rank.")
        [core] = model.cores
        for rank in self._ranks.values():
            if rank.size != size or (rank.number == number) != (rank.core is core):
                cause = f"NeuronCore {rank.core.index} is already rank {rank.number} of {rank.size}"
                raise _load_error(model, cause, "Give each rank a core of its own, in one job.")
        return self._ranks.setdefault(number, Rank(number, size, core))

    def leave(self) -> None:
        while self._ranks:
            self._ranks.popitem()[1].leave()
