"""Resizing, the gradient of max pooling, projections and normalizations."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import psum, shared_hbm
from localneuron.frontends.nki.isa import arithmetic, copies, matrices
from localneuron.frontends.nki.kernel import jit, traced
from localneuron.frontends.nki.language import creation, maths, movement
from localneuron.frontends.nki.language.creation import fp32, tile_size
from localneuron.frontends.nki.library.attention import own_share, spans
from localneuron.kernels.errors import KernelError, listed

_ROWS, _COLUMNS = tile_size.pmax, tile_size.gemm_moving_fmax
_WINDOW, _STRIDE = 3, 2


@jit
def resize_nearest_fixed_dma_kernel(data_tensor: Tensor, out_shape: Any) -> Tensor:
    """Resize NHWC images to the nearest pixel."""
    (batch, height, width, channels), (_, new_height, new_width, _) = data_tensor.shape, out_shape
    if (out_shape[0], out_shape[3]) != (batch, channels):
        raise KernelError(
            f"Cannot resize {listed(data_tensor.shape)} to {listed(out_shape)}",
            cause="the batch and the channels must stay as they are",
        )
    out = creation.ndarray(out_shape, data_tensor.dtype, buffer=shared_hbm)
    widened = creation.ndarray((batch, height, new_width, channels), data_tensor.dtype, buffer=shared_hbm)
    for x in range(new_width):
        copies.dma_copy(dst=widened[:, :, x], src=data_tensor[:, :, math.floor(x * (width / new_width))])
    for y in range(new_height):
        copies.dma_copy(dst=out[:, y], src=widened[:, math.floor(y * (height / new_height))])
    return out


@jit
def select_and_scatter_kernel(operand_tensor: Tensor, source_tensor: Tensor) -> Tensor:
    """The gradient of a 3 by 3 max pooling of NCHW images, with stride 2 and padding 1."""
    (*_, height, width), (*_, rows, columns) = operand_tensor.shape, source_tensor.shape
    out = creation.ndarray(operand_tensor.shape, operand_tensor.dtype, buffer=shared_hbm)
    images, slopes, results = (x.reshape(-1, *x.shape[2:]) for x in (operand_tensor, source_tensor, out))
    windows = [
        (slice(None), slice(y, y + _STRIDE * rows - 1, _STRIDE), slice(x, x + _STRIDE * columns - 1, _STRIDE))
        for y, x in itertools.product(range(_WINDOW), repeat=2)
    ]
    inside = slice(None), slice(1, height + 1), slice(1, width + 1)
    for planes in spans(len(images), _ROWS):
        left = movement.load(slopes[planes], dtype=np.float32)  # What no earlier element of a window took.
        shape = len(left), height + 2, width + 2
        padded, total = creation.full(shape, fp32.min, np.float32), creation.zeros(shape, np.float32)
        padded[inside] = movement.load(images[planes])
        peak = maths.copy(padded[windows[0]])
        for window in windows[1:]:
            peak[...] = maths.maximum(peak, padded[window])
        for window in windows:
            taken = left * (padded[window] == peak)
            total[window] += taken
            left -= taken
        movement.store(results[planes], total[inside])
    return out


def _project(turned: list[Tensor], weights: list[Tensor], out: Tensor) -> None:
    """Store a product whose two sides are in tiles of `_ROWS` features."""
    for columns in spans(out.shape[1], _COLUMNS):
        product = creation.zeros((len(out), columns.stop - columns.start), np.float32, buffer=psum)
        for left, right in zip(turned, weights, strict=True):
            product += matrices.nc_matmul(left, right[:, columns])
        movement.store(out[:, columns], maths.copy(product, dtype=out.dtype))


@jit
def allocated_fused_rms_norm_qkv(
    hidden: Tensor, weights: Tensor, norm_dtype: Any = np.float32, eps: float = 1e-6
) -> Tensor:
    """`rms_norm(hidden) @ weights`, for (b, s, d) and (d, n). The weights hold the norm's own."""
    batch, length, features = hidden.shape
    out = creation.ndarray((batch, length, weights.shape[1]), hidden.dtype, buffer=shared_hbm)
    loaded = [movement.load(weights[part]) for part in spans(features, _ROWS)]
    epsilons = creation.full((_ROWS, 1), eps, np.float32)
    for b, rows in itertools.product(range(batch), spans(length, _ROWS)):
        x = movement.load(hidden[b, rows])
        squares = creation.ndarray((len(x), 1), norm_dtype)
        arithmetic.activation_reduce(np.square, x, reduce_op=np.add, reduce_res=squares, dtype=norm_dtype)
        scale = arithmetic.activation(maths.rsqrt, squares, scale=1 / features, bias=epsilons[: len(x)])
        normed = maths.multiply(x, scale, dtype=weights.dtype)
        turned = [maths.copy(matrices.nc_transpose(normed[:, part])) for part in spans(features, _ROWS)]
        _project(turned, loaded, out[b, rows])
    return out


