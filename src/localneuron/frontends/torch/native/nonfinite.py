"""Under `check`, follow each NaN and infinity from the operator that made it, to the host or to a weight."""

import math
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from localneuron.device.eager import Measured
from localneuron.errors import BACKWARD, Source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.native import backend, rounding
from localneuron.frontends.torch.private import Op
from localneuron.simulations import current_events

Origin = dict[str, Any]

_FLOATS = torch.float64, torch.float32, *rounding.NARROW
_FILLS = frozenset({"fill", "masked_fill", "where", "constant_pad_nd"})  # Their infinities are meant.
FLOAT32_FIX = {"change": "float32", "flags": "", "error": 0.0}


def _worst(x: Any, counts_low: bool = False) -> float:
    """Return NaN or infinity if the tensor holds one, and else 0. Minus infinity is usually a mask."""
    if not isinstance(x, Tensor) or x.dtype not in _FLOATS or not x.numel():
        return 0.0
    least, most = map(float, (x if x.is_cpu else backend.host_view(x)).aminmax())
    return (
        math.nan
        if most != most
        else math.inf
        if most == math.inf or (counts_low and least == -math.inf)
        else 0.0
    )


class NonFinite:
    def __init__(self) -> None:
        self._origins = weakref.WeakKeyDictionary[Any, Origin]()  # By storage.
        self._reported: set[tuple] = set()
        self.step = 1

    def after(
        self,
        op: Op,
        args: tuple,
        kwargs: dict[str, Any],
        outputs: list[Any],
        source: Source | None,
        is_matmul: bool,
    ) -> None:
        """Look at what an operator has made."""
        for x in filter(backend.is_on_device, outputs):
            if not _worst(x, is_matmul and x.dtype == torch.float16):
                if self._origins and x.nbytes >= x.untyped_storage().nbytes():
                    self._origins.pop(x.untyped_storage(), None)
            elif origin := self._origin(op, args, kwargs, x, source):
                self._origins[x.untyped_storage()] = origin

    def _origin(
        self, op: Op, args: tuple, kwargs: dict[str, Any], made: Tensor, source: Source | None
    ) -> Origin | None:
        is_copy = op is torch.ops.aten.copy_.default
        operands = [x for x in leaves((args[is_copy:], kwargs)) if isinstance(x, Tensor)]
        if inherited := next(filter(None, (self._origins.get(x.untyped_storage()) for x in operands)), None):
            return inherited
        written = [] if is_copy else private.written(op, args, kwargs)
        unread = [x for x in operands if all(x is not each for each in written)]
        origin: Origin = {"cause": "program", "source": source, "peak": None, "fix": None}
        if any(map(_worst, unread)):
            return origin | {"cause": "input"}
        if private.base_name(op) in _FILLS:
            return None
        if made.dtype == torch.float16 and written:  # Its old values are gone, so it cannot be run again.
            return origin | {"cause": "rounding"} if _worst(made) == math.inf else origin
        if made.dtype == torch.float16:
            with suppress(RuntimeError):
                exact = [
                    x for x in rounding.in_float32(op, args, kwargs, rounding.widened) if torch.is_tensor(x)
                ]
                if not any(_worst(x, True) for x in exact):
                    peak = max(float(x.abs().max()) for x in exact if x.numel())
                    return origin | {"cause": "rounding", "peak": peak, "fix": FLOAT32_FIX}
        return origin

    def reached(self, tensors: Iterable[Tensor], are_weights: bool) -> None:
        """Report the origin of any such value in what the host reads, or in weights after a step."""
        for x in tensors if self._origins else ():
            origin = self._origins.get(x.untyped_storage())
            if (
                origin
                and (worst := _worst(x))
                and (key := (origin["source"], are_weights)) not in self._reported
            ):
                self._reported.add(key)
                entry = origin | {
                    "kind": "nonfinite",
                    "execution": self.step,
                    "is_backward": bool(origin["source"] and origin["source"].module == BACKWARD),
                    "has_nan": worst != worst,
                    "tensor": "a weight" if are_weights else "a result",
                    "given_in": "an input",
                    "corrupts_weights": are_weights,
                }
                current_events().record(Measured(entry))
