"""`torch.neuron`, against eager PyTorch."""

import gc
import json
import logging
import re
import shlex
import shutil
import subprocess
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import neuronperf.torch

import torch_neuronx  # isort: skip  (first, or the next import keeps this process's transformers off `xla`)
import torch_neuron
from localneuron.compiler.errors import BAD_GRAPH, CompileError
from localneuron.compiler.pipeline import compile_program
from localneuron.errors import DeviceError, DeviceWarning
from localneuron.simulations import current_simulation
from support import ROOT, command, execute, python, relative_error

PRECISE = ["--fast-math", "fp32-cast-matmult-fp16", "no-fast-relayout"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def subgraphs(traced):
    return str(traced.inlined_graph).count("neuron::forward")


def on_cpu(traced, operator):
    return f"aten::{operator}(" in str(traced.inlined_graph)


def models_by_core():
    gc.collect()
    return [core.models for core in current_simulation().cores.held]


def small():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).eval(), torch.randn(2, 6)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 6), nn.Embedding(4, 6)
        self.body = small()[0]

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]).expand_as(ids))
        return self.body(x) * mask.unsqueeze(-1)


def tokens(batch):
    return torch.randint(20, (batch, 4)), torch.rand(batch, 4)


class TestCasts:
    def test_the_whole_graph_is_bf16_by_default(self):
        x = torch.randn(64)
        rounded = torch.neuron.trace(lambda x: x * x + x, x)(x)
        assert rounded.dtype == torch.float32
        assert torch.equal(rounded, (x.bfloat16() * x.bfloat16() + x.bfloat16()).float())
        exact = torch.neuron.trace(lambda x: x * x + x, x, compiler_args=["--fast-math", "none"])(x)
        torch.testing.assert_close(exact, x * x + x)

    def test_float16_travels_both_ways(self):
        model, x = small()
        optimizations = [torch_neuron.Optimization.FLOAT32_TO_FLOAT16]
        traced = torch.neuron.trace(lambda xs: model(xs[0]), ([x],), optimizations=optimizations)
        assert traced([x]).dtype == torch.float16 and torch.equal(traced([x]), traced([x.half()]))
        assert relative_error(traced([x]), model(x)) < 0.02


