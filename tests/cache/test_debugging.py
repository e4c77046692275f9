"""Graph dumps, snapshots and their replay."""

import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import libneuronxla
import torch_xla
from cache.jobs import refused, triple
from localneuron.errors import DeviceError, HostError
from localneuron.simulations import current_simulation
from support import command, execute, python

SNAPSHOTS = "--xla_dump_hlo_snapshots --xla_dump_to=dump"


def named(pattern):
    return sorted(Path().glob(pattern))


def replay(*arguments):
    return command("localneuron", "replay", *arguments)


@pytest.fixture
def callback():
    default = libneuronxla.register_hlo_snapshot_callback(lambda *_: "")
    yield libneuronxla.register_hlo_snapshot_callback
    libneuronxla.register_hlo_snapshot_callback(default)


def test_framework_debug_writes_the_graph_and_its_neff_even_on_a_hit(monkeypatch, rerun):
    torch.ones(4).to("xla").tanh().cpu()
    assert not named("*")
    monkeypatch.setenv("NEURON_FRAMEWORK_DEBUG", "1")
    rerun()
    torch.ones(4).to("xla").tanh().cpu()
    hlo, neff, text = named("*")
    assert re.fullmatch(r"MODULE_\d+_SyncTensorsGraph\.\d+_\d+\.neff", neff.name)
    assert hlo.name.endswith(".hlo_module.pb") and text.suffix == ".pbtxt"
    assert re.search(r"(?s)^HloModule SyncTensorsGraph.*f32\[4\]\{0\} tanh\(", text.read_text())
    assert "test_debugging" not in text.read_text()
    current_simulation().cores.release()
    x = np.arange(4, dtype=np.float32)
    for compiled in neff.read_bytes(), libneuronxla.neuron_xla_compile(hlo.read_bytes(), []):
        np.testing.assert_allclose(execute(compiled, x)[0], np.tanh(x), rtol=1e-6)


