import gc

import pytest
import torch

import torch_neuronx  # noqa: F401
from localneuron.frontends.torch.tracing import loader
from localneuron.simulations import release_cores


@pytest.fixture(autouse=True)
def instance(tmp_path, monkeypatch):
    """A fresh inf2.24xlarge, of whose twelve cores this process takes four."""
    release_cores()
    monkeypatch.setenv("LOCALNEURON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "inf2.24xlarge")
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "4")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    torch.manual_seed(0)
    yield
    vars(loader.runtime_state()).update(closed=False, default_place=loader.Place())
    release_cores()


@pytest.fixture
def without_collector():
    """Dropping a module must free it at once, and not when the collector next runs."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()
