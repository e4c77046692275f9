"""A run's predicted memory, speed and cost on one instance type."""

from typing import Any, NamedTuple

from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import host_seconds, queued_seconds
from localneuron.hardware.chips import FIXED_CODE_BYTES, PARTITIONS
from localneuron.hardware.instances import INSTANCE_TYPES
from localneuron.report import limits
from localneuron.report.check.run import Run
from localneuron.report.prices import Prices, per_million
from localneuron.runtime.journal.book import Entry


class _Pace(NamedTuple):
    unit: str  # What is timed: a step or a call.
    seconds: float
    per_second: float  # Units, on all the cores.
    batch: int | None
    cores: int


def _device_seconds(graph: Entry, machine: Machine) -> float:
    return graph["instances"][machine.instance.name]["device_ms"] / 1e3


def _of_steps(run: Run, machine: Machine) -> _Pace | None:
    """The mean of the steps, without a first one that differs. Each worker is taken to have its own batch."""
    workers = [steps for p in run.processes if (steps := [entry for entry in p if entry["kind"] == "step"])]
    if not workers:
        return None
    means = []
    for steps in workers:
        steady = [step for step in steps if step["count"] > 1] or steps[1:] or steps
        total = 0.0
        for step in steady:
            launches = [
                (run.graphs[name], count) for name, count in step["graphs"].items() if name in run.graphs
            ]
            device = sum(_device_seconds(graph, machine) * count for graph, count in launches)
            total += step["count"] * (
                device + host_seconds(step["host_bytes"], machine, sum(step["graphs"].values()))
            )
        means.append(total / sum(step["count"] for step in steady))
    batch, seconds = max(workers[0], key=lambda step: step["count"])["batch"], max(means)
    cores = min(len(workers), max(len(run.peaks()), 1))  # Jobs that ran in turn took the same cores.
    # A lone process, as JAX's is, spreads its one batch over the cores that its graphs span.
    spanned = max(graph["ranks"] for graph in run.graphs.values()) if len(workers) == 1 else cores
    return _Pace("step", seconds, (cores if batch else 1) / seconds, batch, spanned)


def main_graph(run: Run, machine: Machine) -> Entry | None:
    """The one that takes most of the device's time."""
    return max(
        run.graphs.values(), key=lambda g: _device_seconds(g, machine) * (g["count"] or 1e-6), default=None
    )


def _of_calls(graph: Entry, machine: Machine) -> _Pace:
    device, host = _device_seconds(graph, machine), host_seconds(graph["host_bytes"], machine)
    ranks = 1 if graph["is_lazy"] else graph["ranks"]
    copies = 1 if graph["is_lazy"] else max(machine.cores // ranks, 1)
    return _Pace("call", device + host, copies / queued_seconds(device, host), graph["batch"], copies * ranks)


def machine_of(run: Run, name: str) -> Machine:
    sizes = (graph["instances"][name]["lnc_size"] for graph in run.graphs.values())
    return Machine(INSTANCE_TYPES[name], next(sizes, INSTANCE_TYPES[name].chip.lnc_sizes[0]))


def peak_bytes(run: Run, name: str, ran_on: str) -> int:
    """The most that a core held or was asked for, or that a graph which was never loaded would need."""
    fixed = FIXED_CODE_BYTES * (machine_of(run, name).lnc_size - machine_of(run, ran_on).lnc_size)
    needs = [graph["instances"][name]["hbm_bytes"] for graph in run.graphs.values()]
    needs += [entry["count"] for entry in run.entries("demand")]
    return max([*needs, *(peak + fixed for peak in run.peaks().values())], default=0)


def on_instance(run: Run, name: str, ran_on: str, prices: Prices) -> dict[str, Any]:
    machine, hbm_bytes = machine_of(run, name), peak_bytes(run, name, ran_on)
    chip, graph = machine.instance.chip, main_graph(run, machine)
    pace = graph and ((graph["is_lazy"] and _of_steps(run, machine)) or _of_calls(graph, machine))
    is_short = name == ran_on and any(entry["topic"] == "memory" for entry in run.entries("error"))
    row = {
        "instance": name,
        "fits": hbm_bytes - FIXED_CODE_BYTES * machine.lnc_size <= chip.usable_bytes and not is_short,
        "hbm_bytes": hbm_bytes,
        "hbm_capacity_bytes": chip.bank_bytes,
        "cores": machine.cores,
        "peak_flops": float(2 * PARTITIONS**2 * machine.rates[0]),
        "peak_hbm_bytes_per_second": float(machine.rates[3]),
        "caveat": limits.caveat(machine),
        "speed": None,
    }
    if pace:
        throughput = pace.per_second * (pace.batch or 1)
        row["speed"] = {
            "unit": pace.unit,
            "ms": pace.seconds * 1e3,
            "range_ms": limits.range_of(pace.seconds * 1e3, machine, pace.unit == "step"),
            "cores": pace.cores,
            "batch": pace.batch,
            "throughput": throughput,
            "throughput_range": limits.range_of(throughput, machine, pace.unit == "step"),
            "throughput_unit": "samples" if pace.batch else f"{pace.unit}s",
            "cost_per_million": per_million(prices.get(name), throughput),
        }
    return row
