"""What published kernels do, and the SDK's reference does not show."""

import contextlib
import warnings

import numpy as np
import pytest
import scipy.special

import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
from localneuron.errors import DeviceWarning
from localneuron.kernels import interpreter as replay
from neuronxcc import nki
from nki_kernels.tiles import ANYWHERE, both_ways, close, normal, on_tiles, output, simulated

X = normal(6, 10)
ROWS, COLUMNS = np.mgrid[0:6, 0:10]


def test_a_paged_cache_is_read_and_written_through_its_table():
    cache, query, table = normal(9, 4, 2, 6), normal(6, 3), np.array([[7, 2, 5]], np.int32)

    def kernel(cache: nt.mutable_tensor, query, table):
        pages, keys, scores = nl.load(table), nl.ndarray((6, 12), np.float32), output((3, 12))
        for i in nl.affine_range(3):
            keys[:, nl.ds(4 * i, 4)] = nl.transpose(nl.load(cache[pages[0, i], :, 1, :]))
        nl.store(scores, nisa.nc_matmul(nl.load(query), keys))
        nl.store(cache[pages[0, 1], :, 0], nl.load(cache[pages[0, 0], :, 1]))
        return scores, cache

    scores, updated = simulated(kernel, cache.copy(), query, table)
    close(scores, query.T @ cache[table[0], :, 1].reshape(12, 6).T)
    cache[2, :, 0] = cache[7, :, 1]
    close(updated, cache)


def test_a_run_time_column_keeps_the_partitions():
    def kernel(x, places):
        out, where, tile = output((6, 10)), nl.load(places), nl.load(x)
        nisa.tensor_copy_dynamic_dst(dst=tile[:, where[0, 0]], src=nl.load(x[:, where[0, 1]]))
        tile[:, 0] = nisa.tensor_copy_dynamic_src(tile[:, where[0, 2]])
        nl.store(out, tile)
        return out

    close(both_ways(kernel, X, np.array([[3, 8, 5]], np.int32)), X[:, [5, 1, 2, 8, 4, 5, 6, 7, 8, 9]])


def test_a_run_time_block_is_not_taken_for_the_first():
    def kernel(x):
        nl.zeros((2, nl.par_dim(6), 10), np.float32)[nl.ones((1, 1), np.int32)]

    with pytest.raises(NotImplementedError, match="Choosing a block"):
        simulated(kernel, X)


def placed(at):
    return nl.ndarray((6, 256), np.float32, buffer=ncc.sbuf.mod_alloc(base_addr=at))


def test_an_allocator_that_counts_in_python_moves_once_for_each_traced_line():
    def kernel(x):
        out, free = output(x.shape), 0
        for i in nl.affine_range(100):
            halves = []
            for half in nl.static_range(2):
                halves.append(placed(free))
                free += 1024
                halves[half][...] = nl.load(x[nl.program_id(0), i, half])
            for half in nl.static_range(2):
                nl.store(out[nl.program_id(0), i, half], halves[1 - half])
        return out

    x = normal(2, 100, 2, 6, 256)
    close(nki.simulate_kernel(nki.jit(kernel, **ANYWHERE)[2], x), x[:, :, ::-1])


@pytest.mark.parametrize("step", [1024, -1024])
def test_an_address_may_follow_the_loops_index(step):
    def kernel(x):
        out, kept = output(x.shape), placed(0)
        kept[...] = nl.load(x)
        for i in nl.sequential_range(2):
            placed(1024 + i * step)[...] = 0
        nl.store(out, kept)
        return out

    with pytest.warns(DeviceWarning, match="overwritten") if step < 0 else contextlib.nullcontext():
        simulated(kernel, normal(6, 256))


def test_every_blocks_address_is_asked_for_at_the_declaration():
    def kernel(place):
        nl.ndarray((3, nl.par_dim(8), 4), np.float32, buffer=ncc.sbuf.alloc(place))

    with pytest.raises(SyntaxError, match=r"block \(2,\) is placed at \(0, 200000\)"):
        simulated(kernel, lambda idx, **_: (0, idx[0] * 100_000))
    with pytest.raises(SyntaxError, match=r"must give the integers \(start_partition, byte_addr\)"):
        simulated(kernel, lambda idx, **_: idx[0] * 16)


