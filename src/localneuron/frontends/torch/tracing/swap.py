"""Lend a module other tensors for one call, and leave it afterwards as it was."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.tensor import is_lazy


@contextmanager
def swapped_tensors(
    modules: Sequence[tuple[str, nn.Module]], swap: Callable[[Tensor, str], Tensor], also: Iterable[Tensor]
) -> Iterator[None]:
    """Swap every parameter and buffer, and the plain attributes that are in `also`."""
    chosen = set(map(id, also))
    tables = [table for _, module in modules for table in (*private.module_tables(module), vars(module))]
    held = [x for _, module in modules for x in vars(module).values() if type(x) in (list, dict)]
    saved_tables, saved_held = [dict(table.items()) for table in tables], [x.copy() for x in held]
    try:
        for prefix, module in modules:
            registered = private.module_tables(module)
            for table in (*registered, vars(module)):
                for name, tensor in list(table.items()):
                    if isinstance(tensor, Tensor) and (table is not vars(module) or id(tensor) in chosen):
                        table[name] = swap(tensor, f"{prefix}.{name}".removeprefix("."))
        yield
    finally:
        for table, content in zip(tables, saved_tables, strict=True):
            _restore(table, content)
        for container, before in zip(held, saved_held, strict=True):
            # A cache that the call filled would leave device tensors in a CPU module.
            if _holds_lazy_tensors(container):
                _restore(container, before)


def _holds_lazy_tensors(value: Any, depth: int = 3) -> bool:
    if depth and type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        return any(_holds_lazy_tensors(item, depth - 1) for item in items)
    return isinstance(value, Tensor) and is_lazy(value)


def _restore(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
        return
    for name in [name for name, _ in container.items() if name not in content]:
        del container[name]
    for name, value in content.items():
        container[name] = value
