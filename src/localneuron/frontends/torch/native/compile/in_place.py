"""Update large tensors in place, such as a KV cache or an optimizer's state.

XLA overwrites only memory that it owns. So after a tensor's first update, the buffer that XLA has returned
becomes the tensor's memory, and later executions are handed that same buffer.
"""

import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.device.model import Weights
from localneuron.frontends.torch import dtypes
from localneuron.frontends.torch.native import backend
from localneuron.graph.types import NUMPY_TYPES
from localneuron.host import xla
from localneuron.host.checks import Check
from localneuron.host.segments import Exchange

differences.Harmless(
    "The `data_ptr()` of a tensor of 256 KiB or more changes when a compiled graph first overwrites it."
)

_FEWEST_BYTES = 2**18  # A smaller tensor is copied.
_CPU = torch.device("cpu")


def _is_worth_moving(view: Tensor, storage: Any) -> bool:
    is_whole = view.is_contiguous() and view.nbytes == storage.nbytes() and not view.is_conj()
    return is_whole and view.nbytes >= _FEWEST_BYTES and hasattr(storage, "memory")


def _own_buffer(view: Tensor, storage: Any) -> xla.Buffer | None:
    buffer = getattr(storage.memory.host, "buffer", None)
    dtype = NUMPY_TYPES[dtypes.element_type(view.dtype)]
    return buffer if buffer is not None and (buffer.shape, buffer.dtype) == (view.shape, dtype) else None


def _move(storage: Any, buffer: xla.Buffer) -> None:
    memory, address = storage.memory, xla.address(buffer)
    if address != storage.data_ptr():
        memory.host = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
        backend.rebind(storage, memory)
    memory.host.buffer = buffer


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. A program that catches it may want to save its weights."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[tuple] = []
    signal.signal(signal.SIGINT, lambda *signalled: received.append(signalled))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


class Update:
    """One execution's computation, which also writes the new values to the tensors that they replace."""

    def __init__(
        self,
        weights: Weights,
        aliases: Mapping[int, int],
        tensors: Sequence[Tensor],
        views: Sequence[Tensor],
        must_copy: bool,
    ) -> None:
        """`must_copy` keeps the tensors' memory from an execution that may fail half way, as a kernel can."""
        self.separated, self.stochastic = weights.separated, weights.stochastic
        self._weights, self._aliases, self._views = weights, aliases, views
        storages = {} if must_copy else {at: tensors[at].untyped_storage() for at in aliases.values()}
        self._moved: dict[int, Any] = {at: x for at, x in storages.items() if _is_worth_moving(views[at], x)}

    def run(
        self, arguments: list[xla.Buffer], exchange: Exchange | None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        own = {at: _own_buffer(self._views[at], storage) for at, storage in self._moved.items()}
        arguments = [x if own.get(at) is None else own[at] for at, x in enumerate(arguments)]
        with _uninterrupted() if self._moved else nullcontext():
            try:
                outputs, fired = self._weights.run(arguments, exchange)
            except BaseException:
                # The host has run out of memory, and these are lost. Reading them must raise, and not crash.
                for at in (at for at, buffer in own.items() if buffer is not None and buffer.is_deleted()):
                    backend.resize(self._moved[at], 0)
                raise
            for output, at in self._aliases.items():
                if at in self._moved:
                    _move(self._moved[at], outputs[output])
                else:
                    self._views[at].copy_(dtypes.from_buffer(outputs[output]))
        return outputs, fired
