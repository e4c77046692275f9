"""Find the modules whose weights a traced function uses."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn


def owners_of(func: Callable[..., Any]) -> dict[str, nn.Module]:
    """The outermost ones, by the prefix of their tensors' names. That is empty if there is only one."""
    owner = getattr(func, "__self__", func)
    if isinstance(owner, nn.Module):
        return {"": owner}
    named = {id(x): (name, x) for name, x in _within_reach(func).items() if isinstance(x, nn.Module)}
    inner = {id(child) for _, module in named.values() for child in module.modules() if child is not module}
    outermost = dict(each for key, each in named.items() if key not in inner)
    return {"": outermost.popitem()[1]} if len(outermost) == 1 else outermost


def modules_of(func: Callable[..., Any]) -> list[tuple[str, nn.Module]]:
    seen: set[nn.Module] = set()
    return [each for prefix, owner in owners_of(func).items() for each in owner.named_modules(seen, prefix)]


def _within_reach(func: Any) -> dict[str, Any]:
    """What a function names, what a partial was given, or what a callable object holds."""
    if isinstance(owner := getattr(func, "__self__", func), nn.Module):
        return {"module": owner}
    if isinstance(func, functools.partial):
        given = {f"argument_{index}": x for index, x in enumerate(func.args, 1)}
        return {**_within_reach(func.func), **given, **func.keywords}
    func = inspect.unwrap(func)
    if inspect.isfunction(func):
        with suppress(ValueError):  # One of its variables has no value yet.
            variables = inspect.getclosurevars(func)
            return {**variables.globals, **variables.nonlocals}
    return dict(getattr(owner, "__dict__", {}))
