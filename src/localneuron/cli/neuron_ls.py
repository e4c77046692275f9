"""`neuron-ls`: the instance's Neuron devices, and the processes that use them."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from localneuron.cli.command import add_version_argument, run_command
from localneuron.device import core_table
from localneuron.simulations import current_simulation
from localneuron.targets import releases
from localneuron.targets.chips import GiB
from localneuron.targets.instances import TORUS_SIDE, InstanceType, Topology

_COMMAND_WIDTH, _WIDE_COMMAND_WIDTH = 40, 80


class _Process(NamedTuple):
    """A process that uses a device. The field names are the JSON's keys."""

    pid: int
    command: str
    neuron_runtime_version: str


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="neuron-ls", description="List the simulated Neuron devices and the processes that use them."
    )
    parser.add_argument("-w", "--wide", action="store_true", help="show more of each command")
    parser.add_argument(
        "-a", "--show-all-procs", action="store_true", help="include processes that have no runtime"
    )
    parser.add_argument("-t", "--topology", action="store_true", help="draw the links between devices")
    parser.add_argument("-j", "--json-output", action="store_true", help="print JSON")
    add_version_argument(parser)
    args = parser.parse_args(argv)
    return run_command(lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    instance_type = current_simulation().instance.type
    processes = _processes(_WIDE_COMMAND_WIDTH if args.wide else _COMMAND_WIDTH, args.show_all_procs)
    if args.json_output:
        lines = [_json(instance_type, processes)]
    else:
        lines = _heading(instance_type) + _table(instance_type, processes)
        lines += _topology(instance_type, list(processes)) if args.topology else []
    print("\n".join(lines))
    return 0


def _processes(width: int, include_self: bool) -> dict[int, list[_Process]]:
    """List the processes that use each visible device."""

    def process(pid: int, version: str) -> _Process:
        command = core_table.describe(pid).command
        return _Process(pid, command if len(command) <= width else command[: width - 3] + "...", version)

    table = current_simulation().core_table
    per_device = table.instance_type.chip.physical_cores
    processes = {}
    for device in current_simulation().instance.visible_devices:
        pids = dict.fromkeys(table.holder(device * per_device + core) for core in range(per_device))
        processes[device] = [process(pid, releases.selected().runtime) for pid in pids if pid is not None]
        if include_self and os.getpid() not in pids:
            processes[device].append(process(os.getpid(), "NA"))
    return processes


def _has_logical_cores(instance_type: InstanceType) -> bool:
    return len(instance_type.chip.lnc_sizes) > 1


def _neighbours(instance_type: InstanceType, device: int, visible: Sequence[int]) -> list[int]:
    return [other for other in instance_type.connected_devices(device) if other in visible]


def _core_ids(device: int) -> range:
    """A device's cores as `NEURON_RT_VISIBLE_CORES` counts them, which is from the first visible one."""
    instance = current_simulation().instance
    first = instance.visible_devices.index(device) * instance.cores_per_device
    return range(first, first + instance.cores_per_device)


def _placement(instance_type: InstanceType, device: int) -> dict[str, Any]:
    """The PCI address, and in the releases that list them the CPUs and the NUMA node."""
    address = instance_type.pci_addresses[device]
    if not current_simulation().release.lists_core_placement:
        return {"bdf": address}
    return {
        "bdf": f"0000:{address}",
        "cpu_affinity": instance_type.cpu_affinity(device),
        "numa_node": str(instance_type.numa_node(device)),
    }


def _json(instance_type: InstanceType, processes: dict[int, list[_Process]]) -> str:
    instance = current_simulation().instance
    lnc = {"logical_neuroncore_config": instance.lnc_size} if _has_logical_cores(instance_type) else {}
    has_ids = current_simulation().release.lists_core_placement
    devices = [
        {
            "neuron_device": device,
            **_placement(instance_type, device),
            "connected_to": _neighbours(instance_type, device, list(processes)),
            "nc_count": instance.cores_per_device,
            **lnc,
            "memory_size": instance_type.chip.memory_bytes,
            **({"neuroncore_ids": list(_core_ids(device))} if has_ids else {}),
            "neuron_processes": [user._asdict() for user in users],
        }
        for device, users in processes.items()
    ]
    return json.dumps(devices, indent=2)


def _heading(instance_type: InstanceType) -> list[str]:
    lines = [f"instance-type: {instance_type.name}", f"instance-id: {current_simulation().instance.id}"]
    if _has_logical_cores(instance_type):
        lines.append(f"logical-neuroncore-config: {current_simulation().instance.lnc_size}")
    return lines


def _table(instance_type: InstanceType, processes: dict[int, list[_Process]]) -> list[str]:
    linked, in_use = len(processes) > 1, any(processes.values())
    has_ids = current_simulation().release.lists_core_placement
    headings = [("NEURON", "DEVICE"), ("NEURON", "CORES")]
    headings += [("NEURON", "CORE IDS")] if has_ids else []
    headings += [("NEURON", "MEMORY")]
    headings += [("CONNECTED", "DEVICES")] if linked else []
    headings += [("PCI", "BDF")]
    headings += [("CPU", "AFFINITY"), ("NUMA", "NODE")] if has_ids else []
    headings += [("PID", ""), ("COMMAND", ""), ("RUNTIME", "VERSION")] if in_use else []

    groups = []
    for device, users in processes.items():
        ids = _core_ids(device)
        cells = [
            str(device),
            str(current_simulation().instance.cores_per_device),
            *([f"{ids[0]}-{ids[-1]}"] if has_ids else []),
            f"{instance_type.chip.memory_bytes // GiB} GB",
        ]
        if linked:
            cells.append(", ".join(map(str, _neighbours(instance_type, device, list(processes)))))
        cells += _placement(instance_type, device).values()
        tails = [[str(value) for value in user] for user in users] or [[""] * (len(headings) - len(cells))]
        groups.append([cells + tails[0], *([""] * len(cells) + tail for tail in tails[1:])])
    return _boxed(list(zip(*headings, strict=True)), groups)


def _boxed(header: Sequence[Sequence[str]], groups: Sequence[Sequence[Sequence[str]]]) -> list[str]:
    rows = [row for group in groups for row in group]
    widths = [max(map(len, column)) for column in zip(*header, *rows, strict=True)]
    rule = "+" + "+".join("-" * (width + 2) for width in widths) + "+"

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(str.ljust, cells, widths)) + " |"

    lines = [rule]
    for words in header:
        lines.append(line([f"{word:^{width}}" for word, width in zip(words, widths, strict=True)]))
    for number, group in enumerate(groups):
        if number == 0 or len(rows) > len(groups):
            lines.append(rule)
        lines += map(line, group)
    return [*lines, rule]


