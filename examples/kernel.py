"""Write RMSNorm as an NKI kernel, run it on a NeuronCore, and compare it with NumPy."""

import numpy as np

import nki
import nki.isa as nisa
import nki.language as nl

EPSILON = 1e-6


@nki.jit
def rms_norm(x, gain):
    rows, width = x.shape
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    height = nl.tile_size.pmax  # A tile has at most 128 rows, one in each partition of SBUF.
    gains = nl.broadcast_to(nl.load(gain), (height, width))

    for start in range(0, rows, height):
        count = min(height, rows - start)  # The last tile may be shorter.
        tile = nl.load(x[start : start + count])
        squares, total = nl.empty_like(tile), nl.ndarray((count, 1), nl.float32)
        nisa.activation_reduce(squares, nl.square, tile, nl.add, total)
        nisa.activation(total, nl.rsqrt, total, scale=1 / width, bias=EPSILON)
        nisa.scalar_tensor_tensor(tile, tile, nl.multiply, total, nl.multiply, gains[:count])
        nisa.dma_copy(out[start : start + count], tile)
    return out


random = np.random.default_rng(0)
x = random.standard_normal((1000, 1024), np.float32)
gain = random.standard_normal((1, 1024), np.float32)
expected = x / np.sqrt((x**2).mean(1, keepdims=True) + EPSILON) * gain

result = rms_norm(x, gain)
print(f"Largest error: {np.abs(result - expected).max():.1e}")
np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
