"""Hits, misses and their reasons, cached failures, damage and eviction."""

import json
import logging
import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_neuronx
from cache.jobs import entries, files_in, refused, triple
from localneuron import version
from localneuron.compiler.cache.entry import compiler_build
from localneuron.errors import DeviceError, HostError, NotBuiltError
from localneuron.simulations import current_simulation
from support import command, execute, neff_of, tar_of

LINE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.000\d{3}:  \d+  INFO \|\|%s\|\|: "


def hits(lookups):
    return [lookup.is_hit for lookup in lookups]


def test_a_second_run_hits_and_both_log_the_real_lines(cache, rerun, lookups, capfd):
    triple()
    triple()
    (entry,) = entries(cache)
    assert re.fullmatch(r"MODULE_\d{1,20}\+e30acd3a", entry.name)  # The suffix of a plain run on a real Trn1.
    assert json.loads((entry / "compile_flags.json").read_text()) == ["--target=trn1"]
    assert (entry / "model.done").read_bytes() == b"" and not list(entry.glob("*.lock"))
    printed, logged = capfd.readouterr()
    assert re.search(LINE % "NEURON_CACHE" + re.escape(f"Compile cache path: {cache}\n"), logged)
    assert re.search(LINE % "NEURON_CC_WRAPPER" + "Call compiler with cmd: neuronx-cc compile", logged)
    assert ".\nCompiler status PASS\n" in logged and not printed

    rerun()
    triple()
    hit = f"Using a cached neff at {entry}/model.neff. Exiting with a successfully compiled graph.\n"
    assert re.fullmatch(LINE % "NEURON_CC_WRAPPER" + re.escape(hit), capfd.readouterr().err)
    assert hits(lookups) == [False, True]


def test_the_stored_hlo_compiles_by_hand(cache):
    (torch.ones(4).to("xla").exp()).cpu()
    hlo = entries(cache)[0] / "model.hlo_module.pb"
    assert command("neuronx-cc", "compile", "--framework=XLA", "--target=trn1", hlo).returncode == 0
    x = np.arange(4, dtype=np.float32)
    current_simulation().cores.release()
    with open("file.neff", "rb") as file:
        np.testing.assert_allclose(execute(file.read(), x)[0], np.exp(x), rtol=1e-6)


def test_new_compiler_flags_miss_but_new_cache_flags_hit(cache, rerun, lookups):
    triple()
    rerun("--retry_failed_compilation --log_level=INFO --cache_ttl 9")
    triple()
    rerun("--model-type=transformer")
    triple()
    assert hits(lookups) == [False, True, False]
    assert re.search(
        r'flags \["--target=trn1"\], and this run has .*--model-type=transformer', lookups[2].reason
    )
    assert len({entry.name.partition("+")[0] for entry in entries(cache)}) == 1


def test_another_folder_misses_and_names_the_first(cache, tmp_path, rerun, lookups):
    triple()
    other = tmp_path / "my cache $(é)"
    rerun(f"--cache_dir='{other}'")
    triple()
    assert lookups[1].reason == f"this run's cache is {other}, and the graph was compiled into {cache}"
    assert [entry.name for entry in entries(other)] == [entry.name for entry in entries(cache)]


def test_many_graphs_hit_in_their_own_folder_alone(cache, tmp_path, rerun, lookups, scale):
    sizes = range(1, 1 + 5 * scale)
    for flags, is_hit in ("", False), ("", True), (f"--cache_dir={tmp_path / 'other'}", False):
        rerun(flags)
        lookups.clear()
        for size in sizes:
            triple(size)
        assert hits(lookups) == [is_hit] * len(sizes)
    assert all(f"was compiled into {cache}" in lookup.reason for lookup in lookups)


def test_an_older_releases_subfolder_is_used_if_it_exists(tmp_path, rerun):
    (older := tmp_path / "root" / "neuron-compile-cache").mkdir(parents=True)
    rerun(f"--cache_dir={tmp_path / 'root'}")
    triple()
    assert len(entries(older)) == 1


