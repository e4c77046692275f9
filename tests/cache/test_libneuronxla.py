"""`libneuronxla`'s public functions."""

import re
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import libneuronxla
from cache.jobs import entries, module
from libneuronxla import neuron_xla_compile
from libneuronxla.neuron_cc_cache import CacheUrl, CompileCacheFs, CompileCacheS3, create_compile_cache
from localneuron.errors import DeviceError
from support import execute, hlo_of

X = np.array([[1, 1.001], [2, 0]], np.float32)


def test_hlo_from_another_producer_compiles_with_its_flags_and_is_cached(cache, lookups):
    hlo = hlo_of(lambda x: x @ x, X)
    neff = neuron_xla_compile(hlo, "--auto-cast=none", work_dir="kept")
    np.testing.assert_allclose(execute(neff, X)[0], X @ X, rtol=1e-6)
    assert libneuronxla.neuron_xla_wlo_compile(hlo, ["--auto-cast=none"]) == (neff, b"")
    assert [lookup.is_hit for lookup in lookups] == [False, True]
    assert Path(f"kept/model.{entries(cache)[0].name}.neff").read_bytes() == neff


def test_the_arguments_choose_the_cache_its_key_and_the_chip(cache, tmp_path):
    neuron_xla_compile(module(2), [], "stablehlo", use_cache=False)
    assert not cache.exists()
    for size in 2, 3:  # A key that is used again for another graph must not give the first one's NEFF.
        neff = neuron_xla_compile(module(size), None, "stablehlo", "inf2", "mine", cache_dir=tmp_path / "own")
    assert execute(neff, np.full(3, 2, np.float32))[0].tolist() == [4, 4, 4]
    (entry,) = entries(tmp_path / "own")
    assert entry.name.startswith("MODULE_mine+") and "inf2" in (entry / "compile_flags.json").read_text()


def test_a_trial_run_gets_zeros_unless_lazy_is_false(cache, monkeypatch):
    monkeypatch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
    x = np.full(2, 3, np.float32)
    assert execute(neuron_xla_compile(module(2), [], "stablehlo"), x)[0].tolist() == [0, 0]
    assert not list(cache.rglob("*.neff")) and len(entries(cache)) == 1
    assert execute(neuron_xla_compile(module(2), [], "stablehlo", lazy=False), x)[0].tolist() == [9, 9]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"module_bytes": b"junk"}, DeviceError, "no stablehlo module"),
        ({"module_bytes": b"", "input_format": "hlo"}, DeviceError, "empty"),
        ({"input_format": "onnx"}, ValueError, "input_format must be"),
        ({"cache_key": "../../elsewhere"}, ValueError, "cache_key must be"),
        ({"platform_target": "tpu"}, DeviceError, "--target"),
        ({"compiler_flags": "--auto-cast none stray"}, DeviceError, "unrecognized arguments: stray"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_entry(cache, arguments, error, message):
    good = {"module_bytes": module(2), "compiler_flags": [], "input_format": "stablehlo"}
    with pytest.raises(error, match=message):
        neuron_xla_compile(**good | arguments)
    assert not cache.exists()


def test_the_versions_agree_with_the_packages_metadata():
    assert libneuronxla.__version__ == metadata.version("libneuronxla")
    _, client = libneuronxla.supported_clients()
    version = re.fullmatch(r"torch_xla (\S+) \(PJRT C-API [\d.]+\)", client)[1]
    assert metadata.version("torch_xla").startswith(version)


def test_a_library_keeps_files_and_locks_in_the_cache(cache, tmp_path):
    files, other = (create_compile_cache(CacheUrl.get_cache_url()) for _ in range(2))
    assert isinstance(files, CompileCacheFs) and not isinstance(files, CompileCacheS3)
    assert isinstance(create_compile_cache(CacheUrl("s3://bucket/prefix")), CompileCacheS3)
    assert files.cache_path == str(cache)
    neff = neuron_xla_compile(module(2), [], "stablehlo", cache_key="mine")
    folder = files.get_cache_dir("mine", '["--target=trn1"]')
    assert [Path(folder)] == entries(cache) and files.exists(folder)
    files.download_file(f"{folder}/model.neff", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == neff

    note = files.get_cache_dir_with_cache_key("registry/1.0") + "/deep/note.json"
    assert not files.exists(note)
    files.upload_string_to_file(note, "some text")
    assert files.exists(note) and files.download_file_to_string(note, 4) == "some"
    files.upload_file(note, tmp_path / "copy")
    assert Path(note).read_bytes() == neff
    files.remove(note)
    with pytest.raises(FileNotFoundError):
        files.download_file_to_string(note)

    graph = f"{folder}/model.hlo_module.pb"
    assert files.hlo_acquire_lock(graph) and not other.hlo_acquire_lock(graph)
    files.hlo_release_lock(graph)
    assert other.hlo_acquire_lock(graph)
    other.hlo_release_lock(graph)

    for outside in tmp_path / "copy", f"{cache}/../copy", f"{cache}-other/file":
        with pytest.raises(ValueError, match="not a path inside"):
            files.remove(outside)


def test_the_wrappers_main_compiles_a_file_through_the_cache(cache, lookups):
    Path("graph.pb").write_bytes(hlo_of(lambda x: x @ x, X))
    words = ["compile", "--framework=XLA", "graph.pb", "--target", "inf2", "--auto-cast", "none"]
    for name in "first.neff", "second.neff":
        assert libneuronxla.neuron_cc_wrapper.main([*words, "--output", name]) == 0
        np.testing.assert_allclose(execute(Path(name).read_bytes(), X)[0], X @ X, rtol=1e-6)
    assert [lookup.is_hit for lookup in lookups] == [False, True]
    assert libneuronxla.neuron_cc_wrapper.main(["absent.pb", "--target=inf2"]) != 0
