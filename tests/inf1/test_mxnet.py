"""MXNet's files, against the outputs that MXNet 1.9.1 itself gave (see mxnet/export.py)."""

import contextlib
import copy
import json
import random
import struct
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mx_neuron
import neuronperf.mxnet
from localneuron.cli import mx_neuron_check_model, neuron_cc
from localneuron.compiler import operators
from localneuron.errors import DeviceError, LocalNeuronError, NotBuiltError
from localneuron.frontends.mxnet.lowerings import LOWERINGS
from localneuron.simulations import current_simulation
from support import ROOT, command, execute

HERE = Path(__file__).with_name("mxnet")
SYMBOL, PARAMS = HERE / "cnn-symbol.json", HERE / "cnn-0000.params"
DATA, OUTPUT = (np.load(HERE / "cnn.npz")[name] for name in ("data", "output"))
CONFIG = json.dumps({"inputs": {"data": [DATA.shape, "float32"]}, "outputs": []})
PRECISE = ["--fast-math", "fp32-cast-matmult-fp16", "no-fast-relayout"]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def symbol_of(described):
    return SimpleNamespace(tojson=lambda: json.dumps(described))


def classifier():
    """The CNN with the loss that most checkpoints end in, which Inf1 lacks."""
    described = json.loads(SYMBOL.read_text())
    label = len(described["nodes"])
    described["nodes"] += [
        {"op": "null", "name": "softmax_label", "inputs": []},
        {"op": "SoftmaxOutput", "name": "softmax", "inputs": [*described["heads"], [label, 0, 0]]},
    ]
    return described | {"heads": [[label + 1, 0, 0]]}


def forward(symbol, args, aux, core=0, **inputs):
    executor = symbol.bind(ctx=mx_neuron.neuron(core), args=args, aux_states=aux, grad_req="null")
    return [output.asnumpy() for output in executor.forward(**inputs)]


