"""Cache entries and snapshots that earlier releases wrote still open, with values worked out by hand."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import libneuronxla
from localneuron.compiler.cache.entry import Entry
from localneuron.simulations import current_simulation
from support import command, execute

FORMAT_1 = Path(__file__).parent / "cached_1"

WEIGHTS = np.array([[1, 2], [3, 1.001]], np.float32)
# `weights += weights @ weights`, where the product sees 1.001 as 1.
UPDATED = WEIGHTS + np.array([[7, 4], [6, 7]], np.float32)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    current_simulation().cores.release()
    monkeypatch.setenv(
        "NEURON_COMPILE_CACHE_URL", str(shutil.copytree(FORMAT_1 / "cache", tmp_path / "cache"))
    )
    yield libneuronxla.create_compile_cache(libneuronxla.CacheUrl.get_cache_url())
    current_simulation().cores.release()


def test_entries_are_read_in_each_state_and_can_be_compiled(cache):
    (to_do,), (), (done,), (failed,) = ([Path(hlo).parent for hlo in paths] for paths in cache.get_hlos())
    compiled, refused = (Entry(cache.cache_url.url, folder.name) for folder in (done, failed))
    assert compiled.manifest().request.aliases == {0: 0}
    np.testing.assert_array_equal(execute(compiled.neff(), WEIGHTS)[0], UPDATED)
    assert refused.manifest().failure.source[:2] == ("train.py", 9)

    assert command("neuron_parallel_compile", "--command", "compile").returncode == 0
    np.testing.assert_array_equal(execute((to_do / "model.neff").read_bytes(), WEIGHTS)[0], WEIGHTS * WEIGHTS)
    cache.clean()
    assert not any(Path(cache.cache_url.url).iterdir())


def test_a_snapshot_replays(tmp_path):
    (inputs,) = (FORMAT_1 / "snapshots").glob("*.inputs.*")
    result = command("localneuron", "replay", inputs, "--output", tmp_path)
    assert result.returncode == 0 and "1 of 1 outputs equal" in result.stdout
    np.testing.assert_array_equal(np.load(tmp_path / "output0.npy"), UPDATED)
