"""`neuron-monitor`, `neuron-top` and the sysfs tree, watching this process."""

import fcntl
import json
import os
import pty
import select
import struct
import termios
import time
from pathlib import Path

import pyte
import pytest
import torch

import localneuron
import torch_neuronx
from localneuron import nrt
from localneuron.device import counters, ledger
from localneuron.observe.activity import records
from localneuron.runtime import faults
from localneuron.simulations import current_simulation

X = torch.ones(8, 256)
FLOPS = 2 * 8 * (256 * 512 + 512 * 4)
OF_PROCESS = ["neuroncore_counters", "memory_used", "neuron_runtime_vcpu_usage", "execution_stats"]
OF_SYSTEM = ["vcpu_usage", "memory_info", "neuron_hw_counters"]


def config(tags=".*", slow=()):
    def listed(names):
        return [{"type": name} | ({"period": "1h"} if name in slow else {}) for name in names]

    runtimes = [{"tag_filter": tags, "metrics": listed(OF_PROCESS)}]
    table = {"period": "50ms", "neuron_runtimes": runtimes, "system_metrics": listed(OF_SYSTEM)}
    Path("monitor.conf").write_text(json.dumps(table))
    return "monitor.conf"


@pytest.fixture
def monitor(start):
    def watch(**options):
        reports = map(json.loads, start("neuron-monitor -c", config(**options)).stdout)
        next(reports)  # From here on, it counts everything.
        return reports

    return watch


def until_counted(reports, count):
    """The reports that between them have so many executions, of any outcome."""
    seen = []
    for report in reports:
        for runtime in report["neuron_runtime_data"]:
            if done := sum(runtime["report"]["execution_stats"]["execution_summary"].values()):
                seen, count = [*seen, report], count - done
        if count <= 0:
            assert count == 0
            return seen


def own(report):
    return report["neuron_runtime_data"][0]["report"]


def keys_of(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_of, value.values()))
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()


def test_a_report_has_the_manuals_fields(monitor, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn2.48xlarge")
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "5")
    traced = torch_neuronx.trace(lambda x: x @ x.T, X)
    traced(X)
    reports = monitor()
    traced(X)
    (report,) = until_counted(reports, 1)
    expected = {
        "neuroncore_counters": "neuroncores_in_use 5 neuroncore_utilization flops v3d nc_v3.2 nc_v3.3",
        "execution_stats": "error_summary generic numerical transient model runtime hardware"
        " execution_summary completed completed_with_err completed_with_num_err"
        " timed_out incorrect_input failed_to_queue latency_stats total_latency"
        " device_latency p0 p1 p25 p50 p75 p99 p100",
        "memory_used": "neuron_runtime_used_bytes host neuron_device usage_breakdown application_memory 5"
        " constants dma_buffers tensors neuroncore_memory_usage model_code model_shared_scratchpad"
        " runtime_memory loaded_models name uuid model_id is_running subgraphs sg_00 memory_used_bytes"
        " neuroncore_index neuron_device_index",
        "neuron_runtime_vcpu_usage": "vcpu_usage user system",
        "neuron_hw_counters": "neuron_devices neuron_device_index mem_ecc_corrected mem_ecc_uncorrected"
        " sram_ecc_uncorrected sram_ecc_corrected",
        "vcpu_usage": "average_usage usage_data 0 user nice system idle io_wait irq soft_irq"
        " context_switch_count",
        "memory_info": "memory_total_bytes memory_used_bytes swap_total_bytes swap_used_bytes",
    }
    for name, fields in expected.items():
        assert keys_of((own(report) | report["system_data"])[name]) >= {"period", "error", *fields.split()}
    about = {"pid": os.getpid(), "address": "", "neuron_runtime_tag": str(os.getpid()), "error": ""}
    assert report["neuron_runtime_data"] == [about | {"report": own(report)}]
    assert list(report["neuron_hardware_info"].values()) == [
        "trainium2",
        "v4",
        "v3d",
        16,
        96 * 2**30,
        4,
        2,
        "",
    ]
    names = "name id type availability_zone availability_zone_id region".split()
    assert set(report["instance_info"]) == {*(f"instance_{n}" for n in names), "ami_id", "subnet_id", "error"}


