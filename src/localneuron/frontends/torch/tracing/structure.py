"""The nesting of a traced function's arguments and results, and its spelling in TorchScript."""

import dataclasses
import math
import reprlib
import string
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from localneuron.errors import DeviceError
from localneuron.frontends.torch.tracing.caches import cache_contents, is_cache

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
    """The arguments with each tensor mapped, in the order that `input_expressions` lists them."""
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
    """The results as tensors and constants in tuples, lists and dicts, which TorchScript can return."""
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
    """The user's text is escaped byte by byte, so that it stays text."""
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
    """Each list or dict of the argument, outermost first. Its type fixes neither its length nor its keys."""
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
