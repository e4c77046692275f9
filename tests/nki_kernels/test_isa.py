"""`nki.isa` and direct allocation against NumPy."""

import numpy as np
import pytest

import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
from nki_kernels.tiles import both_ways, close, normal, on_tiles, output

X, Y, COLUMN = normal(32, 12), normal(32, 12, seed=1), normal(32, 1)


def all_close(actual, *expected):
    for result, wanted in zip(actual, expected, strict=True):
        close(result, wanted)


def test_matmuls_accumulate_in_fp32_and_flatten_free_dimensions():
    def products(a, b):
        total = nl.ndarray((12, 12), np.float32, buffer=nl.psum)
        for i in nl.affine_range(2):
            total += nisa.nc_matmul(a, b, tile_position=(0, 64 * i), tile_size=(32, 64))
        return total, nisa.nc_matmul(moving=b.reshape((32, 3, 4)), stationary=a[:, 0:5]), nisa.nc_transpose(a)

    a, b = X.astype(nl.bfloat16), Y.astype(nl.bfloat16)
    exact = a.astype(np.float64).T @ b.astype(np.float64)
    all_close(on_tiles(products, a, b), 2 * exact, exact[:5].reshape(5, 3, 4), a.T.astype(np.float32))


def test_the_double_row_mode_contracts_two_axes():
    a, b = normal(8, 2, 4, dtype=nl.float8_e4m3), normal(8, 2, 6, dtype=nl.float8_e4m3)
    result = on_tiles(
        lambda a, b: nisa.nc_matmul(a, b, perf_mode="double_row_gen3"), a, b, platform_target="trn2"
    )
    close(result, np.einsum("krm,krn->mn", a.astype(float), b.astype(float)))


def test_the_scalar_engine_accumulates_across_instructions():
    def activations(x, y, c):
        sums = nl.ndarray((32, 2), np.float32)
        first = nisa.activation(
            np.exp, x, bias=c, scale=0.5, reduce_op=np.add, reduce_cmd=nisa.reduce_cmd.reset_reduce
        )
        nisa.activation(
            nl.copy, y, reduce_op=nl.add, reduce_cmd=nisa.reduce_cmd.reduce, reduce_res=sums[:, 0]
        )
        second = nisa.activation_reduce(np.square, x, reduce_op=np.add, reduce_res=sums[:, 1], scale=c)
        return first, second, sums

    first, second = np.exp(X / 2 + COLUMN), (X * COLUMN) ** 2
    all_close(
        on_tiles(activations, X, Y, COLUMN), first, second, np.stack([(first + Y).sum(1), second.sum(1)], 1)
    )


def test_the_vector_engine():
    def instructions(x, y, c):
        peak = nl.ndarray((32, 1), np.float32)
        return (
            nisa.tensor_tensor(x.reshape((32, 3, 4)), y, np.subtract),
            nisa.tensor_scalar(x, np.subtract, c, reverse0=True, op1=np.multiply, operand1=3),
            nisa.tensor_scalar(x, nl.abs, 0),
            nisa.scalar_tensor_tensor(
                data=x, op0=np.add, operand0=c, op1=np.subtract, operand1=y, reverse1=True
            ),
            nisa.tensor_scalar_reduce(
                data=x, op0=np.multiply, operand0=2.0, reduce_op=nl.max, reduce_res=peak
            ),
            peak,
            nisa.tensor_reduce(np.min, x, axis=(1,), negate=True),
            nisa.tensor_partition_reduce(np.add, x),
            nisa.reciprocal(x),
            nisa.tensor_tensor_scan(x, y, c, np.maximum, np.minimum)[:, 0:1],
            nisa.bn_aggr(nisa.bn_stats(x[:, 0:11])),
        )

    all_close(
        on_tiles(instructions, X, Y, COLUMN),
        (X - Y).reshape(32, 3, 4),
        (COLUMN - X) * 3,
        abs(X),
        Y - (X + COLUMN),
        2 * X,
        2 * X.max(1, keepdims=True),
        -X.min(1, keepdims=True),
        X.sum(0, keepdims=True),
        1 / X,
        np.minimum(np.maximum(X[:, :1], COLUMN), Y[:, :1]),
        np.stack([X[:, :11].mean(1), X[:, :11].var(1)], 1),
    )


def test_generating_and_selecting():
    def instructions(x, y):
        row, column = nl.mgrid[0:32, 0:12]
        chosen = nl.copy(y)
        nisa.tensor_copy_predicated(
            src=x, dst=chosen, predicate=nl.greater(x, 0, dtype=np.uint8), reverse_pred=True
        )
        return (
            nisa.iota(5 - 2 * row + column, np.int32),
            nisa.memset((3, 4), 0.25, nl.float16),
            nisa.affine_select(row - 4 < column, x, -9.0),
            nisa.affine_select(row == column, x, 0),
            chosen,
            nisa.dropout(x, nisa.iota(nl.arange(32)[:, None], np.float32)),
        )

    row, column = np.mgrid[0:32, 0:12]
    selected = np.where(row - 4 < column, X, -9), X * (row == column), np.where(X > 0, Y, X), X * (row == 0)
    all_close(on_tiles(instructions, X, Y), 5 - 2 * row + column, np.full((3, 4), 0.25), *selected)


def test_range_select_chains_its_maximum():
    def selected(x, low, high):
        peak = nl.ndarray((32, 1), np.float32)
        bounds = {"comp_op0": np.greater_equal, "comp_op1": np.less, "bound0": low, "bound1": high}
        first = nisa.range_select(on_true_tile=x[:, :6], reduce_cmd=nisa.reduce_cmd.reset_reduce, **bounds)
        nisa.range_select(
            on_true_tile=x[:, 6:], range_start=6, reduce_cmd=nisa.reduce_cmd.reduce, reduce_res=peak, **bounds
        )
        return first, peak

    low = np.arange(32, dtype=np.float32)[:, None] % 8
    expected = np.where((np.arange(12) >= low) & (np.arange(12) < low + 3), X, nl.fp32.min)
    all_close(
        on_tiles(selected, X, low, low + 3, platform_target="trn2"),
        expected[:, :6],
        expected.max(1, keepdims=True),
    )


