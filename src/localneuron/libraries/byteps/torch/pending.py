"""A PyTorch tensor's transfer in progress.

A CPU tensor's own memory is sent at once. Reading an `xla` tensor would cut the graph, so all such transfers
are held until one is waited for; then one graph computes them all.
"""

import threading
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.byteps.arithmetic import BFLOAT16
from localneuron.libraries.byteps.net import wire
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.worker import basics
from localneuron.libraries.byteps.worker.transfer import Transfer

_EXTRA_TYPE = differences.PossibleRefusal(
    "BytePS 0.2.5 sends no bfloat16 or bool tensor, and has no `xla` device. Here these, and empty "
    "tensors, can be sent.",
    "real library",
)

_NUMPY_TYPES = {getattr(torch, dtype.name): dtype for dtype in wire.DTYPES}
_ONLY_BROADCAST = (torch.int8, torch.int16, torch.complex64, torch.complex128)

_held: list["PendingTensor"] = []
_held_lock = threading.RLock()


@cache
def _warn_of_type(dtype: torch.dtype) -> None:
    _EXTRA_TYPE.warn(
        f"Tensor type {dtype} is not supported by BytePS itself",
        cause="release 0.2.5 raises a ValueError for it",
        fix="Send it as float32, or as uint8.",
    )


def check(tensor: Tensor, kind: Kind) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"Expected a tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in _NUMPY_TYPES or (kind is Kind.SUM and tensor.dtype in _ONLY_BROADCAST):
        raise ValueError(f"Tensor type {tensor.dtype} is not supported.")
    if tensor.layout != torch.strided:
        raise ValueError(f"Tensor layout {tensor.layout} is not supported: BytePS sends dense tensors only.")
    if not (tensor.is_cpu or tensor.device.type == "xla"):
        raise ValueError(f"Tensors on {tensor.device} are not supported: use the CPU or an xla device.")
    if tensor.dtype is torch.bfloat16 or tensor.dtype is torch.bool:
        _warn_of_type(tensor.dtype)


class PendingTensor:
    """Transfers a tensor that has passed `check` into `output`, which may be the same tensor."""

    def __init__(
        self, tensor: Tensor, output: Tensor, name: str, kind: Kind, waits: bool = False, **options: Any
    ) -> None:
        self._engine = basics.engine()
        self._output, self._name, self._kind, self._options = output, basics.checked(name), kind, options
        self._staged: Tensor | None = None  # Where the result lands, if it cannot land in `output`.
        self._transfer: Transfer | None = None
        self._error: Exception | None = None
        if not tensor.is_cpu:
            self._snapshot = None if kind is Kind.TAKE else tensor.detach().clone()
            with _held_lock:
                _held.append(self)
        elif tensor.is_contiguous() and (output is tensor or output.is_contiguous()):
            values = _flat(tensor)
            self._submit(values, values if output is tensor else _flat(output), waits)
        else:
            self._stage(tensor.detach().clone(memory_format=torch.contiguous_format), waits)

    def poll(self) -> bool:
        return self._engine.poll(self._started())

    def wait(self) -> Tensor:
        self._engine.wait(self._started())
        staged, self._staged = self._staged, None
        if staged is not None and self._kind not in (Kind.OFFER, Kind.SEED):
            # Through `data`, so that autograd sees as little of it as of a write to a CPU tensor's memory.
            self._output.data.copy_(staged.to(self._output.device))
        return self._output

    def _started(self) -> Transfer:
        if _held:
            send_held()
        if self._error is not None:
            raise self._error
        assert self._transfer is not None
        return self._transfer

    def _stage(self, copy: Tensor, waits: bool = False) -> None:
        self._staged, values = copy, _flat(copy)
        self._submit(values, values, waits)

    def _submit(self, values: np.ndarray, result: np.ndarray, waits: bool) -> None:
        transfer = Transfer(self._name, self._kind, values, result, **self._options)
        self._engine.submit(transfer, waits)
        self._transfer = transfer

    def _send_snapshot(self) -> None:
        snapshot, self._snapshot, like = self._snapshot, None, self._output
        copy = torch.empty(like.shape, dtype=like.dtype, device="cpu") if snapshot is None else snapshot.cpu()
        try:
            self._stage(copy.contiguous())
        except ValueError as error:  # Raise it later, in the caller that waits for this tensor.
            self._error = error


def send_held() -> None:
    with _held_lock:
        if not _held:
            return
        from localneuron.frontends.torch.lazy import step  # Here, so that CPU jobs never load the device.

        # Everything pending, or the loss would have the forward pass computed a second time.
        step.mark_step()
        while _held:
            _held[0]._send_snapshot()
            del _held[0]


def _flat(tensor: Tensor) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().reshape(-1).view(BFLOAT16)
    return (tensor.detach() if tensor.requires_grad else tensor).numpy().ravel()


def _before_shutdown() -> None:
    try:
        send_held()
    finally:
        _held.clear()


basics.before_shutdown.append(_before_shutdown)