def test_no_cache_and_tracing_store_nothing(cache, tmp_path, rerun):
    torch_neuronx.trace(torch.sin, torch.ones(2))(torch.ones(2))
    rerun("--no_cache")
    triple(11)
    assert not cache.exists() and not (tmp_path / "host").exists()


def test_the_log_can_be_silenced_by_flag_or_by_logger(rerun, capfd):
    rerun("--log_level=ERROR")
    triple()
    assert capfd.readouterr() == ("", "")
    rerun()
    logger = logging.getLogger("NEURON_CC_WRAPPER")
    logger.setLevel(logging.WARNING)
    try:
        triple()
    finally:
        logger.setLevel(logging.INFO)
    assert capfd.readouterr() == ("", "")


def test_many_refusals_are_each_replayed_and_retried(cache, rerun, scale):
    for flags, is_replayed in ("", False), ("", True), ("--retry_failed_compilation", False):
        rerun(flags)
        for size in range(2, 2 + 2 * scale):
            with pytest.raises(DeviceError, match="aten::sort") as caught:
                torch.ones(size).to("xla").sort().values.cpu()
            assert ("Got a cached failed neff" in str(caught.value)) == is_replayed
    assert len(entries(cache)) == 2 * scale


def test_a_refusal_is_replayed_at_the_present_line_until_it_is_retried(cache, rerun, lookups):
    with pytest.raises(DeviceError, match="neuronx-cc failed with 70") as first:
        refused()
    (entry,) = entries(cache)
    assert "aten::sort" in (entry / "model.log").read_text() and not (entry / "model.done").exists()
    assert "cached" not in str(first.value)

    with pytest.raises(
        DeviceError, match=re.escape(f"Got a cached failed neff at {entry}/model.neff")
    ) as again:
        torch.ones(3).to("xla").sort().values.cpu()
    assert "aten::sort" in str(again.value) and again.value.source.file == __file__
    assert len(lookups) == 1

    rerun("--retry_failed_compilation")
    with pytest.raises(DeviceError) as retried:
        refused()
    assert str(retried.value) == str(first.value) and hits(lookups) == [False, False]


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), MemoryError(), HostError("full"), NotBuiltError("no")]
)
def test_no_other_failure_is_cached(cache, monkeypatch, lookups, error):
    def failing(program, options):
        raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr("localneuron.compiler.pipeline.PASSES", [failing])
        triple()
    assert not {"model.log", "model.done", "model.hlo_module.pb.lock"} & files_in(entries(cache)[0]).keys()
    triple()
    assert "cut short" in lookups[1].reason


def flipped(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "flipped": lambda path: path.write_bytes(flipped(path.read_bytes())),
    "missing": lambda path: path.unlink(),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a real NEFF": lambda path: path.write_bytes(neff_of(tar_of([("kelf-a.json", b"{}")]), build=b"2.19")),
}


@pytest.mark.parametrize("name", ["model.neff", "model.stablehlo", "localneuron.json"])
def test_a_damaged_entry_is_rebuilt(cache, rerun, lookups, name):
    for damage in [None, *DAMAGES.values()]:
        if damage:
            damage(entries(cache)[0] / name)
        rerun()
        triple()
        assert not damage or "damaged" in lookups[-1].reason
    rerun()
    triple()
    assert hits(lookups) == [False] * (len(DAMAGES) + 1) + [True]


def test_another_graphs_files_are_never_run(cache, rerun, lookups):
    triple(3)
    (ours,) = entries(cache)
    (torch.ones(3).to("xla") + 3).cpu()
    (other,) = set(entries(cache)) - {ours}
    for names in ["model.neff"], os.listdir(other):
        for name in names:
            shutil.copy(other / name, ours)
        rerun()
        triple(3)
        assert "another graph" in lookups[-1].reason


def test_a_link_in_an_entry_is_replaced_and_not_followed(cache, tmp_path, rerun):
    triple()
    (precious := tmp_path / "precious").write_text("mine")
    for path in entries(cache)[0].iterdir():
        path.unlink()
        path.symlink_to(precious)
    rerun()
    triple()
    assert precious.read_text() == "mine"


