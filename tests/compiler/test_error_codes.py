"""Each `NCC_` code, with a program that gets it and a mended twin that compiles."""

import json
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

import torch_neuronx
from localneuron.compiler import flags
from localneuron.compiler.pipeline import compile_program, run_passes
from localneuron.compiler.program import Program
from localneuron.errors import DeviceError, DeviceWarning
from localneuron.frontends.common import evaluate
from localneuron.graph import collectives, foreign, hlo, mlir, ops, reader
from localneuron.graph.ir import Graph
from localneuron.graph.types import TensorType
from localneuron.host import xla
from localneuron.targets import formats, releases
from support import command, hlo_of, python

STRICT = "--implicit-integer-downcast=none"
INTS, SQUARE, IMAGE = torch.tensor([2, 0, 1]), torch.eye(3) + 1, torch.ones(1, 1, 5, 5)
KERNEL, TABLE = torch.ones(1, 1, 2, 2), torch.ones(3, 2)


def options(release="2.32", target="trn1", *words):
    return flags.parse_exactly([f"--target={target}", *words], release=releases.find(release))[0]


# The code, the flags, the example, the refused function and its twin.
TORCH = [
    ("EVRF029", "", SQUARE, lambda x: x.sort().values, lambda x: x.topk(3).values),
    ("EVRF001", "", SQUARE, lambda x: torch.triangular_solve(x, x)[0], lambda x: x.inverse() @ x),
    ("EVRF001", "", SQUARE, lambda x: torch.fft.rfft(x).abs(), lambda x: x @ x.cos()),
    ("EMOD025", "", SQUARE, lambda x: x[x > 1], lambda x: torch.where(x > 1, x, 0)),
    (
        "EVRF004",
        "",
        SQUARE,
        lambda x: torch.complex(x, x).sum().abs(),
        lambda x: torch.complex(x.sum(), x.sum()).abs(),
    ),
    ("EVRF005", "", SQUARE.to(torch.float8_e4m3fnuz), lambda x: x.float(), None),
    (
        "EVRF051",
        "",
        SQUARE,
        lambda x: x.to(torch.float8_e4m3fn).float(),
        lambda x: x.to(torch.float8_e5m2).float(),
    ),
    (
        "EVRF010",
        "",
        IMAGE,
        lambda x: F.conv_transpose2d(x, KERNEL, stride=2, dilation=2),
        lambda x: F.conv_transpose2d(x, KERNEL, stride=2),
    ),
    ("EVRF013", "", INTS, lambda x: x.topk(2).values, lambda x: x.float().topk(2).values),
    (
        "EVRF016",
        "",
        INTS,
        lambda x: x.short().scatter_add(0, x, x.short()),
        lambda x: x.float().scatter_reduce(0, x, x.float(), "sum"),
    ),
    ("EVRF022", "", INTS, lambda x: x.short() >> 1, lambda x: x.int() >> 1),
    (
        "EVRF031",
        "",
        TABLE,
        lambda x: x.index_add(0, torch.arange(4, device=x.device), x.new_ones(4, 2)),
        lambda x: x.index_add(0, torch.arange(3, device=x.device), x),
    ),
    (
        "EVRF056",
        "",
        TABLE,
        lambda x: F.embedding(torch.arange(3, device=x.device)[None] + 1, x),
        lambda x: F.embedding(torch.arange(3, device=x.device)[None], x),
    ),
    ("ESMP002", "", TABLE, lambda x: x[torch.tensor([0, 3])], lambda x: x[torch.tensor([-3, 2])]),
    ("EVRF035", STRICT, SQUARE.long(), lambda x: x @ x, lambda x: x.float() @ x.float()),
    ("EVRF060", STRICT, INTS, lambda x: x.scatter_add(0, x, x), lambda x: x.scatter(0, x, x)),
    ("EVRF062", STRICT, INTS, lambda x: x**2, lambda x: x.int() ** 2),
]


