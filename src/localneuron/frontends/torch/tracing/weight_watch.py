"""Detect changes to separated weights, without reading the weights in every call.

PyTorch's version counter misses writes through `.data` or NumPy. But a storage stops being copy-on-write
whenever PyTorch hands out a writable pointer to it. So each weight is made copy-on-write, and gets a stamp
that is valid while it stays so. This does not work if something, such as a NumPy view, may already hold a
pointer. Such a weight is compared with a copy in each call.
"""

import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import element_type
from localneuron.graph.types import NUMPY_TYPES
from localneuron.host.program import Weight
from localneuron.locks import fork_safe

differences.Matched(
    "A call reads the separated weights as they are then, however they were changed.", "real library"
)

_stamping = fork_safe(threading.Lock())


class WeightWatch:
    """Tells whether weights have changed. `weights` are views that, unlike `to_numpy`, keep the stamps."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._identities = _identities(tensors)
        self.weights, self._copies = list[Weight](), list[tuple[np.ndarray, np.ndarray]]()
        for tensor, identity in zip(tensors, self._identities, strict=True):
            is_stamped, bits = not isinstance(identity[0], int), _bits_of(tensor)
            if not is_stamped:
                self._copies.append((bits, bits.copy()))
            array = bits.view(NUMPY_TYPES[element_type(tensor.dtype)])
            # With an identity, a weight is not prepared again when another one changes.
            self.weights.append(Weight(array, identity if is_stamped else None))

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        return self._identities == _identities(tensors) and all(np.array_equal(*x) for x in self._copies)


def _identities(tensors: Sequence[Any]) -> list[tuple]:
    return [
        (stamp_of(x) or x.const_data_ptr(), x.storage_offset(), x.shape, x.stride(), x.dtype) for x in tensors
    ]


def stamp_of(tensor: Tensor) -> object | None:
    """Return an object that stays the same until the tensor may have been written, or None if unknown."""
    storage: Any = tensor.untyped_storage()
    if private.is_copy_on_write(tensor) and (stamp := getattr(storage, "stamp", None)):
        return stamp
    with _stamping:
        storage.stamp = None
        may_be_written = hasattr(storage, "has_raw_address") or not private.is_only_view(tensor)
        if not may_be_written and private.make_copy_on_write(tensor):
            storage.stamp = object()
        return storage.stamp


def note_raw_address(storage: Any) -> None:
    """Never stamp this storage again: the program has its address, and can write to it at any time."""
    storage.has_raw_address = True


def _bits_of(tensor: Any) -> np.ndarray:
    """View a tensor as unsigned integers, so that a NaN equals itself."""
    size = tensor.itemsize
    interface = {
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"=u{size}",
        "data": (tensor.const_data_ptr() or 1, False),  # An empty tensor has no address.
        "version": 3,
    }
    return np.asarray(SimpleNamespace(storage=tensor.untyped_storage(), __array_interface__=interface))