def test_the_sixteen_largest_with_their_positions():
    def largest(x):
        places = nl.ndarray((32, 8), np.uint32)
        first = nisa.max8(src=x)
        rest = nisa.nc_match_replace8(data=x, vals=first, imm=-np.inf, dst_idx=places)
        second = nisa.max8(src=rest)
        return first, second, places, nisa.nc_find_index8(data=x, vals=second)

    x = normal(32, 40)
    order, values = np.argsort(-x), -np.sort(-x)
    all_close(on_tiles(largest, x), values[:, :8], values[:, 8:16], order[:, :8], order[:, 8:16])


def test_gathers_and_shuffles():
    places = np.random.default_rng(0).integers(0, 6, (32, 2)).astype(np.uint16)

    def moved(x, places):
        rolled, spread = nl.copy(x), nl.zeros(x.shape, x.dtype)
        nisa.nc_stream_shuffle(rolled, rolled, [255] + list(range(31)))  # noqa: RUF005
        nisa.nc_stream_shuffle(x[0:1], spread, [0] * 32, mask=nl.arange(32)[:, None] < 20)
        pairs = nisa.local_gather(x, nl.multiply(places, 2, dtype=np.uint16), 2, 20)
        return nl.gather_flattened(x, places.astype(np.uint32)), pairs, rolled, spread

    groups = [X[g].reshape(16, 6, 2)[:, places[g].flatten("F")[:20]] for g in (slice(16), slice(16, 32))]
    shuffled = X[[0, *range(31)]], X[0] * (np.arange(32)[:, None] < 20)
    all_close(
        on_tiles(moved, X, places),
        np.take_along_axis(X, places.astype(int), 1),
        np.concatenate(groups),
        *shuffled,
    )


def test_offsets_that_are_read_from_a_tile():
    def moved(x, offsets):
        row, column = nl.mgrid[0:32, 0:2]
        read, written = nl.ndarray((32, 3, 2), x.dtype), nl.zeros(x.shape, x.dtype)
        for i in nl.affine_range(3):
            read[:, i] = nisa.tensor_copy_dynamic_src(x[row, offsets[0, i] + column])
            nisa.tensor_copy_dynamic_dst(dst=written[row, column + offsets[0, i]], src=x[:, 0:2])
        return read, written

    written = np.zeros_like(X)
    written[:, [7, 8, 0, 1, 4, 5]] = np.tile(X[:, :2], 3)
    all_close(on_tiles(moved, X, np.array([[7, 0, 4]], np.int32)), X[:, [[7, 8], [0, 1], [4, 5]]], written)


def test_dma_skips_casts_and_transposes():
    def kernel(x):
        copied, gathered, scattered, turned = (
            output((384,), np.float16),
            output((16, 12)),
            output(x.shape),
            output((4, 3, 32)),
        )
        nisa.dma_copy(dst=copied, src=x)
        rows, column = nisa.iota(3 * nl.arange(16)[:, None], np.int32), nl.mgrid[0:16, 0:12].x
        tile = nisa.memset((16, 12), -1, np.float32)
        nisa.dma_copy(dst=tile, src=x[rows, column], oob_mode=nisa.oob_mode.skip)
        nl.store(gathered, tile)
        nl.store(scattered, 0)
        nisa.dma_copy(dst=scattered[rows, column], src=tile, oob_mode=nisa.oob_mode.skip)
        nl.store(turned, nisa.dma_transpose(x.reshape((32, 3, 4))))
        return copied, gathered, scattered, turned

    gathered = np.concatenate([X[::3], -np.ones((5, 12))])
    scattered = X * (np.arange(32)[:, None] % 3 == 0)
    all_close(both_ways(kernel, X), X.astype(np.float16).ravel(), gathered, scattered, X.reshape(32, 3, 4).T)


@pytest.mark.parametrize("is_forced", [False, True])
def test_an_allocated_kernel_reuses_its_buffers_in_turn(is_forced):
    asked = []

    def behind(idx, pdim_size, fdim_size):
        asked.append((idx, pdim_size, fdim_size))
        return 64, 4096 + idx[0] % 2 * fdim_size

    def kernel(x):
        out, shape = output((4, 12, 12)), (4, nl.par_dim(32), 12)
        zero = nl.ndarray((32, 1), np.float32, buffer=ncc.sbuf.mod_alloc(base_addr=8000))
        loaded = nl.ndarray(shape, x.dtype, buffer=ncc.sbuf.mod_alloc(base_addr=0, num_free_tiles=(2,)))
        bent = nl.ndarray(shape, x.dtype, buffer=ncc.sbuf.alloc(behind))
        total = nl.ndarray((4, nl.par_dim(12), 12), np.float32, buffer=ncc.psum.mod_alloc(base_bank=7))
        zero[...] = 0
        for i in nl.affine_range(4):
            loaded[i] = nl.load(x[i])
            bent[i] = nisa.activation(np.tanh, loaded[i], bias=zero)
            total[i] += nisa.nc_matmul(loaded[i], bent[i])
            nl.store(out[i], total[i])
        return out

    x = normal(4, 32, 12)
    close(both_ways(ncc.force_auto_alloc(kernel) if is_forced else kernel, x), x.swapaxes(1, 2) @ np.tanh(x))
    assert set(asked) == (set() if is_forced else {((i,), 32, 48) for i in range(4)})
