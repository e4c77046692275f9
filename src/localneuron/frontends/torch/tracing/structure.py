"""Flatten a traced function's nested arguments and results, and write their structure in TorchScript."""

import dataclasses
import itertools
import math
import reprlib
import string
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from localneuron.errors import DeviceError

MAX_DEPTH = 32
_UNESCAPED = frozenset(f"{string.ascii_letters}{string.digits} _.,:".encode())


def _too_deep(what: str) -> DeviceError:
    return DeviceError(
        f"The {what} cannot be traced",
        cause=f"they are nested over {MAX_DEPTH} deep, or hold themselves",
        fix="Flatten them.",
    )


def _untraceable(value: Any, what: str, allowed: str, fix: str) -> DeviceError:
    return DeviceError(
        f"Type '{type(value).__name__}' cannot be traced. Only {allowed} can be traced",
        cause=f"the {what} hold a value of that type",
        fix=fix,
    )


def _check_keys(value: Mapping, what: str, *kinds: type) -> None:
    if not any(all(isinstance(key, kind) for key in value) for kind in kinds):
        allowed = " or ".join(f"all {kind.__name__}" for kind in kinds)
        raise DeviceError(
            f"The {what} cannot be traced",
            cause=f"the keys of a dict must be {allowed}, and they are {reprlib.repr(list(value))}",
            fix="Change the keys, or use a tuple.",
        )


def map_inputs(function: Callable[[Tensor], Tensor], value: Any, depth: int = 0) -> Any:
    """Map each tensor of the arguments, in the order that `input_expressions` lists them."""
    if isinstance(value, Tensor):
        return function(value)
    if depth > MAX_DEPTH:
        raise _too_deep("example inputs")
    if isinstance(value, list | tuple):
        items = [map_inputs(function, item, depth + 1) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        _check_keys(value, "example inputs", str, int)
        return {key: map_inputs(function, item, depth + 1) for key, item in value.items()}
    allowed = "Tensors and (possibly nested) Lists, Dicts, and Tuples of Tensors"
    raise _untraceable(value, "example inputs", allowed, "Pass a tensor, or fix the value in a wrapper.")


def plain_outputs(value: Any, depth: int = 0) -> Any:
    """Convert results to tensors and constants in tuples, lists and dicts, which TorchScript can return."""
    if value is None or isinstance(value, Tensor | bool | int | float | str):
        return value
    if isinstance(value, np.number | np.bool_):
        return plain_outputs(value.item(), depth)
    if depth > MAX_DEPTH:
        raise _too_deep("outputs")
    if isinstance(value, Mapping):
        _check_keys(value, "outputs", str, int)
        return {key: plain_outputs(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain_outputs(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value):
        return plain_outputs({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, depth)
    if is_cache(value):
        return cache_contents(value)
    allowed = "Tensors and constants in (possibly nested) Lists, Dicts, and Tuples"
    raise _untraceable(value, "outputs", allowed, "Return the tensors that you need from a wrapper.")


def tensors_of(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_of(item)


def annotation(value: Any) -> str:
    if isinstance(value, tuple):
        return f"Tuple[{', '.join(map(annotation, value)) or '()'}]"
    if isinstance(value, list):
        return f"List[{_common_annotation(value)}]"
    if isinstance(value, dict):
        return f"Dict[{annotation(next(iter(value), ''))}, {_common_annotation(list(value.values()))}]"
    plain = next((kind for kind in (Tensor, bool, int, float, str) if isinstance(value, kind)), None)
    return plain.__name__ if plain else "NoneType"


def _common_annotation(items: list) -> str:
    kinds = set(map(annotation, items)) or {"Tensor"}
    return kinds.pop() if len(kinds) == 1 else "Any"


def literal(value: Any) -> str:
    """Write a constant in TorchScript. Text is escaped byte by byte, so that it cannot become code."""
    if isinstance(value, str):
        return '"' + "".join(chr(b) if b in _UNESCAPED else f"\\{b:03o}" for b in value.encode()) + '"'
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    return repr(value if value is None or isinstance(value, bool) else int(value))


def input_expressions(value: Any, name: str) -> Iterator[str]:
    """An expression for each tensor of the argument called `name`."""
    if isinstance(value, Tensor):
        yield name
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from input_expressions(item, f"{name}[{literal(key)}]")


def input_containers(value: Any, name: str) -> Iterator[tuple[str, list | dict]]:
    """Yield the argument's lists and dicts, outermost first. A type fixes neither length nor keys."""
    if not isinstance(value, Tensor):
        if not isinstance(value, tuple):
            yield name, value
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from input_containers(item, f"{name}[{literal(key)}]")


def output_expression(value: Any, tensors: Iterator[str]) -> str:
    """Rebuild the results from an expression for each tensor."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, tuple):
        return f"({''.join(f'{output_expression(item, tensors)}, ' for item in value)})"
    if isinstance(value, list):
        body = f"[{', '.join(output_expression(item, tensors) for item in value)}]"
    elif isinstance(value, dict):
        body = f"{{{', '.join(f'{literal(k)}: {output_expression(v, tensors)}' for k, v in value.items())}}}"
    else:
        return literal(value)
    return f"torch.jit.annotate({annotation(value)}, {body})"


# In transformers 4, each of these has an item for each layer.
_PER_LAYER = "key_cache", "value_cache", "conv_states", "ssm_states"
_MAX_CACHE_DEPTH = 6


def is_cache(value: Any) -> bool:
    """Whether `value` is a KV cache of transformers, which is never imported here."""
    return any(kind.__name__.endswith(("Cache", "CacheLayer")) for kind in type(value).__mro__)


def cache_contents(cache: Any) -> tuple | dict[str, Any]:
    """Return a KV cache as a tuple of tensors for each layer, with keys and values first.

    A cache that is not laid out by layer gives its attributes that hold tensors, by name.
    """
    if hasattr(cache, "self_attention_cache"):
        parts = map(cache_contents, (cache.self_attention_cache, cache.cross_attention_cache))
        return tuple(own + cross for own, cross in itertools.zip_longest(*parts, fillvalue=()))
    if isinstance(getattr(cache, "layers", None), list):
        return tuple(_layer_contents(layer) for layer in cache.layers)
    if columns := [getattr(cache, name) for name in _PER_LAYER if hasattr(cache, name)]:
        rows = itertools.zip_longest(*(c.values() if isinstance(c, Mapping) else c for c in columns))
        return tuple(tuple(_held(row)) for row in rows)
    held = {name: tuple(_held(value)) for name, value in _attributes(cache).items()}
    return {name: found[0] if len(found) == 1 else found for name, found in held.items() if found}


def _layer_contents(layer: Any) -> tuple[Tensor, ...]:
    """Return the float tensors of one layer's cache, without its counters."""
    states = {"keys": None, "values": None, **_attributes(layer)}
    return tuple(x for x in _held(states) if x.is_floating_point())


def _attributes(value: Any) -> dict[str, Any]:
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def _held(value: Any, depth: int = _MAX_CACHE_DEPTH) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and is_cache(value):
        yield from _held(_attributes(value), depth - 1)
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _held(item, depth - 1)
