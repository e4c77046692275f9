"""Buffers that small inputs are copied into. Wrapping a tensor for XLA takes longer than copying 16 KiB."""

import ctypes
from collections.abc import Sequence

import numpy as np

from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import xla

_LARGEST_BYTES = 16 * 1024

# `ctypes.memmove` gives up the GIL, which costs more than the copy.
copy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.PyDLL(None))
)

Slot = tuple[xla.Buffer, int, int]  # The buffer, its address and its size.


def slots_for(types: Sequence[TensorType]) -> list[Slot | None]:
    """For one call at a time. An input that is empty or large has none."""
    return [_slot(type) if 0 < type.nbytes <= _LARGEST_BYTES else None for type in types]


def _slot(type: TensorType) -> Slot:
    buffer = xla.owned_copy(np.zeros(type.shape, NUMPY_TYPES[type.dtype]))
    return buffer, xla.address(buffer), type.nbytes
