"""What NxD gained in releases 2.25 and 2.26, against eager PyTorch."""

import importlib
from pathlib import Path

import pytest
import torch
from torch import nn

import neuronx_distributed as nxd
from neuronx_distributed.parallel_layers import ColumnParallelLinear, ParallelEmbedding, RowParallelLinear
from neuronx_distributed.trace.model_builder import BaseModelInstance, ModelBuilder
from neuronx_distributed_inference.models.config import NeuronConfig

GOLDEN = Path(__file__).parents[1] / "golden/nxd_model_1.pt"


@pytest.fixture(autouse=True)
def release(monkeypatch):
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.26")
    return lambda name: monkeypatch.setenv("LOCALNEURON_RELEASE", name)


class Mlp(nn.Module):
    def __init__(self, is_parallel=True):
        super().__init__()
        self.up = ColumnParallelLinear(8, 16, gather_output=False) if is_parallel else nn.Linear(8, 16)
        self.down = RowParallelLinear(16, 8, input_is_parallel=True) if is_parallel else nn.Linear(16, 8)

    def forward(self, x, scale):
        return self.down(self.up(x).relu()) * scale


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total = self.total + x
        return 2 * self.total


def test_the_second_builder_runs_sharded_buckets_and_saves_them(release, tmp_path):
    plain, scale = Mlp(is_parallel=False), torch.rand(8)
    with nxd.NxDParallelState(world_size=2, tensor_model_parallel_size=2):
        builder = nxd.ModelBuilder(Mlp()).trace((torch.rand(4, 8), scale), tag="four")
        model = builder.trace(kwargs={"scale": scale, "x": torch.rand(2, 8)}).compile()
        model.set_weights(nxd.shard_checkpoint(plain.state_dict(), Mlp()))
    model.save(tmp_path / "model.pt", save_weights=True)
    for each in model, nxd.NxDModel.load(tmp_path / "model.pt"):
        each.to_neuron()
        for x in torch.randn(4, 8), torch.randn(2, 8):
            torch.testing.assert_close(each(x, scale=scale), plain(x, scale))
    with pytest.raises(RuntimeError, match="No bucket takes these inputs"):
        model(torch.rand(3, 8), scale)
    release("2.24")
    assert not hasattr(nxd, "ModelBuilder")


def test_the_separate_steps_build_the_same_model(tmp_path):
    from neuronx_distributed.trace.model_builder import compile, trace

    plain, scale, model = Mlp(is_parallel=False), torch.rand(8), nxd.NxDModel(world_size=2)
    with nxd.NxDParallelState(world_size=2, tensor_model_parallel_size=2):
        traces = {f"rows{n}": trace(Mlp(), (torch.rand(n, 8), scale)) for n in (2, 4)}
        shards = nxd.shard_checkpoint(plain.state_dict(), Mlp())
    for (key, each), folder in zip(traces.items(), (tmp_path, None), strict=True):
        compiled = compile(each.hlo, each.metaneff, folder, key=key)
        assert model.add(key, each, compiled).get_neff(key) == Path(compiled.neff_filepath).read_bytes()
    with pytest.raises(ValueError, match="another trace"):
        model.add("other", traces["rows2"], compiled)
    model.set_weights(shards)
    model.to_neuron()
    for x in torch.randn(4, 8), torch.randn(2, 8):
        torch.testing.assert_close(model(x, scale=scale), plain(x, scale))
    assert [*tmp_path.glob("rows2/*/model/graph.hlo")]


def test_an_assigned_buffer_is_state():
    model, plain, x = nxd.ModelBuilder(Total()).trace(torch.zeros(2)).compile(), Total(), torch.rand(2)
    model.to_neuron()
    for _ in range(3):
        torch.testing.assert_close(model(x), plain(x))
    torch.testing.assert_close(model.read_from_neuron_buffer("total", 0), 3 * x)
    model.write_to_neuron_buffer(torch.ones(2), "total", 0)
    torch.testing.assert_close(model(x), 2 * (1 + x))


def test_a_saved_function_still_loads():
    model = nxd.NxDModel.load(GOLDEN)  # Of `a - b`, on two numbers each.
    model.to_neuron()
    assert model(b=torch.ones(2), a=torch.tensor([3.0, 5.0])).tolist() == [2, 4]


def test_layers_need_no_parallel_state_from_2_26(release):
    plain, parallel, x = Mlp(is_parallel=False), Mlp(), torch.randn(3, 8)
    parallel.load_state_dict(plain.state_dict())
    torch.testing.assert_close(parallel(x, 1), plain(x, 1))
    table = ParallelEmbedding(6, 4)
    torch.testing.assert_close(table(torch.tensor([5, 1])), table.weight[[5, 1]])
    release("2.25")
    with pytest.raises(AssertionError, match="parallel group is not initialized"):
        Mlp()


def test_the_flag_hook_sets_each_buckets_flags(release):
    def hook(key, added, bucket, words):
        return words.replace("none", "all") if bucket else words

    builder = ModelBuilder(None, 1, dict, compiler_flag_hook=hook)
    examples = [(torch.ones(2),), (torch.ones(3),)]
    model = builder.add("model", BaseModelInstance(nn.Tanh, {}), examples).trace()
    assert ["--auto-cast=all" in bucket.artifact.compiled.flags for bucket in model.buckets] == [False, True]
    release("2.25")
    with pytest.raises(TypeError, match="compiler_flag_hook"):
        ModelBuilder(None, 1, dict, compiler_flag_hook=hook)


def test_the_scratchpad_page_size_is_a_field_from_2_25(release):
    assert NeuronConfig(scratchpad_page_size=1024).scratchpad_page_size == 1024
    release("2.24")
    assert not hasattr(NeuronConfig(scratchpad_page_size=1024), "scratchpad_page_size")


@pytest.mark.parametrize(
    ("module", "has", "lacks"),
    [
        ("neuronx_distributed_inference.models.qwen3", "2.25", "2.24"),
        ("neuronx_distributed.trace.functions", "2.27", "2.26"),
        ("torch_xla.amp.grad_scaler", "2.26", "2.27"),
    ],
)
def test_a_module_on_both_sides(release, module, has, lacks):
    release(has)
    module = importlib.import_module(module)
    release(lacks)
    with pytest.raises(ModuleNotFoundError, match=module.__name__):
        importlib.reload(module)
