"""Read the pods out of a Kubernetes manifest, whatever kind of workload holds them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from localneuron.errors import InputError
from localneuron.files import read_text

DEVICES, CORES, EFA = "aws.amazon.com/neuron", "aws.amazon.com/neuroncore", "vpc.amazonaws.com/efa"
_OLD_NAMES = {"aws.amazon.com/neurondevice": DEVICES}
_INSTANCE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
_QUANTITY = re.compile(r"\+?(\d{1,20}(?:\.\d*)?(?:[eE]\d{1,2})?|\.\d+)(m|k|[MGTPE]|[KMGTPE]i|)")
_MOST_CHARACTERS = 2**20


class Container(NamedTuple):
    name: str
    resources: dict[str, float]
    variables: dict[str, str]
    is_init: bool = False


class Pod(NamedTuple):
    name: str
    containers: list[Container]
    instance_types: list[str]  # That it asks for, if any.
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


def read(path: str) -> list[Pod]:
    """YAML or JSON, with any number of documents."""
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
