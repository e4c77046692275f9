"""Lend a module other tensors for one call, and leave it afterwards as it was."""

import os
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import map_leaves

# A call may fill a cache with device tensors, or add hooks and note in an attribute that it has.
_CONTAINERS = list, deque, set, dict, OrderedDict, defaultdict

# Another thread would take the lent tensors for the module's own, and put them back for good.
_lending = threading.RLock()


@contextmanager
def swapped_tensors(
    modules: Sequence[tuple[str, nn.Module]],
    swap: Callable[[Tensor, str], Tensor],
    also: Iterable[Tensor] = (),
) -> Iterator[None]:
    """Swap every parameter and buffer, and the plain attributes that are in `also`."""
    chosen = set(map(id, also))
    with _lending:
        tables = [table for _, module in modules for table in (*private.module_tables(module), vars(module))]
        held = [x for _, module in modules for x in vars(module).values() if type(x) in _CONTAINERS]
        contents = [(container, _content(container)) for container in (*tables, *held)]
        try:
            for prefix, module in modules:
                for table in (*private.module_tables(module), vars(module)):
                    for name, tensor in list(table.items()):
                        if isinstance(tensor, Tensor) and (table is not vars(module) or id(tensor) in chosen):
                            table[name] = swap(tensor, f"{prefix}.{name}".removeprefix("."))
            yield
        finally:
            for container, content in contents:
                _restore(container, content)


def _content(container: Any) -> Any:
    return list(container) if isinstance(container, list | deque | set) else dict(container.items())


def _restore(container: Any, content: Any) -> None:
    if isinstance(content, list):
        if list(map(id, container)) != list(map(id, content)):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(content)
        return
    for name in [name for name, _ in container.items() if name not in content]:
        del container[name]
    for name, value in content.items():
        container[name] = value


class Substitution(TorchFunctionMode):
    """Stands in for some tensors, by `id`, wherever the code has kept them: in a list, say, or a closure."""

    def __init__(self, substitutes: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def of(self, value: Any) -> Any:
        return self._substitutes.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return func(*map_leaves(self.of, args), **map_leaves(self.of, kwargs or {}))


def _after_fork() -> None:
    global _lending
    _lending = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
