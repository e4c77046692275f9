"""What the tests of kernels share."""

import os
from unittest import mock

import numpy as np

import neuronxcc.nki.language as nl
from neuronxcc import nki


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def output(shape, dtype=np.float32):
    return nl.ndarray(shape, dtype, buffer=nl.shared_hbm)


# So that `output` may be called from a kernel.
ANYWHERE = {"experimental_flags": "skip-non-top-level-shared-hbm-check"}


def both_ways(function, *arrays, grid=None, **options):
    """The result of simulation with the chip's rounding, having checked that a NEFF gives the same."""
    kernel = nki.jit(function, **ANYWHERE, **options)
    kernel = kernel[grid] if grid else kernel
    with mock.patch.dict(os.environ, LOCALNEURON_NKI_FP32="0"):
        simulated = nki.simulate_kernel(kernel, *arrays)
    if "platform_target" not in options:
        np.testing.assert_equal(kernel(*arrays), simulated)
    return simulated


def on_tiles(function, *arrays, runner=both_ways, **options):
    """Load the arrays, apply `function`, and store what it gives."""

    def kernel(*tensors):
        results = function(*map(nl.load, tensors))
        outputs = []
        for tile in results if isinstance(results, tuple) else [results]:
            outputs.append(output(tile.shape, tile.dtype))
            nl.store(outputs[-1], tile)
        return tuple(outputs) if isinstance(results, tuple) else outputs[0]

    return runner(kernel, *arrays, **options)


def simulated(function, *arrays, **options):
    return nki.simulate_kernel(nki.jit(function, **ANYWHERE, **options), *arrays)


def close(actual, expected, tolerance=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)
