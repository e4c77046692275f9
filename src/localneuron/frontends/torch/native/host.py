"""Compute an operator's values with PyTorch's CPU kernel, on the device tensors' own memory."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.native import backend, generators, refusals, runtime
from localneuron.frontends.torch.private import Op

Run = Callable[[Op, tuple, dict[str, Any]], Any]  # One way to get the results of a call.


def device_of(given: list[Any]) -> torch.device:
    """Return the device of a call, from its arguments."""
    for x in given:
        if backend.is_on_device(x):
            return x.device
    named = (x.index for x in given if isinstance(x, torch.device) and x.type == backend.NAME)
    return torch.device(backend.NAME, runtime.process.index(next(named, None)))


def run(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    given = list(leaves((args, kwargs)))
    device, views = (
        device_of(given).index,
        {id(x): backend.host_view(x) for x in given if backend.is_on_device(x)},
    )

    def on_host(x: Any) -> Any:
        return torch.device("cpu") if isinstance(x, torch.device) else views.get(id(x), x)

    results, written = plain(op(*map_leaves(on_host, args), **map_leaves(on_host, kwargs))), {}
    for x in private.written(op, args, kwargs):
        written[id(view := views.get(id(x), x))] = x
        if view is not x:
            _follow_resize(x, view)

    def on_device(x: Any) -> Any:
        if not isinstance(x, Tensor) or id(x) in written:
            return written.get(id(x), x)
        return backend.adopt(x, device)

    return map_leaves(on_device, results)


def _follow_resize(tensor: Tensor, view: Tensor) -> None:
    """Give an `out=` argument the memory and the shape that the CPU kernel has given its view."""
    storage, host = tensor.untyped_storage(), view.untyped_storage()
    if storage.nbytes() != host.nbytes():
        backend.rebind(storage, backend.Memory(tensor.device.index, host.nbytes(), host))
    if (tensor.shape, tensor.stride()) != (view.shape, view.stride()):
        backend.lay_out(tensor, storage, view)


@cache
def _generator_position(op: Op) -> int | None:
    names = [argument.name for argument in private.schema(op).arguments]
    return names.index("generator") if "generator" in names else None


def _seeded(device: int, generator: Any = None) -> torch.Generator:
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


def is_random(op: Op) -> bool:
    return op is torch.ops.aten.native_dropout.default or _generator_position(op) is not None


def _integer_histogram(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """`histc` of integers, which accelerators have and the CPU lacks."""
    x = args[0]
    return backend.adopt(op(backend.host_view(x).double(), *args[1:]).to(x.dtype), x.device.index)


def runner(op: Op, args: tuple, device: int, is_fallback: bool) -> Run:
    """Return `run`, or for a random operator what draws from the right generator.

    That is the device's, except that a fallback draws from the CPU's unless it is given another.
    """
    if op is torch.ops.aten.native_dropout.default:
        return _dropout
    if op is torch.ops.aten.histc.default and not args[0].is_floating_point():
        return _integer_histogram
    if (position := _generator_position(op)) is None:
        return run

    def draw(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        given = generators.resolved(args[position] if position < len(args) else kwargs.get("generator"))
        if given is not None and not is_fallback:
            refusals.check_generator(given)
        if given.device.type == "cpu" if given is not None else is_fallback:
            return run(op, args, kwargs)
        if position < len(args):
            return run(op, (*args[:position], _seeded(device, given), *args[position + 1 :]), kwargs)
        return run(op, args, kwargs | {"generator": _seeded(device, given)})

    return draw
