import gc
import itertools
import warnings

import pytest

import torch_xla
from localneuron import events
from localneuron.simulations import current_events, release_cores

_events = []
_runs = itertools.count(1)
current_events().subscribe(lambda event: isinstance(event, events.CacheLookup) and _events.append(event))


@pytest.fixture(autouse=True)
def no_advice_on_recompiles():
    """These tests compile the same lines again on purpose."""
    warnings.filterwarnings("ignore", "The same lines keep being compiled")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty compile cache. The host's is beside it, and the current folder is empty too."""
    gc.collect()
    torch_xla.sync()  # Whatever an earlier test left pending would join this one's first step.
    release_cores()
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", str(tmp_path / "cache"))
    monkeypatch.setenv("LOCALNEURON_HOST_CACHE", str(tmp_path / "host"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "cache"
    release_cores()


@pytest.fixture
def lookups():
    _events.clear()
    return _events


@pytest.fixture
def rerun(monkeypatch):
    """Go on as a new run with these flags would: a change to their text ends the in-memory cache."""

    def start(flags=""):
        monkeypatch.setenv("NEURON_CC_FLAGS", flags + " " * next(_runs))

    return start