def test_a_refused_graph_is_dumped_too_with_its_lines_if_asked(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=dump --xla_dump_hlo_as_text --xla_dump_hlo_as_proto=true")
    monkeypatch.setenv("XLA_HLO_DEBUG", "1")
    with pytest.raises(DeviceError):
        refused()
    proto, text = named("dump/module_*.SyncTensorsGraph.*.before_optimizations.*")
    assert "jobs.py" in text.read_text() and b"aten::sort" in proto.read_bytes()


@pytest.mark.parametrize(
    ("form", "mark"), [("", "stablehlo.multiply"), ("hlo", " multiply("), ("dot", "digraph")]
)
def test_save_tensors_file_gets_each_execution(monkeypatch, form, mark):
    monkeypatch.setenv("XLA_SAVE_TENSORS_FILE", "graphs")
    monkeypatch.setenv("XLA_SAVE_TENSORS_FMT", form)
    for size in 3, 3, 4:
        triple(size)
    saved = Path("graphs.0").read_text()
    assert [mark in graph for graph in re.findall(r"(?s)## BEGIN_GRAPH(.*?)## END_GRAPH", saved)] == [
        True
    ] * 3
    assert len(set(re.findall(r"Hashes: \(\w+\)", saved))) == 2


def test_xla_flags_never_reach_the_hosts_xla():
    flags = "--xla_only_on_the_device=1 --xla_dump_to=dump --xla_dump_hlo_snapshots"
    code = "import os, torch, torch_xla; print((torch.ones(1).to('xla') * 2).item(), os.environ['XLA_FLAGS'])"
    assert python(code, XLA_FLAGS=flags) == f"2.0 {flags}\n"
    stem = "SyncTensorsGraph.1-process000000-executable000001-device000000-execution000000"
    assert os.listdir("dump") == [f"{stem}.inputs.decomposed_hlo_snapshot"]


def test_the_callback_chooses_and_a_replay_repeats_stochastic_rounding_exactly(monkeypatch, callback):
    def losses():
        weights = torch.linspace(1, 2, 512).bfloat16().to("xla")
        for _ in range(4):
            weights.add_(0.003)  # In place, so an execution overwrites what it was given.
            torch_xla.sync()
        return weights.cpu()

    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1")
    monkeypatch.setenv("XLA_FLAGS", SNAPSHOTS)
    calls = []
    callback(lambda *call: calls.append(call) or {1: "outputs", 3: "inputs outputs"}.get(call[2], ""))
    final = losses()
    assert [call[1:] for call in calls] == [(0, count) for count in range(4)]
    lone, inputs, outputs = named("dump/*")
    assert inputs.name.startswith(calls[0][0]) and "execution000003.inputs." in inputs.name

    result = replay(outputs, "--output", "results")
    assert result.returncode == 0 and "1 of 1 outputs equal the recorded ones" in result.stdout, result.stderr
    assert np.load("results/output0.npy").tolist() == final.tolist()
    assert "holds only outputs" in replay(lone).stderr


def test_a_replay_with_other_flags_shows_what_the_cast_did(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=dump")
    x = torch.full((1, 1), 1.001).to("xla")
    for step in range(3):
        monkeypatch.setenv("NEURON_DUMP_HLO_SNAPSHOT", str(int(step == 1)))
        assert (x @ x).item() == 1
    (snapshot,) = named(f"dump/module_SyncTensorsGraph.*.pid_{os.getpid()}.execution_*.hlo_snapshot.pb")
    result = replay(snapshot, "--compiler-args=--auto-cast=none")
    assert result.returncode == 1 and "differs from the recorded one by up to 0.002" in result.stdout


def test_on_error_only_a_failure_is_kept_and_it_fails_again(monkeypatch):
    monkeypatch.setenv("NEURON_DUMP_HLO_SNAPSHOT", "ON_NRT_ERROR_CPU")
    triple()
    assert not named("*")
    with pytest.raises(DeviceError, match=r"(?s)err: 1003.*localneuron replay"):
        torch.tensor([-1.0, 1]).to("xla").log().cpu()
    (snapshot,) = named("*")
    assert "float32[2], from 0 to 0, 1 NaN" in replay(snapshot).stdout
    snapshot.unlink()
    with pytest.raises(DeviceError, match="status=1006"):
        torch.embedding(torch.ones(4, 2).to("xla"), torch.tensor([9]).to("xla")).cpu()
    result = replay(*named("*"))
    assert result.returncode == 1 and "status=1006" in result.stderr and "torch.embedding(" in result.stderr


@pytest.mark.parametrize(("core", "count"), [("0", 1), ("1", 0)])
def test_snapshots_can_be_kept_to_the_first_core(monkeypatch, core, count):
    monkeypatch.setenv("NEURON_DUMP_HLO_SNAPSHOT", "1")
    monkeypatch.setenv("NEURON_NC0_ONLY_SNAPSHOT", "1")
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", core)
    triple()
    assert len(named("*")) == count


def test_a_bad_callback_or_folder_fails_before_anything_is_overwritten(monkeypatch, callback):
    weights = torch.ones(2).to("xla")
    weights += 1
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_snapshots --xla_dump_to=/dev/null/dump")
    with pytest.raises(TypeError, match="must be callable"):
        callback("inputs")
    for answer, error, message in (
        ("input", ValueError, "not 'input'"),
        ("outputs", HostError, "/dev/null/dump"),
    ):
        callback(lambda *_, answer=answer: answer)
        with pytest.raises(error, match=message):
            torch_xla.sync()
    monkeypatch.delenv("XLA_FLAGS")
    assert weights.cpu().tolist() == [2, 2]


def test_a_damaged_foreign_or_newer_snapshot_is_named(monkeypatch):
    monkeypatch.setenv("NEURON_DUMP_HLO_SNAPSHOT", "1")
    triple(64)
    whole = named("*")[0].read_bytes()
    Path("short").write_bytes(whole[:-30])
    Path("flipped").write_bytes(whole.replace(np.float32(189).tobytes(), np.float32(188).tobytes()))
    Path("foreign").write_bytes(b"\n\x10a protobuf")
    with zipfile.ZipFile("newer", "w") as archive:
        archive.writestr("localneuron.json", '{"format": 2}')
    for name, message in {
        "absent": "no such file",
        "short": "damaged",
        "flipped": "Bad CRC",
        "foreign": "real SDK's snapshots cannot be read",
        "newer": "format 2, and this release reads up to 1",
    }.items():
        result = replay(name)
        assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
