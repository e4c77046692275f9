"""Read pods from a Kubernetes manifest, and place them on a node by the Neuron scheduler's rules."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from localneuron import differences
from localneuron.device.collectives.calls import spans
from localneuron.errors import InputError
from localneuron.files import read_text
from localneuron.settings.declare import consecutive, whole
from localneuron.targets.chips import GiB
from localneuron.targets.instances import InstanceType, Topology

DEVICES, CORES, EFA = "aws.amazon.com/neuron", "aws.amazon.com/neuroncore", "vpc.amazonaws.com/efa"
_OLD_NAMES = {"aws.amazon.com/neurondevice": DEVICES}
_INSTANCE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
_QUANTITY = re.compile(r"\+?(\d{1,20}(?:\.\d*)?(?:[eE]\d{1,2})?|\.\d+)(m|k|[MGTPE]|[KMGTPE]i|)")
_MOST_CHARACTERS = 2**20
differences.Matched(
    "On Trn1 a container gets 1, 4, 8 or 16 devices, and elsewhere any contiguous ones.", "manual"
)
differences.Matched(
    "A container's sets of devices are aligned, more cores than a device's follow them, and so does Trn2.",
    "inferred",
)

_DEVICES_IN_TORUS = (1, 4, 8, 16)


class Container(NamedTuple):
    name: str
    resources: dict[str, float]
    variables: dict[str, str]
    is_init: bool = False


class Pod(NamedTuple):
    name: str
    containers: list[Container]
    instance_types: list[str]  # The types that it selects, if any.
    scheduler: str | None = None  # None for a bare request, which has no such field.


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        if len(set(keys)) < len(keys):
            twice = next(key for key in keys if keys.count(key) > 1)
            raise ValueError(f"{twice!r:.80} is given twice, from line {node.start_mark.line + 1} on")
        return super().construct_mapping(node, deep)


def _shown(value: Any) -> str:
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else f"{value!r:.80}"


def _part(table: Any, key: str, kind: type) -> Any:
    if not isinstance(table, dict):
        raise ValueError(f"{_shown(table)} stands where a mapping with {key} should")
    if not isinstance(value := kind() if table.get(key) is None else table[key], kind):
        raise ValueError(f"{key} is {_shown(value)}, and not a {kind.__name__}")
    return value


def _text(value: Any) -> str:
    return _shown(value) if isinstance(value, list | dict) else str(value)


def _amount(name: str, value: Any) -> float:
    if not (match := _QUANTITY.fullmatch(_text(value).strip())):
        raise ValueError(f"{name} is {_shown(value)}, which is no quantity")
    unit, base = match[2][:1].upper(), 1024 if match[2].endswith("i") else 1000
    amount = float(match[1]) * (1e-3 if match[2] == "m" else base ** " KMGTPE".index(unit or " "))
    if "/" in name and amount % 1:
        raise ValueError(f"{name} is {value}, and must be a whole number")
    return amount


def _container(entry: Any, is_init: bool) -> Container:
    resources = _part(entry, "resources", dict)
    if stray := [key for key in resources if key not in ("requests", "limits", "claims")]:
        raise ValueError(f"resources has {_shown(stray[0])}, which belongs under limits or requests")
    requests, limits = (
        {_OLD_NAMES.get(k, str(k)): _amount(str(k), v) for k, v in _part(resources, part, dict).items()}
        for part in ("requests", "limits")
    )
    for name, amount in (limits | requests).items():
        if "neuron" in name.lower() and name not in (DEVICES, CORES):
            raise ValueError(f"no node offers {name!r:.80}: use {DEVICES} or {CORES}")
        if "/" in name and limits.get(name) != amount:
            raise ValueError(f"Kubernetes needs a limit for {name:.80}, and one that equals its request")
    variables = {_part(v, "name", str): _text(v.get("value", "")) for v in _part(entry, "env", list)}
    return Container(_text(entry.get("name", "")), limits | requests, variables, is_init)


def _instance_types(spec: dict[str, Any]) -> list[str]:
    selector = _part(spec, "nodeSelector", dict)
    if named := [_text(selector[label]) for label in _INSTANCE_LABELS if label in selector]:
        return named[:1]
    affinity = _part(_part(spec, "affinity", dict), "nodeAffinity", dict)
    required = _part(affinity, "requiredDuringSchedulingIgnoredDuringExecution", dict)
    return [
        _text(value)
        for term in _part(required, "nodeSelectorTerms", list)
        for rule in _part(term, "matchExpressions", list)
        if _part(rule, "key", str) in _INSTANCE_LABELS and rule.get("operator") == "In"
        for value in _part(rule, "values", list)
    ]


def _pods(node: Any, name: str, seen: set[int]) -> Iterator[Pod]:
    if not isinstance(node, dict | list) or id(node) in seen:  # YAML's aliases can repeat a part endlessly.
        return
    seen.add(id(node))
    if isinstance(node, dict):
        if isinstance(about := node.get("metadata"), dict) and about.get("name"):
            name = _text(about["name"])
        if "containers" in node:
            if any("neuron" in str(key) for key in _part(_part(node, "resources", dict), "limits", dict)):
                raise ValueError("Neuron resources belong to a container, and not to the pod")
            kinds = ("initContainers", "containers")
            found = [_container(c, kind != "containers") for kind in kinds for c in _part(node, kind, list)]
            if not found:
                raise ValueError(f"the pod {name!r:.80} has no containers")
            yield Pod(name, found, _instance_types(node), _part(node, "schedulerName", str))
            return
    for child in node.values() if isinstance(node, dict) else node:
        yield from _pods(child, name, seen)


def read_manifest(path: str) -> list[Pod]:
    """Read the pods of a YAML or JSON manifest, which may hold any number of documents."""
    text, subject = read_text(path, "manifest"), f"Invalid manifest: {path}"
    try:
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"it has over {_MOST_CHARACTERS:,} characters")
        is_json = text.lstrip().startswith("{")  # Which may be indented with tabs, as YAML may not.
        pods = list(_pods(list(yaml.load_all(text.expandtabs() if is_json else text, _Loader)), "pod", set()))
    except RecursionError:
        raise InputError(subject, cause="it is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            subject, cause=" ".join(str(error).replace('"<unicode string>", ', "").split())
        ) from None
    if not pods:
        raise InputError(subject, cause="it holds no pod: nothing in it has `containers`")
    return pods


@dataclass
class Placement:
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
    """Choose a container's cores from the free ones."""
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