def test_counts_times_and_memory_agree_with_the_prediction_the_ledger_and_sysfs(
    monitor, traced, ranker, tool
):
    traced(X)
    reports = monitor()
    for _ in range(2000):
        traced(X)
    with faults.inject("hbm"), pytest.raises(RuntimeError):
        traced(X)
    seen = until_counted(reports, 2001)
    assert sum(own(r)["execution_stats"]["error_summary"]["hardware"] for r in seen) == 1
    ecc = [r["system_data"]["neuron_hw_counters"]["neuron_devices"][0]["mem_ecc_uncorrected"] for r in seen]
    assert sum(ecc) == 1

    eager = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Tanh(), torch.nn.Linear(512, 4))
    predicted, latencies = localneuron.predict(eager, X), own(seen[0])["execution_stats"]["latency_stats"]
    assert latencies["device_latency"]["p50"] == pytest.approx(predicted.device_ms / 1e3)
    assert latencies["total_latency"]["p99"] == pytest.approx(predicted.latency_ms / 1e3)
    for groups in map(own, seen):
        use, each = groups["neuroncore_counters"], predicted.device_ms / 1e3
        busy = use["neuroncores_in_use"]["0"]["neuroncore_utilization"] / 100 * use["period"]
        expected = min(groups["execution_stats"]["execution_summary"]["completed"] * each, use["period"])
        assert busy == pytest.approx(expected, abs=1.5 * each)  # A period can end within an execution.

    used = own(seen[-1])["memory_used"]["neuron_runtime_used_bytes"]
    assert used["neuron_device"] == sum(
        sum(ledger.usage(core).values()) for core in current_simulation().cores.held
    )
    core = Path(tool("localneuron sysfs").strip(), "neuron0/neuron_core0/stats")
    for name, size in used["usage_breakdown"]["neuroncore_memory_usage"]["0"].items():
        assert int((core / "memory_usage/device_mem" / name / "total").read_text()) == size
    assert int((core / "memory_usage/device_mem/total").read_text()) == predicted.hbm_bytes
    assert int((core / "other_info/flop_count").read_text()) == 2001 * FLOPS
    assert (core / "status/hw_error/total").read_text() == "1\n"


def test_processes_that_come_and_go_between_reports_are_counted(monitor, traced, monkeypatch):
    reports = monitor(tags="^web")
    for tag, calls in ("web-a", 3), ("batch", 100), ("web-b", 4):
        monkeypatch.setenv("NEURON_PROCESS_TAG", tag)
        current_simulation().cores.release()
        for _ in range(calls):
            traced(X)
    current_simulation().cores.release()
    counted = {"web-a": 0, "web-b": 0}
    while sum(counted.values()) < 7:
        for runtime in next(reports)["neuron_runtime_data"]:
            summary = runtime["report"]["execution_stats"]["execution_summary"]
            counted[runtime["neuron_runtime_tag"]] += summary["completed"]
    assert counted == {"web-a": 3, "web-b": 4}
    assert any(not report["neuron_runtime_data"] for report in reports)


