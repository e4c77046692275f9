"""`experimental.callback`: hear when a step has computed a tensor."""

import threading
from collections.abc import Callable

from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.tensor import cell

_PENDING = differences.Refusal(
    "`on_ready_callback` and `on_ready_event` refuse a tensor that no step has taken yet.",
    "real library",
    fix="Call torch_xla.sync() first.",
)


def on_ready_callback(tensor: Tensor, callback: Callable[[Tensor], object]) -> None:
    """`callback(tensor)` runs at once if the tensor is ready, and else on another thread."""
    data = cell(tensor).base.value
    if not isinstance(data, DeviceData):
        text = "Could not get the buffer pointer for XLATensor with IR that's not DeviceData"
        raise _PENDING.error(text, cause="its graph has not been started")
    if background := data.buffer.awaited_from:
        background.when_done(lambda: threading.Thread(target=callback, args=(tensor,)).start())
    else:
        callback(tensor)


def on_ready_event(tensor: Tensor) -> threading.Event:
    event = threading.Event()
    on_ready_callback(tensor, lambda _: event.set())
    return event
