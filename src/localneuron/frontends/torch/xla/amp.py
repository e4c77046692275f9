"""`torch_xla.amp`: autocast, gradient scaling, and optimizers that skip a step on the device."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.xla import devices, steps

_ONLY_BF16 = differences.WrongResult(
    "`torch_xla.amp.autocast` turns itself off for any `dtype` but bf16.",
    "real library",
    fix="Use dtype=torch.bfloat16.",
)


class autocast(torch.autocast):
    def __init__(
        self,
        device: devices.Device,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        devices.xla_device_hw(device)
        if enabled and dtype not in (None, torch.bfloat16):
            text = "In XLA:TPU autocast, but the target dtype is not supported. Disabling autocast."
            _ONLY_BF16.report(text, cause=f"it takes only bf16, so nothing is cast to {dtype}")
            enabled = False
        super().__init__("xla", torch.bfloat16, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """A loss scaler. It needs no graph break with `use_zero_grad`, or if `step` takes `found_inf`."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        use_zero_grad: bool = False,
    ) -> None:
        super().__init__("xla", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self.use_zero_grad = use_zero_grad

    def _maybe_opt_step(
        self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        found_inf: Any = sum(optimizer_state["found_inf_per_device"].values())
        if "found_inf" in inspect.signature(optimizer.step).parameters:
            return optimizer.step(*args, **kwargs | {"found_inf": found_inf})
        if not self.use_zero_grad:
            steps.mark_step()  # Otherwise reading found_inf would compute the gradients a second time.
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.masked_fill_(found_inf != 0, 0)
        return optimizer.step(*args, **kwargs)


Closure = Callable[[], Any] | None


def _call_closure(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure and closure()


def _should_skip(found_inf: Tensor) -> Tensor:
    if found_inf.dim():
        raise ValueError("The found_inf tensor has to be scalar type")
    return found_inf != 0


def _parameters_with_grad(optimizer: torch.optim.Optimizer) -> Iterator[tuple[dict[str, Any], Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, parameter) for parameter in group["params"] if parameter.grad is not None)


class SGD(torch.optim.SGD):
    """SGD that skips its update on the device if `found_inf` is nonzero."""

    @torch.no_grad()
    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:
        if found_inf is None:
            return super().step(closure)
        loss, skips = _call_closure(closure), _should_skip(found_inf)
        for group, parameter in _parameters_with_grad(self):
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
        """Update the momentum buffer. Only the device knows which step is the first that is not skipped."""
        state = self.state[parameter]
        is_new = state.get("momentum_buffer") is None
        if is_new:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        taken = state.get("step", torch.tensor(float(not is_new))).to(parameter.device)
        state["step"], old = taken + ~skips, state["momentum_buffer"]
        new = torch.where(taken == 0, change, group["momentum"] * old + (1 - group["dampening"]) * change)
        return old.copy_(torch.where(skips, old, new))


class _Adam(torch.optim.Optimizer):
    """Adam with its step count on the device, because only the device knows which steps were skipped."""

    @torch.no_grad()
    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:
        if found_inf is None:
            return super().step(closure)
        loss, skips = _call_closure(closure), _should_skip(found_inf)
        for group, parameter in _parameters_with_grad(self):
            state = self.state[parameter]
            state["step"] = state.get("step", torch.tensor(0.0)).to(parameter.device) + ~skips
            for name in ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]:
                if name not in state:
                    state[name] = torch.zeros_like(parameter)
            for old, new in _adam_updates(group, parameter, state):
                old.copy_(torch.where(skips, old, new))
        return loss


def _adam_updates(
    group: dict[str, Any], parameter: Tensor, state: dict[str, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Return each tensor that a step changes, paired with its new value."""
    assert parameter.grad is not None
    (beta1, beta2), rate, decay = group["betas"], group["lr"], group["weight_decay"]
    grad, weight = -parameter.grad if group["maximize"] else parameter.grad, parameter
    if decay and group["decoupled_weight_decay"]:
        weight = parameter * (1 - rate * decay)
    elif decay:
        grad = grad + decay * parameter
    mean = beta1 * state["exp_avg"] + (1 - beta1) * grad
    square = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
    updates = [(state["exp_avg"], mean), (state["exp_avg_sq"], square)]
    if group["amsgrad"]:
        updates.append((state["max_exp_avg_sq"], square := torch.maximum(state["max_exp_avg_sq"], square)))
    scale = (square / (1 - beta2 ** state["step"])).sqrt() + group["eps"]
    return [*updates, (parameter, weight - rate / (1 - beta1 ** state["step"]) * mean / scale)]


class Adam(_Adam, torch.optim.Adam):
    pass


class AdamW(_Adam, torch.optim.AdamW):
    pass
