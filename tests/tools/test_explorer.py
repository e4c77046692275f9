"""`neuron-explorer`, and what the other tools do by release."""

import json
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from localneuron.cli import neuron_ls
from localneuron.cli.nccom_test import cli as nccom_test
from localneuron.cli.neuron_monitor import cli as neuron_monitor
from localneuron.cli.neuron_profile import cli
from localneuron.cli.neuron_top import cli as neuron_top
from localneuron.errors import DeviceWarning, Source
from localneuron.observe.activity import sysfs
from localneuron.observe.profiles import ntff, trace
from localneuron.observe.profiles.profiler import Profiler
from localneuron.simulations import current_events, current_simulation, release_cores

X = torch.linspace(-1, 1, 8 * 256).reshape(8, 256)
COMMANDS = {
    "neuron-explorer": cli.explorer_main,
    "neuron-profile": cli.main,
    "neuron-ls": neuron_ls.main,
    "neuron-monitor": neuron_monitor.main,
    "neuron-top": neuron_top.main,
    "nccom-test": nccom_test.main,
}


def stop_profile():
    if session := (profiler := current_events().observer(Profiler)).session:
        profiler.stop(session)


@pytest.fixture
def run(capsys, monkeypatch, ranker):
    """Run a command in this process, beside `file.neff`. Give its output, with its errors if it fails."""
    shutil.copy(ranker / "graph.neff", "file.neff")

    def command(line, release="", instance="inf2.xlarge", status=0):
        monkeypatch.setenv("LOCALNEURON_RELEASE", release)
        monkeypatch.setenv("LOCALNEURON_INSTANCE", instance)
        name, *words = line.split()
        try:
            ended = COMMANDS[name](words)
        except SystemExit as error:
            ended = error.code
        stop_profile()
        release_cores()
        out, err = capsys.readouterr()
        assert ended == status, err
        return out + err * bool(status)

    yield command
    stop_profile()


def table(path):
    return pq.read_table(f"{path}.parquet").to_pylist()


def test_each_profiler_exists_in_its_own_releases(run, tool):
    assert "command not found" in run("neuron-explorer --version", "2.26", status=127)
    assert tool("neuron-explorer --version", LOCALNEURON_RELEASE="2.27").startswith("neuron-explorer 2.27.")
    assert run("neuron-profile --version", "2.29").startswith("neuron-profile 2.29.")
    assert "Use neuron-explorer" in run("neuron-profile capture", "2.30", status=127)
    assert "not built" in run("neuron-profile analyze -n file.neff", "2.27", status=1)
    assert "no longer has it" in run("neuron-profile analyze -n file.neff", "2.28", status=1)


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_every_tool_has_the_version_of_the_release(run, name):
    assert run(f"{name} --version") == f"{name} 2.24.54.0+localneuron\n"
    assert run(f"{name} --version", "2.29") == f"{name} 2.29.18.0+localneuron\n"
    assert "Unknown Neuron release" in run(f"{name} --version", "1.0", status=1)


def test_parquet_tables_agree_with_the_summary_and_the_schema(run):
    run("neuron-explorer capture")
    view = "neuron-explorer view -n file.neff -s profile.ntff"
    (summary,) = json.loads(run(f"{view} --output-format summary-json")).values()
    Path("out").mkdir()
    Path("out/CcOp.parquet").write_text("of an earlier profile")
    run(f"{view} --output-format parquet --output-file out")
    assert table("out/Summary")[0]["total_time"] == summary["total_time"]
    matmuls = [
        row for row in table("out/Instruction") if (row["engine"], row["opcode"]) == ("Tensor", "MATMUL")
    ]
    assert sum(row["raw_flops"] for row in matmuls) == 2 * 8 * (256 * 512 + 512 * 4)
    assert all("conftest.py:" in row["nki_source_location"] for row in matmuls)
    assert sum(row["read_bytes"] for row in table("out/DmaPacket")) == summary["hbm_read_bytes"]
    assert table("out/Metadata")[0]["is_simulation"] and not Path("out/CcOp.parquet").exists()
    schemas = yaml.safe_load(run("neuron-explorer --show-profile-schema"))["components"]["schemas"]
    for path in Path("out").iterdir():
        assert pq.read_schema(path).names == list(schemas[path.stem]["properties"])
    run(f"{view} --ingest-only --data-path data --display-name mine")
    assert table("data/profiles/global/mine@latest/Summary") == table("out/Summary")


