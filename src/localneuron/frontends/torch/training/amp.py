"""`torch_xla.amp`: autocast by device, and a loss scaler that need not read its verdict on the host."""

from typing import Any

import torch

from localneuron.frontends.torch.training import devices, steps, syncfree


class autocast(torch.autocast):
    def __init__(
        self,
        device: devices.Device,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        devices.check(device)
        super().__init__("xla", dtype or torch.bfloat16, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """With a `syncfree` optimizer, or with `use_zero_grad`, a step stays one graph."""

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
        if isinstance(optimizer, syncfree.OPTIMIZERS):
            return optimizer.step(*args, **kwargs | {"found_inf": found_inf})
        if not self.use_zero_grad:
            steps.mark_step()  # Else reading the verdict would compute the gradients, and the step again.
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.masked_fill_(found_inf != 0, 0)
        return optimizer.step(*args, **kwargs)
