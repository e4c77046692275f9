"""`torch.profiler` with the device's activity."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule

from torch_neuronx.profiling import NeuronConfig, NeuronProfiler, ProfileMode

BOTH = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_NEURONX_NEFF_CACHE_DIR", "neffs")


def test_a_session_has_operators_and_graphs_that_neuron_explorer_reads():
    config = NeuronConfig(modes=[ProfileMode.DEVICE, ProfileMode.RUNTIME], profile_output_dir="out")
    graph = torch.compile(lambda x: (x @ x).relu(), backend="neuron")
    small, large = torch.ones(64, 64).neuron(), torch.ones(512, 512).neuron()
    graph(small)
    with profile(activities=BOTH, experimental_config=config, record_shapes=True) as found:
        small @ small, large @ large, graph(small).cpu()
    NeuronProfiler(config).export_trace(found)
    NeuronProfiler(config).export_snapshot()

    products = [x for x in found.events() if x.name == "aten::mm"]
    assert len(products) == 2 and 0 < products[0].self_device_time_total < products[1].self_device_time_total
    assert "NEURON" in found.key_averages().table(sort_by="self_device_time_total").upper()
    (session,) = Path("out").glob("*/*")
    assert {"ntrace.pb", "trace.json"} <= {path.name for path in session.iterdir()}
    assert pickle.loads((session / "memory_snapshot.pickle").read_bytes())["segments"]
    events = json.loads((session / "trace.json").read_text())["traceEvents"]
    kernels = [x["name"] for x in events if x.get("cat") == "kernel"]
    assert kernels[:2] == ["aten::mm (predicted)"] * 2 and "_inference_" in kernels[2]

    explorer = Path(sys.executable).with_name("neuron-explorer")
    view = [explorer, "view", "-d", "out", "--output-format", "json", "--output-file", "seen.json"]
    subprocess.run(view, check=True, timeout=100)
    assert "aten::mm" in (seen := Path("seen.json").read_text()) and "nc_exec_running" in seen
    assert list(session.glob("*.ntff"))


def test_the_default_session_follows_a_schedule_and_its_variables(monkeypatch):
    x, counts = torch.ones(4).neuron(), []

    def count(found):
        counts.append(sum(event.name == "aten::neg (predicted)" for event in found.events()))

    with profile(
        activities=BOTH, schedule=schedule(wait=1, warmup=1, active=2), on_trace_ready=count
    ) as found:
        for _ in range(8):
            x = -x
            found.step()
    assert counts == [2, 2] and len(list(Path("neuron_profile").glob("*/*/ntrace.pb"))) == 2
    monkeypatch.setenv("TORCH_NEURONX_PROFILE_DEFAULT_SESSION", "0")
    with profile(activities=BOTH, on_trace_ready=count):
        x = -x
    assert counts[-1] == 0
    with pytest.raises(TypeError, match="Expected ProfileMode"):
        NeuronConfig(modes=["device"])
