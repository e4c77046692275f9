"""How long kernels of the top-level `nki` take to trace, check and run, against NumPy's same arithmetic."""

import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from harness import Targets, main

import nki
import nki.isa as nisa
import nki.language as nl
from localneuron.kernels.interpreter import one_blas_thread

P, WIDE, F32 = 128, 512, nl.float32


def matmul(xt, y):
    (depth, rows), columns = xt.shape, y.shape[1]
    out = nl.ndarray((rows, columns), xt.dtype, nl.shared_hbm)
    for r in range(0, rows, P):
        for c in range(0, columns, WIDE):
            total = nl.ndarray((P, WIDE), F32, nl.psum)
            for d in range(0, depth, P):
                nisa.nc_matmul(total, nl.load(xt[d : d + P, r : r + P]), nl.load(y[d : d + P, c : c + WIDE]))
            nl.store(out[r : r + P, c : c + WIDE], nl.copy(total, out.dtype))
    return out


def flash_attention(qt, kt, v):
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


def first_call(function):
    """Return a kernel that has never been traced."""
    return nki.jit(lambda *arrays: function(*arrays))


def speed(targets: Targets, folder: Path) -> None:
    random = np.random.default_rng(0)
    first_call(matmul)(*np.ones((2, WIDE, WIDE), np.float32))  # The imports are not timed.
    cases = {
        "a 4096^3 tiled matmul": (matmul, lambda xt, y: xt.T @ y, [(4096, 4096)] * 2),
        "flash attention of 4,096 tokens": (flash_attention, attention, [(P, 4096), (P, 4096), (4096, P)]),
    }
    for name, (function, peer, shapes) in cases.items():
        for dtype in (np.float32, ml_dtypes.bfloat16):
            arrays = [(random.standard_normal(shape, np.float32) / 3).astype(dtype) for shape in shapes]
            theirs, expected = timed(peer, *map(np.float32, arrays))
            first, found = timed(kernel := first_call(function), *arrays)
            assert np.abs(np.float32(found) - expected).max() < np.abs(expected).max() / 50
            label = f"{name} in {np.dtype(dtype)}, over NumPy's"
            targets.at_most(f"Trace, check and run {label}", first / theirs, 5)
            targets.at_most(f"Run again {label}", timed(kernel, *arrays)[0] / theirs, 5)


def growth(targets: Targets, folder: Path) -> None:
    seconds = [
        timed(first_call(matmul), *np.ones((2, depth, 1024), np.float32))[0] for depth in (P, 2048, 16384)
    ]
    targets.at_most("Time of 8 times the instructions", seconds[2] / seconds[1], 10)


if __name__ == "__main__":
    sys.exit(main({"speed": speed, "growth": growth}))
