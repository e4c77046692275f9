"""PyTorch's CPU kernels, as the library on which `host/interpreter.py` runs a graph.

They run on a thread of their own, which has none of the program's modes, hooks or profilers. It counts
subnormal numbers as zero, as the device does, and uses no other thread, so that no sum depends on how many
there are.
"""

import os
from collections.abc import Callable
from concurrent.futures import wait
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.aten_library import contractions, elementwise, movement
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, compact, to_numpy
from localneuron.graph.ir import Node
from localneuron.graph.types import NUMPY_TYPES, TensorType, is_complex
from localneuron.host import xla
from localneuron.host.interpreter import Kernel
from localneuron.host.workers import Workers

_T = TypeVar("_T")

_MAKERS = elementwise.MAKERS | movement.MAKERS | contractions.MAKERS
# PyTorch can hardly compute in the others. XLA builds the operators that touch them.
_TYPES = frozenset("bf16 f16 f32 f64 i1 i8 i16 i32 i64 ui8 ui16 ui32 ui64".split())
# The others travel as their bits.
_CARRIERS = {dtype: "ui8" for dtype in NUMPY_TYPES if dtype not in _TYPES and not is_complex(dtype)}


def _set_up_thread() -> None:
    torch.get_num_threads()  # Else its first parallel kernel would reset the number.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


@cache
def _worker(pid: int) -> Workers:
    threads, pool = torch.get_num_threads(), Workers(1, "localneuron-interpreter")
    pool.submit(_set_up_thread).result()
    torch.set_num_threads(threads)  # For the threads that start later.
    return pool


def _lowered_precisions() -> list[tuple[Any, str]]:
    """List what the program has set, as by `set_float32_matmul_precision`, for the whole process."""
    backends = torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv  # type: ignore[attr-defined]
    return [(each, each.fp32_precision) for each in backends if each.fp32_precision not in ("none", "ieee")]


def _isolated(compute: Callable[[], _T]) -> _T:
    lowered = _lowered_precisions()
    try:
        for backend, _ in lowered:
            backend.fp32_precision = "ieee"
        with torch.inference_mode():
            return compute()
    finally:
        for backend, precision in lowered:
            backend.fp32_precision = precision


class AtenLibrary:
    def kernel(self, node: Node) -> Kernel | None:
        make = _MAKERS.get(node.op)
        if make is None or node.is_tuple or node.regions:
            return None
        for x in (node, *node.operands):
            if x.type.dtype not in _TYPES or 0 in x.type.shape:
                return None
        return make(node)

    def copy(self, value: Tensor) -> Tensor:
        return value.clone(memory_format=torch.contiguous_format)

    def from_buffer(self, buffer: xla.Buffer, type: TensorType) -> Tensor:
        carrier = _CARRIERS.get(type.dtype)
        if not type.size:
            return torch.empty(type.shape, dtype=TORCH_DTYPES[carrier or type.dtype], device="cpu")
        if carrier:
            return torch.from_numpy(xla.memory_of(buffer, type._replace(dtype=carrier)))
        value: Any = private.from_dlpack(xla.to_dlpack(buffer))
        value.origin = buffer
        return value

    def to_buffer(self, value: Tensor, type: TensorType) -> xla.Buffer:
        if (buffer := self.origin(value)) is not None:
            return buffer
        if type.dtype in _CARRIERS or not type.size:
            return xla.owned_copy(to_numpy(value).view(NUMPY_TYPES[type.dtype]))
        return xla.from_dlpack(private.to_dlpack(compact(value) if 1 in type.shape else value.contiguous()))

    def origin(self, value: Tensor) -> xla.Buffer | None:
        return getattr(value, "origin", None)

    def changes_settings(self) -> bool:
        return bool(_lowered_precisions())

    def run(self, compute: Callable[[], _T]) -> _T:
        future = _worker(os.getpid()).submit(_isolated, compute)
        try:
            return future.result()
        finally:
            wait([future])  # After Ctrl-C too, as built code does.


ATEN = AtenLibrary()