def test_block_dimensions_are_regrouped():
    def kernel(x):
        out, tiles = output((2, 2, 6, 2)), nl.ndarray((4, nl.par_dim(6), 10), np.float32)
        for i in nl.affine_range(4):
            tiles[i] = nl.load(x[i])
        for i, j in np.ndindex(2, 2):
            nl.store(out[i, j], nl.sum(tiles.reshape((2, 2, 6, 2, 5))[i, j], axis=2))
        return out

    x = normal(4, 6, 10)
    close(both_ways(kernel, x), x.reshape(2, 2, 6, 2, 5).sum(4))


def columns():
    return nl.arange(10)[None, :]


EXPRESSIONS = {
    "reshaped indices": (lambda t: t[nl.arange(6).reshape(6, 1), nl.expand_dims(nl.arange(10), 0)], X),
    "broadcast indices": (lambda t: nisa.iota(columns().broadcast_to((6, 10)), np.int32), COLUMNS),
    "cast indices": (lambda t: nl.multiply(t, columns().astype(np.float32)), X * COLUMNS),
    "rotary rates": (lambda t: nl.divide(t, 100.0 ** (columns() / 10)), X / 100 ** (COLUMNS / 10)),
    "harmonic rates": (
        lambda t: nl.add(t, 1 / (columns() + 1) + columns() ** 2),
        X + 1 / (COLUMNS + 1) + COLUMNS**2,
    ),
    "matmul grids": (
        lambda t: t + nl.gemm_grid().x[:6, :10] - nl.gemm_stationary_grid().p[:6, :10],
        X + COLUMNS - ROWS,
    ),
    "reductions": (lambda t: t / np.max(np.abs(t), axis=1, keepdims=True), X / abs(X).max(1, keepdims=True)),
    "choices": (lambda t: np.where(t > 0, t, 0.5), np.where(X > 0, X, 0.5)),
    "products": (lambda t: t @ np.transpose(t), X @ X.T),
    "boxed numbers": (lambda t: nisa.tensor_scalar(t * np.array(2.0), np.add, np.array(1)), 2 * X + 1),
    "scipy": (lambda t: nisa.activation(scipy.special.expit, t), scipy.special.expit(X)),
    "tile sizes": (lambda t: t + nki.tile_size.pmax, X + 128),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(name):
    function, expected = EXPRESSIONS[name]
    close(on_tiles(function, X, runner=simulated), expected)


def shuffle_tiles(seed, language, tiles):
    """Random masked writes between views that overlap, in a kernel or in NumPy."""
    random, is_kernel = np.random.default_rng(seed), language is nl

    def view(height, width):
        top, left = random.integers(7 - height), random.integers(11 - width)
        rows, columns = language.mgrid[0:height, 0:width]
        tile, is_reversed, is_sliced = tiles[random.integers(2)], *random.integers(2, size=2)
        if is_kernel and not is_sliced:
            return tile[top + rows, left + (width - 1 - columns if is_reversed else columns)]
        return tile[top : top + height, left : left + width][:, :: -1 if is_reversed else 1]

    for _ in range(10):
        height, width, edge = random.integers(2, 7), random.integers(2, 11), random.integers(6)
        rows, columns = language.mgrid[0:height, 0:width]
        masks = [True, rows < edge, (columns >= edge) & (rows > 0), rows + columns > edge, ~(columns == edge)]
        mask, x = masks[random.integers(5)], view(height, width)
        y = view(*(size if random.integers(2) else 1 for size in (height, width)))
        value = nl.subtract(x, y, mask=mask) if is_kernel else x - y
        for _ in range(random.integers(1, 3)):
            dst = view(height, width)
            dst[...] = value if is_kernel else np.where(mask, value, dst)
    return tuple(tiles)


def test_masked_writes_between_overlapping_views():
    warnings.filterwarnings("ignore", ".*start(ing)? at partition")  # Only the simulator runs these.
    for seed in range(40):
        expected = shuffle_tiles(seed, np, [X.copy(), X[::-1].copy()])
        actual = on_tiles(
            lambda *tiles, seed=seed: shuffle_tiles(seed, nl, tiles), X, X[::-1], runner=simulated
        )
        np.testing.assert_equal(actual, expected)


@pytest.mark.skipif(not replay._blas_controls(), reason="NumPy has another BLAS")
def test_blas_has_one_thread_only_while_a_kernel_runs():
    threads, seen = replay._blas_controls()[0], []
    before = threads()
    with pytest.raises(ZeroDivisionError):
        simulated(lambda x: (seen.append(threads()), 1 / 0), X)
    assert (seen, threads()) == ([1], before)
