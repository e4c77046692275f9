"""`nki.language` against NumPy and PyTorch."""

import functools
import pickle

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
from neuronxcc import nki
from nki_kernels import subjects
from nki_kernels.tiles import ANYWHERE, both_ways, close, normal, on_tiles, output, simulated

X, Y = normal(6, 10), normal(6, 10, seed=1)
POSITIVE = np.abs(X) + 0.1
INTEGERS = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 6, 10)).astype(np.int32)


def gelu(x):
    return x * scipy.special.ndtr(x)


def silu(x):
    return x * scipy.special.expit(x)


def slope(function):
    return lambda x: (function(x + 1e-6) - function(x - 1e-6)) / 2e-6


UNARY = {
    **{name: getattr(np, name) for name in "abs negative sign trunc floor ceil exp cos sin tan tanh".split()},
    **{name: getattr(np, name) for name in "arctan square reciprocal log sqrt".split()},
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": scipy.special.expit,
    "relu": lambda x: x.clip(0),
    "gelu": gelu,
    "gelu_dx": slope(gelu),
    "gelu_apprx_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "silu": silu,
    "silu_dx": slope(silu),
    "erf": scipy.special.erf,
    "erf_dx": slope(scipy.special.erf),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
}


@pytest.mark.parametrize("name", UNARY)
def test_functions(name):
    x = POSITIVE if name in ("log", "sqrt", "rsqrt") else X.clip(-1.5, 1.5)
    close(on_tiles(getattr(nl, name), x, runner=simulated), UNARY[name](x.astype(np.float64)))


@pytest.mark.parametrize(
    "name",
    "add subtract multiply divide power maximum minimum mod fmod equal not_equal greater greater_equal less "
    "less_equal logical_and logical_or logical_xor".split(),
)
def test_operators_broadcast_either_way(name):
    def every(x, y):
        function = getattr(nl, name)
        return (
            function(x, y),
            function(x, 1.5),
            function(2, y),
            function(x[:, 0], y),
            function(x[0:1], y[:, 2]),
        )

    x, y = POSITIVE.round(), Y.round() + 0.5
    pairs = (x, y), (x, 1.5), (2, y), (x[:, :1], y), (x[:1], y[:, 2:3])
    with np.errstate(all="ignore"):
        for actual, pair in zip(on_tiles(every, x, y, runner=simulated), pairs, strict=True):
            close(actual, getattr(np, name)(*pair))


def test_bit_operations_and_32_bit_sums_are_exact():
    a, b = INTEGERS
    results = on_tiles(lambda a, b: (a & b, a | b, a ^ b, ~a, a << 3, a >> 3, a + b, a * 3), a, b)
    expected = a & b, a | b, a ^ b, ~a, a << 3, (a.view(np.uint32) >> 3).view(np.int32), a + b, a * 3
    np.testing.assert_equal(results, expected)


def test_other_integer_arithmetic_passes_through_fp32():
    x = np.full((1, 2), 2**24 + 1, np.int32)
    assert on_tiles(lambda x: nl.maximum(x, 0), x).tolist() == [[2**24] * 2]
    halves = np.array([[0.5, 1.5, -2.5, 300]], np.float32)
    assert on_tiles(lambda x: x.astype(np.int8), halves).tolist() == [[0, 2, -2, 127]]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.int32, np.float16, np.float16),
        (np.uint16, nl.tfloat32, nl.tfloat32),
        (np.float32, nl.tfloat32, np.float32),
        (np.float16, nl.bfloat16, np.float32),
        (nl.float8_e4m3, np.float16, np.float16),
        (nl.float8_e4m3, nl.bfloat16, nl.bfloat16),
        (nl.float8_e4m3, nl.float8_e5m2, nl.bfloat16),
        (np.uint8, np.uint16, np.uint16),
        (np.int8, np.uint8, np.int16),
        (np.int8, np.uint16, np.int32),
        (np.int32, np.uint32, np.float32),
        (np.int8, 2, np.int32),
        (np.float16, 1.2, np.float32),
        (np.float16, np.float16(2), np.float16),
    ],
)
def test_promotion(a, b, expected):
    def total():
        return nl.ones((2, 2), a) + (b if np.isscalar(b) else nl.ones((2, 2), b))

    assert on_tiles(total, runner=simulated).dtype == expected


@pytest.mark.parametrize("dtype", [nl.bfloat16, nl.float16, nl.float8_e4m3, nl.float8_e5m2])
def test_narrow_floats_round_once_at_their_destination(dtype):
    def rounded(x, y):
        narrow = nl.ndarray(x.shape, dtype)
        narrow[...] = x * y
        wide = nl.ndarray(x.shape, np.float32)
        wide[...] = nl.multiply(narrow, narrow)
        return narrow.astype(np.float32), wide

    narrow, wide = on_tiles(rounded, X, Y)
    expected = (X * Y).astype(dtype).astype(np.float32)
    np.testing.assert_equal((narrow, wide), (expected, expected * expected))


