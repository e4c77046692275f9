import pytest
import torch

import torch_neuronx


@pytest.fixture(scope="session")
def traced_folder(tmp_path_factory):
    """The work folder of a small traced model, with the model saved in it. Tests must not change it."""
    folder = tmp_path_factory.mktemp("traced")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    torch_neuronx.trace(model, torch.ones(2, 16), compiler_workdir=folder).save(folder / "model.pt")
    return folder


@pytest.fixture
def neff(traced_folder):
    return (traced_folder / "graph.neff").read_bytes()


@pytest.fixture
def on(monkeypatch):
    """Choose the release and the instance."""

    def choose(release, instance="trn1.2xlarge"):
        monkeypatch.setenv("LOCALNEURON_INSTANCE", instance)
        monkeypatch.setenv("LOCALNEURON_RELEASE", release) if release else monkeypatch.delenv(
            "LOCALNEURON_RELEASE", False
        )

    return choose
