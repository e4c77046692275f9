"""Compute an operator's values with PyTorch's CPU kernel, on the device tensors' own memory."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import plain
from localneuron.frontends.torch.native import backend, generators, refusals
from localneuron.frontends.torch.private import Op

Run = Callable[[Op, tuple, dict[str, Any]], Any]  # One way to get the results of a call.


def run(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    backend.call("send_next_call_to_host", True)
    try:
        return plain(op(*args, **kwargs))
    finally:
        backend.call("send_next_call_to_host", False)


@cache
def _generator_position(op: Op) -> int | None:
    names = [argument.name for argument in private.schema(op).arguments]
    return names.index("generator") if "generator" in names else None


def _seeded(device: int, generator: torch.Generator | None = None) -> torch.Generator:
    return torch.Generator().manual_seed(generators.draw_seed(device, generator))


def _dropout(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`native_dropout`, whose CPU kernel can draw only from the CPU's generator."""
    x, rate, is_training = args
    if is_training is False:
        return run(op, args, kwargs)
    values, device = backend.host_view(x), x.device.index
    kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - rate, generator=_seeded(device))
    result = values.mul(kept).mul_(0 if rate == 1 else 1 / (1 - rate))
    return backend.adopt(result, device), backend.adopt(kept, device)


def with_generator(op: Op, device: int, is_fallback: bool) -> Run:
    """Return `run`, or for a random operator what draws from the right generator.

    That is the device's, except that a fallback draws from the CPU's unless it is given another.
    """
    if op is torch.ops.aten.native_dropout.default:
        return _dropout
    if (position := _generator_position(op)) is None:
        return run

    def draw(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        given = args[position] if position < len(args) else kwargs.get("generator")
        if given is not None and not is_fallback:
            refusals.check_generator(given)
        if given.device.type == "cpu" if given is not None else is_fallback:
            return run(op, args, kwargs)
        if position < len(args):
            return run(op, (*args[:position], _seeded(device, given), *args[position + 1 :]), kwargs)
        return run(op, args, kwargs | {"generator": _seeded(device, given)})

    return draw
