"""The NeuronCores that this process owns. No other process can use them until it gives them back."""

import os
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from localneuron import differences, events, settings
from localneuron.device import core_table, counters
from localneuron.device.instance import Instance
from localneuron.errors import DeviceValueError
from localneuron.events import EventBus
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status

differences.Matched("`NEURON_RT_NUM_CORES` needs that many free cores in a row.", "manual")

_HOLDERS_NAMED = 8
_COMMAND_WIDTH = 200


@dataclass(eq=False)
class Core:
    """A logical NeuronCore that this process owns."""

    index: int  # Among this process's cores.
    id: int  # On the instance.
    device: int
    nc: int  # Within the device.
    physical: range = field(repr=False)  # The physical cores behind it, numbered across the instance.
    claim: core_table.Claim = field(repr=False)
    meter: counters.Meter = field(repr=False)
    instance: Instance = field(repr=False)
    events: EventBus = field(repr=False)
    turn: threading.Lock = field(default_factory=threading.Lock, repr=False)  # Held during an execution.
    models: int = 0


class _Request(NamedTuple):
    candidates: list[int]  # Ids on the instance.
    size: int  # How many of them, in a row.
    words: str  # As the device prints it.
    setting: str | None  # The variable that asked, if any did.


class CorePool:
    """The cores that one simulation holds."""

    def __init__(self, instance: Instance, bus: EventBus) -> None:
        self._instance, self._events = instance, bus
        self.lock = threading.RLock()  # Also held while a model is placed.
        self.held: tuple[Core, ...] = ()

    def take(self, as_worker: bool) -> None:
        """Take the cores that the settings name. By default that is one for a training worker, else all."""
        request = _worker_request(self._instance) if as_worker else _request(self._instance)
        self.held = _take(self._instance, request, self._events)
        self._events.announce(events.CoresTaken(self.held))

    def release(self) -> None:
        """Hand the cores back, and with them all the memory that was booked there."""
        with self.lock:
            held, self.held = self.held, ()
            if held:
                try:
                    self._events.announce(events.CoresReleased(held))
                finally:
                    held[0].claim.end()

    def abandon(self) -> None:
        """Forget the cores in a forked child, without taking them from the parent."""
        held, self.held = self.held, ()
        if held:
            held[0].claim.abandon()

    @property
    def visible_count(self) -> int:
        """The number of cores that this process owns, or would take."""
        return len(self.held) or _request(self._instance).size


def _worker_request(instance: Instance) -> _Request:
    worker, exact = settings.local_worker(), settings.RT_VISIBLE_CORES.get()
    if worker.size == 1:
        return _request(instance, 1)
    name, ids = (
        settings.RT_VISIBLE_CORES.name,
        instance.visible_cores if exact is None else _request(instance).candidates,
    )
    if exact is not None and len(exact) != worker.size:
        raise DeviceValueError(
            f"{name} names {len(exact)} NeuronCores, but the local world size is {worker.size}",
            cause="each worker of this node takes one of those cores",
            fix=f"Set {name} to a range of {worker.size}, such as 0-{worker.size - 1}, or unset it.",
        )
    if worker.size > len(ids):
        text = f"NeuronCore(s) not available - Requested:{worker.size} Available:{len(ids)}"
        log("ERROR", "NRT", "nrt_allocate_neuron_cores", text)
        raise NrtError(
            Status.FAILURE,
            text,
            cause=f"each of {worker.size} workers needs a core, and this {instance.type.name} "
            f"shows {len(ids)}",
            fix=f"Start fewer workers, or choose a larger instance with {settings.INSTANCE.name}.",
        )
    number = (exact or range(len(ids)))[worker.rank]
    return _Request([ids[worker.rank]], 1, f"nc{number}-nc{number}", name)


