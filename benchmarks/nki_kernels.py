"""How fast kernels are recorded, replayed and timed, and how their memory grows."""

import contextlib
import io
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
from harness import Targets, main, race, ratio

import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
from localneuron.frontends.nki.recording import Argument, Call, Recording, record
from localneuron.kernels.replay import replay
from localneuron.targets.chips import TRAINIUM
from neuronxcc import nki


def matmul(xt, y):
    (depth, rows), columns = xt.shape, y.shape[1]
    out = nl.ndarray((rows, columns), xt.dtype, buffer=nl.shared_hbm)
    for r in nl.affine_range(0, rows, 128):
        for c in nl.affine_range(0, columns, 512):
            total = nl.zeros((128, 512), nl.float32, buffer=nl.psum)
            for d in nl.affine_range(0, depth, 128):
                left, right = nl.load(xt[d : d + 128, r : r + 128]), nl.load(y[d : d + 128, c : c + 512])
                total += nl.matmul(left, right, transpose_x=True)
            nl.store(out[r : r + 128, c : c + 512], nl.copy(total, dtype=out.dtype))
    return out


def indexed_matmul(xt, y):
    (depth, rows), columns = xt.shape, y.shape[1]
    out = nl.ndarray((rows, columns), xt.dtype, buffer=nl.shared_hbm)
    square, wide = nl.mgrid[0:128, 0:128], nl.mgrid[0:128, 0:512]
    for r in nl.affine_range(0, rows, 128):
        for c in nl.affine_range(0, columns, 512):
            total = nl.zeros((128, 512), nl.float32, buffer=nl.psum)
            for d in nl.affine_range(0, depth, 128):
                left, right = nl.load(xt[d + square.p, r + square.x]), nl.load(y[d + wide.p, c + wide.x])
                total += nl.matmul(left, right, transpose_x=True)
            nl.store(out[r + wide.p, c + wide.x], nl.copy(total, dtype=out.dtype))
    return out


def recorded(size: int, function=matmul) -> Recording:
    arguments = [Argument(position, (size, size), "f32") for position in range(2)]
    return record(Call(function, tuple(arguments), {}, arguments, (), TRAINIUM, {}))


def speed(targets: Targets, folder: Path) -> None:
    xt, y = np.random.default_rng(0).standard_normal((2, 2048, 2048), np.float32)
    kernel = recorded(2048).kernel
    times = race({"replay": lambda: replay(kernel, [xt, y], False), "numpy": lambda: xt.T @ y}, 3, 2)
    targets.at_most("Replay a tiled 2048^3 matmul, over NumPy's", ratio(times["replay"], times["numpy"]), 10)
    for function, name in ((matmul, "slices"), (indexed_matmul, "index tiles")):
        started = time.process_time()
        instructions = len(recorded(4096, function).kernel)
        microseconds = (time.process_time() - started) / instructions * 1e6
        targets.at_most(f"Record one instruction, with {name}", microseconds, 50, "us")
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        nki.benchmark(matmul)(nt.tensor[[8192, 4096], nl.bfloat16], nt.tensor[[8192, 8192], nl.bfloat16])
    targets.at_most("Time a 4096 x 8192 x 8192 matmul without data", time.process_time() - started, 20, "s")


def repeated(x, trips):
    out, total = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.zeros(x.shape, x.dtype)
    for _ in nl.sequential_range(trips):
        total += nl.tanh(nl.load(x))
    nl.store(out, total)
    return out


def memory(targets: Targets, folder: Path) -> None:
    peaks = []
    for trips in (1, 200, 4000):  # The first fills the caches.
        tracemalloc.start()
        nki.simulate_kernel(repeated, np.ones((128, 2048), np.float32), trips)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    targets.at_most("Peak memory of 20 times the instructions, in simulation", peaks[2] / peaks[1], 1.25)


if __name__ == "__main__":
    sys.exit(main({"speed": speed, "memory": memory}))
