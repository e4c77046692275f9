"""Find the modules whose weights a traced function uses."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch import nn

from localneuron.frontends.torch import private

_DEEPEST_HOLDER, _MOST_ITEMS = 4, 1000  # A function may name a whole data set.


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


def held_addresses(func: Callable[..., Any], modules: Sequence[nn.Module]) -> set[int] | None:
    """Of the tensors that `func` holds beside parameters and buffers. None if TorchScript hides some."""
    held: list[Any] = [*_within_reach(func).values(), func, *modules]
    if any(isinstance(x, torch.jit.ScriptModule | torch.jit.ScriptFunction) for x in held):
        return None
    registered = {id(table) for module in modules for table in private.module_tables(module)}
    addresses, seen = set(), set(registered)
    for _ in range(_DEEPEST_HOLDER):
        level = [x for x in held if id(x) not in seen and not isinstance(x, type | ModuleType)]
        seen.update(map(id, level))
        addresses |= {x.untyped_storage().data_ptr() for x in level if _is_dense_on_cpu(x)}
        held = [item for x in level for item in _items(x)]
    return addresses


def _is_dense_on_cpu(x: Any) -> bool:
    return type(x) in (torch.Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided


def _items(holder: Any) -> Iterable[Any]:
    if isinstance(holder, dict | list | tuple):
        return islice(holder.values() if isinstance(holder, dict) else holder, _MOST_ITEMS)
    return getattr(holder, "__dict__", {}).values()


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
