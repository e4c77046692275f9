"""The modules that a traced function uses: find them, name their tensors, and swap those for one call."""

import functools
import inspect
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import map_leaves
from localneuron.locks import fork_safe

_MAX_DEPTH, _MAX_ITEMS = 4, 1000  # A function may name a whole data set.


def owners_of(func: Callable[..., Any]) -> dict[str, nn.Module]:
    """Return the outermost modules that `func` uses, by name. The name is empty if there is only one."""
    owner = getattr(func, "__self__", func)
    if isinstance(owner, nn.Module):
        return {"": owner}
    named = {id(x): (name, x) for name, x in _referenced_by(func).items() if isinstance(x, nn.Module)}
    inner = {id(child) for _, module in named.values() for child in module.modules() if child is not module}
    outermost = dict(each for key, each in named.items() if key not in inner)
    return {"": outermost.popitem()[1]} if len(outermost) == 1 else outermost


def modules_of(func: Callable[..., Any]) -> list[tuple[str, nn.Module]]:
    seen: set[nn.Module] = set()
    return [each for prefix, owner in owners_of(func).items() for each in owner.named_modules(seen, prefix)]


def held_addresses(func: Callable[..., Any], modules: Sequence[nn.Module]) -> set[int] | None:
    """Return the addresses of the unregistered tensors that `func` holds, or None for TorchScript code."""
    held: list[Any] = [*_referenced_by(func).values(), func, *modules]
    if any(isinstance(x, torch.jit.ScriptModule | torch.jit.ScriptFunction) for x in held):
        return None
    registered = {id(table) for module in modules for table in private.module_tables(module)}
    addresses, seen = set(), set(registered)
    for _ in range(_MAX_DEPTH):
        level = [x for x in held if id(x) not in seen and not isinstance(x, type | ModuleType)]
        seen.update(map(id, level))
        addresses |= {x.untyped_storage().data_ptr() for x in level if _is_dense_on_cpu(x)}
        held = [item for x in level for item in _items(x)]
    return addresses


def _is_dense_on_cpu(x: Any) -> bool:
    return type(x) in (torch.Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided


def _items(holder: Any) -> Iterable[Any]:
    if isinstance(holder, dict | list | tuple):
        return islice(holder.values() if isinstance(holder, dict) else holder, _MAX_ITEMS)
    return getattr(holder, "__dict__", {}).values()


def _referenced_by(func: Any) -> dict[str, Any]:
    """Return a function's variables, a partial's arguments, or a callable object's attributes."""
    if isinstance(owner := getattr(func, "__self__", func), nn.Module):
        return {"module": owner}
    if isinstance(func, functools.partial):
        given = {f"argument_{index}": x for index, x in enumerate(func.args, 1)}
        return {**_referenced_by(func.func), **given, **func.keywords}
    func = inspect.unwrap(func)
    if inspect.isfunction(func):
        with suppress(ValueError):  # One of its variables has no value yet.
            variables = inspect.getclosurevars(func)
            return {**variables.globals, **variables.nonlocals}
    return dict(getattr(owner, "__dict__", {}))


# The attribute of a module with separated weights: JSON, from each one's name there to its `Keys`.
WEIGHT_KEYS = "neuron_weight_keys"


class Keys(NamedTuple):
    """The keys under which a checkpoint may hold one tensor."""

    names: list[str]  # Several for tied weights, of which safetensors keeps any one.
    saved: bool  # A `state_dict` leaves out buffers that are not persistent.


def named_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    return {
        **dict(module.named_parameters(prefix, remove_duplicate=False)),
        **dict(module.named_buffers(prefix, remove_duplicate=False)),
    }


def checkpoint_keys(func: Callable[..., Any]) -> dict[str, Keys]:
    """Map each name of each of the model's tensors to that tensor's checkpoint keys."""
    held: dict[str, Tensor] = {}
    saved: dict[str, Tensor] = {}
    for prefix, owner in owners_of(func).items():
        held |= named_tensors(owner, prefix)
        saved |= owner.state_dict(prefix=prefix and f"{prefix}.", keep_vars=True)
    tied: dict[int, list[str]] = {}
    for name, tensor in (held | saved).items():
        tied.setdefault(id(tensor), []).append(name)
    return {name: Keys(names, any(n in saved for n in names)) for names in tied.values() for name in names}


# A call may fill a cache with device tensors, or add hooks and note in an attribute that it has.
_CONTAINERS = list, deque, set, dict, OrderedDict, defaultdict

# Otherwise a second thread would take the swapped-in tensors for the module's own, and restore those.
_swap_lock = fork_safe(threading.RLock())


@contextmanager
def swapped_tensors(
    modules: Sequence[tuple[str, nn.Module]],
    swap: Callable[[Tensor, str], Tensor],
    also: Iterable[Tensor] = (),
) -> Iterator[None]:
    """Swap every parameter and buffer, and the attributes in `also`. Restore the modules afterwards."""
    chosen = set(map(id, also))
    with _swap_lock:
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
    """Replace some tensors, by `id`, in every torch function, even if a list or a closure holds them."""

    def __init__(self, substitutes: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def of(self, value: Any) -> Any:
        return self._substitutes.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return func(*map_leaves(self.of, args), **map_leaves(self.of, kwargs or {}))
