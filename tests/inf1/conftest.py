import pytest

from localneuron.simulations import release_cores


@pytest.fixture(autouse=True)
def instance(tmp_path, monkeypatch):
    """A fresh inf1.6xlarge, of whose sixteen cores this process takes eight."""
    release_cores()
    monkeypatch.setenv("LOCALNEURON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "inf1.6xlarge")
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "8")
    yield
    release_cores()
