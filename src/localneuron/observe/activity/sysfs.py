"""The driver's sysfs tree, as plain files in the instance's state folder."""

import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from localneuron import differences
from localneuron.device import core_table, counters, ledger, state
from localneuron.device.core_table import CoreTable
from localneuron.device.instance import Instance
from localneuron.device.ledger import FIXED_CODE_BYTES, Category
from localneuron.status import Status
from localneuron.targets import releases
from localneuron.targets.chips import GiB
from localneuron.targets.instances import InstanceType, Topology

differences.NotBuilt(
    "sysfs: power, host memory, `reset` and `poll()`",
    "No hardware is behind them. The files exist, and never change.",
)
differences.NotBuilt(
    "sysfs: firmware versions, the heartbeat, engine counters, throttling, EFA, sleds and the links of racks",
    "Absent, since no hardware is behind them.",
)
differences.Harmless(
    "sysfs is in the state folder once `localneuron sysfs` has run, and lags a little.", "manual"
)

TREE = "sys/devices/virtual/neuron_device"  # In the state folder.

Files = Iterator[tuple[str, int | str]]

_STATUSES = {
    "failure": [Status.FAILURE],
    "timeout": [Status.TIMEOUT],
    "exec_bad_input": [Status.EXEC_BAD_INPUT],
    "hw_error": [status for status in Status if "HW_ERR" in status.name],
    "infer_failed_to_queue": [Status.QUEUE_FULL],
    "infer_completed_with_error": [Status.EXEC_COMPLETED_WITH_ERR],
    "infer_completed_with_num_error": [Status.EXEC_COMPLETED_WITH_NUM_ERR],
    "invalid_error": [Status.INVALID],
    "oob_error": [Status.OOB],
    "generic_error": [Status.INVALID_HANDLE],
    "resource_error": [Status.RESOURCE],
    "resource_nc_error": [Status.LOAD_NOT_ENOUGH_NC],
    "unsupported_neff_version": [Status.UNSUPPORTED_NEFF_VERSION],
}
_DEVICE_MEMORY = {
    "collectives": Category.COLLECTIVES,
    "constants": Category.CONSTANTS,
    "dma_rings": Category.DMA_RINGS,
    "model_code": Category.MODEL_CODE,
    "model_shared_scratchpad": Category.SCRATCHPAD,
    "runtime_memory": Category.RUNTIME,
    "tensors": Category.TENSORS,
}
# The nodes that a later driver moved or renamed, as parts of their paths below a device's folder.
_MOVES = {
    "^connected_devices": "info/connected_devices",
    "^reset": "ctrl/reset",
    "^info/notify_delay": "ctrl/notify_delay",
    "^stats/power/": "stats/hardware/power/",
    "^stats/hardware/health_status/": "health_status/",
    "/stats/status/infer_": "/stats/status/execute_",
    "/stats/status/": "/stats/application/status/",
    "/stats/other_info/": "/stats/application/other_info/",
}
_UNUSED = "driver_memory notifications uncategorized".split()
_HOST_MEMORY = "application_memory constants dma_buffers dma_rings tensors".split() + _UNUSED


def _memory(path: str, total: int = 0, present: float = 0, peak: float = 0) -> Files:
    yield from ((f"{path}/total", total), (f"{path}/present", int(present)))
    yield f"{path}/peak", max(int(peak), total)


def _of_core(reading: counters.Reading, usage: Mapping[Category, int]) -> Files:
    row, completed = reading.row, int(reading.row[counters.COMPLETED])
    failed = {name: sum(row[counters.FAILURES[s]] for s in group) for name, group in _STATUSES.items()}
    for name, count in {"success": completed, **failed}.items():
        yield f"stats/status/{name}/total", int(count)
        yield f"stats/status/{name}/present", int(count > 0)

    def booked(path: str, total: int, index: int, has_code: bool) -> Files:
        peak = row[counters.PEAKS + index]
        fixed = FIXED_CODE_BYTES * (has_code and peak > 0)
        return _memory(f"stats/memory_usage/{path}", total, row[counters.CHANGES + index], peak + fixed)

    yield from booked("device_mem", sum(usage.values()), counters.ALL_MEMORY, has_code=True)
    for name, category in _DEVICE_MEMORY.items():
        index = list(Category).index(category)
        yield from booked(f"device_mem/{name}", usage.get(category, 0), index, name == "model_code")
    last = reading.latencies(max(completed - 1, 0), completed)
    yield "stats/other_info/flop_count", int(row[counters.FLOPS])
    yield "stats/other_info/inference_count", completed
    yield "stats/other_info/model_load_count", int(row[counters.LOADS])
    yield "stats/other_info/nc_time_in_use", round(last[0][0] * 1e6) if last else 0