@traced
def matmul_o_proj(self_attn_out: Tensor, W_o: Tensor, o_proj: Tensor) -> None:
    """Write the product of (b, d, s) and (d, n) to (b, s, n). A grid's instances share out the sequence."""
    batch, features, length = self_attn_out.shape
    if W_o.shape[0] != features or o_proj.shape != (batch, length, W_o.shape[1]):
        raise KernelError(
            "Invalid arguments for matmul_o_proj: they must be (b, d, s), (d, n) and (b, s, n)",
            cause=f"they are {', '.join(listed(x.shape) for x in (self_attn_out, W_o, o_proj))}",
        )
    weights = [movement.load(W_o[part]) for part in spans(features, _ROWS)]
    for b, rows in list(itertools.product(range(batch), spans(length, _ROWS)))[own_share()]:
        turned = [movement.load(self_attn_out[b, part, rows]) for part in spans(features, _ROWS)]
        _project(turned, weights, o_proj[b, rows])


def _layer_norm(x: Tensor, gain: Tensor, shift: Tensor, normalize: Callable[[Tensor], Tensor]) -> Tensor:
    out, width = creation.ndarray(x.shape, x.dtype, buffer=shared_hbm), x.shape[1]
    gains, shifts = (movement.load(vector.reshape(1, width)) for vector in (gain, shift))
    for rows in spans(len(x), _ROWS):
        movement.store(out[rows], maths.add(maths.multiply(normalize(movement.load(x[rows])), gains), shifts))
    return out


@jit
def nki_layernorm_kernel_v1(
    input_tensor: Tensor, epsilon: float, gamma_vector: Tensor, beta_vector: Tensor
) -> Tensor:
    """LayerNorm of each row, composed of reductions. The tutorial's driver imports this and the next."""

    def normalize(tile: Tensor) -> Tensor:
        centred = maths.subtract(tile, maths.mean(tile, 1, dtype=np.float32))
        return maths.multiply(centred, maths.rsqrt(maths.mean(maths.square(centred), 1) + epsilon))

    return _layer_norm(input_tensor, gamma_vector, beta_vector, normalize)


@jit
def nki_layernorm_kernel_v2(
    input_tensor: Tensor, epsilon: float, gamma_vector: Tensor, beta_vector: Tensor
) -> Tensor:
    """LayerNorm of each row, with the vector engine's statistics."""

    def normalize(tile: Tensor) -> Tensor:
        parts = list(spans(tile.shape[1], tile_size.bn_stats_fmax))
        statistics = creation.ndarray((len(tile), len(parts), 6), np.float32)
        for number, part in enumerate(parts):
            statistics[:, number] = arithmetic.bn_stats(tile[:, part])
        moments = arithmetic.bn_aggr(statistics)
        scale = maths.rsqrt(moments[:, 1] + epsilon)
        return arithmetic.tensor_scalar(tile, np.subtract, moments[:, 0], op1=np.multiply, operand1=scale)

    return _layer_norm(input_tensor, gamma_vector, beta_vector, normalize)
