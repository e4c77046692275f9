"""Read the monitor's stream, and flatten a report into the named series that dashboards ask for."""

import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from localneuron.runtime_log import printable
from localneuron.stored import MALFORMED

Table = dict[str, Any]
Labels = tuple[tuple[str, str], ...]

_LONGEST_LINE = 64 * 2**20
_ON_EVERY_SERIES = {
    **{key: key for key in ("instance_name", "instance_id", "instance_type", "subnet_id")},
    "availability_zone": "instance_availability_zone",
    "region": "instance_region",
}
_CORE_MEMORY = "constants model_code model_shared_scratchpad runtime_memory tensors".split()

HELP = {
    "neuroncore_utilization_ratio": "Predicted device time, as a share of the period",
    "neuroncore_flops": "Floating-point operations a second of the host's clock",
    "execution_status_total": "Executions, by outcome",
    "execution_errors_total": "Errors, by kind",
    "execution_latency_seconds": "Predicted latency, with the launch and the transfers",
    "neuron_runtime_memory_used_bytes": "Memory in use: measured on the host, predicted on the device",
    **{f"neuroncore_memory_usage_{name}": f"Predicted bytes of {name}" for name in _CORE_MEMORY},
    "neuron_runtime_vcpu_usage_ratio": "The process's share of the host's CPUs",
    "hardware_ecc_events_total": "Injected memory faults",
    "system_vcpu_count": "The host's CPUs",
    "system_vcpu_usage_ratio": "Use of the host's CPUs",
    **{
        f"system_{kind}_{what}_bytes": f"The host's {kind}, {what}"
        for kind in ("memory", "swap")
        for what in ("total", "used")
    },
    "instance_info": "The simulated instance",
    "neuron_hardware_info": "The simulated devices",
}


class Sample(NamedTuple):
    name: str
    value: float
    labels: Table


def is_count(name: str) -> bool:
    """Return whether a series is a counter, whose values cover one period and must be added up."""
    return name.endswith("_total")


def read_reports(tool: str) -> Iterator[Table]:
    """Yield the reports on standard input. A line that is not a report is named and skipped."""
    number = 0
    while line := sys.stdin.buffer.readline(_LONGEST_LINE):
        number += 1
        try:
            if line.strip():
                series(report := json.loads(line), {})
                yield report
        except MALFORMED as error:
            print(f"{tool}: line {number} is no report of neuron-monitor ({error!r:.120})", file=sys.stderr)


def _of_process(report: Table, pods: Table) -> Iterator[Sample]:
    def on(core: str) -> Table:
        pod = pods.get(core, {})
        containers = {"container_name": ",".join(pod["container_name"])} if pod else {}
        return {"neuroncore": core, **pod, **containers}

    for core, counters in report.get("neuroncore_counters", {}).get("neuroncores_in_use", {}).items():
        yield Sample("neuroncore_utilization_ratio", counters["neuroncore_utilization"] / 100, on(core))
        yield Sample("neuroncore_flops", counters["flops"], on(core))
    if stats := report.get("execution_stats"):
        is_new = not stats.get("repeated")
        for outcome, count in stats["execution_summary"].items():
            yield Sample("execution_status_total", count * is_new, {"status_type": outcome})
        for kind, count in stats["error_summary"].items():
            yield Sample("execution_errors_total", count * is_new, {"error_type": kind})
        for percentile, seconds in (stats["latency_stats"]["total_latency"] or {}).items():
            yield Sample("execution_latency_seconds", seconds, {"percentile": percentile})
    if used := report.get("memory_used", {}).get("neuron_runtime_used_bytes"):
        for place in ("host", "neuron_device"):
            yield Sample("neuron_runtime_memory_used_bytes", used[place], {"memory_location": place})
        for core, sizes in used["usage_breakdown"]["neuroncore_memory_usage"].items():
            yield from (Sample(f"neuroncore_memory_usage_{n}", sizes[n], on(core)) for n in _CORE_MEMORY)
    for kind, share in report.get("neuron_runtime_vcpu_usage", {}).get("vcpu_usage", {}).items():
        yield Sample("neuron_runtime_vcpu_usage_ratio", share / 100, {"usage_type": kind})


def _of_system(report: Table) -> Iterator[Sample]:
    data = report["system_data"]
    hardware = data.get("neuron_hw_counters", {})
    for device in hardware.get("neuron_devices") or ():
        for event, count in device.items():
            if event != "neuron_device_index":
                labels = {"neuron_device_index": device["neuron_device_index"], "event_type": event}
                yield Sample("hardware_ecc_events_total", count * (not hardware.get("repeated")), labels)
    if cpus := data.get("vcpu_usage"):
        yield Sample("system_vcpu_count", len(cpus["usage_data"]), {})
        for kind, share in cpus["average_usage"].items():
            yield Sample("system_vcpu_usage_ratio", share / 100, {"usage_type": kind})
    for key, size in data.get("memory_info", {}).items():
        if f"system_{key}" in HELP:
            yield Sample(f"system_{key}", size, {})
    for name in ("instance_info", "neuron_hardware_info"):
        yield Sample(name, 1, {key: value for key, value in report[name].items() if key != "error"})


def series(report: Table, pods: Table) -> dict[tuple[str, Labels], float]:
    """Flatten a report into series. Processes that share a tag add up, with the latency of the slowest."""
    common = {label: report["instance_info"].get(key, "") for label, key in _ON_EVERY_SERIES.items()}
    tagged = [(sample, common) for sample in _of_system(report)]
    for runtime in report["neuron_runtime_data"]:
        labels = common | {"runtime_tag": runtime["neuron_runtime_tag"]}
        tagged += [(sample, labels) for sample in _of_process(runtime["report"], pods)]
    values: dict[tuple[str, Labels], float] = {}
    for sample, labels in tagged:
        key = sample.name, tuple((k, printable(str(v))) for k, v in (labels | sample.labels).items())
        so_far, value = values.get(key, 0.0), float(sample.value)
        values[key] = max(so_far, value) if "latency" in sample.name else so_far + value
    return values