@pytest.mark.filterwarnings("ignore:.*(may not be traced|deprecated)")
@pytest.mark.parametrize(("code", "words", "x", "refused", "twin"), TORCH, ids=[row[0] for row in TORCH])
def test_a_torch_program_is_refused_at_its_line_and_its_twin_runs(on, code, words, x, refused, twin):
    on("2.32")
    with pytest.raises(DeviceError, match=rf"\[NCC_{code}\] ") as caught:
        torch_neuronx.trace(refused, x, compiler_args=words)
    assert caught.value.source.file == __file__
    assert "jnp" not in caught.value.fix
    x, twin = (x, twin) if twin else (x.half(), refused)
    torch.testing.assert_close(torch_neuronx.trace(twin, x, compiler_args=words)(x), twin(x))


def convolved(**keywords):
    return lambda x: lax.conv_general_dilated(
        x, x, padding=((2, 2), (2, 2)), **{"window_strides": (1, 1), **keywords}
    )


def pooled(**keywords):
    return lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "VALID", **keywords)


def pooled_twice(x):
    both = lambda a, b: (jnp.maximum(a[0], b[0]), jnp.minimum(a[1], b[1]))  # noqa: E731
    return lax.reduce_window(
        (x, x), (np.float32(-np.inf), np.float32(np.inf)), both, (1, 1, 2, 2), (1, 1, 1, 1), "VALID"
    )


def scattered(count):
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return lambda x: lax.scatter(
        x[0, 0], lax.iota(jnp.int32, count)[:, None], jnp.ones((count, 4), x.dtype), numbers
    )


def called(target):
    return lambda x: jax.ffi.ffi_call(
        target, jax.ShapeDtypeStruct(x.shape, x.dtype), custom_call_api_version=2
    )(x)


def generated(algorithm):
    return lambda x: lax.rng_bit_generator(x[0, 0, 0].astype(jnp.uint32), (4,), algorithm=algorithm)[1]


JAX = [
    ("EVRF006", generated(lax.RandomAlgorithm.RNG_THREE_FRY), generated(lax.RandomAlgorithm.RNG_DEFAULT)),
    ("EVRF010", convolved(lhs_dilation=(2, 2), rhs_dilation=(2, 2)), convolved(rhs_dilation=(2, 2))),
    ("EVRF011", convolved(lhs_dilation=(2, 2), window_strides=(2, 2)), convolved(window_strides=(2, 2))),
    ("EVRF017", pooled(base_dilation=(1, 1, 2, 1)), pooled()),
    ("EVRF018", pooled(window_dilation=(1, 1, 2, 2)), pooled()),
    ("EVRF019", pooled_twice, pooled()),
    ("EVRF031", scattered(10), scattered(4)),
    ("EVRF056", lambda x: x[0, 0][jnp.arange(10)], lambda x: x[0, 0][jnp.arange(4)]),
    ("ESPP047", lambda x: x.astype(jnp.float8_e3m4), lambda x: x.astype(jnp.float8_e4m3)),
    (
        "ESFH002",
        lambda x: x.astype(jnp.uint64) + jnp.uint64(5_000_000_000),
        lambda x: x.astype(jnp.uint64) + jnp.uint64(5),
    ),
    ("EHCA005", called("UNRECOGNIZED_TARGET"), called("AwsNeuronSilu")),
    (
        "EUOC002",
        lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
        lambda x: jnp.where(x.sum() > 0, jnp.sin(x), x),
    ),
]


def program_of(function):
    with jax.enable_x64():
        text = jax.jit(function).lower(np.ones((1, 1, 4, 4), np.float32)).as_text(debug_info=True)
    return Program.of(foreign.normalise(reader.read(mlir.parse(text))))


@pytest.mark.parametrize(("code", "refused", "twin"), JAX, ids=[row[0] for row in JAX])
def test_a_jax_program_is_refused_and_its_twin_compiles(code, refused, twin):
    with pytest.raises(DeviceError, match=rf"\[NCC_{code}\] ") as caught:
        compile_program(program_of(refused), options())
    assert "torch" not in caught.value.fix
    assert not compile_program(program_of(twin), options()).program.remarks
    if code not in ("EHCA005", "EUOC002"):
        (remark,) = run_passes(program_of(refused), options("2.26")).remarks
        assert remark.outcome == "may-refuse" and f"NCC_{code}" in remark.cause


