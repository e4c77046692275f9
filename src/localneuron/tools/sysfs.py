"""`localneuron sysfs`: the driver's sysfs tree, as plain files in the instance's state folder."""

import argparse
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from localneuron.runtime import core_table, instance, state
from localneuron.runtime.activity import counters
from localneuron.runtime.activity.snapshot import Snapshot
from localneuron.runtime.ledger import FIXED_CODE_BYTES, Category
from localneuron.runtime.status import Status

Files = Iterator[tuple[str, int | str]]

_TREE = "sys/devices/virtual/neuron_device"
_WATCH_SECONDS = 0.25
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
_UNUSED = "driver_memory notifications uncategorized".split()
_HOST_MEMORY = "application_memory constants dma_buffers dma_rings tensors".split() + _UNUSED
_CHIPS = {
    "Inferentia": (1, "Inf1"),
    "Trainium": (2, "Trn1"),
    "Inferentia2": (3, "Inf2"),
    "Trainium2": (4, "Trn2"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="keep it up to date until interrupted")


def run(args: argparse.Namespace) -> int:
    print(refresh(), flush=True)
    while args.watch:
        time.sleep(_WATCH_SECONDS)
        refresh()
    return 0


def _memory(path: str, total: int = 0, present: float = 0, peak: float = 0) -> Files:
    yield from ((f"{path}/total", total), (f"{path}/present", int(present)))
    yield f"{path}/peak", max(int(peak), total)


def _of_core(now: Snapshot, core: int) -> Files:
    reading, usage = now.readings[core], now.memory.get(core, {})
    row, completed = reading.row, int(reading.row[counters.COMPLETED])
    yield "info/architecture/arch_type", f"NCv{instance.instance_type().chip.core_version}"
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
    for path in ["host_mem", *(f"device_mem/{name}" for name in [*_UNUSED, "nonshared_scratchpad"])]:
        yield from _memory(f"stats/memory_usage/{path}")
    last = reading.latencies(max(completed - 1, 0), completed)
    yield "stats/other_info/flop_count", int(row[counters.FLOPS])
    yield "stats/other_info/inference_count", completed
    yield "stats/other_info/model_load_count", int(row[counters.LOADS])
    yield "stats/other_info/nc_time_in_use", round(last[0][0] * 1e6) if last else 0
    yield from ((f"stats/other_info/reset_{name}_count", 0) for name in ("req", "fail"))


def _of_device(now: Snapshot, device: int) -> Files:
    here = instance.instance_type()
    (version, family), count = _CHIPS[here.chip.name], here.chip.physical_cores
    cores = range(device * count, (device + 1) * count)
    yield "connected_devices", ", ".join(map(str, here.connected_devices(device)))
    yield from (("core_count", str(count)), ("reset", ""), ("info/notify_delay", "-1"))
    yield "info/serial_number", hashlib.sha256(f"{instance.instance_id()}{device}".encode()).hexdigest()[:16]
    yield "info/architecture/arch_type", f"NDv{version}"
    yield "info/architecture/device_name", "Trainium1" if family == "Trn1" else here.chip.name
    yield "info/architecture/instance_type", family
    yield "stats/power/utilization", "POWER_STATUS_NO_DATA,0,0.00,0.00,0.00"
    for name, status in ("mem", Status.EXEC_HW_ERR_HBM_UE), ("sram", Status.EXEC_HW_ERR_NC_UE):
        events = sum(now.readings[core].row[counters.FAILURES[status]] for core in cores)
        yield f"stats/hardware/{name}_ecc_uncorrected", int(events)
    for path in ["", *(f"/{name}" for name in _HOST_MEMORY)]:
        yield from _memory(f"stats/memory_usage/host_mem{path}")
    for index, core in enumerate(cores):
        yield from ((f"neuron_core{index}/{path}", value) for path, value in _of_core(now, core))


def _put(path: str, value: int | str) -> None:
    """Our files are dated 1970, which is how a user's write is told from them."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Path(partial := os.path.join(os.path.dirname(path), ".partial")).write_text(f"{value}\n")
    os.utime(partial, (0, 0))
    os.replace(partial, path)


def _bring_up_to_date(root: Path, shown: dict[str, int | str], cleared: dict[str, int]) -> None:
    now = Snapshot.take()
    for device in instance.visible_devices():
        for name, value in _of_device(now, device):
            path = f"{root}/{(key := f'neuron{device}/{name}')}"
            try:
                was_written = os.lstat(path).st_mtime != 0
            except FileNotFoundError:
                was_written, shown[key] = False, "absent"
            if isinstance(value, int):
                is_level = "memory_usage" in name or name.endswith(("present", "nc_time_in_use"))
                if was_written:
                    cleared[key] = value
                elif key in cleared and (value != cleared[key] if is_level else value < cleared[key]):
                    del cleared[key]
                value -= cleared.get(key, 0)
            if was_written or shown.get(key) != value:
                _put(path, value)
                shown[key] = value


def refresh() -> Path:
    """Returns the folder that stands for /sys/devices/virtual/neuron_device."""
    folder = core_table.current().folder
    with open(state.open_file(folder, "sysfs.json"), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        shown, cleared = {}, {}
        with suppress(ValueError, TypeError, AttributeError):
            earlier, marks = json.load(file)
            shown, cleared = dict(earlier), {key: int(value) for key, value in marks.items()}
        try:
            _bring_up_to_date(Path(folder, _TREE), shown, cleared)
            file.seek(0)
            file.write(json.dumps([shown, cleared]))
            file.truncate()
        except OSError as error:
            raise state.unusable(folder, f"{error.filename}: {error.strerror}") from None
    return Path(folder, _TREE)