def test_many_models_are_listed_as_they_come_and_go(ranker, scale):
    nrt.nrt_init()
    neff = (ranker / "graph.neff").read_bytes()
    handles = [nrt.nrt_load(neff, 0, 1) for _ in range(100 * scale)]
    for _ in range(60):
        for _ in range(2):
            nrt.nrt_unload(handles.pop(len(handles) // 2))
        handles.append(nrt.nrt_load(neff, 0, 1))
        (process,) = records.read(current_simulation().core_table, {})
        assert [model.id for model in process.models] == [handle.model.id for handle in handles]


def test_a_killed_process_leaves_the_reports(monitor, start):
    reports = monitor()
    holder = start(
        "python -c",
        "from localneuron.simulations import current_simulation; import time; "
        "current_simulation().acquire_cores(); "
        "time.sleep(600)",
    )
    assert next(r for r in reports if r["neuron_runtime_data"])["neuron_runtime_data"][0]["pid"] == holder.pid
    holder.kill()
    assert any(not report["neuron_runtime_data"] for report in reports)


def test_a_count_never_falls_while_it_is_being_written(start):
    code = """if True:
        from localneuron.simulations import current_simulation
        meter = current_simulation().acquire_cores()[0].meter
        print(flush=True)
        while True:
            meter.executed((1e-5, 2e-5, 100.0))
    """
    start("python -c", code).stdout.readline()
    table = current_simulation().core_table
    counts = [counters.read(table)[0].row[counters.COMPLETED] for _ in range(1000)]
    assert counts == sorted(counts)


def test_a_slower_group_is_repeated_and_says_so(monitor):
    data = next(monitor(slow=["memory_info"]))["system_data"]
    assert data["memory_info"]["repeated"] and "repeated" not in data["vcpu_usage"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"period": "1s",', "not JSON"),
        ('{"period": "fast"}', "period is 'fast'"),
        ('{"period": "0s"}', "must be from 10ms"),
        ('{"system_metric": []}', "'system_metric', which is none of"),
        ('{"system_metrics": [{"type": "memory_used"}]}', "system_metrics[0].type is 'memory_used'"),
        ('{"neuron_runtimes": [{"tag_filter": "("}]}', "neuron_runtimes[0].tag_filter"),
        ("{}", "enables no metric group"),
    ],
)
def test_a_bad_config_is_named(tool, text, cause):
    Path("bad.conf").write_text(text)
    assert cause in tool("neuron-monitor -c bad.conf", status=2)


def test_sysfs_is_live_is_written_to_clear_and_keeps_peaks(tool, traced):
    traced(X)
    device = Path(tool("localneuron sysfs").strip(), "neuron0")
    assert (device / "neuron_core1/info/architecture/arch_type").read_text() == "NCv2\n"
    successes = device / "neuron_core0/stats/status/success/total"
    constants = device / "neuron_core0/stats/memory_usage/device_mem/constants"
    held = (constants / "total").read_text()
    successes.write_text("1\n")
    tool("localneuron sysfs")
    assert successes.read_text() == "0\n"
    traced(X)
    while successes.read_text() != "1\n":  # The suite's timeout bounds the wait.
        time.sleep(0.05)
    traced(X)
    current_simulation().cores.release()
    assert successes.read_text() == "2\n"
    assert (constants / "total").read_text() == "0\n" != held == (constants / "peak").read_text()

    successes.write_text("1\n")
    tool("nccom-test -r 2 -b 8 -e 8 -n 3 -w 1 allr")
    assert (successes.read_text(), (constants.parent / "total").read_text()) == ("4\n", "0\n")


def test_top_in_a_terminal(start, traced, monkeypatch):
    monkeypatch.setenv("NEURON_PROCESS_TAG", "[red]x\x1b[2J")
    monkeypatch.setenv("TERM", "xterm")
    for name in ("COLUMNS", "LINES"):
        monkeypatch.delenv(name, raising=False)
    current_simulation().cores.release()  # The tag is read as the cores are taken.
    traced(X)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 110, 0, 0))
    before, top = termios.tcgetattr(theirs), start("neuron-top", stdin=theirs, stdout=theirs, env=os.environ)
    stream = pyte.ByteStream(screen := pyte.Screen(110, 30))

    def after(keys, *texts, without="\0"):
        os.write(ours, keys.encode())
        while not all(text in (shown := "\n".join(screen.display)) for text in texts) or without in shown:
            stream.feed(os.read(ours, 65536))

    panes = "(inf2.xlarge)", "NeuronCore v2 Utilization", "Runtime vCPU Usage", "Model Scratchpad", "[+] ND 0"
    after("", *panes, ">[1] all<", r"[2] [red]x\x1b[2J")
    after("F", "0.00 TF")
    after("\x1b[C", "[-] ND 0", "[+] NC 1")
    after("\x1b[B\x1b[C", "[+] graph.neff")
    after("x", "[-] graph.neff", "[-] NC 1")
    after("2", ">[2] ")
    after("a", ">[1] all<")
    current_simulation().cores.release()
    after("", "Device Used Memory  Total: 0 B", ">[1] all<", without="[2]")
    os.write(ours, b"q")
    while top.poll() is None:
        if select.select([ours], [], [], 0.1)[0]:
            os.read(ours, 65536)
    assert top.returncode == 0 and termios.tcgetattr(theirs) == before


def test_the_tools_that_only_read_import_no_framework(tool):
    modules = "neuron_monitor.cli neuron_monitor.prometheus neuron_top.cli neuron_profile.cli sysfs".split()
    code = "".join(f"import localneuron.cli.{name}\n" for name in modules)
    assert (
        tool("python -c", f"{code}import sys; print({{'torch', 'jaxlib'}} & set(sys.modules))") == "set()\n"
    )