def test_capture_saves_outputs_for_each_worker(run, traced):
    np.save("a.npy", X.numpy())
    np.save("b.npy", -X.numpy())
    Path("inputs.txt").write_bytes(b"\xef\xbb\xbfinput0 a.npy\r\ninput0 b.npy\r\n")
    options = "--save-output --save-output-npy --check-output-determinism --num-exec 2 --single-io"
    run(f"neuron-explorer capture -r 2 -m inputs.txt --disable-profile {options}")
    for rank, x in enumerate([X, -X]):
        np.testing.assert_array_equal(np.load(f"output0_rank_{rank}.npy"), traced(x))
        assert Path(f"output0_rank_{rank}").read_bytes() == traced(x).numpy().tobytes()
    assert not list(Path().glob("*.ntff"))
    assert "2 lines, and there are 1 workers" in run("neuron-explorer capture -m inputs.txt", status=2)


def test_capture_fails_on_a_nan_only_where_the_runtime_does(run):
    np.save("nan.npy", np.full((8, 256), np.nan, np.float32))
    assert "--ignore-exec-errors" in run("neuron-profile capture input0 nan.npy", "2.24", status=1)
    run("neuron-profile capture input0 nan.npy", "2.25")


def test_a_systrace_has_the_chosen_events(run):
    run("neuron-explorer capture -t systrace -s out/p.ntff --num-exec 3 --systrace-event-filter nrt_execute")
    run("neuron-explorer view -d out --output-file tables")
    assert [row["name"] for row in table("tables/SystemProfileEvents")] == ["nrt_execute"] * 3


def test_a_session_joins_executions_and_a_core_keeps_its_last_events(run, monkeypatch, ranker):
    with monkeypatch.context() as patch:
        for name, value in (
            ("ENABLE", "1"),
            ("DEVICE_PROFILE", "session"),
            ("SYS_TRACE_MAX_EVENTS_PER_NC", "2"),
        ):
            patch.setenv(f"NEURON_RT_INSPECT_{name}", value)
        model = torch.jit.load(ranker / "model.pt")
        for _ in range(5):
            model(X)
        stop_profile()
    (folder,) = Path("output").iterdir()
    captured = trace.read(folder)
    assert captured.has_wrapped
    assert [event.type for event in captured.events] == ["nrt_execute"] * 2 + ["nc_exec_running"] * 2
    joined = ntff.read(folder / "profile_nc_0_session_0.ntff")
    assert joined.duration == pytest.approx(5 * captured.events[-1].duration, rel=1e-3)
    run("neuron-explorer view -d output --output-format parquet --output-file tables")
    (listed,) = table("tables/DeviceProfileList")
    (summary,) = table(f"tables/{listed['device_profile_name']}/Summary")
    assert summary["model_flops"] == 5 * 2 * 8 * (256 * 512 + 512 * 4)


def test_recommend_names_the_bottleneck_and_its_line(run):
    Path("kernel.py").write_text("import nki\ntile = nl.load(row)\n")
    loads = [
        ntff.Instruction("dma", 100 * i, 100, "DMA", Source("kernel.py", 2), read_bytes=512) for i in range(9)
    ]
    ntff.write(
        "small.ntff",
        ntff.DeviceProfile("kernel", "trn2", [*loads, ntff.Instruction("vector", 0, 500, "ADD")]),
    )
    report = run("neuron-explorer recommend -s small.ntff --nki-source-root .")
    assert "## 1. Make DMA transfers larger" in report and "9 of 9 transfers" in report
    assert "kernel.py:2" in report and "tile = nl.load(row)" in report
    full = ntff.Instruction("tensor", 0, 1000, "MATMUL", flops=78_000_000)
    ntff.write("full.ntff", ntff.DeviceProfile("kernel", "trn2", [full]))
    assert "No change" in run("neuron-explorer recommend -s full.ntff")