class TestPartitions:
    def test_embeddings_stay_on_the_cpu_at_any_batch_size(self, tmp_path, caplog):
        model = Tagger().eval()
        traced = torch.neuron.trace(model, list(tokens(2)), dynamic_batch_size=True, compiler_args=PRECISE)
        assert subgraphs(traced) == 1 and on_cpu(traced, "embedding") and not on_cpu(traced, "linear")
        assert " => aten::embedding: 2 [not supported]" in caplog.messages
        assert " => aten::linear: 2" in caplog.messages
        traced.save(tmp_path / "tagger.pt")
        loaded = torch.jit.load(tmp_path / "tagger.pt")
        for batch in (1, 2, 5):
            inputs = tokens(batch)
            assert 0 < relative_error(loaded(*inputs), model(*inputs)) < 2e-3

    def test_a_side_branch_does_not_cut_the_main_one(self):
        def branched(x):
            y = x.tanh() * 2
            return (y + x.cumsum(0)).relu()

        traced = torch.neuron.trace(branched, x := torch.randn(5), compiler_args=PRECISE)
        assert subgraphs(traced) == 1 and not on_cpu(traced, "tanh")
        torch.testing.assert_close(traced(-x), branched(-x))

    @pytest.mark.parametrize(
        ("keywords", "count"),
        [
            ({}, 1),
            ({"single_fusion_ratio_threshold": 1.0}, 2),
            ({"single_fusion_ratio_threshold": 1.0, "minimum_segment_size": 3}, 1),
        ],
    )
    def test_small_subgraphs_are_left_out(self, keywords, count):
        def uneven(x):
            return ((x * 2 + 1).cumsum(0).tanh().exp() * 3 + 1).sqrt().log()

        traced = torch.neuron.trace(uneven, x := torch.randn(5), compiler_args=PRECISE, **keywords)
        assert subgraphs(traced) == count
        torch.testing.assert_close(traced(-x), uneven(-x))

    def test_writes_through_a_view_and_sizes_from_data_are_kept(self):
        def awkward(x):
            y = (x * 2).tanh()
            before = y.exp() + 1
            y[1:].cumsum_(0)
            return before * y - 1, (x[x > 0] * 2).relu()

        traced = torch.neuron.trace(awkward, torch.ones(6), compiler_args=PRECISE)
        torch.testing.assert_close(traced(x := torch.randn(6)), awkward(x))

    def test_a_function_chooses_by_module_name(self):
        model, x = small()
        model = nn.Sequential(model, nn.Softmax(-1))
        traced = torch.neuron.trace(model, x, subgraph_builder_function=lambda n: "Softmax" not in n.name)
        assert on_cpu(traced, "softmax") and not on_cpu(traced, "tanh")
        assert relative_error(traced(x), model(x)) < 0.02
        assert on_cpu(torch.neuron.trace(model, x, op_whitelist={"aten::linear", "aten::tanh"}), "softmax")

    def test_without_fallback_the_operators_are_listed_with_their_lines(self):
        with pytest.raises(AttributeError, match=r"aten::embedding at .*test_torch.py:\d+, in module words"):
            torch.neuron.trace(Tagger(), tokens(2), fallback=False)

    def test_a_model_with_nothing_to_compile_is_refused(self):
        x = torch.randn(4)
        with pytest.raises(RuntimeError, match=r"(?s)No operations were successfully.*aten::cumsum at"):
            torch.neuron.trace(lambda x: x.cumsum(0) + 1, x)
        traced = torch.neuron.trace(lambda x: x.cumsum(0) + 1, x, allow_no_ops_on_neuron=True)
        assert torch.equal(traced(x), x.cumsum(0) + 1)

    def test_a_subgraph_that_fails_to_compile_runs_on_the_cpu(self, monkeypatch, caplog):
        def without_room_for_tanh(program, options):
            if any(node.op == "tanh" for node in program.graph.walk()):
                raise CompileError(BAD_GRAPH, "Too large", cause="it does not fit")
            return compile_program(program, options)

        def halves(x):
            return (x.tanh() * 2).cumsum(0).exp() + 1

        monkeypatch.setattr(
            "localneuron.frontends.torch.tracing.pipeline.compile_program", without_room_for_tanh
        )
        traced = torch.neuron.trace(halves, x := torch.randn(4), compiler_args=PRECISE)
        assert subgraphs(traced) == 1 and on_cpu(traced, "tanh") and "neuron-cc failed" in caplog.text
        torch.testing.assert_close(traced(x), halves(x))

    def test_analysis_counts_and_locates(self, caplog):
        report = torch.neuron.analyze_model(Tagger(), example_inputs=list(tokens(2)))
        assert report["unsupported_operators"] == ["aten::embedding"]
        assert (report["supported_count"], report["total_count"]) == (8, 10)
        assert report["supported_operators"] <= set(torch.neuron.get_supported_operations())
        assert any(line.startswith(f"aten::embedding at {__file__}:") for line in caplog.messages)
        assert logging.getLogger("Neuron").level == logging.NOTSET