def _cores_of(table: CoreTable, device: int) -> range:
    count = table.instance_type.chip.physical_cores
    return range(device * count, (device + 1) * count)


def _counters(table: CoreTable, device: int, gone: Collection[int]) -> Files:
    cores = _cores_of(table, device)
    readings, memory = counters.read(table, cores), ledger.published_usage(table, cores)
    for name, status in ("mem", Status.EXEC_HW_ERR_HBM_UE), ("sram", Status.EXEC_HW_ERR_NC_UE):
        events = sum(reading.row[counters.FAILURES[status]] for reading in readings)
        yield f"stats/hardware/{name}_ecc_uncorrected", int(events)
    for index, (core, reading) in enumerate(zip(cores, readings, strict=True)):
        files = _of_core(reading, {} if core in gone else memory.get(core, {}))
        yield from ((f"neuron_core{index}/{path}", value) for path, value in files)


def _constants(instance: Instance, device: int) -> Files:
    here = instance.type
    version, family = here.chip.device_version, here.chip.targets[0].title()
    yield "connected_devices", ", ".join(map(str, here.connected_devices(device)))
    yield from (("core_count", str(here.chip.physical_cores)), ("reset", ""), ("info/notify_delay", "-1"))
    yield "info/serial_number", hashlib.sha256(f"{instance.id}{device}".encode()).hexdigest()[:16]
    yield "info/architecture/arch_type", f"NDv{version}"
    yield "info/architecture/device_name", here.chip.driver_name
    yield "info/architecture/instance_type", family
    yield "stats/power/utilization", "POWER_STATUS_NO_DATA,0,0.00,0.00,0.00"
    for path in ["", *(f"/{name}" for name in _HOST_MEMORY)]:
        yield from _memory(f"stats/memory_usage/host_mem{path}")
    for core in (f"neuron_core{index}" for index in range(here.chip.physical_cores)):
        yield f"{core}/info/architecture/arch_type", f"NCv{here.chip.core_version}"
        for path in ["host_mem", *(f"device_mem/{name}" for name in [*_UNUSED, "nonshared_scratchpad"])]:
            yield from _memory(f"{core}/stats/memory_usage/{path}")
        yield from ((f"{core}/stats/other_info/reset_{name}_count", 0) for name in ("req", "fail"))


def _health() -> Files:
    yield from ((f"stats/hardware/{name}_ecc_corrected", 0) for name in ("mem", "sram"))
    yield "stats/hardware/health_status/unhealthy_components", ""


@cache
def _moved(name: str) -> tuple[str, ...]:
    """The paths of a node under the later driver, which has the ECC counters in two places."""
    marked = f"^{name}"
    for old, new in _MOVES.items():
        marked = marked.replace(old, new)
    name = marked.removeprefix("^")
    return (name, f"health_status/ecc_counters/{os.path.basename(name)}") if "_ecc_" in name else (name,)


def _platform(here: InstanceType) -> Files:
    """The nodes that describe the whole instance."""
    is_linked = here.topology not in (Topology.SINGLE, Topology.CHAIN)
    yield "neuron_soc/version", here.chip.core_version
    yield "neuron_soc/hbm_capacity", here.chip.memory_bytes // GiB
    yield "platform/family", here.ultraserver.name if here.ultraserver else "none"
    yield "platform/num_chips", here.devices
    yield "platform/num_cores_per_chip", here.chip.physical_cores
    yield "platform/supported_lnc_degrees", " ".join(map(str, sorted(here.chip.lnc_sizes)))
    yield "platform/intra_rack_topology", here.topology.value if is_linked else "none"