def test_neuron_ls_gains_core_ids_cpus_and_numa_nodes(run):
    assert "NUMA" not in run("neuron-ls", "2.24", "trn2n.48xlarge")
    lines = run("neuron-ls", "2.25", "trn2n.48xlarge").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[7:-1]]
    assert rows[4] == ["4", "4", "16-19", "96 GB", "0, 7, 8, 5", "0000:6f:00.0", "0-47,96-143", "0"]
    assert "".join(row[-1] for row in rows) == "1111000000001111"
    last = json.loads(run("neuron-ls -j", "2.25", "trn2n.48xlarge"))[-1]
    assert (last["cpu_affinity"], last["numa_node"]) == ("48-95,144-191", "1")
    assert last["neuroncore_ids"] == [60, 61, 62, 63]
    assert "144 GB" in (drawn := run("neuron-ls -t", "2.27", "trn3e.24xlarge")) and "NeuronSwitch" in drawn


def test_sysfs_nodes_move(monkeypatch, traced):
    old = ["connected_devices", "reset", "neuron_core0/stats/status/success/total"]
    new = ["info/connected_devices", "ctrl/reset", "neuron_core0/stats/application/status/success/total"]
    for release, present, absent in ("2.32", old, new), ("2.33", new, old):
        monkeypatch.setenv("LOCALNEURON_RELEASE", release)
        root = sysfs.refresh(current_simulation().instance)
        assert all((root / "neuron0" / name).exists() for name in present)
        assert not any((root / "neuron0" / name).exists() for name in absent)
    traced(X)
    release_cores()
    assert (root / "neuron0" / new[-1]).read_text() == "1\n"
    assert (root / "neuron0/health_status/ecc_counters/mem_ecc_uncorrected").read_text() == "0\n"
    assert (root / "platform/num_cores_per_chip").read_text() == "2\n"


def test_nccom_test_gains_alltoallv_and_fractions(run):
    line = "nccom-test -r 2 -d fp32 -b 8kb -e 8kb -n 1 --check alltoallv"
    assert "invalid choice" in run(line, "2.27", status=1)
    whole, fractional = (run(line, release).splitlines()[1].split()[3] for release in ("2.30", "2.31"))
    assert whole == fractional.split(".")[0] != fractional
    entry = {"send_counts": [512, 1024], "send_displs": [0, 512]}
    line += " --variable-size-op-metadata m.json"
    Path("m.json").write_text(json.dumps({"metadata": [entry]}))
    run(line, "2.28")
    Path("m.json").write_text(
        json.dumps({"metadata": [entry | {"recv_counts": [1, 1], "recv_displs": [0, 1]}]})
    )
    assert "rank 0 is sent [512, 512]" in run(line, "2.28", status=2)


def test_later_releases_take_any_power_of_two_of_workers_on_trn2(run, recwarn):
    line = "nccom-test -r 8 -b 1kb -e 1kb -n 1 allr"
    assert "1, 4, 16, 64" in run(line, "2.29", "trn2.48xlarge", status=1)
    run(line, "2.30", "trn2.48xlarge")
    run(line, "2.27", "trn3.48xlarge")
    assert not [each for each in recwarn if each.category is DeviceWarning]


def test_nccom_test_takes_the_later_spellings(run, monkeypatch):
    monkeypatch.setenv("NEURON_RT_ROOT_COMM_ID", "127.0.0.1:44444")
    Path("hosts").write_text("localhost\nlocalhost\n")
    line = "nccom-test -r 64 -N 2 -b 1kb -e 1kb -n 1 -w 0 --hosts-file hosts --check all_ones permute -t p50"
    assert "time:p50(us)" in run(line, "2.32", "trn1.32xlarge")


def test_stored_profiles_are_listed_by_their_display_names(run, start):
    run("neuron-explorer capture")
    run("neuron-explorer view -s profile.ntff --ingest-only --data-path data --display-name a<b")
    address = start("neuron-explorer view --data-path data --port 0").stdout.readline().split()[-1]
    with urllib.request.urlopen(address) as page:
        assert b"a&lt;b" in page.read()


def test_all_gatherv_runs_on_one_later_device(run):
    entries = [{"send_counts": [count], "send_displs": [1]} for count in (5, 0, 7, 2)]
    Path("m.json").write_text(json.dumps({"metadata": entries}))
    line = "nccom-test -r 4 -b 1kb -e 1kb -n 1 --check --variable-size-op-metadata m.json allgv"
    assert "invalid choice" in run(line, "2.31", "trn3.3xlarge", status=1)
    assert "Avg bus bandwidth" in run(line, "2.32", "trn3.3xlarge")
    assert "only on Trn2 and Trn3" in run(line, "2.32", "inf2.24xlarge", status=1)
