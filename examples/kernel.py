"""Write RMSNorm as an NKI kernel, run it on a NeuronCore, and compare it with NumPy."""

import math

import numpy as np

import neuronxcc.nki.language as nl
from neuronxcc import nki

EPSILON = 1e-6


@nki.jit
def rms_norm(x, gain):
    rows, width = x.shape
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    height = nl.tile_size.pmax  # A tile has at most 128 rows, one in each partition of SBUF.
    row, column = nl.mgrid[0:height, 0:width]
    gains = nl.load(gain).broadcast_to((height, width))

    for i in nl.affine_range(math.ceil(rows / height)):
        inside = i * height + row < rows  # The last tile may reach past the end.
        tile = nl.load(x[i * height + row, column], mask=inside)
        mean_square = nl.mean(nl.square(tile), axis=1, keepdims=True)
        normed = tile * nl.rsqrt(mean_square + EPSILON)
        nl.store(out[i * height + row, column], normed * gains, mask=inside)
    return out


random = np.random.default_rng(0)
x = random.standard_normal((1000, 1024), np.float32)
gain = random.standard_normal((1, 1024), np.float32)
expected = x / np.sqrt((x**2).mean(1, keepdims=True) + EPSILON) * gain

result = rms_norm(x, gain)
print(f"Largest error: {np.abs(result - expected).max():.1e}")
np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
