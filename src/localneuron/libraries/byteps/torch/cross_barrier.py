"""`CrossBarrier`: no barrier between steps. A layer's next forward pass waits only for its own parameters."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from localneuron.libraries.byteps.torch.compression import Compression
from localneuron.libraries.byteps.torch.gradients import Average, has_peers
from localneuron.libraries.byteps.torch.optimizer import Closure, Distributed, wrap
from localneuron.libraries.byteps.worker import basics

_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop)
_alive: "weakref.WeakSet[_CrossBarrier]" = weakref.WeakSet()


def CrossBarrier(
    model: torch.nn.Module,
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
) -> Any:
    """Wrap an optimizer. Step `num_steps`, `synchronize` and `state_dict` wait for every update."""
    if not isinstance(optimizer, _OPTIMIZERS):
        raise ValueError("Invalid optimizer! Only support SGD, Adam and RMSprop.")
    named = model.named_parameters() if named_parameters is None else named_parameters
    wrapped = wrap(_CrossBarrier, optimizer, named, compression, backward_passes_per_step, None)
    wrapped._follow(model, num_steps)
    return wrapped


class _CrossBarrier(Distributed):
    def _follow(self, model: torch.nn.Module, num_steps: int) -> None:
        self._steps_left = num_steps
        self._updater = ThreadPoolExecutor(1, "byteps-update")
        self._updates: dict[Tensor, Future] = {}
        self._guarded: set[Tensor] = set()  # The parameters whose module waits for their update.
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_pre_hook(self._before_forward, prepend=True)
        model.register_state_dict_pre_hook(lambda *_: self._wait_for_updates())
        model.register_load_state_dict_pre_hook(lambda *_: self._wait_for_updates())
        _alive.add(self)

    def synchronize(self) -> None:
        """Wait for every update, and for any gradients that are on their way."""
        self._wait_for_updates()
        if self._gradients.is_under_way:
            super().synchronize()

    def state_dict(self) -> dict[str, Any]:
        self._wait_for_updates()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._wait_for_updates()
        super().load_state_dict(state_dict)

    def step(self, closure: Closure | None = None) -> Any:
        self._steps_left -= 1
        self._wait_for_updates()
        # On xla a whole step is one graph, so there is nothing to overlap.
        is_lazy = not all(parameter.is_cpu for parameter in self._group_of)
        if is_lazy or closure is not None or self._is_async or not self._synchronizes or not has_peers():
            return super().step(closure)
        vars(self._original)["_opt_called"] = True
        self._watch()
        options = [
            {key: copy.copy(group[key]) for key in group if key != "params"} for group in self.param_groups
        ]
        for average in self._gradients.send_all()[0]:
            parameter = average.parameter
            parameter.grad = None  # The update owns the gradient now, so `zero_grad` must not reach it.
            group, state = options[self._group_of[parameter]], self.state[parameter]
            self._updates[parameter] = self._updater.submit(self._update, average, group, state)
        # Attention, for one, reads its projection's weights without calling that module.
        self._wait_for_updates(
            p for p in list(self._updates) if self._steps_left <= 0 or p not in self._guarded
        )
        return None

    step.hooked = True  # type: ignore[attr-defined]

    @torch.no_grad()
    def _update(self, average: Average, group: dict[str, Any], state: dict[str, Any]) -> None:
        """Run the optimizer's step for one parameter, with the options that its group had at `step`."""
        weights = average.parameter.data
        weights.grad = average.wait()
        single = object.__new__(type(self._original))
        vars(single).update(vars(self._original), param_groups=[{**group, "params": [weights]}])
        single.state = defaultdict(dict, {weights: state})
        type(single).step(single)

    def _before_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        own = list(module.parameters(recurse=False))
        self._guarded.update(own)
        self._wait_for_updates(own)

    def _wait_for_updates(self, parameters: Iterable[Tensor] | None = None) -> None:
        for parameter in list(self._updates) if parameters is None else parameters:
            if (update := self._updates.pop(parameter, None)) is not None:
                update.result()


def _wait_for_all_updates() -> None:
    for optimizer in list(_alive):
        optimizer._wait_for_updates()


basics.before_shutdown.append(_wait_for_all_updates)
