"""Read a YAML file as Hydra does, with interpolations and overrides, and check every key."""

import difflib
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from localneuron import differences
from localneuron.errors import InputError, warn
from localneuron.files import read_text
from localneuron.libraries import extras
from localneuron.libraries.nxd_training import schema
from localneuron.libraries.nxd_training.schema import Key
from localneuron.settings.declare import boolean

Config = Any  # Namespaces, nested as `schema.SCHEMA` is.

_MOST_VALUES, _DEEPEST = 20_000, 32
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a section",
}

_TUNED = differences.IgnoredOption(
    "NxD Training's `fusions.softmax`, `fusions.flash_attention`, `activations_checkpoint_recompute`, "
    "`async_checkpointing`, `async_exec_max_inflight_requests` and `neuron_experimental_compress_rg`",
    "Attention always works block by block and computes its scores again, and a save blocks.",
)


def invalid(key: str, cause: str, fix: str = "") -> InputError:
    return InputError(f"Invalid setting: {key}", cause=cause, fix=fix)


def unknown(key: str, name: Any, legal: Iterable[str]) -> InputError:
    close = difflib.get_close_matches(str(name), list(legal), 1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return invalid(key, f"{name!r:.80} is not known there", f"{hint}Legal: {', '.join(sorted(legal))}.")


def _converted(value: Any, kind: type) -> Any:
    """Convert a value to `kind`, or return None. Numbers and booleans may be quoted."""
    if kind is str:
        return None if isinstance(value, list | dict) else str(value)
    with suppress(ValueError, TypeError, OverflowError):
        if kind is bool:
            return boolean(str(value))
        if kind in (int, float) and not isinstance(value, bool) and math.isfinite(number := float(value)):
            if kind is float:
                return value if isinstance(value, int) else number
            return (value if isinstance(value, int) else int(number)) if number.is_integer() else None
    return value if kind in (list, dict) and isinstance(value, kind) else None


def checked(value: Any, key: Key, path: str) -> Any:
    if value is None or value == "":
        if key.default is schema.REQUIRED:
            raise invalid(path, "it is missing")
        return key.default
    if key.kind is None:
        return value
    if isinstance(key.kind, tuple):
        legal = {str(each): each for each in key.kind}
        if str(value) not in legal:
            raise unknown(path, value, legal)
        return legal[str(value)]
    if (result := _converted(value, key.kind)) is None:
        raise invalid(path, f"it is {value!r:.80}, and must be {_KINDS[key.kind]}")
    if key.least is not None and result < key.least:
        raise invalid(path, f"it is {result}, and must be at least {key.least}")
    return result


def _section(table: Any, keys: Mapping[str, Any], path: str, notes: list[str]) -> Config:
    table = checked(table, Key(dict, {}), path)
    for name in table:
        where, value = f"{path}.{name}".lstrip("."), table[name]
        if where in schema.TUNING and value:
            _TUNED.note(where)
        if name not in keys:
            if path not in schema.OPEN_SECTIONS or difflib.get_close_matches(str(name), list(keys), 1, 0.85):
                raise unknown(where, name, keys)
            notes.append(where)
    values = {}
    for name, key in keys.items():
        where = f"{path}.{name}".lstrip(".")
        if isinstance(key, Key):
            values[name] = checked(table.get(name), key, where)
        else:
            is_off = name in schema.OPTIONAL_SECTIONS and name not in table
            is_off |= name in schema.NULLABLE_SECTIONS and not table.get(name)
            values[name] = None if is_off else _section(table.get(name), key, where, notes)
    return SimpleNamespace(**values)


def _check_size(text: str, subject: str) -> None:
    """Limit a file's size before it is loaded, since a few YAML aliases can expand enormously."""
    yaml = extras.require("yaml", "training")
    pending, count = [(yaml.compose(text, yaml.SafeLoader), 0)], 0
    while pending:
        (node, depth), count = pending.pop(), count + 1
        if count > _MOST_VALUES or depth > _DEEPEST:
            raise InputError(subject, cause=f"it has over {_MOST_VALUES:,} values or {_DEEPEST} levels")
        if isinstance(node, yaml.MappingNode):
            pending += [(value, depth + 1) for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(value, depth + 1) for value in node.value]
        if not depth and not isinstance(node, yaml.MappingNode):
            raise InputError(subject, cause="it holds no keys")


def read(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Read and check a config. `overrides` are like `trainer.max_steps=10`."""
    omega = extras.require("omegaconf", "training")
    subject = f"Invalid config: {path}"
    text = read_text(path, "config")
    if malformed := [each for each in overrides if "=" not in each]:
        raise InputError(
            f"Invalid override: {malformed[0]}", cause="an override is like trainer.max_steps=10"
        )
    if not omega.OmegaConf.has_resolver("multiply"):
        with warnings.catch_warnings(action="ignore"):  # OmegaConf 2.4 renames this, and 2.3 needs it.
            omega.OmegaConf.register_new_resolver("multiply", lambda a, b: float(a) * float(b))
    try:
        _check_size(text, subject)
        changes = omega.OmegaConf.from_dotlist([each.lstrip("+") for each in overrides])
        merged = omega.OmegaConf.merge(omega.OmegaConf.create(text), changes)
        table = omega.OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except (extras.require("yaml", "training").YAMLError, omega.errors.OmegaConfBaseException) as error:
        raise InputError(subject, cause=" ".join(str(error).split())[:400]) from None
    except RecursionError:
        raise InputError(subject, cause="it is nested too deeply") from None
    notes: list[str] = []
    config = _section(table, schema.SCHEMA, "", notes)
    if notes:
        warn(f"These settings have no effect: {', '.join(notes)}", cause="no part that is built reads them")
    return config
