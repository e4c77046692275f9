"""Running sums."""

import numpy as np

from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.isa import arithmetic
from localneuron.frontends.nki.kernel import traced
from localneuron.frontends.nki.language import creation, movement
from localneuron.frontends.nki.language.creation import tile_size
from localneuron.frontends.nki.library.attention import spans
from localneuron.kernels.errors import KernelError, listed

_COLUMNS = 2048


@traced
def cumsum(x: Tensor, y: Tensor, axis: int = -1) -> None:
    """Write the running sums of `x` along its last axis to `y`. They are kept in fp32."""
    if x.shape != y.shape or axis not in (-1, len(x.shape) - 1):
        raise KernelError(
            "Invalid arguments for cumsum: it sums along the last axis, into a tensor of the same shape",
            cause=f"it has x{listed(x.shape)}, y{listed(y.shape)} and axis={axis}",
        )
    x, y = (each.reshape(-1, each.shape[-1]) for each in (x, y))
    for rows in spans(len(x), tile_size.pmax):
        total: Tensor | float = 0
        for columns in spans(x.shape[1], _COLUMNS):
            tile = movement.load(x[rows, columns])
            ones = creation.full(tile.shape, 1, np.float32)
            sums = arithmetic.tensor_tensor_scan(ones, tile, total, np.multiply, np.add, dtype=np.float32)
            movement.store(y[rows, columns], sums)
            total = sums[:, sums.shape[1] - 1]