def tree_of(folder: str) -> Path:
    """The tree in a state folder. Each layout has its own, since releases can share an instance."""
    return Path(folder, _layout(), TREE)


def _layout() -> str:
    release = releases.selected()
    return "moved" if release.has_moved_sysfs_nodes else "health" if release.has_health_nodes else ""


def _put(path: str, value: int | str) -> None:
    """Write a file. Ours are dated 1970, which tells them from those that a user has written."""
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    Path(partial := os.path.join(folder, f".{threading.get_native_id()}")).write_text(f"{value}\n")
    os.utime(partial, (0, 0))
    os.replace(partial, path)


@contextmanager
def _locked_state(table: CoreTable, device: int) -> Iterator[tuple[dict[str, int | str], dict[str, int]]]:
    """Lock a device's state, and yield what each file shows and where each counter was last cleared."""
    with open(state.open_file(table.folder, f"sysfs-{_layout()}{device}.json"), "r+") as file:
        try:
            state.wait_for_lock(lambda: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB))
            shown, cleared = {}, {}
            with suppress(ValueError, TypeError, AttributeError):
                earlier, marks = json.load(file)
                shown, cleared = dict(earlier), {key: int(value) for key, value in marks.items()}
            yield shown, cleared
            file.seek(0)
            file.write(json.dumps([shown, cleared]))
            file.truncate()
        except OSError as error:
            raise state.unusable(table.folder, f"{error.filename}: {error.strerror}") from None
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do: a child forked meanwhile shares it.


def _write(table: CoreTable, device: int, files: Files) -> None:
    """Update a device's files. `files` is read under the lock, so no older value replaces a newer one."""
    if releases.selected().has_moved_sysfs_nodes:
        files = ((path, value) for name, value in files for path in _moved(name))
    root = tree_of(table.folder)
    with _locked_state(table, device) as (shown, cleared):
        for name, value in files:
            path = f"{root}/neuron{device}/{name}"
            try:
                was_written = os.lstat(path).st_mtime != 0
            except FileNotFoundError:
                was_written, shown[name] = False, "absent"
            if isinstance(value, int):
                if was_written:  # What has been counted since the user last saw it still counts.
                    last = shown.get(name)
                    cleared[name] = cleared.get(name, 0) + last if isinstance(last, int) else value
                is_level = "memory_usage" in name or name.endswith(("present", "nc_time_in_use"))
                if name in cleared and (value != cleared[name] if is_level else value < cleared[name]):
                    del cleared[name]
                value -= cleared.get(name, 0)
            if was_written or shown.get(name) != value:
                _put(path, value)
                shown[name] = value


def fingerprint(table: CoreTable, device: int) -> object:
    """Return a value that changes whenever one of the device's counters does."""
    cores = _cores_of(table, device)
    totals = [list(reading.row[: counters.TOTALS]) for reading in counters.read(table, cores)]
    return totals, ledger.published_usage(table, cores)


def update(table: CoreTable, device: int, gone: Collection[int] = ()) -> None:
    """Write a device's counters. The memory of the physical cores in `gone` is shown as freed."""
    _write(table, device, _counters(table, device, gone))


def refresh(instance: Instance) -> Path:
    """Update the whole tree, and return the folder that stands for /sys/devices/virtual/neuron_device."""
    table, release = core_table.of(instance), releases.selected()
    root = tree_of(table.folder)
    for device in instance.visible_devices:
        _write(table, device, _constants(instance, device))
        if release.has_health_nodes:
            _write(table, device, _health())
        update(table, device)
    if release.has_moved_sysfs_nodes:
        for name, value in _platform(instance.type):
            _put(f"{root}/{name}", value)
    return root


def publish(instance: Instance, name: str, text: str) -> str:
    """Write one more of the kernel's files into the state folder, and return its path."""
    _put(path := os.path.join(core_table.of(instance).folder, "kernel", name), text)
    return path