def test_tf32_and_the_range_of_fp8():
    result = nl.static_cast(on_tiles(lambda x: x.astype(nl.tfloat32), POSITIVE), np.float32)
    np.testing.assert_equal(result, POSITIVE.astype(np.float16))  # Which has as many mantissa bits.
    assert float(ml_dtypes.finfo(nl.float8_e4m3).max) == 240


def test_the_simulator_keeps_custom_floats_in_fp32_until_their_bits_are_read():
    def through(x):
        narrow = x.astype(nl.bfloat16)
        kept = narrow.astype(np.float32)
        return kept, x.astype(np.float16).astype(np.float32), nl.copy(narrow.view(np.uint16))

    kept, half, bits = on_tiles(through, X, runner=simulated)
    np.testing.assert_equal((kept, half), (X, X.astype(np.float16)))
    np.testing.assert_equal(bits, X.astype(nl.bfloat16).view(np.uint16))


@pytest.mark.parametrize("name", ["max", "min", "sum", "prod", "mean", "var", "all"])
def test_reductions_keep_two_dimensions(name):
    x, function, expected = normal(5, 3, 4).round(), getattr(nl, name), getattr(np, name)
    last, both, middle = on_tiles(
        lambda x: (function(x, 2), function(x, [1, 2]), function(x, (1,), keepdims=True)), x
    )
    close(last, expected(x, 2))
    close(both, expected(x, (1, 2))[:, None])
    close(middle, expected(x, 1, keepdims=True))


def test_composites():
    def composites(x, y):
        row, column = nl.mgrid[0:6, 0:10]
        chosen = nl.where(x > 0, x, -7.0), nl.where(row >= column, x, y), x + column
        return nl.softmax(x, 1), nl.rms_norm(x, y[0:1], 1, 10), nl.matmul(x, nl.transpose(y)), *chosen

    expected = [
        scipy.special.softmax(X, 1),
        X / np.sqrt((X * X).mean(1, keepdims=True) + 1e-6) * Y[0],
        X @ Y.T,
    ]
    expected += [np.where(X > 0, X, -7), np.where(np.tri(6, 10), X, Y), X + np.arange(10)]
    for actual, wanted in zip(on_tiles(composites, X, Y), expected, strict=True):
        close(actual, wanted)


