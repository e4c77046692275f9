"""The metric groups. The device's figures are predicted, and the host's are measured."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from localneuron import differences
from localneuron.device.counters import COMPLETED, FAILURES, FLOPS, SECONDS
from localneuron.device.ledger import Category
from localneuron.observe.activity.records import LoadedModel, Process, Snapshot
from localneuron.simulations import current_simulation
from localneuron.status import Status

differences.Harmless(
    "Utilisation is predicted device time over the host's period, and at most 100%.", "inferred"
)
differences.Matched("Latency percentiles are of each core's last 960 executions in the period.", "inferred")
differences.Harmless("A process that has ended is reported once more, with its last executions.", "inferred")
differences.Matched(
    "A process's host memory is its resident size here, all under `application_memory`.", "inferred"
)

Table = dict[str, Any]

_PERCENTILES = (0, 1, 25, 50, 75, 99, 100)
_ERRORS = "generic numerical transient model runtime hardware".split()
_OUTCOMES = "completed_with_err completed_with_num_err timed_out incorrect_input failed_to_queue".split()
# Each failure's kind of error and, if it is that of an execution, its outcome.
_FAILED: dict[Status, tuple[str, str | None]] = {
    Status.FAILURE: ("generic", "completed_with_err"),
    Status.INVALID: ("runtime", "incorrect_input"),
    Status.RESOURCE: ("runtime", None),
    Status.TIMEOUT: ("runtime", "timed_out"),
    Status.EXEC_COMPLETED_WITH_NUM_ERR: ("numerical", "completed_with_num_err"),
    Status.OOB: ("model", "completed_with_err"),
    **{s: ("hardware", "completed_with_err") for s in Status if "HW_ERR" in s.name},
}
_CATEGORIES = {
    "constants": [Category.CONSTANTS],
    "model_code": [Category.MODEL_CODE],
    "model_shared_scratchpad": [Category.SCRATCHPAD],
    "runtime_memory": [Category.RUNTIME, Category.DMA_RINGS, Category.COLLECTIVES],
    "tensors": [Category.TENSORS],
}
_CPU_STATES = {
    **{name: name for name in ("user", "nice", "system", "idle")},
    "io_wait": "iowait",
    "irq": "irq",
    "soft_irq": "softirq",
}


class HostUse(NamedTuple):
    user: float = 0  # Seconds, as is the next.
    system: float = 0
    resident_bytes: int = 0


class Moment(NamedTuple):
    device: Snapshot
    processes: dict[str, HostUse]  # By key.
    cpus: list[Any]
    context_switches: int

    @classmethod
    def now(cls, earlier: "Moment | None" = None) -> "Moment":
        device = Snapshot.take(current_simulation().core_table, earlier.device if earlier else None)
        processes = {}
        for process in device.processes.values():
            with suppress(psutil.Error, ValueError):  # It may die at any moment.
                if process.is_alive:
                    found = psutil.Process(process.pid)
                    processes[process.key] = HostUse(*found.cpu_times()[:2], found.memory_info().rss)
        return cls(device, processes, psutil.cpu_times(percpu=True), psutil.cpu_stats().ctx_switches)


class Period(NamedTuple):
    start: Moment
    end: Moment

    @property
    def seconds(self) -> float:
        return self.end.device.time - self.start.device.time

    def rate(self, amount: float) -> float:
        return max(amount, 0) / self.seconds if self.seconds else 0.0

    def growth(self, process: Process, core: int) -> list[float]:
        before, after = (moment.device.totals(process, core) for moment in self)
        return [max(b - a, 0) for a, b in zip(before, after, strict=True)]


def neuroncore_counters(period: Period, process: Process) -> Table:
    cores, per_device = {}, current_simulation().instance.chip.physical_cores
    for core in process.found:
        growth = period.growth(process, core)
        # A fast host can finish executions sooner than the device would.
        share = {"neuroncore_utilization": min(100 * period.rate(growth[SECONDS]), 100.0)}
        cores[str(core)] = entry = dict[str, Any](share, flops=round(period.rate(growth[FLOPS])))
        if process.lnc_size == 2:
            entry["v3d"] = {f"nc_v3.{(2 * core + half) % per_device}": share for half in (0, 1)}
    return {"neuroncores_in_use": cores}


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    ranked = sorted(values)
    if not ranked:
        return None
    return {f"p{p}": ranked[max(math.ceil(p * len(ranked) / 100) - 1, 0)] for p in _PERCENTILES}


def execution_stats(period: Period, process: Process) -> Table:
    errors, outcomes = dict.fromkeys(_ERRORS, 0), dict.fromkeys(["completed", *_OUTCOMES], 0)
    latencies: list[tuple[float, float]] = []
    for core in process.found:
        growth = period.growth(process, core)
        outcomes["completed"] += int(growth[COMPLETED])
        for status, (error, outcome) in _FAILED.items():
            errors[error] += int(growth[FAILURES[status]])
            if outcome:
                outcomes[outcome] += int(growth[FAILURES[status]])
        first, last = (int(moment.device.totals(process, core)[COMPLETED]) for moment in period)
        latencies += period.end.device.readings[core * process.lnc_size].latencies(first, last)
    return {
        "error_summary": errors,
        "execution_summary": outcomes,
        "latency_stats": {
            "total_latency": _percentiles([total for _, total in latencies]),
            "device_latency": _percentiles([device for device, _ in latencies]),
        },
    }


def _host_breakdown(application: int) -> dict[str, int]:
    return {"application_memory": application, "constants": 0, "dma_buffers": 0, "tensors": 0}


def _loaded(model: LoadedModel, core: int, per_device: int) -> Table:
    """Describe a loaded model. The scratchpad is left out, since it belongs to the core."""
    names = (name for name in _CATEGORIES if name != "model_shared_scratchpad")
    device = {name: sum(model.sizes.get(c.name, 0) for c in _CATEGORIES[name]) for name in names}
    breakdown = {"host": _host_breakdown(0), "neuron_device": device}
    subgraph = {
        "memory_used_bytes": {"host": 0, "neuron_device": sum(device.values()), "usage_breakdown": breakdown},
        "neuroncore_index": core % per_device,
        "neuron_device_index": core // per_device,
    }
    about = {"name": model.name, "uuid": model.uuid, "model_id": model.id, "is_running": True}
    return about | {"subgraphs": {"sg_00": subgraph}}


def memory_used(period: Period, process: Process) -> Table:
    usages = {str(core): period.end.device.usage(process, core) for core in process.found}
    cores = {
        core: {name: sum(usage[category] for category in group) for name, group in _CATEGORIES.items()}
        for core, usage in usages.items()
    }
    host = period.end.processes.get(process.key, HostUse()).resident_bytes
    per_device = current_simulation().instance.chip.physical_cores // process.lnc_size
    models = process.models if process.is_alive else []
    return {
        "neuron_runtime_used_bytes": {
            "host": host,
            "neuron_device": sum(sum(sizes.values()) for sizes in cores.values()),
            "usage_breakdown": {"host": _host_breakdown(host), "neuroncore_memory_usage": cores},
        },
        "loaded_models": [_loaded(model, core, per_device) for model in models for core in model.cores],
    }


def neuron_runtime_vcpu_usage(period: Period, process: Process) -> Table:
    after = period.end.processes.get(process.key, HostUse())
    before, scale = period.start.processes.get(process.key, after), 100 / len(period.end.cpus)
    used = {"user": after.user - before.user, "system": after.system - before.system}
    return {
        "vcpu_usage": {k: round(min(period.rate(seconds) * scale, 100), 2) for k, seconds in used.items()}
    }


def neuron_hw_counters(period: Period) -> Table:
    per_device = current_simulation().instance.chip.physical_cores

    def events(device: int, status: Status) -> int:
        cores, slot = slice(device * per_device, (device + 1) * per_device), FAILURES[status]
        before, after = (sum(core.row[slot] for core in moment.device.readings[cores]) for moment in period)
        return max(int(after - before), 0)

    devices = [
        {
            "neuron_device_index": device,
            "mem_ecc_corrected": 0,
            "mem_ecc_uncorrected": events(device, Status.EXEC_HW_ERR_HBM_UE),
            "sram_ecc_uncorrected": events(device, Status.EXEC_HW_ERR_NC_UE),
            "sram_ecc_corrected": 0,
        }
        for device in current_simulation().instance.visible_devices
    ]
    return {"neuron_devices": devices}


def vcpu_usage(period: Period) -> Table:
    def shares(spent: Counter[str]) -> dict[str, float]:
        total = spent.total()
        return {name: round(100 * spent[name] / total, 2) if total else 0.0 for name in _CPU_STATES}

    cpus = [
        Counter({name: max(getattr(b, key) - getattr(a, key), 0) for name, key in _CPU_STATES.items()})
        for a, b in zip(period.start.cpus, period.end.cpus, strict=False)
    ]
    return {
        "average_usage": shares(sum(cpus, Counter())),
        "usage_data": {str(index): shares(spent) for index, spent in enumerate(cpus)},
        "context_switch_count": period.end.context_switches - period.start.context_switches,
    }


def memory_info(period: Period) -> Table:
    memory, swap = psutil.virtual_memory(), psutil.swap_memory()
    return {
        "memory_total_bytes": memory.total,
        "memory_used_bytes": memory.total - memory.available,
        "swap_total_bytes": swap.total,
        "swap_used_bytes": swap.used,
    }


def instance_info() -> Table:
    """Describe the simulated instance, which is in no region. EC2 is never contacted."""
    return {
        "instance_name": "localneuron",
        "instance_id": current_simulation().instance.id,
        "instance_type": current_simulation().instance.type.name,
        "instance_availability_zone": "local-1a",
        "instance_availability_zone_id": "local1-az1",
        "instance_region": "local-1",
        "ami_id": "ami-00000000000000000",
        "subnet_id": "subnet-00000000",
        "error": "",
    }


def neuron_hardware_info() -> Table:
    instance = current_simulation().instance
    chip, size = instance.chip, instance.lnc_size
    return {
        "neuron_device_type": chip.name.lower(),
        "neuron_device_version": f"v{chip.device_version}",
        "neuroncore_version": f"v{chip.core_version}{'d' * (size == 2)}",
        "neuron_device_count": len(instance.visible_devices),
        "neuron_device_memory_size": chip.memory_bytes,
        "neuroncore_per_device_count": instance.cores_per_device,
        "logical_neuroncore_config": size,
        "error": "",
    }


OF_PROCESS: dict[str, Callable[[Period, Process], Table]] = {
    group.__name__: group
    for group in (neuroncore_counters, execution_stats, memory_used, neuron_runtime_vcpu_usage)
}
OF_SYSTEM: dict[str, Callable[[Period], Table]] = {
    group.__name__: group for group in (neuron_hw_counters, vcpu_usage, memory_info)
}
