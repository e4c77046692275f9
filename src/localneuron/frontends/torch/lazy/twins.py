"""Run an in-place or `out=` operator as the functional one of the same name, and a write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves, plain
from localneuron.frontends.torch.private import Op

_TRUNCATE = frozenset({"div_", "mul_"})  # torch-xla converts their results to any dtype.
_ACCUMULATE_IN_TARGET = frozenset({"cumprod", "cumsum", "nansum", "prod", "sum"})


def _signature(arguments: list[Any]) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in arguments]


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _functional_twin(op: Op) -> Op | None:
    declared = private.schema(op)
    name = declared.name.partition("::")[2]
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = _signature([argument for argument in declared.arguments if not argument.is_out])
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        if not private.schema(twin).is_mutable and _signature(private.schema(twin).arguments) == wanted:
            return twin
    return None


def _store(target: Tensor, value: Tensor, may_resize: bool) -> None:
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(
            f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if target.shape != value.shape:
        if not may_resize:
            shapes = list(target.shape), list(value.shape)
            raise RuntimeError("output with shape {} doesn't match the broadcast shape {}".format(*shapes))
        target.data = torch.empty_like(value, dtype=target.dtype)
    target.copy_(value)


def through_functional_twin(op: Op, call: Callable[..., Any]) -> Callable[..., Any] | None:
    """`call(twin, args, kwargs)` runs the functional operator."""
    declared = private.schema(op).arguments
    outs = [argument.name for argument in declared if argument.is_out]
    in_place = bool(declared) and [argument.name for argument in declared if _is_written(argument)] == [
        declared[0].name
    ]
    twin = _functional_twin(op) if outs or in_place else None
    if twin is None:
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        targets = tuple(kwargs.pop(name) for name in outs) or args[:1]
        if op.overloadpacket.__name__.rstrip("_") in _ACCUMULATE_IN_TARGET and kwargs.get("dtype") is None:
            kwargs["dtype"] = targets[0].dtype
        for target, value in zip(leaves(targets), leaves(plain(call(twin, args, kwargs))), strict=True):
            value = value.to(target.dtype) if op.overloadpacket.__name__ in _TRUNCATE else value
            _store(target, value, may_resize=bool(outs))
        return targets if len(targets) > 1 else targets[0]

    return run