def place(pod: Pod, node: InstanceType, busy: Collection[int] = ()) -> Placement:
    """Place a pod on a node whose `busy` devices belong to other pods."""
    verdict, per_device = Placement(pod.name, node.name), node.cores // node.devices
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
        verdict = Placement(pod.name, node.name, str(refusal))
    most = max(map(len, verdict.cores.values()), default=0)
    if not verdict.reason and not most:
        verdict.warnings.append(f"It asks for no {DEVICES} or {CORES}, so it will see no device.")
    if per_device < most < node.cores and pod.scheduler in ("", "default-scheduler"):
        verdict.warnings.append("Its devices are contiguous only if the scheduler has the Neuron extension.")
    if node.topology is Topology.SWITCH:
        verdict.warnings.append(
            "The manual gives no rules for switched devices, so any run of them is taken."
        )
    elif node.topology is Topology.TORUS and not node.chip.has_documented_layouts:
        verdict.warnings.append(
            f"The manual gives no rules for {node.chip.targets[0].title()}, so those of Trn1 are assumed."
        )
    return verdict


def describe(verdict: Placement) -> list[str]:
    outcome = "would stay Pending" if verdict.reason else "would be placed"
    lines = [
        f"{verdict.pod} {outcome} on {verdict.instance}",
        *([f"  {verdict.reason}"] * bool(verdict.reason)),
    ]
    for name, cores in verdict.cores.items():
        lines += [f"  {name}: devices {spans(verdict.devices[name])}; cores {spans(cores)}"] * bool(cores)
    return lines + [f"  warning: {warning}" for warning in verdict.warnings]
