"""Each strict check, with a faulty kernel and its clean twin."""

import numpy as np
import pytest

import neuronxcc.nki.language as older
import nki
import nki.isa as nisa
import nki.language as nl
from localneuron.errors import DeviceError, DeviceWarning
from nki_toplevel.bodies import into, normal, run, stored

F32, BF16, I32, X = nl.float32, nl.bfloat16, nl.int32, normal(128, 128)


def ones(*shape, dtype=F32, buffer=nl.sbuf):
    return nl.ones(shape, dtype, buffer)


def product(x, y, shape=(128, 128), dtype=F32, buffer=nl.psum, **options):
    return into(nisa.nc_matmul, shape, dtype, x, y, buffer=buffer, **options)


def all_live(count, columns, buffer):
    total = ones(128, columns)
    for tile in [ones(128, columns, buffer=buffer) for _ in range(count)]:
        nisa.tensor_tensor(total, total, tile, nl.add)
    return total


def half_written(x, columns):
    nisa.tensor_copy((tile := nl.ndarray((128, 128), F32))[:, :columns], x[:, :columns])
    return nl.exp(tile)


def onto(x, start):
    start(total := nl.ndarray((128, 128), F32, nl.psum))
    nisa.nc_matmul(total, x, x, accumulate=True)
    return total


def from_a_loop(x, leaks):
    made = []
    nl.fori_loop(0, 2, lambda i: made.append(nl.copy(x)))
    return made[0] if leaks else x


def looped(x, bound):
    nl.fori_loop(0, nisa.scalar_load(bound), lambda i: None)
    return x


def placed(shape, buffer, address):
    nisa.memset(tile := nl.ndarray(shape, F32, buffer, address=address), 0)
    return tile


def elementwise(instruction, *args, dtype=F32, **options):
    return into(instruction, (128, 128), dtype, *args, **options)


