"""Checkpoints, and the other ways in which a device tensor is copied or shown."""

import copy
import io
import os
import pickle
import zipfile

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.utils.serialization as xser
from support import command
from xla_api.common import assert_same_parameters, executions


def checkpoint(value):
    x = torch.full((3,), value).to("xla")
    return {"weights": [x * 2, x * 3], "step": 7, "on_host": torch.ones(1)}


def values(loaded):
    assert all(tensor.is_cpu for tensor in loaded["weights"])
    return [tensor[0].item() for tensor in loaded["weights"]]


FORMS = pytest.mark.parametrize(("save", "load"), [(xm.save, torch.load), (xser.save, xser.load)])


@FORMS
def test_a_checkpoint_costs_one_graph_and_loads_on_the_cpu(save, load, tmp_path):
    data = checkpoint(1.0)
    save(data, tmp_path / "last.pt")
    loaded = load(tmp_path / "last.pt")
    assert executions() == 1 and values(loaded) == [2.0, 3.0] and loaded["step"] == 7
    assert data["weights"][0].is_xla


class Interrupts:
    def __reduce__(self):
        raise KeyboardInterrupt


@FORMS
def test_an_interrupted_save_leaves_the_last_checkpoint(save, load, tmp_path):
    save(checkpoint(1.0), tmp_path / "last.pt")
    count = len(list(tmp_path.rglob("*")))
    with pytest.raises(KeyboardInterrupt):
        save(checkpoint(2.0) | {"late": Interrupts()}, tmp_path / "last.pt")
    assert values(load(tmp_path / "last.pt")) == [2.0, 3.0]
    save(checkpoint(3.0), tmp_path / "last.pt")
    assert values(load(tmp_path / "last.pt")) == [6.0, 9.0] and len(list(tmp_path.rglob("*"))) == count


def test_a_killed_save_leaves_the_last_checkpoint(tmp_path):
    xm.save(checkpoint(1.0), tmp_path / "last.pt")
    script = (
        "import os, torch_xla.core.xla_model as xm\n"
        "class Kills:\n  def __reduce__(self): os.kill(os.getpid(), 9)\n"
        "xm.save(Kills(), 'last.pt')"
    )
    assert command("python", "-c", script, cwd=tmp_path).returncode == -9
    assert values(torch.load(tmp_path / "last.pt")) == [2.0, 3.0]


def test_a_checkpoint_in_parts_has_the_sdks_layout(tmp_path):
    xser.save(checkpoint(1.0), str(tmp_path / "last.pt"))
    assert sorted(os.listdir(tmp_path / "last.pt.tensors")) == ["tensor_0.pt", "tensor_1.pt"]
    assert [reference.tid for reference in torch.load(tmp_path / "last.pt")["weights"]] == [0, 1]
    pickled = zipfile.ZipFile(tmp_path / "last.pt").read("archive/data.pkl")
    assert b"torch_xla.utils.serialization" in pickled and b"localneuron" not in pickled


@FORMS
def test_only_a_master_writes(save, load, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    save({}, tmp_path / "global.pt", global_master=True)
    save({}, tmp_path / "local.pt")
    save({}, tmp_path / "every.pt", master_only=False, global_master=True)
    assert {path.name for path in tmp_path.glob("*.pt")} == {"local.pt", "every.pt"}


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(RuntimeError, match=r"Cannot write .*absent"):
        xm.save({}, tmp_path / "absent" / "last.pt")


def test_a_whole_module_is_saved_to_a_stream_and_stays_on_the_device():
    reference, stream = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), io.BytesIO()
    model = copy.deepcopy(reference).to("xla")
    xm.save(model, stream)
    loaded = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    assert all(type(p) is nn.Parameter and p.is_cpu and p.requires_grad for p in loaded.parameters())
    assert_same_parameters(loaded, reference)
    assert model[1].running_mean.is_xla and loaded[1].running_mean.is_cpu
    assert type(xm._maybe_convert_to_cpu(model.state_dict())) is dict  # As in torch-xla.


def saved_on(device, **options):
    stream = io.BytesIO()
    torch.save({"x": torch.arange(6.0).reshape(2, 3).to(device).t()}, stream, **options)
    return io.BytesIO(stream.getvalue())


@pytest.mark.parametrize(("map_location", "expected"), [(None, "xla"), ("cpu", "cpu")])
def test_torch_load_reads_device_tensors(map_location, expected):
    loaded = torch.load(saved_on("xla"), map_location=map_location)["x"]
    assert loaded.device.type == expected and loaded.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("map_location", ["xla", torch.device("xla:0"), {"cpu": "xla:0"}])
def test_torch_load_cannot_map_to_the_device(map_location):
    with pytest.raises(RuntimeError, match="don't know how to restore data location"):
        torch.load(saved_on("cpu"), map_location=map_location)


def test_the_old_format_loads_on_the_cpu_where_the_device_gives_garbage():
    with pytest.warns(UserWarning, match="hold garbage"):
        loaded = torch.load(saved_on("xla", _use_new_zipfile_serialization=False))["x"]
    assert loaded.is_cpu and loaded.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_on_the_device_and_independent(duplicate):
    x = torch.ones(3).to("xla") * 2
    copied = duplicate(x)
    x += 1
    xm.mark_step()
    assert copied.is_xla and (copied.tolist(), x.tolist()) == ([2.0] * 3, [3.0] * 3)


def test_a_device_tensor_is_shown_as_on_other_accelerators():
    x = torch.tensor([1.0, 2.5]).to("xla")
    assert str(x) == "tensor([1.0000, 2.5000], device='xla:0')" and f"{x[1]:.2f}" == "2.50"
    assert x.numpy(force=True).tolist() == [1.0, 2.5]
    with pytest.raises(TypeError, match="can't convert xla:0 device type tensor to numpy"):
        x.numpy()


def test_tied_weights_have_one_id():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to("xla")
    model[1].weight = model[0].weight
    ids = {name: torch_xla._XLAC._xla_get_tensor_id(x) for name, x in model.state_dict().items()}
    assert ids["0.weight"] == ids["1.weight"] and len(set(ids.values())) == 3
