"""int64 and float64 in eager mode. Tensors keep all 8 bytes, and most operators compute in 32 bits."""

import logging
import sys
import traceback
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import warn
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves
from localneuron.frontends.torch.native import backend
from localneuron.frontends.torch.native.host import Run
from localneuron.frontends.torch.private import Op
from localneuron.settings import native_torch as settings

_LOW_BITS = differences.WrongResult(
    "On the `neuron` device, an int64 operator that is not on AWS's list, such as `sum` or `gather`, keeps "
    "only the low 32 bits.",
    "real library",
    fix=f"Set {settings.INT64_MODE.name}=native_strict, or do this step on the CPU.",
)
_OVERFLOW = differences.Refusal(
    "An operand beyond int32 under `TORCH_NEURONX_PACKED_INT64_CHECK_OVERFLOW=1`.",
    "manual",
    fix=_LOW_BITS.fix,
)
differences.Matched(
    "On the `neuron` device, a float64 operator's operands and results are rounded to float32.", "manual"
)

_EXACT = frozenset(
    """
    add sub rsub mul div floor_divide remainder neg abs sign maximum minimum eq ne gt ge lt le bitwise_and
    bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift __lshift__ __rshift__
    __ilshift__
    __irshift__ prod amax amin where fill zero eye cat stack clone copy
    _to_copy
    """.split()
)
_NO_INT64 = frozenset({"mm", "bmm", "addmm", "random"})
_GROWS = frozenset({"sum", "cumsum", "arange"})  # Their int64 results can leave 32 bits with no such operand.
_MOVES = frozenset({"copy", "clone", "_to_copy"})
_NARROW = {torch.int64: torch.int32, torch.float64: torch.float32, torch.complex128: torch.complex64}
_INT32 = torch.iinfo(torch.int32)

log = logging.getLogger("torch_neuronx.int64_policy")


def _operands(op: Op, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    """List the device tensors of a call, without its `out=` arguments."""
    outs = {argument.name for argument in private.schema(op).arguments if argument.is_out}
    given = args, [value for name, value in kwargs.items() if name not in outs]
    return [x for x in leaves(given) if backend.is_on_device(x)]


def int64_route(op: Op, args: tuple, kwargs: dict[str, Any]) -> Literal["exact", "narrow", "cpu"]:
    """Say how the device computes this call's int64 operands, if it has any."""
    if all(x.dtype != torch.int64 for x in _operands(op, args, kwargs)):
        return "exact"
    mode, name = settings.INT64_MODE.get(), private.base_name(op)
    if mode in ("packed", "cpu_bounce"):
        return "narrow"
    if mode == "cpu_fallback" or name in _NO_INT64:
        return "cpu"
    return "exact" if name in _EXACT else "narrow" if mode == "native" else "cpu"


@cache
def _log_downcast(name: str) -> None:
    log.warning("%s does not support int64 on Neuron, and uses the low 32 bits of each value.", name)


def _is_in_loss_scaler() -> bool:
    """`GradScaler` inverts its float32 scale in float64, which loses nothing here."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.endswith("grad_scaler.py") for frame, _ in frames)


def narrowed(run: Run, op: Op, args: tuple, kwargs: dict[str, Any], results: list[Any]) -> Run:
    """Return `run`, or if the call computes in 32 bits, what narrows its operands and results around it.

    `results` are the dtypes of the results.
    """
    dtypes = {x.dtype for x in _operands(op, args, kwargs)}.union(results)
    wide = set() if private.base_name(op) in _MOVES else dtypes & {torch.float64, torch.complex128}
    if wide and not _is_in_loss_scaler():
        warn(
            "Neuron computes float64 operators in float32",
            cause="the tensors keep their dtype and their 8 bytes, but only float32's precision and range",
            fix="Use float32, or do this step on the CPU.",
        )
    if int64_route(op, args, kwargs) == "narrow":
        wide.add(torch.int64)
        if settings.INT64_MODE.get() == "native":
            _log_downcast(private.schema(op).name)
    elif private.base_name(op) in _GROWS and settings.INT64_MODE.get() not in (
        "native_strict",
        "cpu_fallback",
    ):
        wide |= dtypes & {torch.int64}
    return _Narrowing(run, wide) if wide else run


class _Narrowing:
    def __init__(self, run: Run, dtypes: set[torch.dtype]) -> None:
        self._run, self._dtypes = run, dtypes
        self._raises = settings.INT64_MODE.get() == "packed" and settings.CHECK_INT64_OVERFLOW.get()

    def __call__(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        written = private.written(op, args, kwargs)

        def operand(x: Any) -> Any:
            is_written = any(x is each for each in written)
            # What is overwritten unread may be uninitialized, so it is only narrowed afterwards.
            is_read = not is_written or (torch.Tag.pointwise in op.tags and x is args[0])
            if not is_read or (values := self._narrow(op, x, is_operand=True)) is None:
                return x
            if not is_written:
                return backend.adopt(values, x.device.index)
            backend.host_view(x).copy_(values)
            return x

        results = self._run(op, *map_leaves(operand, (args, kwargs)))
        for x in written or leaves(results):
            if (values := self._narrow(op, x, is_operand=False)) is not None:
                backend.host_view(x).copy_(values)
        return results

    def _narrow(self, op: Op, x: Any, is_operand: bool) -> Tensor | None:
        """Return the tensor's values as the device has them, unless that changes nothing."""
        if not isinstance(x, Tensor) or x.dtype not in self._dtypes or x.is_cpu or not x.numel():
            return None
        values = backend.host_view(x)
        if x.dtype == torch.int64:
            least, most = map(int, values.aminmax())
            if _INT32.min <= least and most <= _INT32.max:
                return None
            name, worst = private.schema(op).name, most if most > _INT32.max else least
            cause = (
                f"{'an operand' if is_operand else 'a result'} of {name} is {worst:,}, which is beyond int32"
            )
            if self._raises and is_operand:
                _OVERFLOW.refuse(f"int64 value out of int32 range in {name}", cause=cause)
            _LOW_BITS.report(f"{name} keeps only the low 32 bits of an int64 on the device", cause=cause)
        return values.to(_NARROW[x.dtype]).to(x.dtype)