@pytest.fixture
def compiler(tmp_path, monkeypatch, capsys):
    """`neuron-cc compile` in this process. Gives its status and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", None)  # A command sets its own.
    return lambda *words: (neuron_cc.main(["compile", *map(str, words)]), capsys.readouterr().err)


def test_neuronperf_compiles_moves_and_benchmarks_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = mx_neuron.load_checkpoint(HERE / "cnn", 0)
    index = neuronperf.mxnet.compile(model, {"data": DATA}, len(DATA), performance_levels=0)
    index, outputs = neuronperf.model_index.move(index, "moved/index", "moved"), []
    once = {"n_models": 1, "workers_per_model": 1, "max_infers": 1, "multiprocess": False}
    [report] = neuronperf.mxnet.benchmark(index, {"data": DATA}, postprocess_fn=outputs.extend, **once)
    assert report["total_infs"] == len(DATA) and report["predicted_throughput"] > 0
    assert error(outputs[-1], OUTPUT) < 1e-2 and not any(Path("models").iterdir())


class TestNeuronCc:
    def test_the_cnn_gives_mxnets_outputs(self, tmp_path, compiler):
        words = SYMBOL, PARAMS, "--framework", "MXNET", "--io-config", CONFIG
        result = command("neuron-cc", "--verbose", "ERROR", "compile", *words, cwd=tmp_path)
        assert result.returncode == 0 and "Compiler status PASS" in result.stdout
        assert 1e-3 < error(execute((tmp_path / "out.neff").read_bytes(), DATA)[0], OUTPUT) < 2e-2
        assert compiler(*words, *PRECISE, "--neuroncore-pipeline-cores", 2) == (0, "")
        assert error(execute((tmp_path / "out.neff").read_bytes(), DATA)[0], OUTPUT) < 1e-3

    @pytest.mark.parametrize(
        ("words", "same_as"),
        [
            ("", "--fast-math fp32-cast-all fast-relayout"),
            ("--fast-math none", "--fast-math fp32-cast-matmult-bf16 no-fast-relayout"),
            ("--fast-math all fp32-cast-all-fp16", "--fp32-cast all-fp16"),
            ("--fp32-cast matmult --fast-math fp32-cast-all", "--fast-math fp32-cast-matmult"),
        ],
    )
    def test_spellings_of_a_cast(self, words, same_as, compiler):
        def neff(flags):
            assert (
                compiler(SYMBOL, PARAMS, "--framework=MXNET", "--io-config", CONFIG, *flags.split())[0] == 0
            )
            return Path("out.neff").read_bytes()

        assert neff(words) == neff(same_as) != neff("--fp32-cast matmult-fp16")

    def test_unsupported_nodes_are_named_and_can_be_cut_off(self, compiler):
        Path("m-symbol.json").write_text(json.dumps(described := classifier()))
        status, text = compiler("m-symbol.json", PARAMS, "--framework", "MXNET", "--io-config", CONFIG)
        assert status and "neuron-cc failed" in text and "SoftmaxOutput: softmax" in text
        assert not Path("out.neff").exists()
        config = json.loads(CONFIG) | {"outputs": [f"{described['nodes'][-3]['name']}_output"]}
        Path("io.json").write_text(json.dumps(config))
        assert compiler(PARAMS, "m-symbol.json", "--framework", "MXNET", "--io-config", "io.json")[0] == 0
        assert error(execute(Path("out.neff").read_bytes(), DATA)[0], OUTPUT) < 2e-2

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_an_io_config_as_an_editor_saves_it(self, encoding, compiler):
        Path("io.json").write_text(CONFIG.replace(", ", ",\r\n"), encoding)
        assert compiler(SYMBOL, PARAMS, "--framework", "MXNET", "--io-config", "io.json") == (0, "")

    @pytest.mark.parametrize(
        ("words", "message"),
        [
            ([], "the shape and type of 'data' are unknown"),
            (["--io-config", CONFIG.replace("data", "image")], "no input is called 'image'"),
            (["--io-config", CONFIG.replace("[]", '["fc"]')], "no output is called 'fc'"),
            (["--io-config", CONFIG.replace("3,", "4,")], "its weight must have the shape [8, 4, 5, 5]"),
            (["--io-config", CONFIG.replace("32", "33")], "the unknown type 'float33'"),
            (["--io-config", CONFIG[:-1]], "is not JSON"),
            (["--fast-math", "all", "none"], "all and none are mutually exclusive"),
            (["--neuroncore-pipeline-cores", "65"], "from 1 to 64"),
            (["--neuroncore-pipeline-core", "2"], "Did you mean --neuroncore-pipeline-cores?"),
            (["extra.params"], "takes a symbol's .json file and a .params file"),
        ],
    )
    def test_bad_arguments(self, words, message, compiler):
        status, text = compiler(SYMBOL, PARAMS, "--framework", "MXNET", *words)
        assert status and message in text

    def test_each_listed_operator_is_built(self, compiler, capsys):
        assert neuron_cc.main(["list-operators", "--framework", "MXNET"]) == 0
        assert set(capsys.readouterr().out.split()) == operators.INF1_MXNET <= LOWERINGS.keys()


@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_every_operator_gives_mxnets_outputs(on_device):
    known, model = np.load(HERE / "operators.npz"), mx_neuron.load_checkpoint(HERE / "operators", 0)
    inputs, names = {name: known[name] for name in ("x", "row", "ids")}, [x.node.name for x in model[0].heads]
    outputs = forward(*(mx_neuron.compile(*model, inputs, flags=PRECISE) if on_device else model), **inputs)
    assert [[list(x.shape), x.dtype.name] for x in outputs] == json.loads(str(known["types"]))
    expected = np.split(known["outputs"], np.cumsum([x.size for x in outputs])[:-1])
    limit = 1e-2 if on_device else 2e-5
    pairs = zip(names, outputs, expected, strict=True)
    assert [name for name, x, y in pairs if not np.allclose(x.ravel(), y, limit, limit)] == []


class TestCompile:
    def test_a_checkpoint_is_compiled_saved_and_run_on_its_cores(self, tmp_path):
        flags = {"--neuroncore-pipeline-cores": 2, "flags": PRECISE}
        compiled = mx_neuron.compile(symbol_of(classifier()), PARAMS, inputs={"data": DATA}, **flags)
        mx_neuron.save_checkpoint(tmp_path / "m", 3, *compiled)
        symbol, args, aux = mx_neuron.load_checkpoint(tmp_path / "m", 3)
        fused, loss = (node for node in json.loads(symbol.tojson())["nodes"] if node["op"] != "null")
        assert (fused["op"], loss["op"]) == ("_neuron_subgraph_op", "SoftmaxOutput")
        assert sum(node["op"] != "null" for node in fused["subgraphs"][0]["nodes"]) == 14
        executor = symbol.bind(ctx=mx_neuron.neuron(3), args=args, aux_states=aux, grad_req="null")
        assert [core.models for core in current_simulation().cores.held] == [0, 0, 0, 1, 1, 0, 0, 0]
        assert 0 < error(executor.forward(data=DATA)[0].asnumpy(), softmax(OUTPUT)) < 2e-3
        with pytest.raises(
            DeviceError, match="received tensor<1x3x20x20xf32>, expected tensor<2x3x20x20xf32>"
        ):
            executor.forward(data=DATA[:1])

    def test_excluded_nodes_split_it_and_each_part_leaves_its_files(self, tmp_path, monkeypatch):
        monkeypatch.setenv("SUBGRAPH_INFO", "1")
        model = mx_neuron.load_checkpoint(HERE / "cnn", 0)
        excluded = [node.name for node in model[0].nodes if node.op == "BatchNorm"][1:]
        compiled = mx_neuron.compile(*model, {"data": DATA}, excl_node_names=excluded, work_dir=tmp_path)
        assert [node.op[:7] for node in compiled[0].operators] == ["_neuron", "BatchNo", "_neuron"]
        assert len(list(tmp_path.glob(".*/graph_def.neff"))) == len(compiled[2]) == 2
        assert error(forward(*compiled, data=DATA)[0], OUTPUT) < 2e-2

    def test_the_first_stored_format_still_runs(self):
        symbol, args, aux = mx_neuron.load_checkpoint(ROOT / "tests" / "golden" / "mxnet_1" / "cnn", 0)
        assert error(forward(symbol, args, aux, data=DATA)[0], softmax(OUTPUT)) < 2e-2
        symbol.operators[0].attrs["localneuron_format"] = "2"
        with pytest.raises(DeviceError, match="format 2"):
            forward(symbol, args, aux, data=DATA)

    def test_files_from_before_mxnet_0_9(self, tmp_path):
        arrays = {"arg:n_gamma": [1, 1], "arg:n_beta": [1, 2], "aux:n_moving_mean": [3, 4]}
        arrays["aux:n_moving_var"] = [4, 16]
        data = struct.pack("<3Q", 0x112, 0, 4)
        data += b"".join(struct.pack("<II3i2f", 1, 2, 1, 0, 0, *values) for values in arrays.values())
        data += struct.pack("<Q", 4) + b"".join(struct.pack("<Q", len(key)) + key.encode() for key in arrays)
        (tmp_path / "old.params").write_bytes(data)
        nodes = [
            {"op": "null", "param": {}, "name": name, "inputs": []} for name in ("x", "n_gamma", "n_beta")
        ]
        nodes += [
            {"op": "BatchNorm", "param": {"eps": "0"}, "name": "n", "inputs": [[0, 0], [1, 0], [2, 0]]},
            {"op": "_Plus", "param": {}, "name": "plus", "inputs": [[3, 0], [0, 0]]},
        ]
        old, x = symbol_of({"nodes": nodes, "heads": [[4, 0]]}), np.array([[5.0, 12.0]])
        assert forward(*mx_neuron.compile(old, tmp_path / "old.params", inputs={"x": x}), x=x)[
            0
        ].tolist() == [[7, 16]]

    def test_an_unknown_operator_is_not_built(self):
        described = classifier()
        described["nodes"][-1]["op"] = "_contrib_box_nms"
        with pytest.raises(NotBuiltError, match="_contrib_box_nms: softmax"):
            mx_neuron.compile(symbol_of(described), PARAMS, inputs={"data": DATA})

    def test_check_predicts_and_names_the_fallback(self, tmp_path):
        (tmp_path / "m.json").write_text(json.dumps(classifier()))
        script = (
            f"import numpy, mx_neuron; data = numpy.load({str(HERE / 'cnn.npz')!r})['data']\n"
            f"symbol, args, aux = mx_neuron.compile('m.json', {str(PARAMS)!r}, inputs={{'data': data}})\n"
            "symbol.bind(mx_neuron.neuron(0), args).forward(data=data)\n"
        )
        result = command(
            "localneuron", *"check --instance inf1.6xlarge -- python -c".split(), script, cwd=tmp_path
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "1 graph, 0 recompiles, 1 execution, 1 fallback, error against fp32 1." in result.stdout
        assert "SoftmaxOutput (softmax) runs on the CPU" in result.stdout


def test_the_check_model_script(tmp_path, capsys, compiler):
    def lines(*words):
        assert mx_neuron_check_model.main(list(map(str, words))) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    (tmp_path / "m-symbol.json").write_text(json.dumps(classifier()))
    assert {"Convolution 3 Yes", "SoftmaxOutput 1 No"} < set(printed := lines(tmp_path / "m"))
    assert printed[-1].endswith("supported by Neuron: 93.3")
    assert "softmax SoftmaxOutput No" in lines(tmp_path / "m", "--show_names")
    printed = lines(ROOT / "tests" / "golden" / "mxnet_1" / "cnn", "--expand_subgraph")
    assert {"_neuron_subgraph_op 1 Yes", "_neuron_subgraph_op0 1", "Convolution 3"} < set(printed)
    assert mx_neuron_check_model.main(["absent"]) and "absent-symbol.json" in capsys.readouterr().err


class TestDamage:
    """A damaged file is read, or refused with one of our errors. Nothing else may happen."""

    def test_parameters(self, tmp_path):
        original, dice = PARAMS.read_bytes(), random.Random(0)
        (tmp_path / "m-symbol.json").write_text(
            '{"nodes": [{"op": "null", "name": "x", "inputs": []}], "heads": [[0, 0]]}'
        )
        headers = [at for at in range(len(original)) if original.startswith(b"\xc9\xfa\x93\xf9", at)]
        refused = 0
        tracemalloc.start()
        for trial in range(600):
            data = bytearray(original)
            at = dice.choice([0, *headers, len(data) - 400]) + dice.randrange(48)
            data[at : at + 4] = dice.choice(
                [dice.randbytes(4), b"\xff\xff\xff\x7f", bytes(4), b"\xff" * 8, b""]
            )
            (tmp_path / "m-0000.params").write_bytes(
                data if trial % 5 else original[: dice.randrange(len(original))]
            )
            try:
                mx_neuron.load_checkpoint(tmp_path / "m", 0)
            except LocalNeuronError as refusal:
                refused += 1
                assert "m-0000.params" in str(refusal)
            else:
                assert trial % 5
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert refused > 400 and peak < 2**25

    @pytest.mark.parametrize("trials", [200, pytest.param(5000, marks=pytest.mark.exhaustive)])
    def test_symbols(self, trials):
        """Whatever compiles has passed StableHLO's verifier on its way into a NEFF."""
        symbol, args, aux = mx_neuron.load_checkpoint(HERE / "operators", 0)
        known, dice, compiled = np.load(HERE / "operators.npz"), random.Random(1), 0
        inputs = {name: known[name] for name in ("x", "row", "ids")}
        texts = (
            "0 1 -1 2 7 -9 None True () (0,) (2,) (1,-4) (3,3) (None,1) 1e400 nan x 999999999999 int8".split()
        )
        junk = [None, -1, 10**30, 0.5, "", "\ud800", [], [[]], [[0]], [[0, 9]], [[-1, 0]], {}, {"a": 1}]
        for _ in range(trials):
            described = copy.deepcopy(mx_neuron.Symbol([dice.choice(symbol.heads)]).described())
            used = {
                node["name"]: inputs[node["name"]] for node in described["nodes"] if node["name"] in inputs
            }
            node = described["nodes"][-1]
            match dice.randrange(8):
                case 0:
                    table = dice.choice([described, dice.choice(described["nodes"])])
                    table[dice.choice(list(table))] = dice.choice(junk)
                case 1:
                    node["op"] = dice.choice(sorted(LOWERINGS))
                case 2 if node["inputs"]:
                    dice.choice(node["inputs"])[0] = dice.randrange(len(described["nodes"]))
                case 3 if used:
                    shape = [dice.choice([1, 2, 3, 4, 12]) for _ in range(dice.randint(1, 5))]
                    used[dice.choice(list(used))] = np.ones(shape, dice.choice(["f", "e", "i", "?"]))
                case _:
                    node["attrs"][dice.choice([*node["attrs"]] or ["axis"])] = dice.choice(texts)
            with contextlib.suppress(LocalNeuronError):
                mx_neuron.compile(symbol_of(described), args, aux, used)
                compiled += 1
        assert trials / 10 < compiled < trials * 0.9

    @pytest.mark.parametrize(
        ("text", "cause"),
        [("", "it is empty"), ("[" * 100_000, "nested too deeply"), (SYMBOL.read_text()[:999], "not JSON")],
        ids=["empty", "deep", "cut"],
    )
    def test_what_is_no_symbol(self, text, cause, tmp_path):
        (tmp_path / "m.json").write_text(text)
        with pytest.raises(DeviceError, match=f"(?s)Invalid MXNet symbol: .*m.json.*{cause}"):
            mx_neuron.compile(tmp_path / "m.json", PARAMS)