def _topology(instance_type: InstanceType, visible: Sequence[int]) -> list[str]:
    """Draw the whole instance, leaving the devices that are not visible blank."""
    boxes = [f"[{device:>2} ]" if device in visible else "[   ]" for device in range(instance_type.devices)]
    lines = ["", "Neuron Device Topology"]
    if instance_type.topology in (Topology.SINGLE, Topology.CHAIN):
        return [*lines, "--".join(boxes)]
    if instance_type.topology is Topology.SWITCH:
        row = "  ".join(boxes)
        return [
            *lines,
            row,
            "  ".join("  |  " for _ in boxes).rstrip(),
            f"[{' NeuronSwitch ':=^{len(row) - 2}}]",
        ]
    if instance_type.topology is Topology.RING:
        lines.append(f"*--{'--'.join(boxes)}--*")
    else:
        stars, bars = (" " * 5 + (" " * 6).join(mark * TORUS_SIDE) for mark in "*|")
        lines += [stars, bars]
        for first in range(0, len(boxes), TORUS_SIDE):
            lines += [f"*--{'--'.join(boxes[first : first + TORUS_SIDE])}--*", bars]
        lines.append(stars)
    return [*lines, "", "Legend:", "*-- = Wrap-around link"]


if __name__ == "__main__":
    sys.exit(main())
