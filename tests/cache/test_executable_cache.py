"""The per-user cache of machine code."""

import json
import logging
import os

import numpy as np
import pytest

from cache.jobs import TRAINING, files_in, triple
from localneuron.graph import ops
from localneuron.graph.ir import Graph
from localneuron.graph.types import TensorType
from localneuron.host import cpu, executables, xla
from support import python

_builds = []
logging.getLogger("localneuron.host").setLevel("DEBUG")
logging.getLogger("localneuron.host").addFilter(_builds.append)


def is_built(cache, size=3):
    """Whether XLA had to build the executable, as it would for a new process."""
    cache.mkdir(exist_ok=True)
    x, before = ops.parameter(TensorType((size,), "f32")), len(_builds)
    with xla.using_cache(executables.ExecutableCache.of(str(cache))):
        executable = xla.Executable(Graph([x], [x * x]))
    assert xla.to_numpy(executable([xla.from_numpy(np.full(size, 3, np.float32))])[0]).tolist() == [9] * size
    return len(_builds) > before


def test_a_warm_run_builds_nothing_and_computes_the_same(cache):
    cold, warm = (json.loads(python(TRAINING)) for _ in range(2))
    assert cold["builds"] >= len(cold["misses"]) == warm["hits"] == 2
    assert (warm["builds"], warm["misses"], warm["losses"]) == (0, [], cold["losses"])
    assert not any(b"\x7fELF" in data for data in files_in(cache).values())


def test_damaged_or_misplaced_machine_code_is_never_loaded(cache, tmp_path):
    assert is_built(cache) and not is_built(cache)
    (file,) = (tmp_path / "host").rglob("*.xla")
    whole = file.read_bytes()
    assert is_built(cache, 4)
    (other,) = set((tmp_path / "host").rglob("*.xla")) - {file}
    for damaged in b"", whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], other.read_bytes():
        file.write_bytes(damaged)
        assert is_built(cache)
    assert not is_built(cache)


def test_another_processor_or_thread_count_builds_again(cache, monkeypatch):
    assert is_built(cache)
    features = {**cpu.description(), "flags": "sse2"}
    monkeypatch.setattr(cpu, "description", lambda: features)
    assert is_built(cache)
    monkeypatch.setattr(xla._started(), "threads", 99)
    assert is_built(cache) and not is_built(cache)


def test_what_others_could_have_written_is_not_trusted(cache, tmp_path, monkeypatch, capfd):
    assert is_built(cache)
    (file,) = (tmp_path / "host").rglob("*.xla")
    file.chmod(0o666)
    assert is_built(cache) and not is_built(cache)
    file.parent.chmod(0o777)
    assert is_built(cache)
    assert "others may write to it" in capfd.readouterr().err
    file.parent.chmod(0o700)
    user = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    assert is_built(cache)


def test_an_unusable_folder_costs_one_warning(monkeypatch, capfd):
    monkeypatch.setenv("LOCALNEURON_HOST_CACHE", "/dev/null/host")
    triple(5)
    triple(6)
    assert capfd.readouterr().err.count("Host executables are not kept in /dev/null/host") == 1


@pytest.mark.parametrize(
    ("variable", "value", "kept"), [("XDG_CACHE_HOME", "", 1), ("LOCALNEURON_HOST_CACHE_MB", "0", 0)]
)
def test_the_default_folder_is_the_users_unless_the_size_is_zero(
    cache, tmp_path, monkeypatch, variable, value, kept
):
    monkeypatch.delenv("LOCALNEURON_HOST_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, value)
    assert is_built(cache)
    assert len(list(tmp_path.glob(".cache/localneuron/executables/*/*.xla"))) == kept


def test_the_size_is_bounded_and_what_is_in_use_stays(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_HOST_CACHE_MB", "1")
    monkeypatch.setattr(executables.ExecutableCache, "bytes_until_trim", 0)
    cache.mkdir()
    host_cache, keys = executables.ExecutableCache.of(str(cache)), [f"{number:064x}" for number in range(30)]
    (stranger := tmp_path / "host" / "notes.xla").write_text("not ours")
    for key in keys:
        host_cache.store(key, bytes(100_000))
        assert host_cache.load(keys[0])
        assert sum(map(len, files_in(tmp_path / "host").values())) <= 2**20
    assert host_cache.load(keys[-1]) and not host_cache.load(keys[1]) and stranger.exists()
