"""Optimizers that decide on the device whether to skip a step, from `found_inf`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Closure = Callable[[], Any] | None


def _loss_of(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure and closure()


def _skips(found_inf: Tensor) -> Tensor:
    if found_inf.dim():
        raise ValueError("The found_inf tensor has to be scalar type")
    return found_inf != 0


def _trained(optimizer: torch.optim.Optimizer) -> Iterator[tuple[dict[str, Any], Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, parameter) for parameter in group["params"] if parameter.grad is not None)


class SGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:  # type: ignore[override]
        if found_inf is None:
            return super().step(closure)
        loss, skips = _loss_of(closure), _skips(found_inf)
        for group, parameter in _trained(self):
            assert parameter.grad is not None
            change = -parameter.grad if group["maximize"] else parameter.grad
            if group["weight_decay"]:
                change = change + group["weight_decay"] * parameter
            if group["momentum"]:
                velocity = self._velocity(group, parameter, change, skips)
                change = change + group["momentum"] * velocity if group["nesterov"] else velocity
            parameter.copy_(torch.where(skips, parameter, parameter - group["lr"] * change))
        return loss

    def _velocity(self, group: dict[str, Any], parameter: Tensor, change: Tensor, skips: Tensor) -> Tensor:
        """The first step that is taken starts it, and only the device knows which that is."""
        state = self.state[parameter]
        is_new = state.get("momentum_buffer") is None
        if is_new:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        taken = state.get("step", torch.tensor(float(not is_new))).to(parameter.device)
        state["step"], old = taken + ~skips, state["momentum_buffer"]
        new = torch.where(taken == 0, change, group["momentum"] * old + (1 - group["dampening"]) * change)
        return old.copy_(torch.where(skips, old, new))


class _UndoesAdam(torch.optim.Optimizer):
    """Takes the step, and then selects between the old values and the new."""

    @torch.no_grad()
    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:  # type: ignore[override]
        if found_inf is None:
            return super().step(closure)  # type: ignore[arg-type]
        loss, skips = _loss_of(closure), _skips(found_inf)
        for group, parameter in _trained(self):
            group["capturable"] = not group["fused"]  # Either keeps the count of steps on the device.
            if state := self.state[parameter]:
                state["step"] = state["step"].to(parameter.device)
        before = {tensor: tensor.clone() for tensor in self._written()}
        super().step()
        for tensor in self._written():
            tensor.copy_(torch.where(skips, before.get(tensor, 0), tensor))
        return loss

    def _written(self) -> list[Tensor]:
        return [x for _, parameter in _trained(self) for x in (parameter, *self.state[parameter].values())]


class Adam(_UndoesAdam, torch.optim.Adam):
    pass


class AdamW(_UndoesAdam, torch.optim.AdamW):
    pass


OPTIMIZERS = SGD, Adam, AdamW