def test_a_code_only_warns_before_its_release():
    program = program_of(lambda x: x[0, 0][jnp.arange(10)])
    assert run_passes(program, options("2.28")).remarks[0].outcome == "may-refuse"
    with pytest.raises(DeviceError, match=r"NCC_EVRF056.*range .0, 10.*in .0, 4."):
        run_passes(program, options("2.29"))


@pytest.mark.parametrize(("code", "kind"), [("EVRF061", "all_reduce"), ("EVRF063", "reduce_scatter")])
def test_a_collective_of_integers_needs_its_downcast(code, kind):
    x = ops.parameter(TensorType((4,), "i32"))
    y = (
        collectives.all_reduce("add", [x], [[0, 1]])
        if kind == "all_reduce"
        else collectives.reduce_scatter("add", x, 0, [[0, 1]])
    )
    program = Program.of(Graph([x], [y]))
    with pytest.raises(DeviceError, match=f"NCC_{code}"):
        run_passes(program, options("2.32", "trn2", "--implicit-integer-downcast=dot,pow"))
    compiled = run_passes(program, options("2.32", "trn2", f"--implicit-integer-downcast={kind}"))
    assert [node.dtype for node in compiled.graph.nodes if node.op == kind] == ["f32"]
    assert compiled.remarks[0].outcome == "warns"


@pytest.mark.parametrize("spelling", ["--lnc 2", "-lnc 2", "-lnc=2", "--lnc=2", "--logical-nc-config=2"])
def test_logical_cores_of_two_need_trn2(spelling):
    with pytest.raises(DeviceError, match="NCC_EARG001"):
        options("2.27", "inf2", *spelling.split())
    with pytest.warns(DeviceWarning, match="NCC_EARG001"):
        options("2.26", "inf2", *spelling.split())
    assert options("2.27", "trn3", *spelling.split()).lnc_size == 2


def test_flags_that_need_one_subgraph_warn():
    with pytest.warns(DeviceWarning, match="NCC_EDVR003"):
        options("2.32", "trn1", "--disable-internal-call-graph")
    with pytest.warns(DeviceWarning, match="NCC_EDVR004"):
        options("2.32", "trn1", "--internal-disable-dram-allocation")


def doubled(gibibytes):
    x = ops.parameter(TensorType((gibibytes, 2**28), "f32"))
    return Program.of(Graph([x], [x + x]))


def test_limits_on_size_by_release():
    for release in ("2.27", "2.28"):
        with pytest.raises(DeviceError, match="NCC_EVRF024"):
            compile_program(doubled(5), options(release))
    assert compile_program(doubled(5), options("2.29")).memory.io == 10 * 2**30
    with pytest.raises(DeviceError, match=r"NCC_EVRF009.* Trainium2. Needed 27,917,287,424 bytes"):
        compile_program(doubled(13), options("2.29", "trn2"))
    assert compile_program(doubled(13), options("2.29", "trn3")).memory.io == 26 * 2**30
    x = ops.parameter(TensorType((2**17, 8), "f32"))
    outer = ops.matmul(x, ops.transpose(x, (1, 0)))
    with pytest.raises(DeviceError, match="NCC_EOOM001"):
        compile_program(Program.of(Graph([x], [ops.matmul(outer, x)])), options())


def test_the_command_gives_codes_for_what_a_graph_cannot_hold(tmp_path):
    vector = np.ones(3, np.float32)
    sound = hlo_of(lambda x, y: x + y[:3], vector, np.ones(77, np.float32))
    bounded = "tensor<?xf32, #stablehlo.bounds<4>>"
    dynamic = f"func.func @main(%x: {bounded}) -> {bounded} {{ return %x : {bounded} }}"
    protos = {
        "ESPP004": hlo_of(lambda x: x.astype(jnp.float4_e2m1fn), vector),
        "EMOD025": mlir.to_hlo(dynamic),
        "EVRF064": sound.replace(b"\x1a\x01\x4d", b"\x1a\x01\x02"),  # The slice now overruns its operand.
        "": sound,
    }
    for code, proto in protos.items():
        (tmp_path / "model.pb").write_bytes(proto)
        words = "compile model.pb --framework XLA --target trn3".split()
        result = command("neuronx-cc", *words, cwd=tmp_path, LOCALNEURON_RELEASE="2.33")
        assert (result.returncode, f"[NCC_{code}]" in result.stderr) == (
            (70, True) if code else (0, False)
        ), result.stderr


