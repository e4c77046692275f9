"""Under `check`, compute a model's call or an optimizer's step again in float32, to measure rounding."""

import weakref
from typing import Any

import torch
from torch import Tensor

from localneuron.errors import Source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.native import backend, host, rounding
from localneuron.frontends.torch.native.nonfinite import FLOAT32_FIX
from localneuron.frontends.torch.private import Op
from localneuron.observe.numerics.drift import Reading, error_of

_MOST_SAMPLED, _FEWEST_ELEMENTS, _MOST_LAYERS = 4099, 16, 400


def _is_float(x: Any) -> bool:
    return backend.is_on_device(x) and x.dtype in (torch.float32, *rounding.NARROW)


class Shadows:
    """What each storage would hold if nothing had been rounded to fewer bits than float32's."""

    def __init__(self, shadows_all: bool) -> None:
        self._values = weakref.WeakKeyDictionary[Any, Tensor]()
        self._shadows_all = shadows_all  # The compiler casts float32 operators too.
        self.has_float16 = False

    def clear(self) -> None:
        self._values.clear()

    def of(self, x: Tensor, is_kept: bool = False) -> Tensor:
        """Return a tensor's exact values on the CPU. With `is_kept`, writes to them last."""
        storage, values = x.untyped_storage(), backend.host_view(x)
        whole = self._values.get(storage)
        count = storage.nbytes() // x.itemsize
        if not _is_float(x):
            return values.clone() if is_kept else values
        if whole is None or whole.numel() != count:
            if not is_kept:
                return values.float()
            whole = self._values[storage] = values.as_strided((count,), (1,), 0).to(torch.float32, copy=True)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def before(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> list[Any] | None:
        """Run an operator on the shadows, unless its own results will be as exact."""
        floats = [x for x in leaves((args, kwargs)) if _is_float(x)]
        dtypes = {kwargs.get("dtype"), *(x.dtype for x in floats)}
        is_exact = dtypes.isdisjoint(rounding.NARROW) and not self._shadows_all
        if not floats or (is_exact and not any(x.untyped_storage() in self._values for x in floats)):
            return None
        self.has_float16 |= torch.float16 in dtypes
        if op is torch.ops.aten.native_dropout.default:
            return [self.of(args[0]) / max(1 - args[1], 1e-30) if args[2] is not False else self.of(args[0])]
        written = private.written(op, args, kwargs)
        if not host.is_random(op) and all(x.numel() and not x.is_cpu for x in written):
            kept = set(map(id, written))
            try:
                return rounding.in_float32(op, args, kwargs, lambda x: self.of(x, id(x) in kept))
            except (RuntimeError, IndexError):  # The operator itself will tell of bad arguments.
                pass
        for x in written:
            self._values.pop(x.untyped_storage(), None)
        return None

    def after(self, op: Op, outputs: list[Any], exact: list[Any]) -> None:
        if op is torch.ops.aten.native_dropout.default:
            exact = [exact[0] * backend.host_view(outputs[1])]
        for x, wanted in zip(outputs, exact, strict=False):
            if (
                _is_float(x)
                and not private.schema(op).is_mutable
                and torch.is_tensor(wanted)
                and x.shape == wanted.shape
            ):
                self.of(x, is_kept=True).copy_(wanted)


def _reading(values: Tensor) -> Reading:
    flat = values.reshape(-1)
    return Reading(flat[:: flat.numel() // _MOST_SAMPLED | 1].float().numpy(), 0.0)


class Drift:
    """The error against float32 after each line of one call. `entry` is the journal's, and stays current."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.entry: dict[str, Any] = {"kind": "drift", "execution": 1, "error": 0.0, "layers": []}
        self.entry |= {"culprit": None, "fix": None, "changes_integers": False}

    def add(self, x: Any, shadows: Shadows, source: Source | None) -> None:
        if not _is_float(x) or x.numel() < _FEWEST_ELEMENTS:
            return
        error = error_of(_reading(backend.host_view(x)), _reading(shadows.of(x)))
        if error == float("inf"):  # `nonfinite` reports it, if it does harm.
            return
        layers = self.entry["layers"]
        if layers and (layers[-1]["source"] == source or len(layers) >= _MOST_LAYERS):
            layers.pop()
        layers.append({"source": source, "error": error})
        is_over = error > self._limit
        culprit = (
            next((i for i, layer in enumerate(layers) if layer["error"] > self._limit), None)
            if is_over
            else None
        )
        self.entry |= {"error": error, "culprit": culprit, "fix": FLOAT32_FIX if is_over else None}


def underflow(gradients: list[Tensor], shadows: Shadows) -> dict[str, Any]:
    """Measure the share of the gradients that is zero only through rounding. Each counts by its size."""
    elements, lost, peak = 0, 0.0, 0.0
    for gradient in gradients:
        exact = shadows.of(gradient).abs()
        if 0 < (total := float(exact.sum())) < float("inf"):
            elements, peak = elements + exact.numel(), max(peak, float(exact.max()))
            lost += exact.numel() * float(exact[backend.host_view(gradient) == 0].sum()) / total
    return {
        "kind": "underflow",
        "share": lost / max(elements, 1),
        "elements": elements,
        "peak": peak,
        "fix": None,
    }


def lost_updates(weights: list[tuple[str, Tensor, Tensor]], shadows: Shadows) -> dict[str, Any]:
    """Measure how much of a step rounding has lost. Each weight comes with its name and its old values."""
    wanted = moved = moved_in_fp32 = 0.0
    losses = []
    for name, weight, old in weights:
        update, stays = (
            (shadows.of(weight) - old.float()).abs().nan_to_num(0, 0, 0),
            backend.host_view(weight) == old,
        )
        wanted += float(update.sum())
        moved, moved_in_fp32 = moved + float((~stays).sum()), moved_in_fp32 + float(update.count_nonzero())
        losses.append((float(update[stays].sum()), name))
    return {
        "kind": "update",
        "wanted": wanted,
        "lost": sum(lost for lost, _ in losses),
        "elements": sum(old.numel() for *_, old in weights),
        "moved": moved,
        "moved_in_fp32": moved_in_fp32,
        "worst": max(losses)[1],
        "dtype": "bf16" if weights[0][1].dtype == torch.bfloat16 else "f16",
        "is_at_peak": False,
        "narrowed_by": "",
    }
