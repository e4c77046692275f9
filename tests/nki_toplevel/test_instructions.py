"""What each instruction, view and function computes, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import nki
import nki.isa as nisa
import nki.language as nl
from nki_toplevel.bodies import into, normal, run, stored

X, Y, V = normal(32, 16), normal(32, 16, seed=1), normal(32, 1, seed=2)
F32, I32, U32, SHAPE = nl.float32, nl.int32, nl.uint32, X.shape
COMMAND, ROW, COLUMN = nisa.reduce_cmd, *np.indices(SHAPE)


def like(instruction, *args, **options):
    return into(instruction, SHAPE, F32, *args, **options)


def accumulated(instruction, *args, **options):
    like(instruction, *args, reduce_res=(total := nl.ndarray((32, 1), F32)), **options)
    return total


def predicated(x, y, v):
    nisa.tensor_copy_predicated(y, x, nl.greater(x, 0, nl.uint8), reverse_pred=True)
    return y


def chained_sums(x, y, v):
    like(nisa.activation, nl.square, x, reduce_op=nl.add, reduce_cmd=COMMAND.reset_reduce)
    return accumulated(nisa.activation, nl.copy, y, reduce_op=nl.add, reduce_cmd=COMMAND.reduce)


def overlapping_sums(x, y, v):
    total = nl.ndarray((16, 24), F32, nl.psum)
    nisa.nc_matmul(total[:, :16], x, y)
    nisa.nc_matmul(total[:, 8:], x, y)
    return total


def positions(x):
    return into(nisa.iota, (32, 4), U32, [[3, 4]], 1)


CASES = {
    "tensor_scalar": (
        lambda x, y, v: like(nisa.tensor_scalar, x, nl.subtract, v, True, nl.multiply, 2),
        (V - X) * 2,
    ),
    "other shapes": (
        lambda x, y, v: like(nisa.tensor_tensor, x.reshape((32, 2, 8)), y.reshape((32, 4, 4)), nl.add),
        X + Y,
    ),
    "scalar_tensor_tensor": (
        lambda x, y, v: like(nisa.scalar_tensor_tensor, x, nl.multiply, v, nl.subtract, y),
        X * V - Y,
    ),
    "its sum": (
        lambda x, y, v: accumulated(
            nisa.scalar_tensor_tensor, x, nl.add, 1, nl.multiply, y, reduce_cmd=COMMAND.reset_reduce
        ),
        ((X + 1) * Y).sum(1, keepdims=True),
    ),
    "activation": (lambda x, y, v: like(nisa.activation, nl.exp, x, v, 0.5), np.exp(X / 2 + V)),
    "accumulators": (chained_sums, (X * X + Y).sum(1, keepdims=True)),
    "load_reduce": (
        lambda x, y, v: accumulated(
            nisa.tensor_scalar_reduce,
            x,
            nl.add,
            1,
            nl.add,
            reduce_cmd=COMMAND.load_reduce,
            reduce_init=v,
            reduce_res_negate=True,
        ),
        -V - (X + 1).sum(1, keepdims=True),
    ),
    "cumulative": (
        lambda x, y, v: like(nisa.tensor_scalar_cumulative, x, nl.multiply, nl.add, 2.0),
        (2 * X).cumsum(1),
    ),
    "scan": (lambda x, y, v: like(nisa.tensor_tensor_scan, x, y, v, nl.add, nl.add), V + (X + Y).cumsum(1)),
    "reduce": (
        lambda x, y, v: into(nisa.tensor_reduce, (32, 2), F32, nl.max, x.reshape((32, 2, 8)), 2, True),
        -X.reshape(32, 2, 8).max(2),
    ),
    "partitions": (
        lambda x, y, v: into(nisa.tensor_partition_reduce, (1, 16), F32, nl.average, x),
        X.mean(0, keepdims=True),
    ),
    "statistics": (
        lambda x, y, v: into(nisa.bn_aggr, (32, 2), F32, into(nisa.bn_stats, (32, 6), F32, x)),
        np.stack([X.mean(1), X.var(1)], 1),
    ),
    "iota": (
        lambda x, y, v: like(nisa.iota, [[100, 2], [1, 8]], 5, 3),
        5 + 3 * ROW + COLUMN // 8 * 100 + COLUMN % 8,
    ),
    "affine_select": (
        lambda x, y, v: like(nisa.affine_select, [[-1, 16]], 1, x, -9, nl.greater_equal),
        np.where(ROW >= COLUMN, X, -9),
    ),
    "range_select": (
        lambda x, y, v: accumulated(
            nisa.range_select,
            x,
            nl.greater_equal,
            nl.less,
            nl.full((32, 1), 4, F32),
            nl.full((32, 1), 9, F32),
            range_start=2,
        ),
        X[:, 2:7].max(1, keepdims=True),
    ),
    "predicated": (predicated, np.where(X > 0, Y, X)),
    "select_reduce": (
        lambda x, y, v: accumulated(
            nisa.select_reduce, nl.less(y, 0, nl.uint8), x, v, reduce_cmd=COMMAND.reset_reduce
        ),
        np.where(Y < 0, X, V).max(1, keepdims=True),
    ),
    "max8": (
        lambda x, y, v: into(nisa.nc_find_index8, (32, 8), U32, x, into(nisa.max8, (32, 8), F32, x)),
        np.argsort(-X)[:, :8],
    ),
    "gather": (lambda x, y, v: nl.gather_flattened(x, positions(x)), X[:, 1:13:3]),
    "shuffle": (lambda x, y, v: like(nisa.nc_stream_shuffle, x, range(31, -1, -1)), X[::-1]),
    "transpose": (lambda x, y, v: nl.transpose(x), X.T),
    "dma_transpose": (lambda x, y, v: into(nisa.dma_transpose, (16, 32), F32, x), X.T),
    "dma_compute": (lambda x, y, v: like(nisa.dma_compute, [x, y, x], nl.add), 2 * X + Y),
    "matmul": (lambda x, y, v: nl.matmul(x, nl.transpose(y)), X @ Y.T),
    "overlapping sums": (
        overlapping_sums,
        np.pad(X.T @ Y, ((0, 0), (0, 8))) + np.pad(X.T @ Y, ((0, 0), (8, 0))),
    ),
    "softmax": (lambda x, y, v: nl.softmax(x), special.softmax(X, 1)),
    "var": (lambda x, y, v: nl.var(x, 1), X.var(1, keepdims=True)),
    "rms_norm": (
        lambda x, y, v: nl.rms_norm(x, y[0], 1, 16),
        X / np.sqrt((X * X).mean(1, keepdims=True) + 1e-6) * Y[0],
    ),
    "where": (lambda x, y, v: nl.where(nl.greater(x, y), x, 3.0), np.where(X > Y, X, 3)),
    "sin of any size": (lambda x, y, v: nl.sin(nl.multiply(x, 50)), np.sin(X * 50)),
    "gelu": (lambda x, y, v: nl.gelu_apprx_sigmoid(x), X * special.expit(1.702 * X)),
    "rearrange": (
        lambda x, y, v: nl.copy(x.rearrange(("p", ("a", "b")), ("p", "b", "a"), {"a": 2})),
        X.reshape(32, 2, 8).transpose(0, 2, 1),
    ),
    "ap": (lambda x, y, v: nl.copy(x.ap([[16, 32], [-2, 4], [0, 2]], 9)), X[:, 9:1:-2, None].repeat(2, 2)),
    "view": (lambda x, y, v: nl.copy(x.view(nl.uint8)[:, 3::4]), X.view(np.uint8)[:, 3::4]),
    "run-time slice": (lambda x, y, v: nl.copy(x[:, nl.ds(nl.full((1, 1), 5, I32), 4)]), X[:, 5:9]),
}
ON_TRN3 = {
    "activate2": (
        lambda x, y, v: like(nisa.activate2, nl.prelu, x, 2.0, v, nl.multiply, nl.subtract, 0.1),
        np.maximum(2 * X - V, (2 * X - V) / 10),
    ),
    "exponential": (
        lambda x, y, v: accumulated(nisa.exponential, x, v, reduce_cmd=COMMAND.reset_reduce),
        np.exp(X - V).sum(1, keepdims=True),
    ),
    "abs_max": (lambda x, y, v: nl.abs_max(x, y), np.where(abs(X) > abs(Y), X, Y)),
    "log1p": (lambda x, y, v: nl.log1p(nl.abs(x)), np.log1p(abs(X))),
    "indirect": (
        lambda x, y, v: nl.copy(x.indirect(into(nisa.iota, (32, 1), nl.uint16, [[0, 1]], 7, 0), 3)),
        X[:, [7, 7, 7]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_instruction_matches_numpy(name):
    body, expected = CASES[name]
    np.testing.assert_allclose(run(body, X, Y, V), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ON_TRN3)
def test_an_instruction_of_trn3_is_refused_on_trn2(name, monkeypatch):
    body, expected = ON_TRN3[name]
    with pytest.raises(nisa.NkiValidationError, match="NeuronCore-v4"):
        run(body, X, Y, V)
    monkeypatch.delenv("NEURON_PLATFORM_TARGET_OVERRIDE")  # The simulator then takes the chip that it needs.
    np.testing.assert_allclose(run(body, X, Y, V), expected, rtol=1e-4, atol=1e-5)


def test_whole_words_are_exact_and_casts_round_to_even():
    big = np.array([[2**30 + 1, -7]], np.int32)
    assert run(lambda x: nl.add(x, x), big // 2 + 1).tolist() == [[2**30 + 2, -6]]
    assert run(lambda x: nl.copy(x, nl.int8), np.float32([[0.5, 1.5, 300]])).tolist() == [[0, 2, 127]]


def test_searches_pair_duplicates_as_documented():
    data, wanted = np.float32([[1, 2, 3, 4, *[8] * 7]]), np.float32([[3, *[8] * 7]])

    def replaced(x, values):
        into(nisa.nc_match_replace8, x.shape, F32, x, values, 0.0, places := nl.ndarray((1, 8), U32))
        return places

    assert run(replaced, data, wanted).tolist() == [[2, 10, 9, 8, 7, 6, 5, 4]]
    wanted[0, 0] = 99
    found = run(lambda x, values: into(nisa.nc_find_index8, (1, 8), nl.uint16, x, values), data, wanted)
    assert found.tolist() == [[0xFFFF, 4, 5, 6, 7, 8, 9, 10]]


def test_the_gpsimd_searches():
    found = run(
        lambda x: into(nisa.nonzero_with_count, (1, 9), I32, x, 16), np.int32([[0, 1, 1, 0, 0, 1, 0, 0]])
    )
    assert found.tolist() == [[17, 18, 21, -1, -1, -1, -1, -1, 3]]
    bounds = run(lambda x: into(nisa.sequence_bounds, (1, 2, 4), I32, x), np.int32([[1, 1, 2, 0]]))
    assert bounds.tolist() == [[[0, 0, 2, 4], [2, 2, 3, -1]]]

    def largest(x):
        into(nisa.topk, (16, 4), nl.bfloat16, places := nl.ndarray((16, 4), U32), x, 40, sorted=True)
        return places

    values = np.random.default_rng(0).permutation(48).astype(ml_dtypes.bfloat16)
    assert run(largest, values.reshape(3, 16).T)[0].tolist() == np.argsort(-values[:40])[:4].tolist()


def test_random_numbers_repeat_with_their_state():
    def twice(seeds):
        nisa.rand_set_state(seeds)
        state, both = into(nisa.rand_get_state, (1, 6), U32), nl.ndarray((1, 2, 512), nl.uint16)
        nisa.rng(both[:, 0], nisa.engine.gpsimd)
        nisa.rand_set_state(state)
        nisa.rng(both[:, 1], nisa.engine.gpsimd)
        return both

    first, second = run(twice, np.arange(6, dtype=np.uint32)[None])[0]
    assert (first == second).all() and abs(first.mean() / 2**16 - 0.5) < 0.05


def test_double_row_contracts_two_axes():
    x, y = (normal(32, 2, n, dtype=ml_dtypes.float8_e4m3) for n in (8, 16))
    mode = nisa.matmul_perf_mode.double_row
    found = run(lambda x, y: into(nisa.nc_matmul, (8, 16), F32, x, y, perf_mode=mode, buffer=nl.psum), x, y)
    np.testing.assert_allclose(found, np.einsum("kam,kan->mn", np.float32(x), np.float32(y)), rtol=1e-5)


def test_an_mx_matmul_follows_the_documented_scale(trn3):
    def product(x, y):
        scales = [nl.ndarray((64, each.shape[1] // 4), nl.float8_e8m0fnu) for each in (x, y)]
        pairs = zip((x, y), scales, strict=True)
        data = [
            into(nisa.quantize_mx, scale.shape, nl.float8_e4m3fn_x4, each, scale) for each, scale in pairs
        ]
        return into(nisa.nc_matmul_mx, (4, 8), F32, *data, *scales, buffer=nl.psum)

    def rounded(x):
        groups = np.float32(x).reshape(8, 8, -1, 4)
        scale = 2 ** (np.floor(np.log2(abs(groups).max((1, 3), keepdims=True))) - 7)
        return (np.float32((groups / scale).astype(ml_dtypes.float8_e4m3fn)) * scale).reshape(64, -1, 4)

    x, y = (
        (normal(64, n) * 2.0 ** (np.arange(64)[:, None] // 8)).astype(ml_dtypes.bfloat16) for n in (16, 32)
    )
    np.testing.assert_allclose(
        run(product, x, y), np.einsum("kmq,knq->mn", rounded(x), rounded(y)), rtol=1e-4
    )


def test_rows_are_gathered_scattered_and_skipped():
    def kernel(table, rows):
        tile, places = nl.zeros((3, 16), F32), nl.load(rows)
        nisa.dma_copy(tile, table.vector_select(0, places), oob_mode=nisa.oob_mode.skip)
        scattered = table.ap([[16, 3], [1, 16]], vector_offset=places)
        nisa.dma_compute(scattered, [scattered, tile], nl.add, oob_mode=nisa.oob_mode.skip)
        return stored(tile)

    found = nki.simulate(kernel)(table := X.copy(), np.int32([[5], [-1], [2]]))
    np.testing.assert_array_equal(found, [X[5], 0 * X[0], X[2]])
    np.testing.assert_array_equal(table, X * np.where(np.isin(ROW, (2, 5)), 2, 1))
    with pytest.raises(IndexError, match="out of bounds"):
        nki.simulate(lambda x, i: stored(nl.load(x.vector_select(0, nl.load(i)))))(X, np.int32([[32], [0]]))


def test_several_columns_of_indices_are_read_by_column_and_fill_the_tile_in_order():
    def kernel(table, rows):
        tile = nl.zeros((128, 3, 16), F32)
        source = table.ap([[16, 384], [1, 16]], vector_offset=nl.load(rows))
        nisa.dma_copy(tile, source, oob_mode=nisa.oob_mode.skip)
        return stored(tile)

    rows = np.random.default_rng(0).integers(0, len(X) + 2, (128, 3), np.uint32)
    expected = np.pad(X, ((0, 2), (0, 0)))[rows.T.flatten()].reshape(128, 3, 16)
    np.testing.assert_array_equal(nki.simulate(kernel)(X, rows), expected)


def test_a_simulation_follows_a_change_to_what_a_helper_reads():
    config = {}

    def filled():
        return nl.full((2, 2), config["value"], F32)

    kernel = nki.simulate(lambda: stored(filled()))
    for config["value"] in (1.0, 2.0):
        assert (kernel() == config["value"]).all()


def test_indexing_keeps_the_partition_dimension():
    def kernel():
        t = nl.ndarray((64, 8, 8), F32)
        return t[0].shape, t[:, 0].shape, t[:, 0, 3].shape, nl.ndarray((64, 8, 8), F32, nl.hbm)[0].shape

    assert nki.simulate(kernel)() == ((1, 8, 8), (64, 8), (64, 1), (8, 8))


def test_grids_move_blocks_and_clamp_edge_tiles():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        source, results = (
            nl.blocks(x, tile_shape=(128, 64), block_shape=(2, 2)),
            nl.tiles(out, tile_shape=(128, 64)),
        )
        assert (source.shape, results.shape, source[1, 1].element_shape) == ((2, 2), (3, 4), (44, 72))
        for i, j in np.ndindex(source.shape):
            nisa.dma_copy((block := nl.empty_like(source[i, j], buffer=nl.sbuf)).data, source[i, j].data)
            for a, b in np.ndindex((tiles := nl.tiles(block)).shape):
                nisa.dma_copy(results[2 * i + a, 2 * j + b].data, nl.negative(tiles[a, b].data))
        return out

    np.testing.assert_array_equal(nki.simulate(kernel)(x := normal(300, 200)), -x)


def test_run_time_loops_follow_the_data_without_a_new_trace():
    traces = []

    @nki.jit
    def kernel(x, count):
        traces.append(x.shape)
        total, left = nl.zeros((1, 16), F32), nl.load(count)

        def add_row(i):
            nisa.tensor_tensor(total, total, nl.load(x[nl.ds(i * 2 + 1, 1)]), nl.add)

        def double(condition):
            nisa.tensor_scalar(total, total, nl.multiply, 2.0)
            nisa.scalar_store(left, nisa.scalar_load(left) - 1)
            return nisa.scalar_load(left) > 0

        nl.fori_loop(0, nisa.scalar_load(left), add_row)
        nl.while_loop(nisa.scalar_load(left), double)
        return stored(total)

    for count in (3, 0, 5):
        expected = X[1 : 2 * count : 2].sum(0, keepdims=True) * 2**count
        np.testing.assert_allclose(kernel(X, np.int32([[count]])), expected, rtol=1e-5)
    assert len(traces) == 1


@pytest.mark.parametrize(("dtype", "expected"), [(np.int32, 1410065408), (np.int64, 10**10)])
def test_scalars_wrap_at_their_width(dtype, expected):
    def kernel(x):
        nisa.scalar_store(tile := nl.load(x), nisa.scalar_load(tile) * 100000)
        return stored(tile)

    assert nki.simulate(kernel)(np.full((1, 1), 100000, dtype)).item() == expected
    assert nki.jit(kernel)(np.full((1, 1), 100000, dtype)).item() == expected


def test_dropout_zeroes_its_share_and_keeps_the_rest():
    found = run(lambda x: nl.dropout(x, 0.25), x := normal(128, 512))
    assert abs((found == 0).mean() - 0.25) < 0.02 and (found == x)[found != 0].all()
