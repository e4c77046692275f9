"""Replace the tensors inside a user's value, such as a batch, a checkpoint or a whole module."""

import copy
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

_OPAQUE = (Tensor, type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes, int, float)


class DataWrapper:
    """Base class for containers that list their own tensors, and can copy themselves with new ones."""

    def get_tensors(self) -> Sequence[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define get_tensors")

    def from_tensors(self, tensors: Sequence[Tensor]) -> "DataWrapper":
        raise NotImplementedError(f"{type(self).__name__} must define from_tensors")


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, _OPAQUE):
        return ()
    if isinstance(value, DataWrapper):
        return value.get_tensors()
    if isinstance(value, dict):
        return *value.keys(), *value.values(), *_attributes(value).values()
    items = value if isinstance(value, list | tuple | set | frozenset | deque) else ()
    return *items, *_attributes(value).values()


def search(root: Any, select: Callable[[Any], bool]) -> tuple[list[Any], set[int]]:
    """Return the selected values in order, each once, and the ids of the containers that hold them."""
    selected, seen, pending = [], {}, [root]
    parents: dict[int, list[int]] = defaultdict(list)
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if select(value):
            selected.append(value)
            continue
        for child in reversed(tuple(_children(value))):
            parents[id(child)].append(id(value))
            pending.append(child)
    ancestors: set[int] = set()
    rising = [id(value) for value in selected]
    while rising:
        fresh = set(parents[rising.pop()]) - ancestors
        ancestors |= fresh
        rising += fresh
    return selected, ancestors


def replace(
    root: Any,
    select: Callable[[Any], bool],
    convert: Callable[[list[Any]], Sequence[Any]],
    simplifies: bool = False,
) -> Any:
    """Return `root` with its selected values converted in one call. Only their containers are copied.

    With `simplifies`, as in torch-xla, every tuple becomes a list and every dictionary a plain one.
    """
    selected, ancestors = search(root, select)
    done = dict(zip(map(id, selected), convert(selected) if selected else (), strict=True))

    def rebuilt(value: Any) -> Any:
        if id(value) in done:
            return done[id(value)]
        if simplifies and isinstance(value, dict):
            done.setdefault(id(value), {}).update((rebuilt(k), rebuilt(v)) for k, v in value.items())
            return done[id(value)]
        if simplifies and isinstance(value, list | tuple):
            done.setdefault(id(value), []).extend(map(rebuilt, value))
            return done[id(value)]
        if id(value) not in ancestors:
            return value
        if isinstance(value, DataWrapper):
            return done.setdefault(id(value), value.from_tensors(list(map(rebuilt, value.get_tensors()))))
        if isinstance(value, tuple | frozenset):
            make = getattr(value, "_make", type(value))
            return done.setdefault(id(value), make([rebuilt(item) for item in value]))
        new = done[id(value)] = copy.copy(value)  # Register it first, because an item may refer back to it.
        if isinstance(value, dict):
            for key, item in value.items():
                if rebuilt(key) is not key:
                    del new[key]
                new[rebuilt(key)] = rebuilt(item)
        elif isinstance(value, list | deque | set):
            new.clear()
            (new.update if isinstance(value, set) else new.extend)([rebuilt(item) for item in value])
        _attributes(new).update({name: rebuilt(item) for name, item in _attributes(value).items()})
        return new

    try:
        return rebuilt(root)
    finally:
        done.clear()  # The closure is a reference cycle, which would keep a batch on the device.


class ToXlaTensorArena:
    def __init__(
        self, convert_fn: Callable[[list[Any]], Sequence[Any]], select_fn: Callable[[Any], bool]
    ) -> None:
        self._convert_fn, self._select_fn = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        return replace(inputs, self._select_fn, self._convert_fn, simplifies=True)