class TestOptions:
    def test_dicts_need_strict_off(self):
        model, x = small()
        with pytest.raises(RuntimeError, match="Encountering a dict"):
            torch.neuron.trace(lambda x: {"y": model(x)}, x)
        traced = torch.neuron.trace(lambda x: {"y": model(x)}, x, strict=False, check_trace=False)
        assert relative_error(traced(x)["y"], model(x)) < 0.02

    def test_the_workdir_compiles_again_by_its_command(self, tmp_path):
        model, x = small()
        traced = torch.neuron.trace(model, x, compiler_workdir=tmp_path, compiler_args=PRECISE)
        (neff := tmp_path / "1" / "graph_def.neff").unlink()
        result = command(*shlex.split((neff.parent / "command.txt").read_text()), cwd=neff.parent)
        assert result.returncode == 0, result.stderr
        assert (execute(neff.read_bytes(), x.numpy())[0] == traced(x).numpy()).all()

    def test_large_weights_must_be_separate(self, monkeypatch):
        monkeypatch.setattr("localneuron.frontends.torch.inf1.trace.MAX_INLINE_BYTES", 500)
        model, x = small()
        with pytest.raises(RuntimeError, match=r"(?s)tensorflow.GraphDef.*652 bytes.*separate_weights"):
            torch.neuron.trace(model, x)
        assert relative_error(torch.neuron.trace(model, x, separate_weights=True)(x), model(x)) < 0.02

    @pytest.mark.parametrize(
        ("keywords", "error", "words"),
        [
            ({"compiler_timeout": 0}, subprocess.TimeoutExpired, "neuron-cc"),
            ({"compiler_args": ["--auto-cast=none"]}, DeviceError, "neuron-cc: error: unrecognized"),
            ({"optimizations": ["fp16"]}, ValueError, "Invalid optimizations"),
            ({"minimum_segment_size": "2"}, ValueError, "Invalid minimum_segment_size"),
            ({"dynamic_batch": True}, TypeError, "dynamic_batch"),
        ],
    )
    def test_bad_options(self, keywords, error, words):
        with pytest.raises(error, match=words):
            torch.neuron.trace(*small(), **keywords)


class Recurrent(nn.Module):
    def __init__(self, finish, is_sorted):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.finish, self.is_sorted = finish, is_sorted

    def forward(self, x, lengths):
        packed, (hidden, memory) = self.lstm(pack_padded_sequence(x, lengths, True, self.is_sorted))
        return *self.finish(packed), hidden, memory


def padded(packed):
    return pad_packed_sequence(packed, batch_first=True, padding_value=-1.0)


class TestLstm:
    @pytest.mark.parametrize(
        ("finish", "lengths"), [(padded, [6, 4, 1]), (padded, [2, 6, 3]), (lambda packed: (), [5, 5, 2])]
    )
    def test_packed_sequences_compile_for_any_lengths(self, finish, lengths):
        model, x = Recurrent(finish, lengths == sorted(lengths, reverse=True)).eval(), torch.randn(3, 6, 3)
        traced = torch.neuron.trace(model, (x, torch.tensor([4, 3, 3])), compiler_args=PRECISE)
        assert "::lstm" not in str(traced.inlined_graph)
        assert on_cpu(traced, "sort") != model.is_sorted
        lengths = torch.tensor(lengths)
        torch.testing.assert_close(traced(x, lengths), model(x, lengths), atol=1e-3, rtol=0)

    def test_fixed_lengths(self):
        model, x = nn.LSTM(3, 5), torch.randn(4, 2, 3)
        traced = torch.neuron.trace(model, (x,))
        assert subgraphs(traced) == 1 and not on_cpu(traced, "lstm")
        torch.testing.assert_close(traced(x), model(x), atol=0.02, rtol=0)

    def test_on_the_cpu_by_choice(self):
        model, inputs = Recurrent(padded, True), (torch.randn(2, 4, 3), torch.tensor([4, 2]))
        traced = torch.neuron.trace(model, inputs, op_whitelist=(), allow_no_ops_on_neuron=True)
        torch.testing.assert_close(traced(*inputs), model(*inputs))

    def test_the_first_saved_model_with_packing_on_the_cpu_still_runs(self):
        """It was traced with op_whitelist={"aten::lstm", "aten::zeros"} and minimum_segment_size=1."""
        model, inputs = Recurrent(padded, True), (torch.randn(2, 4, 3), torch.tensor([4, 2]))
        golden = ROOT / "tests" / "golden" / "inf1_1"
        model.load_state_dict(torch.load(golden / "weights.pt"))
        torch.testing.assert_close(
            torch.jit.load(golden / "lstm.pt")(*inputs), model(*inputs), atol=0.02, rtol=0
        )

    @pytest.mark.parametrize(
        ("finish", "user"), [(lambda p: [p.data], "prim::Return"), (lambda p: [p.data.max()], "aten::max")]
    )
    def test_a_packed_sequence_that_is_seen_is_refused(self, finish, user, caplog):
        with pytest.raises(RuntimeError, match="No operations were successfully"):
            torch.neuron.trace(Recurrent(finish, True), (torch.randn(2, 4, 3), torch.tensor([4, 2])))
        assert f'Found usage by "{user}"' in caplog.text


