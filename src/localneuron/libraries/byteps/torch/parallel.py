"""`DistributedDataParallel`: a module whose `backward` leaves averaged gradients, for a plain optimizer."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.byteps.torch.broadcast import broadcast_parameters, broadcast_tensors
from localneuron.libraries.byteps.torch.compression import Compression
from localneuron.libraries.byteps.torch.gradients import Gradients, declare_in_order, has_peers, unique_name

differences.Harmless(
    "`DistributedDataParallel` leaves the module where it is, whatever `device_ids` names.", "real library"
)


class DistributedDataParallel(torch.nn.Module):
    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[Any] | None = None,
        broadcast_buffers: bool = True,
        compression: Any = Compression.none,
    ) -> None:
        super().__init__()
        if device_ids is not None and len(device_ids) != 1:
            raise AssertionError(
                f"DistributedDataParallel takes exactly one device for each process, but got {device_ids}."
            )
        self.module, self.device_ids, self.broadcast_buffers = module, device_ids, broadcast_buffers
        self._compression = compression
        self._attach()
        declare_in_order(name for name, _ in self._watch())
        if has_peers():
            state = module.state_dict()
            broadcast_parameters({name: x for name, x in state.items() if isinstance(x, Tensor)}, root_rank=0)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not has_peers():
            return self.module(*inputs, **keywords)
        if self.broadcast_buffers:
            broadcast_tensors(((f"Buffer.{name}", x) for name, x in self.module.named_buffers()), root_rank=0)
        self._watch()
        self._will_finish = False
        output = self.module(*inputs, **keywords)
        # The outputs' gradients come first, and outside any backward pass that checkpointing nests.
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda gradient: self._finish_with_backward())
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally in this block. The next backward pass outside it averages them."""
        was_paused, self._gradients.is_paused = self._gradients.is_paused, True
        try:
            yield
        finally:
            self._gradients.is_paused = was_paused

    def synchronize(self) -> None:
        """Average the gradients, unless the last backward pass has done so, as it does outside `no_sync`."""
        if not self._is_averaged:
            self._finish()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_gradients"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()

    def _attach(self) -> None:
        this, self._gradients = weakref.proxy(self), Gradients(self._compression)
        self._gradients.on_gradient = lambda: this._finish_with_backward()
        self._will_finish = self._is_averaged = False

    def _watch(self) -> Sequence[tuple[str, Tensor]]:
        named = [
            (unique_name(parameter, name), parameter) for name, parameter in self.module.named_parameters()
        ]
        self._gradients.watch(named)
        return named

    def _finish_with_backward(self) -> None:
        self._is_averaged = False
        if not self._will_finish and not self._gradients.is_paused:
            self._will_finish = True
            # Private, but the only way to learn that a pass has ended which skipped some parameters.
            torch.autograd.Variable._execution_engine.queue_callback(self._end_of_backward)

    def _end_of_backward(self) -> None:
        self._will_finish = False
        if self._gradients.is_under_way:  # Else it was `autograd.grad`, which fills no `.grad`.
            self._finish()

    def _finish(self) -> None:
        self._gradients.synchronize()
        self._is_averaged = True


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
