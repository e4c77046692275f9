"""How long kernels of both languages take to trace, check and run, against NumPy's same arithmetic."""

import functools
import sys
import time
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
from harness import Targets, main

import neuronxcc.nki
import neuronxcc.nki.isa as older_isa
import neuronxcc.nki.language as older
import nki
import nki.isa as nisa
import nki.language as nl
from localneuron.kernels.interpreter import one_blas_thread

P, WIDE, F32 = 128, 512, nl.float32


def matmul(xt, y, fresh):
    (depth, rows), columns = xt.shape, y.shape[1]
    out = nl.ndarray((rows, columns), xt.dtype, nl.shared_hbm)
    for r in range(0, rows, P):
        for c in range(0, columns, WIDE):
            total = nl.ndarray((P, WIDE), F32, nl.psum)
            for d in range(0, depth, P):
                nisa.nc_matmul(total, nl.load(xt[d : d + P, r : r + P]), nl.load(y[d : d + P, c : c + WIDE]))
            nl.store(out[r : r + P, c : c + WIDE], nl.copy(total, out.dtype))
    return out


def flash_attention(qt, kt, v, fresh):
    """Attention with a running maximum and sum, over blocks of 512 keys."""
    tokens, depth = v.shape
    out, keys = nl.ndarray(v.shape, v.dtype, nl.shared_hbm), nl.load(kt)
    values = nl.load(v.reshape((tokens // P, P, depth)).permute((1, 0, 2)))
    for row in range(0, tokens, P):
        queries, largest = nl.load(qt[:, row : row + P]), nl.full((P, 1), -1e30, F32)
        total, result = nl.zeros((P, 1), F32), nl.zeros((P, depth), F32)
        for start in range(0, tokens, WIDE):
            scores = nl.matmul(queries, keys[:, start : start + WIDE], transpose_x=True)
            earlier, largest = largest, nl.maximum(largest, nl.max(scores, 1))
            shift, (decay, added) = nl.negative(largest), (nl.ndarray((P, 1), F32) for _ in range(2))
            weights, part = nl.ndarray((P, WIDE), v.dtype), nl.ndarray((P, depth), F32, nl.psum)
            nisa.activation(decay, nl.exp, earlier, shift)
            nisa.activation_reduce(weights, nl.exp, scores, nl.add, added, shift)
            for at in range(0, WIDE, P):
                nisa.nc_matmul(part, nl.transpose(weights[:, at : at + P]), values[:, (start + at) // P])
            nisa.scalar_tensor_tensor(total, total, nl.multiply, decay, nl.add, added)
            nisa.scalar_tensor_tensor(result, result, nl.multiply, decay, nl.add, part)
        nisa.tensor_scalar(result, result, nl.multiply, nl.reciprocal(total))
        nl.store(out[row : row + P], result)
    return out


def older_matmul(xt, y, fresh):
    (depth, rows), columns = xt.shape, y.shape[1]
    out = older.ndarray((rows, columns), xt.dtype, buffer=older.shared_hbm)
    for r in older.affine_range(0, rows, 128):
        for c in older.affine_range(0, columns, 512):
            total = older.zeros((128, 512), older.float32, buffer=older.psum)
            for d in older.affine_range(0, depth, 128):
                left, right = (
                    older.load(xt[d : d + 128, r : r + 128]),
                    older.load(y[d : d + 128, c : c + 512]),
                )
                total += older.matmul(left, right, transpose_x=True)
            older.store(out[r : r + 128, c : c + 512], older.copy(total, dtype=out.dtype))
    return out


def indexed_matmul(xt, y, fresh):
    (depth, rows), columns = xt.shape, y.shape[1]
    out = older.ndarray((rows, columns), xt.dtype, buffer=older.shared_hbm)
    square, wide = older.mgrid[0:128, 0:128], older.mgrid[0:128, 0:512]
    for r in older.affine_range(0, rows, 128):
        for c in older.affine_range(0, columns, 512):
            total = older.zeros((128, 512), older.float32, buffer=older.psum)
            for d in older.affine_range(0, depth, 128):
                left, right = (
                    older.load(xt[d + square.p, r + square.x]),
                    older.load(y[d + wide.p, c + wide.x]),
                )
                total += older.matmul(left, right, transpose_x=True)
            older.store(out[r + wide.p, c + wide.x], older.copy(total, dtype=out.dtype))
    return out


def older_flash_attention(qt, kt, v, fresh):
    tokens, depth = v.shape
    out, keys = older.ndarray(v.shape, v.dtype, buffer=older.shared_hbm), older.load(kt)
    values = older.ndarray((P, tokens // P, depth), v.dtype)
    for block in older.affine_range(tokens // P):
        values[:, block] = older.load(v[older.ds(block * P, P)])
    for row in older.affine_range(0, tokens, P):
        queries, largest = older.load(qt[:, row : row + P]), older.full((P, 1), -1e30, np.float32)
        total, result = older.zeros((P, 1), np.float32), older.zeros((P, depth), np.float32)
        for start in older.sequential_range(0, tokens, WIDE):
            scores = older.matmul(queries, keys[:, start : start + WIDE], transpose_x=True)
            shift = older.minimum(-largest, older_isa.tensor_reduce(np.max, scores, 1, negate=True))
            decay, added = (
                older_isa.activation(np.exp, largest, bias=shift),
                older.ndarray((P, 1), np.float32),
            )
            weights = older_isa.activation_reduce(
                np.exp, scores, reduce_op=np.add, reduce_res=added, bias=shift, dtype=v.dtype
            )
            part = older.zeros((P, depth), np.float32, buffer=older.psum)
            for at in older.affine_range(0, WIDE, P):
                turned = older.copy(older.transpose(weights[:, at : at + P]))
                part += older.matmul(turned, values[:, (start + at) // P], transpose_x=True)
            largest[...], total[...], result[...] = -shift, total * decay + added, result * decay + part
        older.store(out[row : row + P], result / total)
    return out


def older_scan(decays, inputs, fresh):
    out = older.ndarray(inputs.shape, inputs.dtype, buffer=older.shared_hbm)
    for row in older.affine_range(0, len(inputs), P):
        rows = older.ds(row, P)
        states = older_isa.tensor_tensor_scan(
            older.load(decays[rows]), older.load(inputs[rows]), 0, np.multiply, np.add
        )
        older.store(out[rows], states)
    return out


def repeated(x, trips):
    out, total = older.ndarray(x.shape, x.dtype, buffer=older.shared_hbm), older.zeros(x.shape, x.dtype)
    for _ in older.sequential_range(trips):
        total += older.tanh(older.load(x))
    older.store(out, total)
    return out


def attention(qt, kt, v):
    scores = qt.T @ kt
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights @ v / weights.sum(1, keepdims=True)


def timed(function, *arrays):
    """Return the CPU seconds of one call and its result. NumPy has one thread, as in a replay."""
    with one_blas_thread():
        started = time.process_time()
        result = function(*arrays)
        return time.process_time() - started, result


def scan(decays, inputs):
    states = inputs.T.copy()
    for step, decay in enumerate(decays.T[1:].copy(), 1):
        states[step] += decay * states[step - 1]
    return states.T


def first_call(language, function):
    """Return a kernel that has never been traced. An argument of its own makes it so."""
    return functools.partial(language.jit(function), fresh=time.perf_counter())


MATMUL = "a 4096^3 tiled matmul", lambda xt, y: xt.T @ y, [(4096, 4096)] * 2
ATTENTION = "flash attention of 4,096 tokens", attention, [(P, 4096), (P, 4096), (4096, P)]
CASES = [
    (nki, matmul, *MATMUL),
    (nki, flash_attention, *ATTENTION),
    (neuronxcc.nki, older_matmul, *MATMUL),
    (neuronxcc.nki, indexed_matmul, f"{MATMUL[0]} by index tiles", *MATMUL[1:]),
    (neuronxcc.nki, older_flash_attention, *ATTENTION),
    (neuronxcc.nki, older_scan, "a scan of 4,096 by 4,096", scan, [(4096, 4096)] * 2),
]


def speed(targets: Targets, folder: Path) -> None:
    random = np.random.default_rng(0)
    for language, function, name, peer, shapes in CASES:
        first_call(language, function)(
            *(np.ones(np.minimum(x, WIDE), np.float32) / 2 for x in shapes)
        )  # Imports.
        for dtype in (np.float32, ml_dtypes.bfloat16):
            arrays = [(random.standard_normal(shape, np.float32) / 3).astype(dtype) for shape in shapes]
            theirs, expected = timed(peer, *map(np.float32, arrays))
            first, found = timed(kernel := first_call(language, function), *arrays)
            assert np.abs(np.float32(found) - expected).max() < np.abs(expected).max() / 50
            label = f"{name} in {np.dtype(dtype)}, over NumPy's"
            targets.at_most(f"{language.__name__}: trace, check and run {label}", first / theirs, 5)
            targets.at_most(f"{language.__name__}: run again {label}", timed(kernel, *arrays)[0] / theirs, 5)


def growth(targets: Targets, folder: Path) -> None:
    for language, function in ((nki, matmul), (neuronxcc.nki, older_matmul)):
        operands = (np.ones((2, depth, 1024), np.float32) for depth in (P, 2048, 16384))
        seconds = [timed(first_call(language, function), *each)[0] for each in operands]
        targets.at_most(f"{language.__name__}: time of 8 times the instructions", seconds[2] / seconds[1], 10)


def memory(targets: Targets, folder: Path) -> None:
    peaks = []
    for trips in (1, 200, 4000):  # The first fills the caches.
        tracemalloc.start()
        neuronxcc.nki.simulate_kernel(repeated, np.ones((128, 2048), np.float32), trips)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    targets.at_most("Peak memory of 20 times the instructions, in simulation", peaks[2] / peaks[1], 1.25)


if __name__ == "__main__":
    sys.exit(main({"speed": speed, "growth": growth, "memory": memory}))
