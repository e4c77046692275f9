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
    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:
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


class _Fused(torch.optim.Optimizer):
    """PyTorch's fused Adam heeds `found_inf` already, and counts its steps on the device."""

    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:
        if found_inf is None:
            return super().step(closure)
        for group in self.param_groups:
            group.update(fused=True, foreach=False)
        for parameter, state in self.state.items():
            if state:
                state["step"] = state["step"].to(parameter.device)
        self.found_inf = _skips(found_inf).float()
        try:
            return super().step(closure)
        finally:
            del self.found_inf


class Adam(_Fused, torch.optim.Adam):
    pass


class AdamW(_Fused, torch.optim.AdamW):
    pass