def _request(instance: Instance, by_default: int | None = None) -> _Request:
    ids, exact = instance.visible_cores, settings.RT_VISIBLE_CORES.get()
    if exact is not None:
        name = settings.RT_VISIBLE_CORES.name
        if exact.stop > len(ids):
            raise _no_such_cores(instance, name, f"cores from 0 to {len(ids) - 1}")
        return _Request(ids[exact.start : exact.stop], len(exact), f"nc{exact[0]}-nc{exact[-1]}", name)
    for setting in (settings.RT_NUM_CORES, settings.GROUP_SIZES):
        if size := setting.get():
            if size > len(ids):
                raise _no_such_cores(instance, setting.name, f"ask for 1 to {len(ids)} cores")
            return _Request(ids, size, str(size), setting.name)
    size = by_default or len(ids)
    return _Request(ids, size, str(size), None)


def _take(instance: Instance, request: _Request, bus: EventBus) -> tuple[Core, ...]:
    table, per_device = core_table.of(instance), instance.cores_per_device
    for start in range(len(request.candidates) - request.size + 1):
        ids = request.candidates[start : start + request.size]
        claim = core_table.claim(table, [physical for id in ids for physical in instance.physical_cores(id)])
        if claim is not None:
            meters = counters.meters(table, [instance.physical_cores(id)[0] for id in ids])
            places = ((index, id, *divmod(id, per_device)) for index, id in enumerate(ids))
            return tuple(
                Core(*place, instance.physical_cores(place[1]), claim, meter, instance, bus)
                for place, meter in zip(places, meters, strict=True)
            )
    raise _not_available(instance, request, table)


def _not_available(instance: Instance, request: _Request, table: core_table.CoreTable) -> NrtError:
    held: dict[int, list[int]] = {}
    free = run = longest_run = 0
    for id in request.candidates:
        pids = {
            pid for physical in instance.physical_cores(id) if (pid := table.holder(physical)) is not None
        }
        for pid in pids:
            held.setdefault(pid, []).append(id)
        free, run = (free, 0) if pids else (free + 1, run + 1)
        longest_run = max(longest_run, run)

    holders = [_describe_holder(pid, ids) for pid, ids in list(held.items())[:_HOLDERS_NAMED]]
    if len(held) > _HOLDERS_NAMED:
        holders.append(f"{len(held) - _HOLDERS_NAMED} more processes hold others")
    cause = f"a core belongs to one process at a time. On this {table.instance_type.name}, "
    cause += "; ".join(holders) or "the holder has just let go"
    if held and free >= request.size:
        cause += f". {free} cores are free, but not {request.size} in a row"
    if request.setting is None and request.size < len(request.candidates):
        advice = f"choose a larger instance with {settings.INSTANCE.name}"
    elif request.setting is None:
        advice = (
            "give every process a share, such as NEURON_RT_NUM_CORES=1: without one, each takes all cores"
        )
    else:
        advice = f"change {request.setting} so that the processes' shares fit side by side"

    text = f"NeuronCore(s) not available - Requested:{request.words} Available:{longest_run}"
    log("ERROR", "NRT", "nrt_allocate_neuron_cores", text)
    return NrtError(Status.FAILURE, text, cause=cause, fix=f"End the holder (see neuron-ls), or {advice}.")


def _describe_holder(pid: int, ids: list[int]) -> str:
    command = core_table.describe(pid).command
    if len(command) > _COMMAND_WIDTH:
        command = command[: _COMMAND_WIDTH - 3] + "..."
    who = f"PID {pid} ({command})" if pid else "a process in another container"
    return f"{who} holds core {ids[0]}" if len(ids) == 1 else f"{who} holds cores {ids[0]}-{ids[-1]}"


def _no_such_cores(instance: Instance, name: str, legal: str) -> NrtError:
    instance_type, devices = instance.type, len(instance.visible_devices)
    place = instance_type.name if devices == instance_type.devices else settings.VISIBLE_DEVICES.name
    text = f"Could not open the nd{devices}"
    log("ERROR", "TDRV", "tdrv_init_mla_phase1", text)
    return NrtError(
        Status.FAILURE,
        text,
        cause=f"{name}={os.environ[name]} goes beyond the {len(instance.visible_cores)} cores of {place}",
        fix=f"Set {name} to {legal}, or choose a larger instance with {settings.INSTANCE.name}.",
    )
