"""Notice every change to separated weights since the host prepared them, without reading them each time.

PyTorch counts no write through `.data` or NumPy. But it ends a storage's copy-on-write state whenever it
hands out a pointer that can be written through. So a weight is put in that state, and given a stamp that
holds for as long as the state does. That is no help while something else may already hold such a pointer,
as a NumPy view does. Such a weight is compared with a copy in each call.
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
    """`weights` are views of the tensors. Unlike those of `to_numpy`, they leave them their stamps."""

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
    """An object that is the same until the tensor's memory may have been written, if that can be told."""
    storage: Any = tensor.untyped_storage()
    if private.is_copy_on_write(tensor) and (stamp := getattr(storage, "stamp", None)):
        return stamp
    with _stamping:
        storage.stamp = None
        if private.is_only_view(tensor) and private.make_copy_on_write(tensor):
            storage.stamp = object()
        return storage.stamp


def _bits_of(tensor: Any) -> np.ndarray:
    """As bits, a NaN equals itself."""
    size = tensor.itemsize
    interface = {
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"=u{size}",
        "data": (tensor.const_data_ptr() or 1, False),  # An empty tensor has no address.
        "version": 3,
    }
    return np.asarray(SimpleNamespace(storage=tensor.untyped_storage(), __array_interface__=interface))
