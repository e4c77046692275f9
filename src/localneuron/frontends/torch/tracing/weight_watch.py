"""Notice that separated weights have changed since the host prepared them, without reading them whole."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import to_numpy


class WeightWatch:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._identities = _identities(tensors)
        # PyTorch counts no write through `.data` or NumPy, so a few elements are compared too. The views also
        # keep each tensor's memory, so that no other tensor can appear at that address.
        self._probes = [_ends_and_middles(to_numpy(tensor)) for tensor in tensors]
        self._seen = self._probed()

    def _probed(self) -> list[bytes]:
        return [probe.tobytes() for probe in self._probes]

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        return self._identities == _identities(tensors) and self._seen == self._probed()


def _identities(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), private.version(tensor)) for tensor in tensors]


def _ends_and_middles(array: np.ndarray) -> np.ndarray:
    steps = tuple(slice(None, None, max(1, (size - 1) // 2)) for size in array.shape)
    return array[steps] if steps else array
