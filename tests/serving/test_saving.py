"""`torch.jit.save` and `torch.jit.load` of a `ModelBuilder`'s model."""

import io
from pathlib import Path

import pytest
import torch

from localneuron.errors import DeviceError
from neuronx_distributed.parallel_layers.layers import ColumnParallelLinear
from neuronx_distributed.trace.model_builder import BaseModelInstance, ModelBuilder
from support import command

WEIGHT, X, FIRST_RANK = torch.arange(24.0).view(6, 4), torch.arange(4.0)[None], torch.tensor([0])


def builder():
    instance = BaseModelInstance(lambda: ColumnParallelLinear(4, 6, bias=False), {})
    return ModelBuilder(None, 2, lambda: {"weight": WEIGHT}).add("main", instance, [(X,)])


@pytest.fixture
def path(tmp_path):
    torch.jit.save(builder().trace(initialize_model_weights=False), path := tmp_path / "model.pt")
    return path


def test_a_loaded_model_takes_its_weights_and_can_be_saved_again(path):
    torch.jit.save(torch.jit.load(path), buffer := io.BytesIO(), {"note": "tp 2"})
    model = torch.jit.load(io.BytesIO(buffer.getvalue()), _extra_files=(extra := {"note": "", "absent": ""}))
    assert extra == {"note": b"tp 2", "absent": ""}
    with pytest.raises(DeviceError, match="not initialized"):
        model(X)
    with pytest.raises(DeviceError, match="no saved weights"):
        model.nxd_model.initialize_with_saved_weights(FIRST_RANK)
    model.nxd_model.initialize(builder().shard_checkpoint(), FIRST_RANK)
    assert torch.equal(model(X), X @ WEIGHT.T)


def test_a_model_that_was_traced_with_its_weights_is_saved_with_them(tmp_path):
    model = builder().trace()
    for _ in range(2):  # The second time, they are still on the host.
        torch.jit.save(model, tmp_path / "model.pt")
        model = torch.jit.load(tmp_path / "model.pt")
    with pytest.raises(DeviceError, match="not initialized"):
        model(X)
    for _ in range(2):
        model.nxd_model.initialize_with_saved_weights(FIRST_RANK)
        assert torch.equal(model(X), X @ WEIGHT.T)
    assert builder().trace(dry_run=True) is None


def test_a_process_that_imports_only_torch_neuronx_loads_it(path):
    program = f"""
import torch, torch_neuronx
model = torch.jit.load({str(path)!r})
shards = [{{"weight": w}} for w in torch.arange(24.0).view(6, 4).chunk(2)]
model.nxd_model.initialize(shards, torch.tensor([0]))
print(model(torch.arange(4.0)[None]).tolist())
"""
    result = command("python", "-c", program)
    assert result.stdout.splitlines()[-1:] == [str((X @ WEIGHT.T).tolist())], result.stderr


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: data[:900] + b"?" + data[901:]])
def test_a_damaged_file_is_named(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DeviceError, match=r"Invalid \w+ model: .*model.pt"):
        torch.jit.load(path)


def test_a_file_of_format_1_loads():
    model = torch.jit.load(Path(__file__).parents[1] / "golden/nxd_inference_1/model.pt")
    assert {bucket.key for bucket in model.buckets} == {"context_encoding_model", "token_generation_model"}