def test_index_tiles_regroup_overlap_and_reverse():
    def views(x):
        p, window, offset = nl.mgrid[0:6, 0:4, 0:3]
        row, column = nl.arange(6)[:, None], nl.arange(10)[None, :]
        turned = nl.ndarray((6, 10), x.dtype)
        p2, a, b = nl.mgrid[0:6, 0:2, 0:5]
        turned[p2, b * 2 + a] = x[p2, a * 5 + b]
        return (
            nl.max(x[p, 2 * window + offset], 2),
            x[row, 9 - column],
            turned,
            x[:, 1::3],
            x[row, column // 2],
        )

    pooled, reversed_, turned, strided, doubled = on_tiles(views, X)
    close(pooled, np.lib.stride_tricks.sliding_window_view(X, 3, 1)[:, ::2].max(2))
    close(reversed_, X[:, ::-1])
    close(turned, X.reshape(6, 2, 5).swapaxes(1, 2).reshape(6, 10))
    close(strided, X[:, 1::3])
    close(doubled, X[:, :5].repeat(2, 1))


def test_shapes_of_views():
    def kernel(x):
        tile, blocks = nl.load(x[0]), nl.zeros((2, nl.par_dim(6), 3, 4), np.float32)
        assert x[1].shape == [6, 10] and x[:, 1, 0:2].shape == (3, 2) and x[..., 0].shape == (3, 6)
        assert (tile[:, 3].shape, tile[0].shape, tile[0, 0].shape) == ((6, 1), (1, 10), (1, 1))
        assert (
            blocks[1].shape == (6, 3, 4)
            and blocks[1, :, 2].shape == (6, 4)
            and blocks[:, :, 0].shape == (2, 6, 4)
        )
        assert nl.load(x[0, :, 0]).shape == (6, 1) and nl.load(x[0, 0, 0]).shape == (1, 1)
        assert tile.view(np.uint8).shape == (6, 40) and tile.expand_dims(2).shape == (6, 10, 1)
        assert (tile.ndim, tile.itemsize, tile.dtype) == (2, 4, np.float32) and isinstance(tile, nki.tensor)
        out = output((60,), np.uint32)
        nl.store(out.reshape((6, 10)), tile.view(np.uint16).view(np.uint32))
        return out

    x = normal(3, 6, 10)
    np.testing.assert_equal(both_ways(kernel, x), x[0].view(np.uint32).ravel())


def test_a_mask_limits_what_an_assignment_changes():
    def masked(x):
        row, column = nl.mgrid[0:6, 0:10]
        box, slanted, named, added, switch = (nl.full(x.shape, 9, np.float32) for _ in range(5))
        box[...] = nl.negative(x, mask=(row <= 3) & (2 * column < 9))
        slanted[...] = nl.negative(x, mask=(row > column) | (column == 8))
        result = nl.negative(x, mask=~(row >= 3))
        named[...] = result
        added += nl.negative(x, mask=column > 6)
        for i in nl.affine_range(2):
            part = slice(None), nl.ds(5 * i, 5)
            switch[part] = nl.copy(x[part], mask=i == 0)
            switch[part] = nl.abs(x[part], mask=(i > 0) & True)
        return (
            box,
            slanted,
            named,
            added,
            switch,
            nl.sum(x, 1, mask=column <= row),
            nl.mean(x, 1, mask=column < 4),
        )

    row, column = np.mgrid[0:6, 0:10]
    masks = (row <= 3) & (column < 5), (row > column) | (column == 8), row < 3
    expected = [np.where(mask, -X, 9) for mask in masks] + [
        9 - X * (column > 6),
        np.where(column < 5, X, abs(X)),
    ]
    expected += [np.tril(X).sum(1, keepdims=True), X[:, :4].mean(1, keepdims=True)]
    for actual, wanted in zip(on_tiles(masked, X), expected, strict=True):
        close(actual, wanted)


def test_a_mask_keeps_a_flat_index_in_bounds():
    def kernel(x):
        out, place = output(x.shape), nl.arange(8)[:, None] * 7 + nl.arange(7)[None, :]
        for i in range(2):
            inside = i * 56 + place < x.shape[0]
            nl.store(out[i * 56 + place], nl.load(x[i * 56 + place], mask=inside) * 2, mask=inside)
        return out

    close(both_ways(kernel, normal(75)), normal(75) * 2)


def test_a_matmul_with_ragged_edges_masks_its_operands():
    def kernel(a, b):
        (rows, depth), columns = a.shape, b.shape[1]
        out, p, f = output((rows, columns)), nl.arange(16)[:, None], nl.arange(16)[None, :]
        for i in nl.affine_range(2):
            total = nl.zeros((16, 16), np.float32, buffer=nl.psum)
            for k in nl.affine_range(3):
                left_mask = (i * 16 + p < rows) & (k * 16 + f < depth)
                right_mask = (k * 16 + p < depth) & (f < columns)
                left = nl.load(a[i * 16 + p, k * 16 + f], mask=left_mask)
                total += nl.matmul(left[left_mask], nl.load(b[k * 16 + p, f], mask=right_mask)[right_mask])
            nl.store(out[i * 16 + p, f], total, mask=(i * 16 + p < rows) & (f < columns))
        return out

    close(both_ways(kernel, normal(21, 37), normal(37, 11)), normal(21, 37) @ normal(37, 11))


def test_indirect_rows_are_read_written_and_accumulated():
    def kernel(x, rows):
        gathered, added, picked = output((4, 10)), output(x.shape), output((1, 10))
        index, column = nl.load(rows[nl.arange(4)[:, None]]), nl.arange(10)[None, :]
        tile = nl.load(x[index[nl.arange(4)[:, None], 0], column])
        nl.store(gathered, tile)
        nl.store(added, 1.0)
        nl.atomic_rmw(added[index, column], tile, np.add)
        nl.store(picked, nl.load(x[index[1, 0], column]))
        return gathered, added, picked

    rows = np.array([5, 2, 5, 0], np.int32)
    gathered, added, picked = both_ways(kernel, X, rows)
    close(gathered, X[rows])
    close(added, 1 + X * np.bincount(rows)[:, None])
    close(picked, X[2:3])
    with pytest.raises(IndexError, match="index 70 is out of bounds for axis 0 with size 60"):
        simulated(kernel, X, rows + 2)
    with pytest.raises(RuntimeError, match="status=1006"):
        nki.baremetal(kernel, **ANYWHERE)(X, rows + 2)


def test_in_place_operators_and_views_that_helpers_write_through():
    def halve(view):
        view[...] = view / 2

    def updated(x, y):
        x += y
        x[:, 0:4] *= 3
        x[:, 4] -= y[:, 0]
        halve(x[0:2][:, 5:])
        x[0, 0] = 8
        y[...] = x[0:1]
        return x, y

    x = X + Y
    x[:, :4] *= 3
    x[:, 4] -= Y[:, 0]
    x[0:2, 5:] /= 2
    x[0, 0] = 8
    actual = on_tiles(updated, X, Y)
    close(actual[0], x)
    close(actual[1], x[:1].repeat(6, 0))


def running_maximum(x):
    for i in nl.affine_range(3):
        peak = nl.loop_reduce(x[:, i], np.max, [i])
    return peak


def test_loop_reduce_folds_into_its_destination():
    def kernel(x):
        out, tile = output((6, 3)), nl.load(x)
        fresh, named = nl.ndarray((6, 1), np.float32), nl.full((6, 1), 100, np.float32)
        for i in nl.affine_range(10):
            fresh[...] = nl.loop_reduce(tile[:, i], op=np.min, loop_indices=[i], mask=i > 0)
            named = nl.loop_reduce(tile[:, i], op=np.add, loop_indices=[i])
        for column, result in enumerate([fresh, named, running_maximum(tile)]):
            nl.store(out[:, column], result)
        return out

    close(both_ways(kernel, X), np.stack([X[:, 1:].min(1), 100 + X.sum(1), X[:, :3].max(1)], 1))


def test_instances_share_their_outputs_and_reduce_across_the_grid():
    def kernel(x):
        out, i, j = output(x.shape), nl.program_id(0), nl.program_id(axis=1)
        assert (nl.program_ndim(), nl.num_programs(), nl.num_programs(axes=1)) == (2, 6, 2)
        tile = nl.load(x[i, j])
        nl.store(out[i, j], tile - nl.all_reduce(tile, np.add, 0) + nl.all_reduce(tile, np.max, (0, 1)) + j)
        return out

    x = normal(3, 2, 4, 5)
    expected = x - x.sum(0) + x.max((0, 1)) + np.arange(2)[:, None, None]
    close(both_ways(kernel, x, grid=(3, 2)), expected)


def test_random_numbers_follow_the_seed():
    def draws():
        nl.random_seed(5)
        first, second = nl.rand((64, 64)), nl.rand((64, 64))
        nl.random_seed(nl.full((1, 1), 5, np.int32))
        return first, second, nl.rand((64, 64)), nl.dropout(nl.ones((64, 64), np.float32), 0.25)

    first, second, again, dropped = on_tiles(draws)
    assert (first == again).all() and (first != second).any() and abs(first.mean() - 0.5) < 0.02
    assert set(dropped.flat) == {0, 1} and abs(dropped.mean() - 0.75) < 0.03


def test_constants_transposing_loads_and_annotations():
    def kernel(x):
        out = output((10, 6))
        turned: nt.tensor[10, 6] = nl.load_transpose2d(x)
        by_hand = nisa.nc_matmul(
            nl.load(x), nl.load(nl.shared_identity_matrix(6, np.float32)), is_transpose=True
        )
        nl.store(
            out, turned + by_hand + nl.load(nl.shared_constant(np.arange(60).reshape(10, 6), np.float16))
        )
        return out

    close(both_ways(kernel, X), 2 * X.T + np.arange(60).reshape(10, 6))


def test_simulation_prints_as_it_goes(capsys):
    def kernel(x):
        out = output(x.shape)
        nl.device_print("doubled:", nl.load(x) * 2)
        print("after")
        nl.store(out, 0)
        return out

    simulated(kernel, np.array([[1, 2]], np.float32))
    assert capsys.readouterr().out == "doubled:\n[[2. 4.]]\nafter\n"


def test_whole_kernels():
    xt, y = normal(256, 256), normal(256, 1024)
    for kernel, *options in (
        [subjects.matmul_reloading],
        [subjects.matmul_in_strips, 2],
        [subjects.matmul_in_blocks, 2, 2, 1],
    ):
        close(nki.simulate_kernel(kernel, xt, y, *options), xt.T @ y, 1e-4)
    x, gain, shift = normal(150, 700), normal(700), normal(700, seed=1)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + shift
    for with_statistics in (False, True):
        close(subjects.layer_norm(x, gain, shift, with_statistics), expected, 1e-4)


def test_a_chunked_scan_is_the_recurrence():
    step, signal, rates = abs(normal(128, 24)), normal(128, 24, seed=1), -abs(normal(128, 3))
    gains, readouts, state, expected = normal(3, 24), normal(3, 24, seed=1), 0, []
    for t in range(24):
        state = np.exp(step[:, t, None] * rates) * state + (step * signal)[:, t, None] * gains[:, t]
        expected.append(state @ readouts[:, t])
    close(subjects.selective_scan(step, signal, rates, gains, readouts, chunk=8), np.stack(expected, 1), 1e-4)


@nki.jit
def scaled(x, factor):
    result = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nl.store(result, nl.load(x) * factor)
    return result


def test_a_kernel_can_be_pickled_and_partly_applied():
    kernel = functools.partial(pickle.loads(pickle.dumps(scaled)), factor=3.0)
    close(nki.simulate_kernel(kernel, X), X * 3)
