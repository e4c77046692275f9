import warnings

import pytest

from localneuron import settings
from localneuron.errors import DeviceWarning

# Importing `nki` puts the process on the newest release, which the other folders' tests must not inherit.
with settings.temporarily(settings.IMPLIED_RELEASE.name, None):
    import nki  # noqa: F401


@pytest.fixture(autouse=True)
def newest_release_in_silence(monkeypatch):
    """A kernel that is right must pass without a warning."""
    monkeypatch.setenv(settings.IMPLIED_RELEASE.name, "latest")
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeviceWarning)
        yield


@pytest.fixture
def trn3(monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3")
