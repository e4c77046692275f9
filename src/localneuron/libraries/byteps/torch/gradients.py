"""Average a model's gradients over the ranks, each starting as soon as the backward pass has made it."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.torch.compression import lossy_part
from localneuron.libraries.byteps.torch.pending import PendingTensor, check
from localneuron.libraries.byteps.worker import basics

_names: WeakIdKeyDictionary = WeakIdKeyDictionary()
_name_uses: Counter[str] = Counter()
_hooks: WeakIdKeyDictionary = WeakIdKeyDictionary()


def unique_name(parameter: Tensor, wanted: str) -> str:
    """Return a parameter's unique name. A second model's `0.weight` becomes `0.weight#2`."""
    if parameter not in _names:
        _name_uses[wanted] += 1
        _names[parameter] = wanted if _name_uses[wanted] == 1 else f"{wanted}#{_name_uses[wanted]}"
    return _names[parameter]


def declare_in_order(names: Iterable[str]) -> None:
    ordered = sorted(names)
    for prefix in ("Gradient.", "Parameter."):
        for name in ordered:
            basics.declare(prefix + name)


def has_peers() -> bool:
    place = basics.engine().place
    return place.size > 1 or place.job.servers > 0


@dataclass(eq=False)
class _Slot:
    parameter: Tensor
    name: str
    priority: int
    passes: int = 0
    sent: "Average | None" = None


@dataclass(eq=False)
class Average:
    """One parameter's gradient while it is being averaged."""

    parameter: Tensor
    gradient: Tensor | None  # This rank's own gradient.
    pending: PendingTensor
    restore: Callable[[Tensor], Tensor]
    version: int  # The gradient's version counter when it was sent.
    is_used_anywhere: Callable[[], bool] = lambda: True

    @property
    def is_outdated(self) -> bool:
        now = self.parameter.grad
        return now is not None and (now is not self.gradient or now._version != self.version)

    def wait(self) -> Tensor | None:
        """Return the average, or None if no rank had a gradient, so that the optimizer skips it."""
        average = self.restore(self.pending.wait())
        if self.gradient is None:
            return average if self.is_used_anywhere() else None
        if average is not self.gradient:
            self.gradient.detach().copy_(average)
        return self.gradient


class Gradients:
    def __init__(self, compression: Any, passes_per_step: int = 1) -> None:
        self.compression, self.passes_per_step = compression, passes_per_step
        self.is_paused = False
        self.on_gradient: Callable[[], None] = lambda: None
        self.before_sending: Callable[[Tensor], float] = lambda parameter: 0.0  # Gives the learning rate.
        self._slots: dict[Tensor, _Slot] = {}

    @property
    def is_under_way(self) -> bool:
        return any(slot.sent for slot in self._slots.values())

    def watch(self, named: Iterable[tuple[str, Tensor]]) -> None:
        """Hook the parameters. Earlier ones get priority, since the next forward pass needs them first."""
        for name, parameter in named:
            if parameter.requires_grad and parameter not in self._slots:
                self._slots[parameter] = _Slot(parameter, f"Gradient.{name}", -len(self._slots))
                older: RemovableHandle | None = _hooks.get(parameter)
                if older is not None:  # A new optimizer for the same model takes over.
                    older.remove()
                hook = partial(_on_gradient, weakref.ref(self))
                _hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)

    def send_all(self) -> tuple[list[Average], PendingTensor | None]:
        """Send what no hook has sent. Return the averages, and the transfer that says which are used."""
        slots = [slot for slot in self._slots.values() if slot.sent or slot.parameter.requires_grad]
        if not slots or not has_peers():
            return [], None
        if changed := next((slot for slot in slots if slot.sent and slot.sent.is_outdated), None):
            warnings.warn(
                f"{changed.name} was changed while it was being averaged, so the change may be lost and "
                "the ranks' weights may drift apart. To clip or unscale gradients, call "
                "optimizer.synchronize() first, and step() inside optimizer.skip_synchronize().",
                stacklevel=1,
            )
        averages = [slot.sent or self._send(slot) for slot in slots]
        for slot in slots:
            slot.passes, slot.sent = 0, None
        used = torch.tensor([average.gradient is not None for average in averages], device="cpu")
        name = basics.engine().variant(f"Used.{slots[0].name}", len(slots))
        used_flags = PendingTensor(used, used, name, Kind.SUM, priority=1)
        for index, average in enumerate(averages):
            if average.gradient is None:
                average.is_used_anywhere = partial(_is_set, used_flags, index)
        return averages, used_flags

    def synchronize(self) -> None:
        averages, used_flags = self.send_all()
        with torch.no_grad():
            for average in averages:
                average.parameter.grad = average.wait()
        if used_flags is not None:
            used_flags.wait()

    def discard(self) -> None:
        """Drop unwanted gradients, as in a GAN, so that they neither arrive later nor count as passes."""
        if self.is_under_way:
            self.synchronize()
        for slot in self._slots.values():
            slot.passes = 0

    def _count_pass(self, parameter: Tensor) -> None:
        if self.is_paused or not has_peers():
            return
        slot = self._slots[parameter]
        if slot.sent is not None:
            raise AssertionError(
                "Gradients were computed more than backward_passes_per_step times before call to step(). "
                "Increase backward_passes_per_step to accumulate gradients locally."
            )
        slot.passes += 1
        if slot.passes >= self.passes_per_step:
            slot.sent = self._send(slot)
        self.on_gradient()

    @torch.no_grad()
    def _send(self, slot: _Slot) -> Average:
        parameter, compression = slot.parameter, self.compression
        rate = self.before_sending(parameter)
        gradient = parameter.grad
        tensor, context = compression.compress(torch.zeros_like(parameter) if gradient is None else gradient)
        check(tensor, Kind.SUM)
        if tensor.is_cpu and _shares_memory(tensor):
            tensor = tensor.clone()
        pending = PendingTensor(
            tensor,
            tensor,
            slot.name,
            Kind.SUM,
            divisor=basics.size(),
            priority=slot.priority,
            compressor=lossy_part(compression),
            rate=rate,
        )
        version = 0 if gradient is None else gradient._version
        return Average(
            parameter, gradient, pending, lambda result: compression.decompress(result, context), version
        )


def _shares_memory(tensor: Tensor) -> bool:
    """Whether `.grad` is a view of a gradient that the rest of the backward pass has yet to read."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # The tensor and `storage` hold two references.


def _on_gradient(gradients: "weakref.ref[Gradients]", parameter: Tensor) -> None:
    if (alive := gradients()) is not None:
        alive._count_pass(parameter)


def _is_set(used_flags: PendingTensor, index: int) -> bool:
    return bool(used_flags.wait()[index])
