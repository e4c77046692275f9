"""Label a step's tensors as weights, gradients, optimizer state or batch, for `localneuron check`."""

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from localneuron.device.executions import BATCH, GRADIENT, OPTIMIZER_STATE, WEIGHT, Rate, Tag, Tags
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy
from localneuron.graph.ir import Node
from localneuron.simulations import current_events

_numbers = itertools.count()


@dataclass
class _Steps:
    """The learning rate of each parameter group at an optimizer's last step."""

    number: int = field(default_factory=lambda: next(_numbers))
    rates: dict[int, Rate] = field(default_factory=dict)
    have_decayed: set[int] = field(default_factory=set)


_modules = WeakIdKeyDictionary()
_optimizers = WeakIdKeyDictionary()
_computed = weakref.WeakSet[DeviceData]()  # Any other data was uploaded.


def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_note_module)
    nn.modules.module.register_module_parameter_registration_hook(_note_module)
    register_optimizer_step_pre_hook(_note_step)


def _note_module(module: nn.Module, name: str, member: Any) -> None:
    if current_events().journal:
        _modules[module] = None


def _note_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Note the learning rates now, since a scheduler changes them before the step executes."""
    if not current_events().journal:
        return
    steps = _optimizers[optimizer] = _optimizers.get(optimizer) or _Steps()
    for index, group in enumerate(optimizer.param_groups):
        if not isinstance(value := group.get("lr"), int | float):
            continue
        before = steps.rates[index].value if index in steps.rates else value
        steps.have_decayed.update([index] * (value < before))
        planned = group.get("max_lr", group.get("initial_lr"))
        planned = planned if isinstance(planned, int | float) else -math.inf
        is_warming = planned >= value and index not in steps.have_decayed
        peak = planned if is_warming else value
        steps.rates[index] = Rate(value, peak, is_rising=value > before and not is_warming)


def note_computed(data: DeviceData) -> None:
    _computed.add(data)


def _named() -> Iterator[tuple[str, Tensor]]:
    """Yield the named parameters and buffers of each outermost module."""
    modules = [module for module in list(_modules) if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in inner:
            yield from itertools.chain(nn.Module.named_parameters(module), nn.Module.named_buffers(module))


def _tagged() -> Iterator[tuple[Any, Tag]]:
    """Yield each known tensor with a tag. If a tensor comes twice, the later tag has more detail."""
    names: dict[int, str] = {}
    for name, tensor in _named():
        names[id(tensor)] = name
        yield tensor, Tag(WEIGHT, name)
        yield tensor.grad if tensor.is_leaf else None, Tag(GRADIENT, name)
    for optimizer, steps in list(_optimizers.items()):
        for index, group in enumerate(optimizer.param_groups):
            for weight in group["params"]:
                name = names.get(id(weight), "")
                yield weight, Tag(WEIGHT, name, steps.number, steps.rates.get(index))
                yield weight.grad if weight.is_leaf else None, Tag(GRADIENT, name)
                for state in optimizer.state.get(weight, {}).values():
                    yield state, Tag(OPTIMIZER_STATE, name)


def tags_of(leaves: Iterable[Node], outputs: Sequence[Node], cells: Mapping[Node, Sequence[Any]]) -> Tags:
    """Tag the inputs and outputs of a graph that is about to execute. `cells` wait for each output."""
    known: dict[Any, Tag] = {}  # By cell, and by the data that it holds or last held.
    for tensor, tag in _tagged():
        if isinstance(tensor, Tensor) and is_lazy(tensor) and not nn.parameter.is_lazy(tensor):
            own, base = cell(tensor), cell(tensor).base
            known |= dict.fromkeys((own, base, own.value, base.value, base.previous and base.previous()), tag)
    inputs = {}
    for position, leaf in enumerate(leaves):
        if leaf in known:
            inputs[position] = known[leaf]
        elif known and leaf.rank and isinstance(leaf, DeviceData) and leaf not in _computed:
            inputs[position] = Tag(BATCH)
    written = ((index, each) for index, node in enumerate(outputs) for each in cells[node])
    return Tags(inputs, {index: known[each] for index, each in written if each in known})
