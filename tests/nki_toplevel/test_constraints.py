"""Each constraint of an instruction, with a faulty call and its clean twin, on the newest chip."""

import numpy as np
import pytest

import nki
import nki.isa as nisa
import nki.language as nl
from localneuron.errors import DeviceError, DeviceWarning, NotBuiltError
from nki_toplevel.bodies import into, normal, stored

F32, BF16, I32, U32, U16, U8 = nl.float32, nl.bfloat16, nl.int32, nl.uint32, nl.uint16, nl.uint8
E4, E4FN, X4 = nl.float8_e4m3, nl.float8_e4m3fn, nl.float8_e4m3fn_x4
ADD, MAX, HARDWARE, PAIRED = nl.add, nl.maximum, nisa.dge_mode.hwdge, nisa.matmul_perf_mode.double_row
RESET, SCALAR, VECTOR = nisa.reduce_cmd.reset_reduce, nisa.engine.scalar, nisa.engine.vector


def t(columns=32, dtype=F32, rows=32, buffer=nl.sbuf):
    """Return a tile of zeros."""
    return nl.zeros((rows, *np.atleast_1d(columns)), dtype, buffer)


def psum(is_there=True, columns=32, dtype=F32, rows=32):
    return t(columns, dtype, rows, nl.psum if is_there else nl.sbuf)


def hbm(columns=32, dtype=F32, rows=32):
    return t(columns, dtype, rows, nl.private_hbm)


def gathered(rows=32, dtype=U32, of=BF16):
    return hbm(32, of).vector_select(0, t(1, dtype, rows))


def batched(rows=128, columns=32):
    """Return two rows of a table for each of `rows` partitions."""
    return hbm().ap([[32, 2 * rows], [1, columns]], vector_offset=t(2, U32, rows))


def matmul(x, y, dtype=F32, **options):
    nisa.nc_matmul(nl.ndarray((x.shape[-1], y.shape[-1]), dtype, nl.psum), x, y, **options)


def mx(rows=32, columns=32, dtype=X4, scale=U8):
    operands = t(columns, dtype, rows), t(32, X4, rows), t(columns, scale, rows), t(32, U8, rows)
    nisa.nc_matmul_mx(psum(rows=columns), *operands)


def quantize(rows=32, columns=32, of=BF16, to=X4, buffer=nl.sbuf):
    nisa.quantize_mx(t(8, to, rows), t(columns, of, rows, buffer), t(8, U8, rows))


def ranged(bound=F32, **options):
    nisa.range_select(t(), t(), nl.greater_equal, nl.less, t(1, bound), t(1), **options)


def topk(n=64, k=8, rows=16, of=BF16, places=U32):
    nisa.topk(t(k, BF16, rows), t(k, places, rows), t(32, of, rows), n)