def test_check_goes_on_past_a_code_and_leaves_the_graph_refused(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch_xla\n"
        "x = torch.tensor([2, 0, 1]).to('xla')\n"
        "print(x.topk(2).values.cpu())\n"
        "print(x.scatter_add(0, x, x).cpu())\n"
    )
    settings = {"LOCALNEURON_RELEASE": "2.27", "NEURON_COMPILE_CACHE_URL": str(tmp_path / "cache")}
    checked = command(
        "localneuron", "check", "--no-numerics", "--", sys.executable, "job.py", cwd=tmp_path, **settings
    )
    said = checked.stdout + checked.stderr
    assert checked.returncode == 1 and "NCC_EVRF013" in said and "NCC_EVRF016" in said, said
    assert "[NCC_EVRF013]" in command("python", "job.py", cwd=tmp_path, **settings).stderr


def test_jax_on_the_device_follows_the_release():
    code = """
        import warnings, jax, jax.numpy as jnp, numpy as np
        def attempt(function, x):
            try:
                return np.asarray(jax.jit(function)(x)).tolist()
            except Exception as error:
                return str(error).partition("[NCC_")[2][:7] or repr(error)
        x = np.array([[300.0, 1.0]], np.float32)
        with warnings.catch_warnings(record=True) as caught:
            assert jax.lax.approx_min_k(x, 1)[1].item() == 1
        assert any("approx_top_k may not compile" in str(each.message) for each in caught)
        print([
            attempt(lambda x: x.astype(jnp.int32).astype(jnp.int8), x),
            attempt(lambda x: x.astype(jnp.float8_e4m3fn).astype(jnp.float32), x),
            attempt(lambda x: x.astype(jnp.float8_e4m3fnuz), x),
            attempt(lambda x: x.astype(jnp.float4_e2m1fn), x),
            attempt(jnp.sort, x),
            attempt(lambda x: (i := x.astype(jnp.int32) + 4700) @ i.T, x),
            attempt(lambda x: jnp.imag((x + 2j) * (x + 1j)), x),
        ])
    """
    said = python(
        code, JAX_PLATFORMS="neuron", LOCALNEURON_RELEASE="2.32", LOCALNEURON_INSTANCE="trn2.48xlarge"
    )
    rounded = int(np.float32(5000**2 + 4701**2))
    assert rounded != 5000**2 + 4701**2
    expected = [[[127, 1]], "EVRF051", "EVRF005", "ESPP004", "EVRF029", [[rounded]], [[900.0, 3.0]]]
    assert said.splitlines()[-1] == str(expected)


# The MX formats


def tensor(text):
    *sizes, dtype = text.split()
    return TensorType(tuple(map(int, sizes)), dtype)


def call(target, operands, results, config):
    inputs = [ops.parameter(tensor(each)) for each in operands]
    text = config if isinstance(config, str) else json.dumps(config)
    return Program.of(Graph(inputs, ops.custom_call(target, inputs, list(map(tensor, results)), text)))


def quantize(operands=("2 4 64 bf16",), results=("2 4 16 ui32", "2 4 2 ui8"), text=None, **config):
    return call("QuantizeMX", operands, results, text or {"dtype": "float8_e4m3fn", "dim": -1, **config})


def scaled_dot(
    lhs="2 4 16 ui32", rhs="2 3 16 ui32", scales=("2 4 2 ui8", "2 3 2 ui8"), result="2 4 3 f32", **lists
):
    named = {
        f"{name}_dimensions": dims for name, dims in {"lhs_batch": [0], "rhs_batch": [0], **lists}.items()
    }
    return call("__op$block_scaled_dot", (lhs, rhs, *scales), [result], {"scaled_dot_backend_config": named})


