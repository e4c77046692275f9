"""`torch_xla.amp`: autocast by device, and a loss scaler that need not read its verdict on the host."""

import inspect
from typing import Any

import torch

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
    """With an optimizer whose `step` takes `found_inf`, or with `use_zero_grad`, a step stays one graph."""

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
            steps.mark_step()  # Else reading the verdict would compute the gradients, and the step again.
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.masked_fill_(found_inf != 0, 0)
        return optimizer.step(*args, **kwargs)
