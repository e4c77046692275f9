"""The compiler as a command, on HLO that JAX made and with JAX's CPU results as the oracle."""

import json
import random
import shlex
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib import _hlo

from localneuron.cli.neuronx_cc import main
from support import EXACT, command, execute, hlo_of, members_of

XLA_TRN1 = ["--framework", "XLA", "--target", "trn1"]
RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((2, 8, 8), dtype=np.float32)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compile_hlo(tmp_path, capsys):
    def run(proto, *flags):
        (tmp_path / "model.hlo").write_bytes(proto)
        status = main(["compile", "model.hlo", *XLA_TRN1, *flags])
        return status, capsys.readouterr()

    return run


def proto_of(text):
    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


def test_the_installed_command_writes_its_default_files(tmp_path):
    name = "a model $(touch x) é.pb"
    (tmp_path / name).write_bytes(hlo_of(jnp.dot, X, W))
    result = command("neuronx-cc", "compile", name, *XLA_TRN1, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(".") and result.stdout.endswith("\nCompiler status PASS\n")
    assert {path.name for path in tmp_path.iterdir()} == {name, "file.neff", "log-neuron-cc.txt"}
    assert "Predicted device memory" in (tmp_path / "log-neuron-cc.txt").read_text()
    x, w = (a.astype(jnp.bfloat16).astype(np.float32) for a in (X, W))
    np.testing.assert_allclose(execute((tmp_path / "file.neff").read_bytes(), X, W)[0], x @ w, atol=1e-5)


def test_a_wide_range_of_hlo_computes_what_xla_does(compile_hlo, tmp_path):
    table = RANDOM.standard_normal((200, 40), dtype=np.float32)

    def program(x, w, index):
        image = lax.conv_general_dilated(
            x[None, :, :, None],
            w[:3, :3, None, None],
            (2, 1),
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        pool = lambda v: lax.reduce_window(v, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID")  # noqa: E731
        return (
            jax.nn.softmax(x @ w),
            jax.nn.gelu(x, approximate=False),
            image,
            jax.grad(lambda v: pool(v).sum())(x),
            jnp.asarray(table)[index],
            x.at[index].add(1.0),
            *lax.top_k(x, 3),
            jnp.argmax(x, axis=1),
            jnp.cumsum(x, axis=0),
            lax.fori_loop(0, 3, lambda _, v: jnp.tanh(v @ w), x),
            lax.scan(lambda carry, row: (carry + row, carry), x[0], w)[1],
            lax.dynamic_slice(x, (index[1], 0), (2, 4)),
            jnp.clip(x, -0.5, 0.5).astype(jnp.bfloat16),
        )

    inputs = X, W, np.array([5, 2], np.int32)
    assert compile_hlo(hlo_of(program, *inputs), EXACT)[0] == 0
    for actual, expected in zip(
        execute((tmp_path / "file.neff").read_bytes(), *inputs), jax.jit(program)(*inputs), strict=True
    ):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual.astype(np.float64), np.asarray(expected, np.float64), atol=1e-5)


def test_hlo_with_the_vendors_custom_calls_compiles(compile_hlo, tmp_path):
    """A tuple parameter and a vendor custom call, inside the wrapper that XLA's dumps add."""
    module = proto_of("""HloModule m
        ENTRY e {
          p = (f32[8,8], f32[8,8]) parameter(0)
          a = f32[8,8] get-tuple-element(p), index=0
          b = f32[8,8] get-tuple-element(p), index=1
          g = f32[8,8] custom-call(a), custom_call_target="AwsNeuronGelu"
          s = f32[8,8] custom-call(b), custom_call_target="AwsNeuronSoftmax", backend_config="0"
          ROOT t = (f32[8,8], f32[8,8]) tuple(g, s)
        }""")
    assert 128 <= len(module) < 128**2
    wrapped = bytes([0x0A, len(module) % 128 + 128, len(module) // 128]) + module
    assert compile_hlo(wrapped)[0] == 0
    gelu, softmax = execute((tmp_path / "file.neff").read_bytes(), X, W)
    np.testing.assert_allclose(gelu, jax.nn.gelu(X, approximate=False), atol=1e-6)
    np.testing.assert_allclose(softmax, jax.nn.softmax(W, axis=0), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: jnp.sort(x), "sorting"),
        (lambda x: jnp.fft.rfft(x).real, "Fourier"),
        (lambda x: abs(lax.complex(x, x)), "complex"),
        (lambda x: lax.while_loop(lambda v: v.sum() < 9, lambda v: v + 1, x), "depends on data"),
        (lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), "branches"),
    ],
)
def test_refused_graphs_exit_with_70_and_keep_the_old_output(compile_hlo, tmp_path, function, cause):
    (tmp_path / "file.neff").write_text("old")
    status, output = compile_hlo(hlo_of(function, X))
    assert status == 70
    assert "Compiler status ERROR" in output.out
    assert "Import of the HLO graph" in output.err and "would refuse" in output.err and cause in output.err
    assert "test_neuronx_cc.py" in output.err
    assert (tmp_path / "file.neff").read_text() == "old"


def test_a_dynamic_shape_is_refused(compile_hlo):
    status, output = compile_hlo(
        proto_of("HloModule m\nENTRY e { a = f32[<=8] parameter(0)\nROOT n = f32[<=8] negate(a) }")
    )
    assert status == 70 and "shapes that depend on data" in output.err


def test_an_unknown_custom_call_is_not_built_rather_than_refused(compile_hlo):
    text = """HloModule m
        ENTRY e { a = f32[8] parameter(0)
                  ROOT c = f32[8] custom-call(a), custom_call_target="Mine" }"""
    status, output = compile_hlo(proto_of(text))
    assert status == 1 and "Mine" in output.err and "cannot do this yet" in output.err


def test_a_graph_too_large_for_a_core_names_its_largest_tensor(compile_hlo):
    def scores(x):
        return jax.nn.softmax(x @ x.T) @ x

    status, output = compile_hlo(hlo_of(scores, jax.ShapeDtypeStruct((70_000, 8), np.float32)))
    assert status == 70
    assert "[XCG815]  Estimated peak HBM usage (" in output.err and "exceeds 16GB" in output.err
    assert "tensor<70000x70000xf32> at " in output.err


def test_damaged_hlo_is_refused_cleanly(compile_hlo, tmp_path):
    proto = hlo_of(lambda x: jnp.tanh(x @ x), X)
    for damaged in (b"", b"not a protobuf", proto[: len(proto) // 2], random.Random(0).randbytes(500)):
        status, output = compile_hlo(damaged)
        assert status == 70 and "model.hlo is not valid" in output.err
    assert not (tmp_path / "file.neff").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--target", "trn9"], ["--target", "inf2", "trn1n"]),
        (["--auto-cast=some"], ["--auto-cast", "matmult"]),
        (["--auto-cast-type", "int8"], ["fp8_e4m3"]),
        (["-O7"], ["-O", "1, 2, 3"]),
        (["-lnc", "3"], ["-lnc", "1, 2"]),
        (["--verbose", "loud"], ["--verbose", "debug"]),
        (["--autocast=none"], ["unrecognized", "Did you mean --auto-cast?"]),
        (["second.hlo"], ["one model file"]),
    ],
)
def test_bad_flags_exit_with_2(compile_hlo, flags, words):
    status, output = compile_hlo(b"", *flags)
    assert status == 2
    assert all(word in output.err for word in words), output.err


def test_missing_arguments_and_files_are_named(capsys):
    assert main(["compile", "x.hlo"]) == 2
    assert "--framework, --target" in capsys.readouterr().err
    assert main(["compile", "x.hlo", *XLA_TRN1]) == 2
    assert "no such file: x.hlo" in capsys.readouterr().err


def test_unbalanced_quotes_in_the_environment_are_named(compile_hlo, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--model-type 'transformer")
    status, output = compile_hlo(b"")
    assert status != 0 and "NEURON_CC_FLAGS" in output.err and "quotation" in output.err


def test_an_unwritable_output_names_the_folder(compile_hlo):
    status, output = compile_hlo(hlo_of(jnp.negative, X), "--output", "absent/x.neff")
    assert status == 1 and "absent" in output.err and "limit of the host" in output.err


def test_every_documented_flag_is_taken(compile_hlo, tmp_path):
    flags = """--target=trn2 --model-type unet-inference --auto-cast all --auto-cast-type=tf32 -lnc 1 -O1
        --distribution-strategy llm-training --enable-mixed-precision-accumulation --enable-saturate-infinity
        --enable-fast-context-switch --enable-fast-loading-neuron-binaries --logfile my.log --output my.neff
        --verbose debug"""
    status, output = compile_hlo(hlo_of(jnp.dot, X, W), *flags.split())
    assert status == 0 and "Pass auto_cast" in output.out
    assert "Pass auto_cast" in (tmp_path / "my.log").read_text()
    manifest = json.loads(members_of((tmp_path / "my.neff").read_bytes())["localneuron.json"])
    assert manifest["flags"][:4] == [
        "--target=trn2",
        "--logical-nc-config=1",
        "--auto-cast=all",
        "--auto-cast-type=tf32",
    ]


def test_a_switch_dumps_the_graph_after_each_pass(compile_hlo, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_DUMP_PASSES", "dumps")
    compile_hlo(hlo_of(jnp.dot, X, W))
    dumps = {path.stem.split("-")[-1]: path.read_text() for path in sorted((tmp_path / "dumps").iterdir())}
    assert list(dumps)[:6] == ["input", "expand", "legality", "demote", "saturate", "auto_cast"]
    assert "bf16" not in dumps["saturate"] and "bf16" in dumps["auto_cast"]


def test_version_and_operator_list():
    assert command("neuronx-cc", "--version").stdout.startswith("NeuronX Compiler version 2.19.8089.0+")
    listed = command("neuronx-cc", "list-operators", "--framework", "XLA").stdout.splitlines()
    assert (listed[0], listed[-1], len(listed)) == ("Abs", "Tuple", 62)
    assert "DotGeneral" in listed and "Sort" not in listed
    assert "--auto-cast-type" in command("neuronx-cc", "compile", "--help").stdout


class TestWorkdir:
    @pytest.fixture(autouse=True)
    def copied(self, traced_folder, tmp_path):
        shutil.copytree(traced_folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "graph.neff").unlink()
        self.words = shlex.split((tmp_path / "command.txt").read_text())

    def test_its_command_compiles_the_same_model(self, neff, tmp_path):
        assert self.words == [
            "neuronx-cc",
            "compile",
            "model",
            *XLA_TRN1,
            "--output",
            "graph.neff",
            "--verbose=35",
        ]
        assert main(self.words[1:]) == 0
        x = RANDOM.standard_normal((2, 16), dtype=np.float32)
        np.testing.assert_array_equal(execute((tmp_path / "graph.neff").read_bytes(), x), execute(neff, x))

    @pytest.mark.parametrize("name", ["graph.hlo", "weight0.bin", "metadata.json"])
    def test_a_flipped_bit_is_noticed(self, name, tmp_path, capsys):
        path = tmp_path / "model" / name
        data = bytearray(path.read_bytes())
        data[0 if name.endswith("json") else len(data) // 2] ^= 1
        path.write_bytes(data)
        assert main(self.words[1:]) == 70
        assert f"{name} is not valid" in capsys.readouterr().err
