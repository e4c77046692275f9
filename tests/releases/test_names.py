"""Names that come and go. The oracles are the wheels of torch-xla 2.7.0, 2.8.1 and 2.9.0, and AWS's notes."""

import warnings

import pytest
import torch

import torch_neuronx
import torch_xla
import torch_xla.amp
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from localneuron.errors import DeviceWarning
from localneuron.frontends import support


@pytest.fixture
def release(monkeypatch):
    return lambda name: monkeypatch.setenv("LOCALNEURON_RELEASE", name)


@pytest.mark.parametrize(
    ("module", "name", "has", "lacks"),
    [
        (xm, "get_ordinal", "2.25", "2.26"),
        (xr, "xla_device", "2.25", "2.26"),
        (torch_xla.amp, "GradScaler", "2.26", "2.27"),
        (torch_neuronx, "set_neuron_cores", "2.25", "2.24"),
    ],
)
def test_a_name_on_both_sides(release, module, name, has, lacks):
    release(has)
    assert callable(getattr(module, name)) and name in dir(module)
    release(lacks)
    assert not hasattr(module, name) and name not in dir(module)
    with pytest.raises(AttributeError, match=r"(?s)has no attribute.*Neuron 2\.2\d.*fix:"):
        exec(f"module.{name}")
    with pytest.raises(ImportError, match=f"cannot import name '{name}'"):
        exec(f"from {module.__name__} import {name}")


def test_an_argument_on_both_sides(release):
    release("2.25")
    assert xm.get_xla_supported_devices(devkind="NEURON") == ["xla:0"]
    with pytest.raises(TypeError, match="unexpected keyword argument 'reset_scope'"):
        torch_xla.sync(reset_scope=False)
    release("2.26")
    torch_xla.sync(reset_scope=False)
    with pytest.raises(TypeError, match="unexpected keyword argument 'devkind'"):
        xm.get_xla_supported_devices(devkind="NEURON")


@pytest.mark.parametrize(
    ("name", "said"), [("2.25", []), ("2.26", ["Use torch_xla.device instead", "Use torch_xla.sync instead"])]
)
def test_deprecation_warnings(release, name, said):
    release(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.ones(2, device=xm.xla_device())
        xm.mark_step()
        torch_xla.sync()
    assert [(str(x.message), x.filename) for x in caught] == [(text, __file__) for text in said]


@pytest.mark.filterwarnings("error::localneuron.errors.DeviceWarning")
def test_an_unsupported_call_warns_and_works(release):
    release("2.25")
    with torch_neuronx.experimental.multicore_context():
        pass
    release("2.26")
    with pytest.warns(DeviceWarning, match=r"Use torch_neuronx\.multicore_context"):
        torch_neuronx.experimental.multicore_context()


@pytest.mark.filterwarnings("error::localneuron.errors.DeviceWarning")
def test_a_stack_in_doubt_only_warns(release):
    for name in "2.28", "2.31":
        release(name)
        support.note_use("nxd-inference")
    release("2.29")
    with pytest.warns(DeviceWarning, match="(?s)may not support NxD Inference.*unconfirmed"):
        support.note_use("nxd-inference")
