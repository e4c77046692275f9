"""The `@lowers` and `@decomposes` decorators, and the helpers that lowerings share.

A lowering takes `out`, the type of the result (a tuple of types if there are several), and then ATen's own
arguments with a `Node` for each tensor. PyTorch leaves out trailing arguments that have their default, so the
lowering must declare the defaults. PyTorch's meta kernel has already checked the arguments, and an empty
result never reaches a lowering. It returns nodes of the right shapes, and the caller converts their dtypes.

A decomposition is ordinary PyTorch code on lazy tensors. Either kind may return `NotImplemented` to pass the
call on to the next implementation; `dispatch/fragments.py` gives their order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.frontends.torch.private import Op, OpPacket
from localneuron.frontends.torch.private import aten as aten
from localneuron.graph import ops
from localneuron.graph.ir import Node, Operand
from localneuron.graph.types import is_narrow_float

Function = TypeVar("Function", bound=Callable[..., Any])

MEAN, SUM = 1, 2  # The values of a loss's `reduction` in ATen.

LOWERINGS: dict[Op, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Op, Callable[..., Any]] = {}


class UnloweredError(Exception):
    """The operator has no implementation. The user gets a `NotBuiltError`."""


def _overloads(targets: Iterable[Op | OpPacket]) -> Iterator[Op]:
    for target in targets:
        if isinstance(target, Op):
            yield target
        else:
            every = (getattr(target, name) for name in target.overloads())
            yield from (op for op in every if not private.schema(op).is_mutable)


def _registrar(table: dict[Op, Callable[..., Any]], targets: Iterable[Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for op in _overloads(targets):
            if op in table:
                raise ValueError(f"{op} is registered twice")
            table[op] = function
        return function

    return register


def lowers(*targets: Op | OpPacket) -> Callable[[Function], Function]:
    """Register a lowering. A packet, such as `aten.add`, stands for all its functional overloads."""
    return _registrar(LOWERINGS, targets)


def decomposes(*targets: Op | OpPacket) -> Callable[[Function], Function]:
    """Register a decomposition into other PyTorch operators."""
    return _registrar(DECOMPOSITIONS, targets)


def opmath(dtype: str) -> str:
    """Return the dtype that arithmetic uses. Like PyTorch, the device upcasts narrow floats to fp32."""
    return "f32" if is_narrow_float(dtype) else dtype


def upcast(x: Node) -> Node:
    return ops.convert(x, opmath(x.dtype))


def as_operand(x: Operand, dtype: str) -> Node:
    """Promote a tensor or a Python scalar to `dtype`, and upcast it for arithmetic."""
    if not isinstance(x, Node):
        return ops.full((), x, opmath(dtype))
    return upcast(ops.convert(x, opmath(dtype) if isinstance(x, Number) else dtype))


def wrap_dim(dim: int, rank: int) -> int:
    count = max(rank, 1)
    if not -count <= dim < count:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})"
        )
    return dim % count


def wrap_dims(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Return the dimensions that a reduction covers. None or an empty list means all of them."""
    chosen = [dims] if isinstance(dims, int) else dims
    wrapped = sorted(wrap_dim(d, rank) for d in chosen or ())
    return tuple(wrapped if wrapped and rank else range(rank))