# Each body is faulty if `bad`, and clean otherwise.
TWINS = {
    "partition dimension 129": lambda x, bad: ones(128 + bad, 4),
    "no free dimension": lambda x, bad: ones(8) if bad else ones(8, 1),
    "out of bounds": lambda x, bad: x[:, 64 : 128 + bad],
    "pattern .* is out of bounds": lambda x, bad: nl.copy(x.ap([[128, 128], [1, 128]], int(bad))),
    "first step must be 128": lambda x, bad: x.ap([[128 << bad, 8], [1, 4]]),
    "partition dimension cannot change": lambda x, bad: x.reshape((64, 256) if bad else (128, 2, 64)),
    "starting at partition 16": lambda x, bad: nl.exp(x[32 - 16 * bad :][:32]),
    "moving must be at most 512": lambda x, bad: product(x, ones(128, 512 + bad), (128, 512 + bad)),
    "stationary must be at most 128": lambda x, bad: product(ones(128, 128 + bad), x),
    "same partition dimension": lambda x, bad: product(x[: 128 - bad], x),
    "dst must be in PSUM": lambda x, bad: product(x, x, buffer=nl.sbuf if bad else nl.psum),
    "dst must be float32": lambda x, bad: product(x, x, dtype=BF16 if bad else F32),
    "mix only with each other": lambda x, bad: product(x, nl.copy(x, BF16 if bad else nl.tfloat32)),
    "tile_position a multiple": lambda x, bad: product(
        x[:64], x[:64], tile_position=(32 * bad, 0), tile_size=(64, 128)
    ),
    "DMA cannot access PSUM": lambda x, bad: elementwise(nisa.dma_copy, product(x, x) if bad else x),
    "same number of elements": lambda x, bad: elementwise(nisa.dma_copy, x[:, bad:]),
    "with hwdge": lambda x, bad: elementwise(
        nisa.dma_copy, x, dtype=BF16 if bad else F32, dge_mode=nisa.dge_mode.hwdge
    ),
    "at most 32 x 32": lambda x, bad: into(
        nisa.nc_transpose, (32 + bad, 32), F32, x[:32, : 32 + bad], nisa.engine.vector
    ),
    "cannot both be in PSUM": lambda x, bad: nl.add(product(x, x), product(x, x) if bad else x),
    "same elements per partition": lambda x, bad: elementwise(
        nisa.tensor_tensor, x, x[:, :1] if bad else x, nl.add
    ),
    "operand0 must be float32": lambda x, bad: elementwise(
        nisa.tensor_scalar, x, nl.add, ones(128, 1, dtype=BF16 if bad else F32)
    ),
    "needs integers": lambda x, bad: nl.bitwise_and(x if bad else x.view(I32), 1),
    "unsupported operator": lambda x, bad: elementwise(
        nisa.tensor_tensor, x, x, nl.divide if bad else nl.multiply
    ),
    "unsupported engine": lambda x, bad: elementwise(nisa.tensor_copy, x, 5 if bad else nisa.engine.vector),
    "cannot access PSUM": lambda x, bad: elementwise(
        nisa.tensor_copy, product(x, x) if bad else x, nisa.engine.gpsimd
    ),
    "needs an integer value": lambda x, bad: elementwise(nisa.memset, 1.0 if bad else 1, dtype=I32),
    "never the partitions": lambda x, bad: nl.sum(x, 1 - bad),
    "at most 512 elements": lambda x, bad: into(nisa.bn_stats, (128, 6), F32, ones(128, 512 + bad)),
    "8 to 16384": lambda x, bad: into(nisa.max8, (128, 8), F32, x[:, : 8 - bad]),
    "cover a partition": lambda x, bad: elementwise(nisa.iota, [[1, 128 - bad]]),
    "outside the run-time loop": from_a_loop,
    "neuronxcc.nki": lambda x, bad: (older if bad else nl).zeros((8, 8), F32),
    "exceeds the capacity of SBUF": lambda x, bad: placed((128, 256), nl.sbuf, (0, 223 * 1024 + 4 * bad)),
    "cannot start at byte": lambda x, bad: placed((128, 4), nl.psum, (0, 2048 >> bad)),
    "cannot start at partition 32": lambda x, bad: placed((64, 4), nl.sbuf, (64 >> bad, 0)),
    "exceed the capacity of SBUF": lambda x, bad: all_live(6 + bad, 8192, nl.sbuf),
    "exceed the capacity of PSUM": lambda x, bad: all_live(8 + bad, 512, nl.psum),
    "reads uninitialized memory": lambda x, bad: half_written(x, 128 - bad),
    "loop depends on uninitialized": lambda x, bad: looped(
        x, nl.ndarray((1, 1), I32) if bad else ones(1, 1, dtype=I32)
    ),
    "y and the result must have": lambda x, bad: nl.add(x, x[:, :1] if bad else x),
    "onto uninitialized PSUM": lambda x, bad: product(x, x, accumulate=bad),
    "another instruction wrote": lambda x, bad: onto(
        x, lambda t: nisa.memset(t, 0) if bad else nisa.nc_matmul(t, x, x)
    ),
    "sin is outside": lambda x, bad: elementwise(nisa.activation, nl.sin, x, scale=9.0 if bad else 0.5),
    "log is outside": lambda x, bad: nl.log(x if bad else nl.exp(x)),
}


@pytest.mark.parametrize("message", TWINS)
def test_a_fault_is_refused_at_its_line_and_its_twin_runs(message):
    assert np.isfinite(np.float32(run(lambda x: TWINS[message](x, False), X))).all()
    with pytest.raises(DeviceError, match=message) as caught:
        run(lambda x: TWINS[message](x, True), X)
    assert caught.value.source.file.endswith(("test_checks.py", "bodies.py"))
    assert caught.value.cause and caught.value.fix


def test_an_unwritten_read_is_blamed_on_the_reader_and_can_be_a_warning(monkeypatch):
    monkeypatch.setenv("LOCALNEURON_NKI_STRICT", "0")
    with pytest.warns(DeviceWarning, match=r"return nl.exp\(tile\)"):
        found = run(lambda x: half_written(x, 64), X)
    np.testing.assert_allclose(found[:, :64], np.exp(X[:, :64]), rtol=1e-6)


def test_an_output_is_written():
    with pytest.raises(DeviceError, match="Output 0 of a kernel is uninitialized"):
        nki.simulate(lambda: nl.ndarray((4, 4), F32, nl.shared_hbm))()


def test_tiles_that_are_not_live_together_fit():
    assert run(lambda: [all_live(3, 8192, nl.sbuf) for _ in range(4)][-1])[0, 0] == 4


def test_trn3_adds_to_what_another_engine_wrote(trn3):
    np.testing.assert_allclose(run(lambda x: onto(x, lambda t: nisa.memset(t, 2)), X), X.T @ X + 2, atol=1e-4)