def gather(rows=16, places=U16, width=1, count=16):
    nisa.local_gather(
        t(count * width, rows=rows), t(rows=rows), t(-(-count // 16), places, rows), width, count
    )


def activated(op, value):
    return into(nisa.activation, (1, 1), F32, op, nl.full((1, 1), value, F32))


def exchange(src=None, dst=None, rank=None):
    other = 1 - nl.program_id(0) if rank is None else rank
    nki.lnc.sendrecv(src or t(), dst or t(), other, other)


# Each key has the instruction, and a part of its error. Each body is faulty if `bad`, and clean otherwise.
TWINS = {
    "any: must be in SBUF OR PSUM": lambda bad: nisa.reciprocal(t(), hbm() if bad else t()),
    "any: same partitions": lambda bad: nisa.tensor_copy(t(), t((4, 8), rows=32 - bad)),
    "nc_matmul: moving must be in SBUF": lambda bad: matmul(t(), psum(bad)),
    "nc_matmul: dst must have the shape": lambda bad: nisa.nc_matmul(psum(columns=32 + bad), t(), t()),
    "nc_matmul: at most 4096": lambda bad: nisa.nc_matmul(psum(columns=4096), t(), t(4096 + bad)),
    "nc_matmul: at most 8192": lambda bad: nisa.nc_matmul(psum(True, 8192, BF16), t(), t(8192 + bad)),
    "nc_matmul: stationary must be bfloat16": lambda bad: matmul(t(dtype=U8 if bad else E4), t(dtype=E4)),
    "nc_matmul: float8_e4m3 never": lambda bad: matmul(t(dtype=E4 if bad else E4FN), t(dtype=E4FN)),
    "nc_matmul: FP8 tiles": lambda bad: matmul(*[t((2, 8), BF16 if bad else E4)] * 2, perf_mode=PAIRED),
    "nc_matmul: .K, 2, F.": lambda bad: matmul(*[t((2 + 2 * bad, 8), E4)] * 2, perf_mode=PAIRED),
    "nc_matmul_mx: stationary must be float4": lambda bad: mx(dtype=E4 if bad else X4),
    "nc_matmul_mx: multiple of 32": lambda bad: mx(rows=64 - 16 * bad),
    "nc_matmul_mx: even free": lambda bad: mx(columns=32 - bad),
    "nc_matmul_mx: scale must be": lambda bad: mx(scale=nl.int8 if bad else nl.float8_e8m0fnu),
    "quantize_mx: src must be in SBUF": lambda bad: quantize(buffer=nl.psum if bad else nl.sbuf),
    "quantize_mx: src must be bfloat16": lambda bad: quantize(of=F32 if bad else nl.float16),
    "quantize_mx: dst must be float8": lambda bad: quantize(to=nl.float4_e2m1fn_x4 if bad else X4),
    "quantize_mx: multiple of 32": lambda bad: quantize(rows=32 - 16 * bad),
    "quantize_mx: of 4 elements": lambda bad: quantize(columns=32 + bad),
    "nc_transpose: same dtype": lambda bad: nisa.nc_transpose(psum(), t(dtype=BF16 if bad else F32)),
    "nc_transpose: dst in PSUM": lambda bad: nisa.nc_transpose(psum(not bad), t(), nisa.engine.tensor),
    "nc_transpose: 129 partitions": lambda bad: nisa.nc_transpose(psum(rows=128), t(128 + bad)),
    "dma_copy: only with hwdge": lambda bad: nisa.dma_copy(
        t(), hbm(), dge_mode=nisa.dge_mode.swdge if bad else HARDWARE, engine=SCALAR
    ),
    "dma_copy: from 0 to 3": lambda bad: nisa.dma_copy(t(), hbm(), priority=3 + bad),
    "dma_copy: 16 DMA engines": lambda bad: nisa.dma_copy(t(), hbm(), dma_engines=16 + bad),
    "dma_copy: needs 128 partitions": lambda bad: nisa.dma_copy(t(64, rows=128 >> bad), batched(128 >> bad)),
    "dma_copy: must be contiguous": lambda bad: nisa.dma_copy(
        t(64 >> bad, rows=128), batched(128, 32 >> bad)
    ),
    "dma_copy: have the same dtype": lambda bad: nisa.dma_copy(t(64, BF16 if bad else F32, 128), batched()),
    "dma_copy: only the source": lambda bad: nisa.dma_copy(
        *(t(64, rows=128), batched())[:: -1 if bad else 1]
    ),
    "dma_transpose: axes must be": lambda bad: nisa.dma_transpose(t(), hbm(), (0, 1) if bad else (1, 0)),
    "dma_transpose: transposed shape": lambda bad: nisa.dma_transpose(
        t(16 << bad, rows=32 >> bad), hbm(rows=16)
    ),
    "dma_transpose: 2-byte type": lambda bad: nisa.dma_transpose(
        t(16, F32 if bad else BF16), hbm(32, F32 if bad else BF16, 16), dge_mode=HARDWARE
    ),
    "dma_transpose: must be uint32": lambda bad: nisa.dma_transpose(
        t(dtype=BF16), gathered(32, I32 if bad else U32)
    ),
    "dma_transpose: multiple of 16": lambda bad: nisa.dma_transpose(t(16 + bad, BF16), gathered(16 + bad)),
    "dma_compute: for reduce_op": lambda bad: nisa.dma_compute(t(), [t(), t()], MAX if bad else ADD),
    "dma_compute: must be 1.0": lambda bad: nisa.dma_compute(t(), [t(), t()], ADD, [1.0, 1.0 + bad]),
    "dma_compute: 1 to 16 sources": lambda bad: nisa.dma_compute(t(), [t()] * (16 + bad), ADD),
    "dma_compute: exactly 2": lambda bad: nisa.dma_compute(t(), [gathered(of=F32)] + [t()] * (1 + bad), ADD),
    "tensor_copy_predicated: predicate must be": lambda bad: nisa.tensor_copy_predicated(
        t(), t(), t(dtype=I32 if bad else U32)
    ),
    "tensor_copy_predicated: same dtype": lambda bad: nisa.tensor_copy_predicated(
        t(), t(dtype=BF16 if bad else F32), t(dtype=U8)
    ),
    "tensor_copy_predicated: both be in PSUM": lambda bad: nisa.tensor_copy_predicated(
        t(), psum(), psum(bad, dtype=U32)
    ),
    "memset: only with 0": lambda bad: nisa.memset(t(dtype=X4), int(bad)),
    "tensor_tensor: cannot access PSUM": lambda bad: nisa.tensor_tensor(t(), t(), psum(bad), nl.power),
    "tensor_tensor: unsupported engine": lambda bad: nisa.tensor_tensor(
        t(), t(), t(), nl.power if bad else ADD, VECTOR
    ),
    "tensor_scalar: 32 partitions of 1": lambda bad: nisa.tensor_scalar(t(), t(), ADD, t(1 + bad)),
    "tensor_scalar: both be bitwise": lambda bad: nisa.tensor_scalar(
        *[t(dtype=I32)] * 2, nl.bitwise_or, 1, op1=ADD if bad else nl.left_shift, operand1=1
    ),
    "scalar_tensor_tensor: for op0": lambda bad: nisa.scalar_tensor_tensor(
        t(), t(), nl.bitwise_or if bad else ADD, 1, ADD, t()
    ),
    "scalar_tensor_tensor: both be in PSUM": lambda bad: nisa.scalar_tensor_tensor(
        t(), psum(), ADD, 1, ADD, psum(bad)
    ),
    "tensor_reduce: last free": lambda bad: nisa.tensor_reduce(t(4), ADD, t((4, 4)), 2 - bad),
    "tensor_reduce: for op": lambda bad: nisa.tensor_reduce(t(1), nl.power if bad else nl.subtract, t(), 1),
    "tensor_partition_reduce: for op": lambda bad: nisa.tensor_partition_reduce(
        t(rows=1), nl.minimum if bad else nl.average, t()
    ),
    "tensor_partition_reduce: in SBUF": lambda bad: nisa.tensor_partition_reduce(t(rows=1), ADD, psum(bad)),
    "tensor_scalar_reduce: for op0": lambda bad: nisa.tensor_scalar_reduce(
        t(), t(), nl.bitwise_or if bad else ADD, 1, ADD, t(1)
    ),
    "tensor_scalar_reduce: for reduce_op": lambda bad: nisa.tensor_scalar_reduce(
        t(), t(), ADD, 1, nl.subtract if bad else nl.minimum, t(1)
    ),
    "tensor_scalar_cumulative: 32-bit integers": lambda bad: nisa.tensor_scalar_cumulative(
        t(), t(dtype=I32 if bad else nl.int16), ADD, ADD, 0.0
    ),
    "tensor_tensor_scan: both be in PSUM": lambda bad: nisa.tensor_tensor_scan(
        t(), psum(), psum(bad), 0, ADD, ADD
    ),
    "activation: scale must be float32": lambda bad: nisa.activation(
        t(), nl.exp, t(), scale=t(1, BF16 if bad else F32)
    ),
    "activation: for reduce_op": lambda bad: nisa.activation_reduce(
        t(), nl.exp, t(), MAX if bad else ADD, t(1)
    ),
    "activation: log is outside": lambda bad: activated(nl.log, 2.0 ** (64 + bad)),
    "activation: of sqrt is outside": lambda bad: activated(nl.sqrt, 2.0 ** (118 + bad)),
    "activation: rsqrt is outside": lambda bad: activated(nl.rsqrt, 2.0 ** (-87 - bad)),
    "activation: reciprocal is outside": lambda bad: activated(nl.reciprocal, -(2.0 ** (42 + bad))),
    "activation: arctan is outside": lambda bad: activated(nl.arctan, 1.5 + bad),
    "activate2: op1 after add": lambda bad: nisa.activate2(
        t(), nl.exp, t(), 1.0, 1.0, ADD if bad else nl.multiply, ADD
    ),
    "iota: dst must be in SBUF": lambda bad: nisa.iota(psum(bad), [[1, 32]]),
    "iota: at most 4": lambda bad: nisa.iota(t(16 << bad), [[1, 2]] * (4 + bad)),
    "affine_select: must be in SBUF": lambda bad: nisa.affine_select(t(), [[1, 32]], 1, psum(bad), 0.0),
    "range_select: bound0 must be float32": lambda bad: ranged(I32 if bad else F32),
    "range_select: lowest float32": lambda bad: ranged(on_false_value=0.0 if bad else np.finfo("f4").min),
    "range_select: for reduce_op": lambda bad: ranged(reduce_op=ADD if bad else MAX, reduce_res=t(1)),
    "select_reduce: predicate must be": lambda bad: nisa.select_reduce(
        t(), t(dtype=U32 if bad else U16), t(), 0.0
    ),
    "select_reduce: on_true must be": lambda bad: nisa.select_reduce(
        t(), t(dtype=U8), t(dtype=I32 if bad else F32), 0.0
    ),
    "select_reduce: for reduce_op": lambda bad: nisa.select_reduce(
        t(), t(dtype=U8), t(), 0.0, t(1), RESET, ADD if bad else MAX
    ),
    "bn_stats: of 6 elements": lambda bad: nisa.bn_stats(t(6 + bad), t()),
    "bn_aggr: multiple of 3": lambda bad: nisa.bn_aggr(t(2), t(6 + bad)),
    "bn_aggr: of 2 elements": lambda bad: nisa.bn_aggr(t(2 + bad), t(6)),
    "nc_find_index8: 8 to 16384": lambda bad: nisa.nc_find_index8(
        t(8, U32, 1), t(16384 + bad, rows=1), t(8, rows=1)
    ),
    "nc_match_replace8: 8 to 16384": lambda bad: nisa.nc_match_replace8(t(8 - bad), t(8 - bad), t(8), 0.0),
    "topk: src must be bfloat16": lambda bad: topk(of=F32 if bad else BF16),
    "topk: idx_dst must be uint32": lambda bad: topk(places=I32 if bad else U32),
    "topk: multiple of 16": lambda bad: topk(rows=16 + bad),
    "topk: n must be from 8": lambda bad: topk(n=8 - bad, k=4),
    "topk: at least K": lambda bad: topk(n=16, k=16 + bad),
    "local_gather: index must be uint16": lambda bad: gather(places=U32 if bad else U16),
    "local_gather: multiple of 16": lambda bad: gather(rows=16 + bad),
    "local_gather: 1, 2, 4, 8": lambda bad: gather(width=2 + bad),
    "local_gather: at most 4096": lambda bad: gather(count=4096 + bad),
    "nc_n_gather: data must be in SBUF": lambda bad: nisa.nc_n_gather(t(), psum(bad), t(dtype=U32)),
    "nc_n_gather: indices must be uint32": lambda bad: nisa.nc_n_gather(
        t(), t(), t(dtype=I32 if bad else U32)
    ),
    "nc_n_gather: same dtype": lambda bad: nisa.nc_n_gather(t(), t(dtype=BF16 if bad else F32), t(dtype=U32)),
    "nc_stream_shuffle: 32 entries": lambda bad: nisa.nc_stream_shuffle(t(), t(), [255] * (32 - bad)),
    "nc_stream_shuffle: same dtype": lambda bad: nisa.nc_stream_shuffle(
        t(), t(dtype=I32 if bad else F32), [0] * 32
    ),
    "nonzero_with_count: dst must be int32": lambda bad: nisa.nonzero_with_count(
        t(33, U32 if bad else I32), t()
    ),
    "nonzero_with_count: of 33 elements": lambda bad: nisa.nonzero_with_count(t(33 - bad, I32), t()),
    "sequence_bounds: one partition": lambda bad: nisa.sequence_bounds(t((2, 32), rows=1), t(rows=1 + bad)),
    "sequence_bounds: float32 or int32": lambda bad: nisa.sequence_bounds(
        t((2, 32), rows=1), t(32, U8 if bad else I32, 1)
    ),
    "dropout: same dtype": lambda bad: nisa.dropout(t(), t(dtype=BF16 if bad else F32), 0.5),
    "rng: dst must be": lambda bad: nisa.rng(t(dtype=F32 if bad else U32)),
    "rand_set_state: must be uint32": lambda bad: nisa.rand_set_state(t(6, I32 if bad else U32)),
    "rand_get_state: of 24 elements": lambda bad: nisa.rand_get_state(t(6 if bad else 24, U32), VECTOR),
    "scalar_load: one element": lambda bad: nisa.scalar_load(t(1 + bad, I32, 1)),
    "scalar_store: in SBUF or HBM": lambda bad: nisa.scalar_store(psum(bad, 1, I32, 1), 1),
    "sendrecv: src must be in SBUF": lambda bad: exchange(psum(bad)),
    "sendrecv: same dtype": lambda bad: exchange(t(dtype=BF16 if bad else F32)),
    "sendrecv: same elements": lambda bad: exchange(t(32 + bad)),
    "sendrecv: 0 or 1": lambda bad: exchange(rank=2 if bad else None),
    "core_barrier: shared HBM": lambda bad: nki.lnc.core_barrier(
        t(buffer=nl.private_hbm if bad else nl.shared_hbm), (0, 1)
    ),
    "core_barrier: cores must be": lambda bad: nki.lnc.core_barrier(t(buffer=nl.shared_hbm), (0, 1 + bad)),
}


def simulate(body, cores=1):
    """Run a body. A tile that it returns becomes the kernel's output."""

    def kernel():
        return stored(result) if isinstance(result := body(), nl.NkiTensor) else None

    return nki.simulate(nki.jit(kernel)[cores])()


@pytest.mark.parametrize("key", TWINS)
def test_a_broken_constraint_is_refused_and_its_twin_runs(key, trn3):
    instruction, message = key.split(": ")
    cores = 2 if instruction in nki.lnc.__dict__ else 1
    simulate(lambda: TWINS[key](False), cores)
    with pytest.raises(DeviceError, match=message) as caught:
        simulate(lambda: TWINS[key](True), cores)
    assert caught.value.source.file.endswith(("test_constraints.py", "bodies.py")) and caught.value.fix


# Each runs from this version of the core on.
LATER = [
    (4, mx),
    (4, quantize),
    (4, lambda: matmul(t(dtype=E4FN), t(dtype=E4FN))),
    (4, lambda: nisa.dma_copy(t(), hbm(), priority=0)),
    (4, lambda: nisa.activate2(t(), nl.exp, t(), 1.0, 1.0, nl.multiply, ADD)),
    (4, lambda: nisa.exponential(t(), t())),
    (4, lambda: nisa.rand2(t(), 0.0, 1.0)),
    (4, lambda: nisa.rand_get_state(t(24, U32), VECTOR)),
    (4, lambda: nl.abs_max(t(), t())),
    (4, lambda: nl.copy(t().indirect(t(1, U16), 16))),
    (3, ranged),
    (3, lambda: nisa.dma_copy(t(64, rows=128), batched())),
    (3, lambda: matmul(*[t((2, 8), E4)] * 2, perf_mode=PAIRED)),
    (3, lambda: nisa.dma_copy(t(), hbm(), dge_mode=HARDWARE)),
    (3, lambda: nisa.activation(t(), nl.exp, t(), 1.0)),
    (3, lambda: nisa.nonzero_with_count(t(33, I32), t())),
    (3, lambda: nisa.rand_get_state(t(6, U32))),
    (3, lambda: nki.lnc.core_barrier(t(buffer=nl.shared_hbm), (0, 1))),
]


@pytest.mark.parametrize(("version", "body"), LATER)
def test_a_later_chips_feature_is_refused_on_the_one_before(version, body, monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", f"gen{version}")
    simulate(body)
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", f"gen{version - 1}")
    with pytest.raises(DeviceError, match=f"NeuronCore-v{version} and later"):
        simulate(body)


WARNINGS = {
    "no instruction has reset": lambda bad: nisa.activation(
        t(), nl.exp, t(), None, 1.0, ADD, t(1), nisa.reduce_cmd.reduce if bad else RESET
    ),
    "needs num_valid_indices": lambda bad: nisa.local_gather(t(16), t(), t(1, U16), 1, None if bad else 16),
}


@pytest.mark.parametrize("message", WARNINGS)
def test_what_may_be_undefined_warns(message):
    simulate(lambda: WARNINGS[message](False))
    with pytest.warns(DeviceWarning, match=message):
        simulate(lambda: WARNINGS[message](True))


def test_an_output_in_private_hbm_warns_and_on_two_cores_is_refused():
    with pytest.warns(DeviceWarning, match="output must be in"):
        assert not nki.simulate(hbm)().any()
    for kernel in (nki.jit(hbm)[2], t):
        with pytest.raises(DeviceError, match="output must be in"):
            nki.simulate(kernel)()


def test_a_grid_is_sliced_with_a_stride_and_gathers_rows():
    x, rows = normal(50, 24), np.int32([[49], [0], [7]])

    def kernel(x, rows):
        grid = nl.tiles(x, tile_shape=(8, 16))
        even = grid[::2]
        assert (even.shape, even.element_shape, even[1::2].shape) == ((4, 2), (26, 24), (2, 2))
        with pytest.raises(NotBuiltError, match="strided"):
            nl.load(even.data)
        return [stored(nl.load(part.data)) for part in (even[1, 0], even[1::2][1, 1], grid[nl.load(rows), 1])]

    expected = x[16:24, :16], x[48:, 16:], x[rows[:, 0], 16:]
    for found, wanted in zip(nki.simulate(kernel)(x, rows), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
