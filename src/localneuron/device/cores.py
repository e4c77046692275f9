"""Which NeuronCores this process owns. It takes them once, and no other process can use them after that."""

import os
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from localneuron import differences, settings
from localneuron.device import core_table, counters, faults, instance
from localneuron.errors import DeviceValueError
from localneuron.observe.activity import records
from localneuron.observe.activity.keeper import Keeper
from localneuron.observe.profiles import capture
from localneuron.runtime_log import check_settings, log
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
    record: records.Record = field(init=False, repr=False)  # The process's.
    keeper: Keeper = field(init=False, repr=False)  # Likewise.
    turn: threading.Lock = field(default_factory=threading.Lock, repr=False)  # Held during an execution.
    models: int = 0


class _Request(NamedTuple):
    candidates: list[int]  # Ids on the instance.
    size: int  # How many of them, in a row.
    words: str  # As the device prints it.
    setting: str | None  # The variable that asked, if any did.


_lock = threading.RLock()
_held: tuple[Core, ...] = ()


def acquire(as_worker: bool = False) -> tuple[Core, ...]:
    """Take the cores that the settings name, else one for a training worker, else all. Only once."""
    global _held
    with _lock:
        if not _held:
            check_settings()
            faults.read_setting()
            capture.follow_settings()
            _held = _take(_worker_request() if as_worker else _request())
        return _held


def acquired() -> tuple[Core, ...]:
    return _held


def release() -> None:
    """Hand the cores back, and with them all the memory that was booked there."""
    global _held
    with _lock:
        held, _held = _held, ()
        if held:
            try:
                held[0].keeper.stop()
            finally:
                held[0].claim.end()


def total_count() -> int:
    """The cores of the instance, or of the container's devices, whoever owns them."""
    return len(instance.visible_devices()) * instance.cores_per_device()


def visible_count() -> int:
    """The cores that this process owns, or would take."""
    return len(_held) or _request().size


def _visible_ids() -> list[int]:
    per_device = instance.cores_per_device()
    return [device * per_device + nc for device in instance.visible_devices() for nc in range(per_device)]


def _worker_request() -> _Request:
    worker, exact = settings.local_worker(), settings.RT_VISIBLE_CORES.get()
    if worker.size == 1:
        return _request(1)
    name, ids = settings.RT_VISIBLE_CORES.name, _visible_ids() if exact is None else _request().candidates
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
            cause=f"each of {worker.size} workers needs a core, and this {instance.instance_type().name} "
            f"shows {len(ids)}",
            fix=f"Start fewer workers, or choose a larger instance with {settings.INSTANCE.name}.",
        )
    number = (exact or range(len(ids)))[worker.rank]
    return _Request([ids[worker.rank]], 1, f"nc{number}-nc{number}", name)


def _request(by_default: int | None = None) -> _Request:
    ids, exact = _visible_ids(), settings.RT_VISIBLE_CORES.get()
    if exact is not None:
        name = settings.RT_VISIBLE_CORES.name
        if exact.stop > len(ids):
            raise _no_such_cores(name, f"cores from 0 to {len(ids) - 1}")
        return _Request(ids[exact.start : exact.stop], len(exact), f"nc{exact[0]}-nc{exact[-1]}", name)
    for setting in (settings.RT_NUM_CORES, settings.GROUP_SIZES):
        if size := setting.get():
            if size > len(ids):
                raise _no_such_cores(setting.name, f"ask for 1 to {len(ids)} cores")
            return _Request(ids, size, str(size), setting.name)
    size = by_default or len(ids)
    return _Request(ids, size, str(size), None)


def _take(request: _Request) -> tuple[Core, ...]:
    table, per_device = core_table.current(), instance.cores_per_device()
    for start in range(len(request.candidates) - request.size + 1):
        ids = request.candidates[start : start + request.size]
        claim = core_table.claim(table, [physical for id in ids for physical in _physical(id)])
        if claim is not None:
            meters = counters.meters(table, [_physical(id)[0] for id in ids])
            taken = tuple(
                Core(index, id, id // per_device, id % per_device, _physical(id), claim, meters[index])
                for index, id in enumerate(ids)
            )
            record, capture.first_core = records.Record(taken), ids[0]
            keeper = Keeper(claim, sorted({core.device for core in taken}))
            for core in taken:
                core.record, core.keeper = record, keeper
            return taken
    raise _not_available(request, table)


def _physical(id: int) -> range:
    size = instance.logical_nc_size()
    return range(id * size, (id + 1) * size)


def _not_available(request: _Request, table: core_table.CoreTable) -> NrtError:
    held: dict[int, list[int]] = {}
    free = run = longest_run = 0
    for id in request.candidates:
        pids = {pid for physical in _physical(id) if (pid := table.holder(physical)) is not None}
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


def _no_such_cores(name: str, legal: str) -> NrtError:
    instance_type, devices = instance.instance_type(), len(instance.visible_devices())
    place = instance_type.name if devices == instance_type.devices else settings.VISIBLE_DEVICES.name
    text = f"Could not open the nd{devices}"
    log("ERROR", "TDRV", "tdrv_init_mla_phase1", text)
    return NrtError(
        Status.FAILURE,
        text,
        cause=f"{name}={os.environ[name]} goes beyond the {total_count()} cores of {place}",
        fix=f"Set {name} to {legal}, or choose a larger instance with {settings.INSTANCE.name}.",
    )


def _after_fork() -> None:
    global _lock, _held
    if _held:
        _held[0].claim.has_ended = True
    _lock, _held = threading.RLock(), ()


os.register_at_fork(after_in_child=_after_fork)