MALFORMED = {
    "EVRF036": quantize(text="{dim"),
    "EVRF037": quantize(operands=["2 4 64 bf16"] * 2),
    "EVRF038": quantize(dim=0),
    "EVRF039": quantize(block_size=16),
    "EVRF040": quantize(scale_method="MEAN"),
    "EVRF041": quantize(operands=["2 4 64 f32"]),
    "EVRF042": quantize(results=("2 4 64 ui32", "2 4 2 ui8")),
    "EVRF057": quantize(results=["2 4 16 ui32"]),
    "EVRF058": quantize(operands=["2 4 66 bf16"]),
    "EVRF043": scaled_dot(scales=()),
    "EVRF044": scaled_dot(lhs="2 4 16 bf16"),
    "EVRF045": scaled_dot(result="2 4 3 f16"),
    "EVRF046": scaled_dot(lhs="16 ui32"),
    "EVRF047": scaled_dot(rhs="16 ui32"),
    "EVRF048": scaled_dot(rhs="5 3 16 ui32"),
    "EVRF049": scaled_dot(lhs_batch=["first"]),
    "EVRF050": scaled_dot(rhs="2 3 8 ui32"),
    "EVRF053": scaled_dot(lhs_contracting=[0]),
    "EVRF054": scaled_dot(lhs_batch=[3]),
    "EVRF055": scaled_dot(rhs_contracting=[-1]),
}


@pytest.mark.parametrize("code", MALFORMED)
def test_a_malformed_mx_call_is_refused(code):
    with pytest.raises(DeviceError, match=rf"\[NCC_{code}\] "):
        compile_program(MALFORMED[code], options("2.32", "trn3"))


def test_sound_mx_calls_compile_for_trn3_alone():
    for program in (quantize(), scaled_dot()):
        assert not compile_program(program, options("2.32", "trn3")).program.remarks
        with pytest.raises(DeviceError, match="before Trn3"):
            compile_program(program, options("2.32", "trn2"))
    with pytest.raises(DeviceError, match="NCC_EVRF051"):
        compile_program(quantize(), options("2.32", "trn3", flags.FP8_FLAG))


@pytest.mark.parametrize(("name", "dim"), [("float8_e4m3fn", 1), ("float8_e5m2", 0)])
def test_mx_values_are_those_of_the_format(name, dim):
    random, element = np.random.default_rng(0), formats.NARROW_FLOATS[name]
    values = (random.normal(size=(64, 64)) * 2.0 ** random.integers(-9, 9, (64, 64))).astype(
        ml_dtypes.bfloat16
    )
    values[:32, :32] = 0
    x = ops.parameter(tensor("64 64 bf16"))
    types = [
        tensor(f"{size} 64 {dtype}" if dim == 0 else f"64 {size} {dtype}")
        for size, dtype in ((16, "ui32"), (2, "f8E8M0FNU"))
    ]
    data, scales = ops.custom_call("QuantizeMX", [x], types, json.dumps({"dtype": name, "dim": dim}))
    config = {
        "scaled_dot_backend_config": {f"{side}_contracting_dimensions": [dim] for side in ("lhs", "rhs")}
    }
    (product,) = ops.custom_call(
        "__op$block_scaled_dot", [data, data, scales, scales], [tensor("64 64 f32")], json.dumps(config)
    )
    graph = hlo.read_trusted(hlo.write(Graph([x], [data, ops.bitcast(scales, "ui8"), product])))
    got = list(map(xla.to_numpy, evaluate(graph, [xla.from_numpy(values)], options("2.32", "trn3"))))
    got, rows = [each.T if dim == 0 else each for each in got], values.T if dim == 0 else values
    elements, expected_scales = formats.quantize_mx(rows, element)
    np.testing.assert_array_equal(got[0], element.pack(elements))
    np.testing.assert_array_equal(got[1], expected_scales)
    wide = formats.dequantize_mx(elements, expected_scales).astype(np.float64)
    np.testing.assert_allclose(got[2], wide @ wide.T, rtol=1e-5, atol=0.1)
