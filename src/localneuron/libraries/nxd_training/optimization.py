"""The optimizers and learning-rate schedules that `model.optim` can name."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import optim

from localneuron.errors import InputError
from localneuron.libraries.nxd.optimizers import AdamW_FP32OptimParams
from localneuron.libraries.nxd_training.config import checked, invalid, unknown
from localneuron.libraries.nxd_training.schema import Key


class Novograd(optim.Optimizer):
    """NovoGrad (Ginsburg et al., 2019), with NeMo's defaults. Each tensor has one second moment."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.95, 0.98),
        eps: float = 1e-8,
        weight_decay: float = 0,
        grad_averaging: bool = False,
    ) -> None:
        if lr < 0 or eps < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Invalid lr {lr}, eps {eps} or betas {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"grad_averaging": grad_averaging})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            first, second = group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                state, square = self.state[weight], weight.grad.square().sum()
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(square))
                mean = state["exp_avg_sq"]
                mean.copy_(torch.where(mean == 0, square, second * mean + (1 - second) * square))
                change = weight.grad / (mean.sqrt() + group["eps"]) + group["weight_decay"] * weight
                state["exp_avg"].mul_(first).add_(change * (1 - first if group["grad_averaging"] else 1))
                weight.sub_(state["exp_avg"] * group["lr"])


_OPTIMIZERS: dict[str, Any] = {
    "novograd": Novograd,
    **{
        name.lower(): getattr(optim, name)
        for name in "SGD Adam AdamW Adadelta Adamax Adagrad RMSprop Rprop Adafactor".split()
    },
    "adamw_fp32OptState": AdamW_FP32OptimParams,
}


def _with_warmup(decay: Callable[[float], float]) -> Callable[..., Any]:
    """Make a NeMo schedule: linear warm-up, a hold, `decay` from 1 to 0, and then `min_lr`."""

    def make(
        optimizer: optim.Optimizer,
        max_steps: int,
        warmup_steps: int = 0,
        warmup_ratio: float = 0,
        hold_steps: int = 0,
        constant_steps: int = 0,
        min_lr: float = 0,
    ) -> Any:
        warmup = warmup_steps or int(warmup_ratio * max_steps)
        floor = min_lr / (optimizer.defaults["lr"] or 1)
        start, end = warmup + hold_steps, max_steps - constant_steps

        def factor(step: int) -> float:
            if step < warmup:
                return step / warmup
            return (
                floor
                if step > end
                else floor + (1 - floor) * decay(max(step - start, 0) / max(end - start, 1))
            )

        return optim.lr_scheduler.LambdaLR(optimizer, factor)

    return make


def _noam(optimizer: optim.Optimizer, d_model: int, warmup_steps: int = 1) -> Any:
    def factor(step: int) -> float:
        return d_model**-0.5 * min(max(step, 1) ** -0.5, max(step, 1) * max(warmup_steps, 1) ** -1.5)

    return optim.lr_scheduler.LambdaLR(optimizer, factor)


_SCHEDULERS: dict[str, Any] = {
    **dict.fromkeys(("LinearAnnealingWithWarmUp", "WarmupAnnealing"), _with_warmup(lambda done: 1 - done)),
    **dict.fromkeys(("WarmupPolicy", "WarmupHoldPolicy"), _with_warmup(lambda done: 1)),
    "CosineAnnealing": _with_warmup(lambda done: (1 + math.cos(math.pi * done)) / 2),
    "SquareAnnealing": _with_warmup(lambda done: (1 - done) ** 2),
    "NoamAnnealing": _noam,
    "StepLR": optim.lr_scheduler.StepLR,
    "ExponentialLR": optim.lr_scheduler.ExponentialLR,
}


def register_optimizer(name: str, optimizer: Any, optimizer_params: Any = None) -> None:
    _OPTIMIZERS[name] = optimizer


def register_scheduler(name: str, scheduler: Any, scheduler_params: Any = None) -> None:
    _SCHEDULERS[name] = scheduler


def _class_and_keywords(
    table: Mapping[str, Any], known: Mapping[str, Any], path: str, others: tuple[str, ...]
) -> tuple[Any, dict]:
    """Return the class that `table` names, and its keywords. It need not accept those in `others`."""
    if (name := str(table.get("name"))) not in known:
        raise unknown(f"{path}.name", name, known)
    parameters = dict(list(inspect.signature(known[name]).parameters.items())[1:])
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    keywords = {}
    for key, value in table.items():
        if key in parameters or (takes_any and key not in ("name", *others)):
            kind = type(parameters[key].default) if key in parameters else None
            value = checked(
                value, Key(kind if kind is bool else float if kind in (int, float) else None), f"{path}.{key}"
            )
            keywords.update(
                {} if value is None else {key: tuple(value) if isinstance(value, list) else value}
            )
        elif key not in ("name", *others):
            raise unknown(f"{path}.{key}", key, parameters)
    return known[name], keywords


def optimizer_of(table: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the optimizer's class and keywords. `capturable` only avoids recompiles, and is dropped."""
    kind, keywords = _class_and_keywords(table, _OPTIMIZERS, "model.optim", ("sched", "capturable"))
    return kind, {key: value for key, value in keywords.items() if key != "capturable"}


def scheduler_of(table: Mapping[str, Any], optimizer: optim.Optimizer, steps: int) -> Any:
    if not (given := checked(table.get("sched"), Key(dict), "model.optim.sched")):
        return optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    limit = checked(given.get("max_steps"), Key(int, -1), "model.optim.sched.max_steps")
    given = given | {"max_steps": limit if limit > 0 else steps}
    kind, keywords = _class_and_keywords(given, _SCHEDULERS, "model.optim.sched", ("max_steps",))
    return kind(optimizer, **keywords)


def validate(table: Mapping[str, Any], steps: int) -> None:
    """Build the optimizer and the schedule once, so that a bad value is reported before workers start."""
    try:
        kind, keywords = optimizer_of(table)
        scheduler_of(table, kind([torch.zeros(1, requires_grad=True)], **keywords), steps)
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise invalid("model.optim", str(error)) from None