def test_entries_of_another_compiler_or_format_are_rebuilt(cache, rerun, lookups, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("localneuron.compiler.cache.entry.compiler_build", lambda: "0.0.1+abc")
        triple()
    rerun()
    triple()
    assert "localneuron 0.0.1+abc compiled it" in lookups[1].reason
    (entries(cache)[0] / "localneuron.json").write_text('{"format": 99}')
    rerun()
    triple()
    assert "format 99, and this release reads up to 1" in lookups[2].reason


@pytest.mark.parametrize(
    "file", ["compiler/refusals.py", "graph/ops.py", "kernels/node.py", "targets/chips.py"]
)
def test_a_change_to_any_code_that_decides_a_neff_is_another_compiler_build(file, tmp_path, monkeypatch):
    package = Path(version.__file__).parent
    copy = tmp_path / "package" / file
    copy.parent.mkdir(parents=True)
    shutil.copy(package / file, copy)
    monkeypatch.setattr(version, "__file__", str(tmp_path / "package" / "version.py"))
    before = compiler_build.__wrapped__()
    copy.write_text(copy.read_text() + "CHANGED = True\n")
    assert compiler_build.__wrapped__() != before


def test_eviction_takes_the_least_recently_used_of_the_stale_entries(cache, rerun):
    by_size = {}
    for size, days in (1, 90), (2, 60), (3, 50), (4, 10):
        triple(size)
        (by_size[size],) = set(entries(cache)) - set(by_size.values())
        for path in by_size[size].iterdir():
            os.utime(path, (time.time() - days * 86400,) * 2)
    total = sum(map(len, files_in(cache).values()))

    def left_after(flags):
        rerun(flags)
        triple(1)  # The oldest entry, which this use makes the newest.
        return [size for size, entry in by_size.items() if entry.exists()]

    assert (
        left_after("") == left_after(f"--cache_size={total}") == left_after("--cache_ttl=0") == [1, 2, 3, 4]
    )
    assert left_after(f"--cache_size={total - 1}") == [1, 3, 4]
    assert left_after("--cache_size=1") == [1, 4]
    assert left_after("--cache_size=1 --cache_ttl=0") == [1]


def test_a_large_cache_is_kept_in_size_without_being_read_for_each_graph(cache, rerun, monkeypatch, scale):
    triple(1)
    (model,) = entries(cache)
    size, old = sum(map(len, files_in(model).values())), time.time() - 90 * 86400
    stale = [model.with_name(f"MODULE_{number}+e30acd3a") for number in range(300 * scale)]
    for age, entry in enumerate(stale):
        entry.mkdir()
        (entry / "model.neff").write_bytes(bytes(size))
        os.utime(entry / "model.neff", (old + age,) * 2)
    rerun(f"--cache_size={(most := size * (len(stale) + 1))}")
    triple(2)
    os.utime(stale[3] / "model.neff")  # Another process uses it.
    listed, listdir = [], os.listdir
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
        for length in range(3, 9):
            triple(length)
    assert listed.count(model.parent) <= 2 and len(listed) < 100
    assert most - size < sum(map(len, files_in(cache).values())) <= most
    gone = [age for age, entry in enumerate(stale) if not entry.exists()]
    assert len(gone) >= 6 and gone == [age for age in range(len(gone) + 1) if age != 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cache_size=-1", "--cache_size.*whole number"),
        ("--cache_ttl=soon", "--cache_ttl.*whole number"),
        ("--log_level=loud", "--log_level.*choose from"),
        ("--cache_dir", "--cache_dir.*expected one"),
        ("--no-cache", "Did you mean --no_cache"),
        ("--cache_dir=gs://bucket", "gs://bucket(.|\n)*a folder or an s3://"),
        ("--cache_dir=/dev/null/cache", "compile cache at /dev/null/cache(.|\n)*Not a directory"),
    ],
)
def test_a_bad_flag_is_named_and_the_tensor_survives(rerun, flags, message):
    pending = torch.ones(2).to("xla") + 1
    rerun(flags)
    with pytest.raises(RuntimeError, match=message):
        pending.cpu()
    rerun()
    assert pending.cpu().tolist() == [2, 2]
