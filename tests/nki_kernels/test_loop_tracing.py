"""The device traces a loop's body once, with a symbol for its index."""

import math

import numpy as np
import pytest

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
from localneuron.errors import DeviceError, DeviceWarning
from neuronxcc import nki
from nki_kernels.tiles import both_ways, close, normal, output, simulated

X = normal(4, 12)
SCALES = [2.0, 3.0, 5.0]


def smaller(x, i):
    return min(2, 3 - i)


AS_NUMBERS = {
    "list": lambda x, i: SCALES[i],
    "list slice": lambda x, i: SCALES[: i + 1],
    "dict": lambda x, i: {0: 1, 1: 2, 2: 3}[i],
    "array": lambda x, i: np.array(SCALES)[i],
    "by a comparison": lambda x, i: SCALES[i > 0],
    "membership": lambda x, i: i in (0, 2),
    "int": lambda x, i: int(i),
    "float": lambda x, i: float(i),
    "truth": lambda x, i: bool(i % 2),
    "min": smaller,
    "range": lambda x, i: range(i),
    "loop bound": lambda x, i: nl.affine_range(i + 1),
    "division": lambda x, i: math.ceil(i / 2),
    "power": lambda x, i: 2**i,
    "ufunc": lambda x, i: np.sqrt(i),
    "shape": lambda x, i: nl.zeros((4, i + 1), np.float32),
    "arange": lambda x, i: nl.arange(i + 1),
    "slice length": lambda x, i: x[:, i : 2 * i + 1],
    "open slice": lambda x, i: x[:, i:],
    "stride": lambda x, i: nl.arange(4)[None, :] * i,
}


@pytest.mark.parametrize("name", AS_NUMBERS)
def test_only_static_range_gives_python_numbers(name):
    def kernel(x, loop):
        out = output(x.shape)
        for i in loop(3):
            AS_NUMBERS[name](x, i)
        nl.store(out, 1)
        return out

    for loop in (nl.affine_range, nl.sequential_range):
        with pytest.raises(TypeError, match="cannot be interpreted as") as caught:
            simulated(kernel, X, loop)
        assert isinstance(caught.value, DeviceError) and caught.value.source.file == __file__
    assert simulated(kernel, X, nl.static_range).all()


def scaled_in_a_helper(tile):
    for i in range(3):
        tile[:, i] *= SCALES[i]


def total_of(numbers):
    total = 0
    for i in range(len(numbers)):
        total += numbers[i]
    return total


def test_pythons_range_is_a_device_loop_wherever_tensors_go():
    def direct(x):
        for i in range(3):
            SCALES[i]

    def conditional(x):
        for i in range(3):
            nl.load(x) * (2 if i == 0 else 3)

    def by_program(x):
        SCALES[nl.program_id(0)]

    def plain_python(x):
        out = output(x.shape)
        nl.store(out, total_of([SCALES[i] for i in range(2)]))
        return out

    for kernel in (direct, conditional, by_program, lambda x: nki.jit(scaled_in_a_helper)(nl.load(x))):
        with pytest.raises(SyntaxError, match="cannot be interpreted as"):
            nki.simulate_kernel(nki.jit(kernel)[2], X)
    assert (simulated(plain_python, X) == 5).all()


def test_a_helper_that_gets_a_tile_is_traced():
    def kernel(x):
        scaled_in_a_helper(nl.load(x))

    with pytest.raises(SyntaxError, match="'LoopVar' object cannot be interpreted as an integer"):
        simulated(kernel, X)


def test_what_an_index_can_do():
    def kernel(x):
        out = output(x.shape)
        for i in nl.affine_range(3):
            start, end = np.int64(4) * i, (i + 1) * 4
            assert i == 2 or end < 12, f"trip {i}"
            tile = nl.ndarray((4, end - start), np.float32, name=f"tile_{i}")
            if i % 2 == 0:
                width = 4
                tile[...] = nl.load(x[:, start : start + width]) * i
            else:
                width = 2
                tile[...] = nisa.iota(nl.arange(start, end)[None, :] // width, np.int32).broadcast_to((4, 4))
            nl.store(out[:, nl.ds(start, 4)], tile, mask=(i // 2 < 2) & ~(i > 2))
        return out

    close(both_ways(kernel, X), np.hstack([0 * X[:, :4], np.tile([2, 2, 3, 3], (4, 1)), 2 * X[:, 8:]]))


def test_a_python_counter_is_reset_in_every_iteration():
    def kernel(x, loop):
        out, offset = output(x.shape), 0
        for i in loop(3):
            nl.store(out[:, nl.ds(4 * i, 4)], nl.load(x[:, nl.ds(offset, 4)]))
            offset += 4
        return out, offset

    with pytest.warns(DeviceWarning, match="'offset' does not change from one trip"):
        result, offset = simulated(kernel, X, nl.sequential_range)
    np.testing.assert_equal((result, offset), (np.tile(X[:, :4], 3), 4))
    np.testing.assert_equal(simulated(kernel, X, nl.static_range), (X, 12))


def test_a_rebound_tile_is_reset_in_every_iteration():
    def kernel(x):
        out, total, kept = output((3, *x.shape)), nl.load(x), nl.load(x)
        for i in nl.sequential_range(3):
            kept = nl.copy(kept, dtype=np.float32)  # As AWS's kernels do, to no harm.
            total = total + kept
            nl.store(out[i], total)
        return out

    with pytest.warns(DeviceWarning, match="shadowing local tensor 'total'"):
        close(simulated(kernel, X), np.stack([2 * X] * 3))


def test_a_number_chosen_by_a_branch_cannot_leave_it():
    def kernel(x, loop):
        out = output(x.shape)
        for i in loop(3):
            scale = 1.0
            if i == 1:
                scale = 2.0
            nl.store(out[:, nl.ds(4 * i, 4)], scale)
        return out

    with pytest.raises(SyntaxError, match="'scale' is referenced outside of its parent scope"):
        simulated(kernel, X, nl.affine_range)
    assert simulated(kernel, X, nl.static_range)[0].tolist() == [1] * 4 + [2] * 4 + [1] * 4