class TestCores:
    def test_a_pipeline_takes_its_cores_and_changes_no_value(self, tmp_path):
        model, x = small()
        expected = torch.neuron.trace(model, x)(x)
        torch.neuron.trace(model, x, compiler_args=["--neuroncore-pipeline-cores", "3"]).save(tmp_path / "m")
        with torch_neuron.experimental.neuron_cores_context(start_nc=1, nc_count=7):
            loaded = torch.jit.load(tmp_path / "m")
        assert models_by_core() == [0, 1, 1, 1, 1, 1, 1, 0]
        assert all(torch.equal(loaded(x), expected) for _ in range(3))
        torch_neuron.experimental.set_neuron_cores(loaded, 5)
        assert models_by_core() == [0, 0, 0, 0, 0, 1, 1, 1]
        with pytest.raises(ValueError, match="does not support models that were compiled with NeuronCore"):
            torch.neuron.DataParallel(loaded)

    def test_a_pipeline_longer_than_the_cores_compiles_and_does_not_run(self):
        model, x = small()
        traced = torch.neuron.trace(model, x, compiler_args=["--neuroncore-pipeline-cores=9"])
        with pytest.raises(RuntimeError, match="Insufficient number of NeuronCores: 8, required: 9"):
            traced(x)

    def test_neuronperf_compiles_pipelines(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        model, x = small()
        index = neuronperf.torch.compile(model, [x], batch_sizes=[2], pipeline_sizes=[4])
        loaded = torch.jit.load(neuronperf.model_index.load(index)["model_configs"][0]["filename"])
        assert sum(models_by_core()) == 4 and relative_error(loaded(x), model(x)) < 0.02

    def test_data_parallel(self):
        model = Tagger().eval()
        traced = torch.neuron.trace(model, tokens(2))
        parallel, inputs = torch.neuron.DataParallel(traced, device_ids=["nc:1", 3]), tokens(7)
        assert models_by_core() == [0, 1, 0, 1, 0, 0, 0, 0]
        assert relative_error(parallel(*inputs), model(*inputs)) < 0.02
        parallel.disable_dynamic_batching()
        with pytest.raises(RuntimeError, match="Incorrect tensor shape"):
            parallel(*inputs)
        with pytest.warns(DeviceWarning, match="Dynamic batching is disabled"):
            torch.neuron.DataParallel(traced, dim=1)

    def test_each_generation_runs_only_its_own_models(self, monkeypatch):
        model, x = small()
        assert torch_neuron.is_available()
        with pytest.raises(RuntimeError, match="do not support Inf1"):
            torch_neuronx.trace(model, x)
        monkeypatch.setenv("LOCALNEURON_INSTANCE", "inf2.24xlarge")
        assert not torch_neuron.is_available()
        with pytest.raises(RuntimeError, match="NEFF arch: v1, instance arch: v2"):
            torch.neuron.trace(model, x)(x)


def test_a_script_on_its_own_is_on_inf1_and_its_libraries_are_on_the_cpu(tmp_path, monkeypatch):
    model, x = small()
    torch.neuron.trace(model, x, compiler_args="--neuroncore-pipeline-cores 16").save(tmp_path / "model.pt")
    for name in ("LOCALNEURON_INSTANCE", "NEURON_RT_NUM_CORES"):
        monkeypatch.delenv(name)
    printed = python(
        """
        import torch.neuron
        import accelerate
        from transformers import utils

        with torch.neuron.experimental.multicore_context():
            model = torch.jit.load("model.pt")
        print(*model(torch.ones(2, 6)).shape, accelerate.PartialState().device)
        print(utils.is_torch_neuron_available(), utils.is_torch_neuron_available(True))
        print(utils.is_torch_xla_available())
        """,
        cwd=tmp_path,
    )
    assert printed.split() == ["2", "3", "cpu", "False", "False", "False"]


def test_check_names_the_fallback_and_a_cure_that_inf1_has(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch_neuron\n"
        "def f(x):\n"
        "    y = x.cumsum(0)\n"
        "    return (y + 300 - 300) * 2\n"
        "torch.neuron.trace(f, torch.linspace(0, 0.1, 8))(torch.zeros(8))\n"
    )
    arguments = "check --instance inf1.6xlarge --json report.json -- python job.py".split()
    result = command("localneuron", *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    found = {each["kind"]: each for each in json.loads((tmp_path / "report.json").read_text())["findings"]}
    assert found["fallback"]["title"] == "aten::cumsum runs on the CPU"
    assert (found["fallback"]["source"]["line"], found["drift"]["source"]["line"]) == (3, 4)
    assert "--fp32-cast=matmult" in found["drift"]["fix"]


@pytest.mark.parametrize("size", ["tiny", pytest.param("full", marks=pytest.mark.exhaustive)])
class TestTutorials:
    def test_resnet(self, size, tmp_path):
        import transformers

        tiny = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]} if size == "tiny" else {}
        config = transformers.ResNetConfig(num_labels=1000, **tiny)
        model, side = transformers.ResNetForImageClassification(config).eval(), 32 if tiny else 224
        images = torch.randn(5, 3, side, side)

        def classify(x):
            return model(x).logits

        assert torch.neuron.analyze_model(classify, example_inputs=[images[:1]])["percent_supported"] == 100
        torch.neuron.trace(classify, example_inputs=[images[:1]]).save(tmp_path / "resnet.pt")
        parallel = torch.neuron.DataParallel(torch.jit.load(tmp_path / "resnet.pt"))
        assert 1e-4 < relative_error(parallel(images), classify(images)) < 0.05

    def test_bert_in_a_pipeline(self, size, tmp_path):
        import transformers

        tiny = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 32} if size == "tiny" else {}
        model = transformers.BertModel(transformers.BertConfig(return_dict=False, **tiny)).eval()
        ids = torch.randint(1000, (1, 16 if tiny else 128))
        mask, kinds = torch.ones_like(ids), torch.zeros_like(ids)
        with warnings.catch_warnings():
            warnings.simplefilter("error", DeviceWarning)
            arguments = ["--neuroncore-pipeline-cores", "8"]
            traced = torch.neuron.trace(model, (ids, mask, kinds), compiler_args=arguments)
        assert subgraphs(traced) == 1 and on_cpu(traced, "embedding") and not on_cpu(traced, "linear")
        traced.save(tmp_path / "bert.pt")
        mask[:, 5:] = 0
        outputs = torch.jit.load(tmp_path / "bert.pt")(ids, mask, kinds)
        for output, expected in zip(outputs, model(ids, mask, kinds), strict=True):
            assert 1e-4 < relative_error(output, expected) < 0.05


def test_the_guides_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cnn-symbol.json", "cnn-0000.params"):
        shutil.copy(ROOT / "tests" / "inf1" / "mxnet" / name, tmp_path)
    first, second = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "inf1.md").read_text())
    exec(first + second, names := {})
    assert names["scores"].shape == (7, 16, 2) and names["logits"].shape == (1, 10)
