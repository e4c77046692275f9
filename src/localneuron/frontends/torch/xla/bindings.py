"""`torch_xla._XLAC`: the native functions of torch-xla that other libraries call."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch import kernels, private
from localneuron.frontends.torch.dtypes import element_type
from localneuron.frontends.torch.lazy import step
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.tensor import cell, read
from localneuron.frontends.torch.xla import devices, steps, transfers
from localneuron.frontends.torch.xla.builder.shapes import text_of
from localneuron.graph import ops
from localneuron.graph.attributes import DotDims

differences.Harmless(
    "`_XLAC._xla_sync_multi` always waits, and `_XLAC._set_ir_debug` has no effect: every operator keeps its "
    "source line.",
    "real library",
)
differences.Matched("`_XLAC._xla_set_mat_mul_precision` has no effect: the compiler follows `--auto-cast`.")


@dataclass
class _DebugFlags:
    ir_debug: bool = False


_flags = _DebugFlags()


def sync_multi(
    tensors: Sequence[Tensor], devices: Sequence[str] = (), wait: bool = True, sync_xla_data: bool = True
) -> None:
    steps.unlazy(tensors)


def tensor_id(tensor: Tensor) -> int:
    """Return an ID that tensors with the same storage share. Libraries find tied weights by it."""
    return id(cell(tensor).base)


def default_device() -> str:
    return str(private.DEVICE)


def tensor_handles(tensors: Sequence[Tensor]) -> list[int]:
    """Return a handle for each tensor. Tensors that share a device buffer get the same one."""
    values = [cell(tensor).base.value for tensor in tensors]
    for value in values:
        if isinstance(value, DeviceData):
            value.buffer.filled()  # It raises if the buffer was donated.
    return list(map(id, values))


def all_devices() -> list[str]:
    return devices.xla_replication_devices()


def tensors_from_aten(
    tensors: Sequence[Tensor], devices: Sequence[str], shardings: None = None
) -> list[Tensor]:
    return [transfers.moved(*pair) for pair in zip(tensors, devices, strict=True)]


def dot_general(
    lhs: Tensor,
    rhs: Tensor,
    dimension_numbers: Sequence[Sequence[Sequence[int]]],
    precision_config: object = None,
    preferred_element_type: torch.dtype | None = None,
) -> Tensor:
    """Record XLA's `DotGeneral`. `dimension_numbers` is (contracting dimensions, batch dimensions)."""
    contracting, batch = (tuple(map(tuple, pair)) or ((), ()) for pair in dimension_numbers)
    dtype = element_type(preferred_element_type) if preferred_element_type else None
    product = ops.dot_general(read(lhs), read(rhs), DotDims(*batch, *contracting), dtype)
    return kernels.tensors_of([product], "xla::dot_general")[0]


def set_ir_debug(enabled: bool) -> None:
    _flags.ir_debug = bool(enabled)


def get_ir_debug() -> bool:
    return _flags.ir_debug


def set_mat_mul_precision(mat_mul_precision: str) -> None:
    if mat_mul_precision.lower() not in ("default", "high", "highest"):
        raise RuntimeError(f"Unknown precision: {mat_mul_precision}")


def shape_type(tensor: Tensor) -> str:
    """Return XLA's name for the tensor's element type, such as `bf16`."""
    return text_of(read(tensor).type).partition("[")[0]


def buffer_pointer(tensor: Tensor) -> int:
    """Return the address of the tensor's buffer, which shows whether a step updated it in place."""
    step.compute([tensor])
    data = cell(tensor).base.value
    if not isinstance(data, DeviceData):
        raise RuntimeError("Could not get the buffer pointer for XLATensor without a data handle")
    return data.buffer.filled().unsafe_buffer_pointer()
