import pytest

from localneuron.simulations import current_simulation


@pytest.fixture(autouse=True)
def instance(tmp_path, monkeypatch):
    """A fresh inf1.6xlarge, of whose sixteen cores this process takes eight."""
    current_simulation().cores.release()
    monkeypatch.setenv("LOCALNEURON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "inf1.6xlarge")
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "8")
    yield
    current_simulation().cores.release()