def test_placed_tiles_share_their_bytes():
    def body(x, address):
        nisa.tensor_copy(first := nl.ndarray((128, 128), F32, address=(0, 0)), x)
        placed((128, 64), nl.sbuf, (0, address))
        return first

    def reinterpreted(x):
        body(x, 512)
        return nl.ndarray((32, 8), nl.uint8, address=(32, 16))

    np.testing.assert_array_equal(run(lambda x: body(x, 512), X), X)
    np.testing.assert_array_equal(run(reinterpreted, X), X.view(np.uint8)[32:64, 16:24])
    with pytest.warns(DeviceWarning, match="overwritten"):
        np.testing.assert_array_equal(run(lambda x: body(x, 256), X), X * (np.arange(128) < 64))


def swap_halves(x, barriers):
    core, (middle, out) = nl.program_id(0), (nl.ndarray(x.shape, F32, nl.shared_hbm) for _ in range(2))
    nl.store(middle[nl.ds(64 * core, 64)], nl.load(x[nl.ds(64 * core, 64)]))
    if core in barriers:
        nki.lnc.core_barrier(middle, (0, 1))
    nl.store(out[nl.ds(64 * core, 64)], nl.load(middle[nl.ds(64 - 64 * core, 64)]))
    return out


def test_cores_race_without_a_barrier_and_deadlock_with_half_of_one():
    kernel = nki.simulate(nki.jit(swap_halves)[2])
    np.testing.assert_array_equal(kernel(X, (0, 1)), np.roll(X, 64, 0))
    with pytest.raises(DeviceError, match="race"):
        kernel(X, ())
    with pytest.raises(DeviceError, match="deadlock"):
        kernel(X, (1,))


def test_a_racing_read_is_an_error_only_if_its_value_counts():
    @nki.jit
    def kernel(cache, out, writer, rows):
        if nl.program_id(0) == writer:
            nl.store(cache[127:], nl.zeros((1, 128), F32))
        else:
            nl.store(out[:rows], nl.load(cache)[:rows])

    for writer in (0, 1):
        nki.simulate(kernel[2])(X.copy(), out := np.zeros_like(X), writer, 127)
        np.testing.assert_array_equal(out[:127], X[:127])
        with pytest.raises(DeviceError, match="race"):
            nki.simulate(kernel[2])(X.copy(), out, writer, 128)


def test_cores_may_write_one_place_only_with_one_value():
    kernel = nki.simulate(nki.jit(lambda step: stored(nl.full((4, 4), 1 + step * nl.program_id(0), F32)))[2])
    assert (kernel(0) == 1).all()
    with pytest.raises(DeviceError, match="race"):
        kernel(1)


def counted(x):
    for _ in nl.dynamic_range(3):
        nisa.tensor_scalar(x, x, nl.add, 1.0)
    return x


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The kernel's LNC")
@pytest.mark.parametrize(
    ("body", "accepts", "refuses"),
    [
        (counted, "2.32", "2.33"),
        (lambda x: nl.rsqrt(ones(4, 4, buffer=nl.psum)), "2.30", "2.31"),
        (lambda x: from_a_loop(x, False), "2.32", "2.31"),
        (lambda x: into(nisa.dma_transpose, (8, 4), F32, x[:4, :8].reshape((4, 1, 8))), "2.29", "2.30"),
    ],
)
def test_the_release_decides_what_is_accepted(body, accepts, refuses, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn2.48xlarge")
    monkeypatch.setenv("LOCALNEURON_RELEASE", accepts)
    assert np.isfinite(run(body, X)).all()
    monkeypatch.setenv("LOCALNEURON_RELEASE", refuses)
    with pytest.raises(nisa.NkiValidationError):
        run(body, X)


def test_only_the_first_versions_take_a_dtype_in_a_copy(monkeypatch):
    @nki.jit
    def kernel(x):
        nisa.tensor_copy(copy := nl.ndarray(x.shape, F32), nl.load(x), dtype=F32)
        return stored(copy)

    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn2.48xlarge")
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.28")
    assert (kernel(X) == X).all()
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.29")
    with pytest.raises(nisa.NkiValidationError, match="no longer takes dtype"):
        kernel(X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_older_loops_run_under_the_custom_frontend(monkeypatch):
    def body(x):
        nisa.register_load(register := nisa.register_alloc(), left := nl.full((1, 1), 2, I32))
        while register:
            counted(x)
            nisa.tensor_scalar(left, left, nl.subtract, 1)
            nisa.register_load(register, left)
        return x

    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    np.testing.assert_allclose(run(body, X), X + 6, atol=1e-5)
