"""JAX on the `neuron` platform, with JAX on the CPU as the oracle."""

import json
import os
import socket
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from frameworks.apart import Lazy
from localneuron.errors import DeviceError, DeviceWarning, NotBuiltError
from support import EXACT, command, python

jax, jnp, lax, nl = map(Lazy, "jax jax.numpy jax.lax neuronxcc.nki.language".split())
transformer = Lazy("models.jax_transformer")

ENVIRONMENT = {"JAX_PLATFORMS": "", "NEURON_CC_FLAGS": EXACT, "NEURON_RT_VISIBLE_CORES": "4-11"}
X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)


def on_cpu(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return function(*arguments)


def assert_close(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def mesh_of(*shape):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, ("a", "b")[: len(shape)])


def by_rows(function, cores=2):
    return jax.jit(jax.shard_map(function, mesh=mesh_of(cores), in_specs=jax.P("a"), out_specs=jax.P("a")))


def test_the_default_devices_are_the_visible_cores():
    assert [(d.platform, d.device_kind) for d in jax.devices()] == [("neuron", "NC_v2")] * 8
    assert jnp.multiply(2, 3).devices() == {jax.devices()[0]}
    assert [d.platform for d in jax.devices("cpu")] == ["cpu"]


def pooled(x):
    image = lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME")
    return lax.reduce_window(image, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").sum()


PROGRAMS = {
    "convolution": lambda x: jax.grad(pooled)(x),
    "scan": lambda x: jax.grad(lambda v: lax.scan(lambda c, r: (jnp.tanh(c + r), c * r), v[0], v)[1].sum())(
        x
    ),
    "checkpoint": lambda x: jax.grad(jax.checkpoint(lambda v: jnp.sin(jnp.sin(v)).sum()))(x),
    "sort": lambda x: (jnp.sort(x), jnp.argsort(x, axis=0, descending=True), x.argmax(1), x.cumsum(1)),
    "indexing": lambda x: (x.at[np.array([1, 1])].add(1.0), x[x.argmin(0)], x[:0]),
    "approximate top-k": lambda x: (
        lax.approx_max_k(x, 3),
        lax.approx_min_k(x, 1, reduction_dimension=0),
        jax.grad(lambda x: lax.approx_max_k(x, 2, aggregate_to_topk=False)[0][:, 0].sum())(x),
    ),
    "special": lambda x: (jnp.arcsin(x / 9), jax.scipy.special.gammaln(x), jax.nn.gelu(x, approximate=False)),
    # Later versions of JAX have operators of their own for these.
    "newest": lambda x: (jnp.exp2(x), jnp.log2(x * x + 1), getattr(lax, "fma", lax.clamp)(x, x, x + 1)),
    "lu": lambda x: (jax.scipy.linalg.lu(x[:, :8]), jnp.linalg.slogdet(x[:, 8:])),
    "closure": lambda x: x @ np.linspace(0, 1, 2**18, dtype=np.float32).reshape(16, -1),
    "rbg": lambda x: jax.random.normal(jax.random.key(0, impl="rbg"), x.shape),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_without_casts_a_program_gives_the_cpus_values(name):
    program = jax.jit(PROGRAMS[name])
    assert_close(program(X), on_cpu(program, X))


def test_the_default_cast_rounds_a_matmuls_operands():
    del os.environ["NEURON_CC_FLAGS"]
    rounded = X.astype(jnp.bfloat16).astype(np.float32)
    assert_close(jax.jit(lambda x: x @ x.T)(X), rounded @ rounded.T)
    for shape in [(2, 4, 16), (8, 16, 1)]:  # XLA has no bf16 kernel for every layout.
        rule = "bki,bkj->bij" if shape[0] == 2 else "kia,kjb->ijab"
        x = rounded.reshape(shape)
        assert_close(jax.jit(jnp.einsum, static_argnums=0)(rule, x, x), np.einsum(rule, x, x))


def test_stochastic_rounding_is_unbiased():
    os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"] = "1"
    narrowed = by_rows(lambda x: x.astype(jnp.bfloat16))(np.full(4096, 1 + 2**-9, np.float32))
    assert (np.asarray(narrowed) > 1).mean() == pytest.approx(0.25, abs=0.05)


REFUSED = {
    "branches": lambda x: lax.cond(x[0, 0] > 0, lambda: x, lambda: -x),
    "loops whose length": lambda x: lax.while_loop(lambda c: c.sum() < 9, lambda c: c + 1, x),
    "Host callbacks": lambda x: jax.debug.print("{}", x),
    "complex numbers": lambda x: jnp.abs(x * 1j + 1),
    "products of integers": lambda x: x.astype(int) @ x.astype(int).T,
    "reduce_precision": lambda x: lax.reduce_precision(x, 5, 2),
    "several operands": lambda x: lax.reduce(
        (x, x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), [0]
    ),
    "several keys": lambda x: lax.sort((x, -x), num_keys=2),
    "Cholesky": lambda x: jnp.linalg.cholesky(x @ x.T),
    "triangular-solve": lambda x: jnp.linalg.solve(x @ x.T, x),
    "QR": lambda x: jnp.linalg.qr(x),
    "eigh is not": lambda x: jnp.linalg.eigh(x @ x.T),
    "svd is not": lambda x: jnp.linalg.pinv(x),
    "FP8": lambda x: x.astype(jnp.float8_e4m3fn),
    "out-of-bound": lambda x: x[(x[0] * 99).astype(int)],
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_the_device_refuses_is_named_with_its_line(words):
    with pytest.raises(DeviceError, match=words) as caught:
        jax.jit(REFUSED[words])(X)
    assert caught.value.source[:2] == (__file__, REFUSED[words].__code__.co_firstlineno)
    on_cpu(jax.jit(REFUSED[words]), X)


def test_known_issues_warn_and_what_is_not_built_says_so():
    from jax.experimental import sparse

    matrix = jax.device_put(on_cpu(sparse.BCOO.fromdense, np.eye(8, dtype=np.float32)), jax.devices()[0])
    with pytest.warns(DeviceWarning, match="sparse"):
        assert_close(jax.jit(lambda a, b: a @ b)(matrix, X), X)
    with pytest.warns(DeviceWarning, match="threefry"):
        keys = jax.random.split(jax.random.key(1))
    assert_close(jax.random.key_data(keys), on_cpu(lambda: jax.random.split(jax.random.PRNGKey(1))))
    with pytest.warns(DeviceWarning, match="writes out of range"):
        assert jax.jit(lambda i: jnp.zeros(2).at[i].add(1.0))(np.array([1, 2])).tolist() == [0, 1]
    with pytest.raises(NotBuiltError, match="my_target"):
        jax.ffi.ffi_call("my_target", jax.ShapeDtypeStruct(X.shape, X.dtype))(X)
    for dtype in (jnp.float8_e4m3fnuz, jnp.float4_e2m1fn, jnp.int4):
        with pytest.raises(DeviceError, match=r"data type .* is not supported"):
            jnp.asarray(X).astype(dtype)
    with pytest.raises(DeviceError, match="DLPack"):
        np.from_dlpack(jnp.asarray(X))


def test_a_write_out_of_range_warns_on_several_cores_unless_xla_made_it():
    scatter = jax.jit(lambda table, rows: table.at[rows].add(1.0))
    with pytest.warns(DeviceWarning, match="writes out of range"):
        by_rows(lambda rows: jnp.zeros(2).at[rows].add(1.0))(np.array([0, 1, 1, 2]))
    divided = jax.device_put(X, jax.NamedSharding(mesh_of(2), jax.P("a")))
    with warnings.catch_warnings(action="error", category=DeviceWarning):
        assert_close(scatter(divided, np.array([1, 7])), on_cpu(scatter, X, np.array([1, 7])))


def test_a_collective_needs_connected_devices():
    def total(*cores):
        mesh = jax.sharding.Mesh([jax.devices()[core] for core in cores], "a")
        return jax.shard_map(lambda x: lax.psum(x, "a"), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P())(X)

    with warnings.catch_warnings(action="error", category=DeviceWarning):
        assert_close(total(0, 2), X[:4] + X[4:])
    with pytest.warns(DeviceWarning, match=r"(?s)not connected.*from \[2\] to \[4\]"):
        assert_close(total(0, 4), X[:4] + X[4:])


def test_collectives_under_shard_map_and_pmap():
    def ring(x):
        passed = lax.scan(
            lambda c, _: (lax.ppermute(c, "a", [(i, (i + 1) % 4) for i in range(4)]), None), x, length=3
        )
        return passed[0] + lax.axis_index("a")

    assert_close(by_rows(ring, 4)(X), np.roll(X, 6, 0) + np.arange(4, dtype=np.float32).repeat(2)[:, None])
    assert_close(by_rows(lambda x: lax.all_gather(x, "a", tiled=True))(X), np.tile(X, (2, 1)))
    assert_close(by_rows(lambda x: lax.psum_scatter(x, "a", tiled=True))(X), X[:4] + X[4:])
    assert_close(by_rows(lambda x: lax.all_to_all(x, "a", 1, 0, tiled=True))(X), np.vstack(np.hsplit(X, 2)))
    assert_close(jax.pmap(lambda x: lax.pmax(x, "i"), "i")(X), np.tile(X.max(0), (8, 1)))


def test_jit_partitions_a_function_by_its_arguments_shardings():
    def place(x, *axes):
        return jax.device_put(x, jax.NamedSharding(mesh_of(2, 4), jax.P(*axes)))

    product = jax.jit(lambda a, b: jax.nn.softmax(a @ b, axis=0))
    for left, right in [(("b", "a"), ("a",)), ((None, ("b", "a")), ("a", "b"))]:
        result = product(place(X, *left), place(X.T, *right))
        assert len(result.devices()) == 8
        assert_close(result, on_cpu(product, X, X.T))
    # Each core holds some rows of the table, and the others' indices are out of its range.
    lookup = jax.jit(jax.grad(lambda table, rows: (table[rows] ** 2).sum(), (0, 1), allow_int=True))
    rows = np.array([1, 7, 7, 4], np.int32)
    assert_close(lookup(place(X, "b"), place(rows, "a"))[0], on_cpu(lookup, X, rows)[0])


def test_arrays_take_device_memory_until_they_are_donated_or_dropped():
    core = jax.devices()[5]
    add = jax.jit(lambda x: x + 1, donate_argnums=0)
    held = core.memory_stats()["bytes_in_use"] + 2**20
    first = jax.device_put(np.zeros(2**18, np.float32), core)
    assert jax.device_put(first, core).devices() == {core} and core.memory_stats()["bytes_in_use"] == held
    first = add(first)
    second = add(first)
    assert first.is_deleted() and core.memory_stats()["bytes_in_use"] == held
    del second
    assert core.memory_stats()["bytes_in_use"] == held - 2**20
    with pytest.raises(DeviceError, match="exceeds 16GB"):
        jax.jit(lambda x: jnp.broadcast_to(x, (2**16, 2**17)))(1.0)


def test_trivial_computations_can_run_uncast_on_the_cpu():
    os.environ.update(NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU="1", NEURON_CC_FLAGS="")
    result = jax.jit(lambda x: x @ x.T)(X)
    assert result.devices() == {jax.devices()[0]}
    assert_close(result, X @ X.T)


def scaled_sum(a, b):
    result = nl.ndarray(a.shape, dtype=a.dtype, buffer=nl.shared_hbm)
    nl.store(result, nl.load(a) * 2 + nl.load(b))
    return result


def test_a_kernel_takes_arrays_under_jit_grad_vmap_scan_and_shard_map():
    from neuronxcc.nki import jit

    kernel = jit(scaled_sum)
    differentiable = jax.custom_vjp(lambda a, b: kernel(a, b))
    differentiable.defvjp(lambda a, b: (kernel(a, b), None), lambda _, dy: (2 * dy, dy))
    assert_close(kernel(jnp.asarray(X), jnp.asarray(X)), 3 * X)
    assert_close(jax.jit(jax.grad(lambda x: (differentiable(x, x) ** 2).sum()))(X), 18 * X)
    assert_close(jax.vmap(kernel)(*[jnp.asarray(X.reshape(2, 4, 16))] * 2), 3 * X.reshape(2, 4, 16))
    assert_close(by_rows(lambda x: kernel(x, jnp.ones((4, 16))))(X), 2 * X + 1)
    compiled = jax.jit(lambda x: lax.fori_loop(0, 2, lambda _, c: kernel(c, x), x)).lower(X).compile()
    assert_close(compiled(X), 7 * X)
    assert "AwsNeuronCustomNativeKernel" in compiled.runtime_executable().hlo_modules()[0].to_string()


def test_the_profiler_and_the_snapshots(tmp_path):
    os.environ["XLA_FLAGS"] = f"--xla_dump_hlo_snapshots --xla_dump_to={tmp_path / 'dump'}"
    gathered = by_rows(lambda x: x @ lax.all_gather(x, "a", tiled=True).T)
    with jax.profiler.trace(str(tmp_path / "profile")), jax.profiler.TraceAnnotation("label"):
        gathered(X)
    assert sorted(path.stem[-5:] for path in tmp_path.glob("profile/*/*.ntff")) == ["vnc_4", "vnc_5"]
    assert b"label" in next(tmp_path.glob("profile/**/*.xplane.pb")).read_bytes()
    assert len(list(tmp_path.glob("dump/*.inputs.decomposed_hlo_snapshot"))) == 1


def test_the_profiler_joins_a_cores_executions_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_RT_INSPECT_DEVICE_PROFILE", "session")
    with jax.profiler.trace(str(tmp_path)):
        jax.jit(jnp.sin)(X), jax.jit(jnp.cos)(X)
    assert len(list(tmp_path.glob("*/*.ntff"))) == 1


def test_a_transformer_trains_on_two_cores(tmp_path):
    def run(*launcher):
        script = Path(transformer.train.__code__.co_filename)
        variables = {"NEURON_CC_FLAGS": "", "NEURON_COMPILE_CACHE_URL": str(tmp_path / "cache")}
        result = command(*launcher, script, cwd=tmp_path, NEURON_RT_VISIBLE_CORES="0-1", **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        printed = next(line for line in result.stdout.splitlines() if line.startswith("{"))
        return json.loads(printed), result.stdout + result.stderr

    weights = transformer.parameters(64, 32, 1)
    expected = on_cpu(transformer.train, jax.jit(transformer.step), weights)
    step, place = transformer.data_parallel_step(jax.devices()[:2])
    assert transformer.train(step, place(weights)) == pytest.approx(expected, rel=1e-5)
    assert expected[-1] < 0.9 * expected[0]

    cast, output = run("python")
    assert 1e-5 < np.abs(np.divide(cast["losses"], expected) - 1).max() < 2e-2
    assert "Compiler status PASS" in output and "'neuron' is experimental" in output
    assert [len(device["neuron_processes"]) for device in cast["devices"][:2]] == [1, 0]

    again, output = run("localneuron", "check", "--json", "report.json", "--", sys.executable)
    assert again["losses"] == cast["losses"]
    assert "Using a cached neff" in output and "Compiler status PASS" not in output
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["verdict"] == "pass" and report["totals"]["hbm_bytes"] > 0
    assert [graph["executions"] for graph in report["graphs"]] == [4]
    speed = report["instances"][0]["speed"]
    assert (speed["unit"], speed["cores"], speed["batch"]) == ("step", 2, 4)


def test_check_finds_every_refusal_and_the_layer_that_a_cast_hurts(tmp_path):
    (tmp_path / "job.py").write_text(
        "import jax, numpy as np\n"
        "x = np.random.default_rng(0).normal(size=(8, 8)).astype('f4')\n"
        "jax.jit(lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x, lambda: -x))(x)\n"
        "jax.jit(lambda x: x.astype(int) @ x.astype(int))(x)\n"
        "jax.jit(lambda x: (x + 1000) @ (x - x.mean(0)))(x)\n"
        "jax.jit(lambda x: jax.debug.print('{}', x) or jax.pure_callback(abs, x, x))(x)\n"
        "jax.config.update('jax_default_prng_impl', 'rbg')\n"
        "jax.random.normal(jax.random.split(jax.random.key(0))[0], (2,))\n"
        "jax.random.randint(jax.random.key(0), (2,), 0, 4)\n"
        "jax.jit(lambda x: (jax.numpy.linalg.qr(x), jax.numpy.linalg.eigh(x)))(x)\n"
    )
    arguments = "check", "--json", "report.json", "--", sys.executable, "job.py"
    assert command("localneuron", *arguments, cwd=tmp_path, NEURON_CC_FLAGS="").returncode == 1
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert {(f["kind"], f["source"]["line"]) for f in findings} == {
        ("unsupported", 3),
        ("unsupported", 4),
        ("drift", 5),
        ("refused", 6),
        ("device-fault", 9),
        ("unsupported", 10),
    }


PLATFORM = "import jax; print(jax.default_backend(), jax.device_count())"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"JAX_PLATFORMS": "cpu"}, "cpu 1"),
        ({"LOCALNEURON_INSTANCE": "inf1.6xlarge"}, "cpu 1"),
        ({"NEURON_PJRT_PROCESSES_NUM_DEVICES": "3", "XLA_FLAGS": "--xla_unknown_here"}, "neuron 3"),
    ],
)
def test_the_variables_choose_the_platform(variables, expected):
    assert python(PLATFORM, **variables).strip() == expected


@pytest.mark.parametrize(("value", "words"), [("2,x", "a positive count"), ("2,2", "several processes")])
def test_a_bad_count_of_devices_is_an_error(value, words):
    assert words in command("python", "-c", PLATFORM, NEURON_PJRT_PROCESSES_NUM_DEVICES=value).stderr


JOB = """
import sys, jax, numpy as np
from jax.experimental import multihost_utils
from localneuron.errors import NotBuiltError

address, own = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)  # JAX's own would listen beyond loopback.
jax.distributed.initialize(
    address, 2, own, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
assert [(d.platform, d.process_index) for d in jax.devices()] == [("neuron", i) for i in (0, 0, 1, 1)]
assert (jax.process_index(), jax.local_device_count(), len(jax.devices("cpu"))) == (own, 2, 2)
x, w = (np.random.default_rng(0).normal(size=size).astype("float32") for size in [(8, 4), (4, 4)])
mesh = jax.sharding.Mesh(np.array(jax.devices())[[2, 0, 3, 1]], "a")
rows = jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("a")), x.__getitem__)

def check(array, expected):
    assert len(array.addressable_shards) == 2
    for shard in array.addressable_shards:
        np.testing.assert_allclose(shard.data, expected[shard.index], rtol=1e-4, atol=1e-5)

step = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: jax.numpy.tanh(x @ w).mean())(w))
ours = theirs = w
for _ in range(3):
    ours = step(ours, rows)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        theirs = step(theirs, x)
check(ours, np.asarray(theirs))
assert jax.local_devices()[1].memory_stats()["bytes_in_use"] > 0

def by_rows(function):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a")))(rows)

check(by_rows(lambda v: jax.lax.ppermute(v, "a", [(i, (i + 1) % 4) for i in range(4)])), np.roll(x, 2, 0))
if own:  # Without a collective, no process waits for another.
    check(by_rows(lambda v: v + jax.lax.axis_index("a")), x + np.arange(8)[:, None] // 2)
assert multihost_utils.process_allgather(np.int32(own + 5)).tolist() == [5, 6]
assert jax.pmap(lambda v: jax.lax.psum(v, "i"), "i")(np.float32([1, 2]) + own).tolist() == [8, 8]
try:
    by_rows(lambda v: jax.lax.psum(v * (own + 2), "a"))
except NotBuiltError as error:
    print(error)
"""


def test_two_processes_train_as_one_does_on_the_cpu(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def member(index):
        return python(
            JOB,
            address,
            index,
            LOCALNEURON_HOME=str(tmp_path),
            NEURON_RT_VISIBLE_CORES=f"{2 * index}-{2 * index + 1}",
            NEURON_PJRT_PROCESSES_NUM_DEVICES="2,2",
            NEURON_PJRT_PROCESS_INDEX=str(index),
        )

    with ThreadPoolExecutor(2) as pool:
        assert all("different graphs" in output for output in pool.map(member, range(2)))


def test_a_pytorch_users_jax_stays_on_the_cpu():
    code = f"import torch, torch_xla; torch.ones(2, device='xla').sum().item(); {PLATFORM}"
    assert python(code).splitlines()[-1] == "cpu 1"
