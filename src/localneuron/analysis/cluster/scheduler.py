"""The rules of the Neuron device plugin and its scheduler extension, on one node."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from localneuron import differences
from localneuron.analysis.cluster.manifest import CORES, DEVICES, EFA, Container, Pod
from localneuron.device.collectives.calls import spans
from localneuron.settings.declare import consecutive, whole
from localneuron.targets.chips import GiB
from localneuron.targets.instances import InstanceType, Topology

differences.Matched(
    "On Trn1 a container gets 1, 4, 8 or 16 devices, and elsewhere any contiguous ones.",
    "manual",
)
differences.Matched(
    "A container's sets of devices are aligned, more cores than a device's follow them, and so does Trn2.",
    "inferred",
)

_DEVICES_IN_TORUS = (1, 4, 8, 16)


@dataclass
class Verdict:
    pod: str
    instance: str
    reason: str = ""  # Why it stays unscheduled, if it does.
    cores: dict[str, list[int]] = field(default_factory=dict)  # Of each container, as are the devices.
    devices: dict[str, list[int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class _Unschedulable(Exception):
    pass


def _device_sets(node: InstanceType, count: int) -> Iterator[list[int]]:
    is_torus, wraps = node.topology is Topology.TORUS, node.topology is Topology.RING
    for first in range(0, node.devices if wraps else node.devices - count + 1, count if is_torus else 1):
        yield [(first + step) % node.devices for step in range(count)]


def _allocate(node: InstanceType, container: Container, free: Collection[int]) -> list[int]:
    """The cores that it gets, out of the free ones."""
    per_device = node.cores // node.devices
    devices, cores = (int(container.resources.get(name, 0)) for name in (DEVICES, CORES))
    if devices and cores:
        raise _Unschedulable(f"A container cannot ask for both {DEVICES} and {CORES}.")
    resource, count = (DEVICES, devices * per_device) if devices else (CORES, cores)
    if count > len(free):
        have = len(free) // per_device if devices else len(free)
        raise _Unschedulable(f"Insufficient {resource}: {devices or cores} requested, and {have} free.")
    spanned = -(-count // per_device)
    is_whole = count % per_device == 0 and spanned in _DEVICES_IN_TORUS
    if node.topology is Topology.TORUS and count > per_device and not is_whole:
        kind = "device" if devices else "core"
        raise _Unschedulable(
            f"Instance type {node.name} does not support requests for {kind}: {devices or cores}. "
            f"Please request a different number of {kind}s."
        )
    for group in _device_sets(node, spanned) if count else [[]]:
        held = [device * per_device + nc for device in group for nc in range(per_device)]
        for first in range(len(held) - count + 1):
            if all(core in free for core in held[first : first + count]):
                return held[first : first + count]
    raise _Unschedulable(f"No contiguous set of {devices or cores} {resource} is free.")


def _check_host(pod: Pod, node: InstanceType) -> None:
    offered = {"cpu": node.vcpus, "memory": node.host_memory_gib * GiB}
    offered[EFA] = node.efa_interfaces
    for name, capacity in offered.items():
        together = sum(c.resources.get(name, 0) for c in pod.containers if not c.is_init)
        if (asked := max(together, *(c.resources.get(name, 0) for c in pod.containers))) > capacity:
            raise _Unschedulable(f"Insufficient {name}: {asked:,.10g} requested, of {capacity:,}.")


def _runtime_concerns(container: Container, count: int) -> Iterator[str]:
    needs = {"NEURON_RT_VISIBLE_CORES": lambda text: consecutive(text).stop, "NEURON_RT_NUM_CORES": whole}
    for name, parse in needs.items():
        if (text := container.variables.get(name)) and "$" not in text:
            try:
                if parse(text) > count:
                    raise ValueError(f"the container has {count} cores, numbered from 0")
            except ValueError as error:
                yield f"The runtime will not start in {container.name} with {name}={text}: {error}."
            return


def place(pod: Pod, node: InstanceType, busy: Collection[int] = ()) -> Verdict:
    """On a node whose `busy` devices belong to other pods."""
    verdict, per_device = Verdict(pod.name, node.name), node.cores // node.devices
    free = {core for core in range(node.cores) if core // per_device not in busy}
    try:
        if pod.instance_types and node.name not in pod.instance_types:
            raise _Unschedulable(f"The pod selects only {', '.join(pod.instance_types)}.")
        _check_host(pod, node)
        for container in pod.containers:
            cores = _allocate(node, container, free)
            free -= set() if container.is_init else set(cores)
            verdict.cores[container.name] = cores
            verdict.devices[container.name] = list(dict.fromkeys(core // per_device for core in cores))
            verdict.warnings += _runtime_concerns(container, len(cores))
    except _Unschedulable as refusal:
        verdict = Verdict(pod.name, node.name, str(refusal))
    most = max(map(len, verdict.cores.values()), default=0)
    if not verdict.reason and not most:
        verdict.warnings.append(f"It asks for no {DEVICES} or {CORES}, so it will see no device.")
    if per_device < most < node.cores and pod.scheduler in ("", "default-scheduler"):
        verdict.warnings.append("Its devices are contiguous only if the scheduler has the Neuron extension.")
    if node.topology is Topology.TORUS and not node.chip.has_documented_layouts:
        verdict.warnings.append(
            f"The manual gives no rules for {node.chip.targets[0].title()}, so those of Trn1 are assumed."
        )
    return verdict


def describe(verdict: Verdict) -> list[str]:
    outcome = "would stay Pending" if verdict.reason else "would be placed"
    lines = [
        f"{verdict.pod} {outcome} on {verdict.instance}",
        *([f"  {verdict.reason}"] * bool(verdict.reason)),
    ]
    for name, cores in verdict.cores.items():
        lines += [f"  {name}: devices {spans(verdict.devices[name])}; cores {spans(cores)}"] * bool(cores)
    return lines + [f"  warning: {warning}" for warning in verdict.warnings]
