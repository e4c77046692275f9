"""Whole kernels, with the loop structures whose latencies AWS has published."""

import math

import numpy as np

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
from neuronxcc import nki

P, F = 128, 512


@nki.jit
def matmul_reloading(xt, y):
    """Loads both operands for every product."""
    (depth, rows), columns = xt.shape, y.shape[1]
    out = nl.ndarray((rows, columns), xt.dtype, buffer=nl.shared_hbm)
    for r in nl.affine_range(rows // P):
        for c in nl.affine_range(columns // F):
            total = nl.zeros((P, F), nl.float32, buffer=nl.psum)
            for d in nl.affine_range(depth // P):
                left = nl.load(xt[nl.ds(d * P, P), nl.ds(r * P, P)])
                right = nl.load(y[nl.ds(d * P, P), nl.ds(c * F, F)])
                total += nisa.nc_matmul(left, right)
            nl.store(out[nl.ds(r * P, P), nl.ds(c * F, F)], nl.copy(total, dtype=out.dtype))
    return out


def strips(x, first, count, width):
    tiles = nl.ndarray((count, x.shape[0] // P, nl.par_dim(P), width), x.dtype)
    grid = nl.mgrid[0:P, 0:width]
    for strip in nl.affine_range(count):
        for d in nl.affine_range(x.shape[0] // P):
            tiles[strip, d] = nl.load(x[d * P + grid.p, (first + strip) * width + grid.x])
    return tiles


@nki.jit
def matmul_in_strips(xt, y, count):
    """Keeps `count` strips of each operand on the chip."""
    (depth, rows), columns = xt.shape, y.shape[1]
    out = nl.ndarray((rows, columns), xt.dtype, buffer=nl.shared_hbm)
    for r in nl.affine_range(0, rows // P, count):
        left = strips(xt, r, count, P)
        for c in nl.affine_range(0, columns // F, count):
            right = strips(y, c, count, F)
            for i in nl.affine_range(count):
                for j in nl.affine_range(count):
                    total = nl.zeros((P, F), nl.float32, buffer=nl.psum)
                    for d in nl.affine_range(depth // P):
                        total[...] += nl.matmul(left[i, d], right[j, d], transpose_x=True)
                    tile = nl.copy(total, dtype=out.dtype)
                    nl.store(out[nl.ds((r + i) * P, P), nl.ds((c + j) * F, F)], tile)
    return out


@nki.jit
def matmul_in_blocks(xt, y, tall=16, wide=2, deep=8):
    """Blocks all three dimensions, so that every load is long."""
    (depth, rows), columns = xt.shape, y.shape[1]
    out = nl.ndarray((rows, columns), xt.dtype, buffer=nl.shared_hbm)
    for c in nl.affine_range(0, columns, wide * F):
        sums = nl.zeros((rows // P, nl.par_dim(P), wide * F), xt.dtype)
        for d in nl.sequential_range(0, depth, deep * P):
            right = nl.ndarray((deep, nl.par_dim(P), wide * F), y.dtype)
            for k in nl.affine_range(deep):
                right[k] = nl.load(y[nl.ds(d + k * P, P), nl.ds(c, wide * F)])
            for r in nl.affine_range(0, rows // P, tall):
                left = nl.ndarray((deep, nl.par_dim(P), tall * P), xt.dtype)
                for k in nl.affine_range(deep):
                    left[k] = nl.load(xt[nl.ds(d + k * P, P), nl.ds(r * P, tall * P)])
                for j in nl.affine_range(wide):
                    for i in nl.affine_range(tall):
                        total = nl.zeros((P, F), nl.float32, buffer=nl.psum)
                        for k in nl.affine_range(deep):
                            total += nisa.nc_matmul(left[k, :, nl.ds(i * P, P)], right[k, :, nl.ds(j * F, F)])
                        sums[r + i, :, nl.ds(j * F, F)] += total
        for r in nl.affine_range(rows // P):
            nl.store(out[nl.ds(r * P, P), nl.ds(c, wide * F)], sums[r])
    return out


def scan_step(step, signal, rate, gain, readout, start):
    decay = nisa.activation(nl.exp, step, scale=rate)
    driven = nisa.tensor_tensor(step, signal, nl.multiply)
    driven = nisa.tensor_tensor(driven, gain.broadcast_to(step.shape), nl.multiply)
    state = nisa.tensor_tensor_scan(decay, driven, start, np.multiply, np.add)
    return state, nisa.tensor_tensor(state, readout.broadcast_to(step.shape), nl.multiply)


@nki.jit
def selective_scan(step, signal, rates, gains, readouts, reloads=False, chunk=None):
    """Mamba's recurrence. It may reload its inputs for each state, or take the sequence in chunks."""
    channels, length = step.shape
    chunk = chunk or length
    out = nl.ndarray(step.shape, step.dtype, buffer=nl.shared_hbm)
    for c in nl.affine_range(0, channels, P):
        rows, total = nl.ds(c, P), nl.zeros((P, length), step.dtype)
        kept = None if reloads else (nl.load(step[rows]), nl.load(signal[rows]))
        for s in nl.affine_range(len(gains)):
            steps, signals = kept or (nl.load(step[rows]), nl.load(signal[rows]))
            rate, start = nl.load(rates[rows, s]), 0
            gain, readout = nl.load(gains[s : s + 1]), nl.load(readouts[s : s + 1])
            for first in nl.static_range(0, length, chunk):
                at = slice(None), nl.ds(first, chunk)
                state, part = scan_step(steps[at], signals[at], rate, gain[at], readout[at], start)
                total[at] += part
                start = state[:, chunk - 1]
        nl.store(out[rows], total)
    return out


@nki.jit
def layer_norm(x, gain, shift, with_statistics):
    rows, width = x.shape
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    gains, shifts = (nl.load(v.reshape((1, width))).broadcast_to((P, width)) for v in (gain, shift))
    row, column = nl.arange(P)[:, None], nl.arange(width)[None, :]
    for i in nl.affine_range(math.ceil(rows / P)):
        inside = i * P + row < rows
        tile = nl.load(x[i * P + row, column], mask=inside)
        if with_statistics:
            parts, run = nl.ndarray((P, math.ceil(width / F), 6), np.float32), nl.arange(F)[None, :]
            for j in nl.affine_range(parts.shape[1]):
                parts[:, j] = nisa.bn_stats(tile[row, j * F + run], mask=j * F + run < width)
            moments = nisa.bn_aggr(parts)
            scale = nl.rsqrt(moments[:, 1] + 1e-5)
            normed = nisa.tensor_scalar(tile, np.subtract, moments[:, 0], op1=np.multiply, operand1=scale)
        else:
            mean = nl.mean(tile, axis=1)
            normed = (tile - mean) * nl.rsqrt(nl.mean(nl.square(tile), axis=1) - mean * mean + 1e-5)
        nl.store(out[i * P + row, column], normed * gains + shifts, mask=inside)
    return out
