"""`neuron-profile` and the profiler's calls. Perfetto's schema and jaxlib read what they write."""

import json
import re
import shutil
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from jax.profiler import ProfileData
from perfetto.protos.perfetto.trace import perfetto_trace_pb2

import localneuron
import torch_neuronx
import torch_xla.debug.profiler as xp
from localneuron import nrt
from localneuron.errors import DeviceWarning, InputError, SettingError, Source
from localneuron.observe.profiles import ntff, trace
from localneuron.observe.profiles.profiler import Profiler
from localneuron.simulations import current_events, current_simulation
from support import ROOT, execute

X = torch.ones(8, 256)
HOUR = 3_600_000  # In milliseconds: a limit that no test meets, however slow the machine.
MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def no_session_left():
    yield
    if current_events().observer(Profiler).session:
        current_events().observer(Profiler).stop(current_events().observer(Profiler).session)


@pytest.fixture
def neff(ranker):
    return Path(shutil.copy(ranker / "graph.neff", "file.neff"))


def slices(path):
    """Each slice's process, track, name, start, end and annotations, by Perfetto's own schema."""
    parsed = perfetto_trace_pb2.Trace.FromString(Path(path).read_bytes())
    size = parsed.ByteSize()
    parsed.DiscardUnknownFields()
    assert parsed.ByteSize() == size
    tracks, begun, found = {}, {}, []
    for packet in parsed.packet:
        event = packet.track_event
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        elif event.type == event.TYPE_SLICE_BEGIN:
            assert begun.setdefault(event.track_uuid, packet) is packet
        elif event.type == event.TYPE_SLICE_END:
            first, track = begun.pop(event.track_uuid), tracks[event.track_uuid]
            notes = {n.name: n.string_value or n.int_value for n in first.track_event.debug_annotations}
            process = tracks[track.parent_uuid].process.process_name
            found.append(
                (process, track.name, first.track_event.name, first.timestamp, packet.timestamp, notes)
            )
    assert not begun
    return found


def test_a_captured_profile_in_every_format(tool, neff):
    np.save("x.npy", X.numpy())
    tool("neuron-profile capture -n file.neff -s profile.ntff --profile-nth-exec=2 input0 x.npy")
    view = "neuron-profile view -n file.neff -s profile_exec_2.ntff --output-format"
    text = dict(line.split() for line in tool(f"{view} summary-text").splitlines())
    (summary,) = json.loads(tool(f"{view} summary-json")).values()
    eager = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Tanh(), torch.nn.Linear(512, 4))
    predicted = localneuron.predict(eager, X)
    assert summary["total_time"] == pytest.approx(predicted.device_ms / 1e3)
    assert float(text["total_time"]) == pytest.approx(summary["total_time"], rel=1e-5)
    assert (summary["bottleneck"], text["figures"]) == (predicted.layers[0].bound, "predicted")
    assert summary["model_flops"] == 2 * 8 * (256 * 512 + 512 * 4)
    assert summary["hbm_write_bytes"] == 8 * 4 * 4 and summary["hbm_read_bytes"] > 2 * 256 * 512

    tool(f"{view} json --output-file profile.json")
    table = json.loads(Path("profile.json").read_text())
    assert table["summary"] == [summary] and len(table["instruction"]) == summary["event_count"]
    matmuls = [
        row for row in table["instruction"] if (row["label"], row["opcode"]) == ("TensorMatrix", "MATMUL")
    ]
    places = (row["source_location"].rsplit(":") for row in matmuls)
    lines = [Path(file).read_text().splitlines()[int(line) - 1].strip() for file, line in places]
    assert lines == ["hidden = self.wide(x).tanh()", "return self.narrow(hidden)"]

    tool(f"{view} perfetto --show-perfetto-flows")
    drawn = slices("ntff.pftrace")
    assert Counter(row[1:4] for row in drawn) == Counter(
        (row["label"], row["opcode"], row["timestamp"]) for row in table["instruction"]
    )
    assert max(row[4] for row in drawn) <= summary["total_time"] * 1e9 + 1


def test_workers_share_a_timeline(tool, neff):
    tool(
        "neuron-profile capture -n file.neff --collectives-workers-per-node 12 -s output/profile.ntff",
        LOCALNEURON_INSTANCE="inf2.24xlarge",
    )
    text = tool("neuron-profile view --output-format summary-text -n file.neff -s output/profile_rank_5.ntff")
    assert re.findall(r"n[dc]_idx +(\d+)", text) == ["2", "1"]
    tool("neuron-profile view -n file.neff -d output --output-format perfetto")
    ranks = dict.fromkeys(process.split(",")[0] for process, *_ in slices("ntff.pftrace"))
    assert list(ranks) == [f"Rank {rank}" for rank in range(12)]


def test_inspecting_nccom_test_and_capturing_its_neff_on_a_second_node(tool, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn1.32xlarge")
    tool("neuron-profile inspect -o out nccom-test allg -b 512kb -e 512kb -r 32 -n 10 -d fp32 -w 1 -f 512")
    (folder,) = Path("out").glob("i-*_pid_*")
    assert len(list(folder.glob("*_instid_0_vnc_*.ntff"))) == 32
    assert re.search(
        r"nrt_execute_count +352\n", tool("neuron-profile view -d out --output-format summary-text")
    )
    tool(
        "neuron-profile view -d out --output-format json --system-trace-filter-neuron-core 0,1"
        " --system-trace-filter-event-type nrt_execute,nrt_load"
    )
    events = json.loads(Path("system_profile.json").read_text())["trace_events"]
    assert Counter((e["name"], e["group"]) for e in events) == {
        (name, f"nrt-nc-00{core}"): count
        for name, count in [("nrt_load", 1), ("nrt_execute", 11)]
        for core in (0, 1)
    }
    tool("neuron-profile view -d out --output-format perfetto --system-trace-primary-group=lnc_idx")
    assert len({process for process, *_ in slices("system_profile.pftrace")}) == 32
    (device,) = Path().glob("device_profile_model_*.pftrace")
    assert "ALL_GATHER" in [row[2] for row in slices(device)]

    (neff,) = folder.glob("neff_*.neff")
    assert "join 32 workers" in tool(
        "neuron-profile capture -r 2 --collectives-worker-count 2 -n", neff, status=2
    )
    tool(
        "neuron-profile capture --collectives-worker-start-id 8 -r 8 --collectives-worker-count 32"
        " --collectives-profile-id 9 -n",
        neff,
    )
    assert [path.name for path in Path().glob("*.ntff")] == ["profile_rank_9.ntff"]
    tool("neuron-profile capture -s all/profile.ntff -n", neff)
    assert {path.name for path in Path("all").iterdir()} == {f"profile_rank_{i}.ntff" for i in range(32)}
    tool("neuron-profile view -s profile_rank_9.ntff --output-format html --display-name <gather>")
    assert "<h1>&lt;gather&gt;</h1>" in Path("ntff.html").read_text()


def test_bad_profiles_and_failed_executions_are_named(tool, neff):
    torch_neuronx.trace(lambda x: x / x, X, compiler_workdir="other")
    current_simulation().cores.release()
    assert "holds a NaN" in tool("neuron-profile capture -n other/graph.neff", status=1)
    tool("neuron-profile capture -n other/graph.neff --ignore-exec-errors")
    view = "neuron-profile view --output-format summary-text -s"
    assert "NRT_EXEC_COMPLETED_WITH_NUM_ERR" in tool(f"{view} profile.ntff")
    assert "belongs to another NEFF" in tool(f"{view} profile.ntff -n file.neff", status=2)
    assert "no NTFF of localneuron's" in tool(f"{view} file.neff", status=2)
    assert "must be from 1" in tool("neuron-profile capture -n file.neff -r 0", status=2)
    whole = Path("profile.ntff").read_bytes()
    for at in range(0, len(whole), 7):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]:
            Path("damaged.ntff").write_bytes(damaged)
            with pytest.raises(InputError, match=r"Invalid profile: damaged\.ntff"):
                ntff.read("damaged.ntff")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"nrt_load": 2, "nrt_execute": 6, "nc_exec_running": 6}),
        ({"EVENT_FILTER_NC": "1", "EVENT_FILTER_TYPE": "software,^model_load"}, {"nrt_execute": 3}),
        ({"EVENT_FILTER_TYPE": "hardware"}, {"nc_exec_running": 6}),
        ({"START_OFFSET_NSEC": str(10**15)}, {}),
    ],
)
def test_the_variables_choose_the_events(ranker, monkeypatch, variables, expected):
    for name, value in (variables | {"ENABLE": "1"}).items():
        monkeypatch.setenv(f"NEURON_RT_INSPECT_{name}", value)
    models = [torch.jit.load(ranker / "model.pt") for _ in range(2)]
    for model in models * 3:
        model(X)
    (folder,) = Path("output").iterdir()
    assert Counter(e.type for e in trace.read(folder).events if e.type != "nrt_unload") == expected
    assert not list(folder.glob("*.ntff"))


def test_a_trace_is_bounded_and_a_bad_filter_is_named(traced, monkeypatch, tool):
    monkeypatch.setenv("NEURON_RT_INSPECT_ENABLE", "1")
    monkeypatch.setenv("NEURON_RT_INSPECT_EVENT_FILTER_TYPE", "nrt_exec")
    current_simulation().cores.release()
    with pytest.raises(SettingError, match="'nrt_exec' is none of"):
        current_simulation().acquire_cores()
    monkeypatch.setenv("NEURON_RT_INSPECT_EVENT_FILTER_TYPE", "nrt_execute")
    monkeypatch.setenv("LOCALNEURON_TRACE_EVENTS", "5")
    for _ in range(9):
        traced(X)
    captured = trace.read(current_events().observer(Profiler).session.folder)
    assert captured.is_full and len(captured.events) == 5
    with (
        pytest.warns(DeviceWarning, match="already being written"),
        torch_neuronx.experimental.profiler.profile(),
    ):
        pass


def train(steps):
    # No other test has this shape, so the compile cache cannot answer with another file's source lines.
    layer = torch.nn.Linear(23, 19).to("xla")
    for step in range(steps):
        with xp.StepTrace("step", step_num=step), xp.Trace("forward"):
            layer(torch.ones(2, 23).to("xla")).sum().backward()


def tensorboard_events(logs):
    (path,) = Path(logs).glob("plugins/profile/*/*.xplane.pb")
    (plane,) = ProfileData.from_file(str(path)).planes
    return [event for line in plane.lines for event in line.events]


def test_the_profiler_writes_for_tensorboard():
    with torch_neuronx.experimental.profiler.profile(
        port=9012, ms_duration=HOUR, profile_type="operator", auto_start=False
    ) as p:
        train(1)
        p.start()
        train(2)
    events = tensorboard_events("logs")
    names = Counter(event.name for event in events)
    assert [names[name] for name in ("forward", "step 1", "nrt_execute", "nc_exec_running")] == [2, 1, 2, 2]
    assert any(__file__ in dict(e.stats).get("source_location", "") for e in events if e.name == "MATMUL")
    (operators,) = Path("logs/plugins/neuron").glob("*/neuron_framework_op.json")
    assert "aten::mm" in operators.read_text()


def test_a_system_profile_of_a_block(tool):
    with torch_neuronx.experimental.profiler.profile(
        profile_type="system", target="neuron_profile_perfetto", output_dir="output", ms_duration=HOUR
    ):
        train(2)
    train(1)
    tool("neuron-profile view -d ./output --ignore-device-profile --output-format perfetto")
    names = Counter(row[2] for row in slices("system_profile.pftrace"))
    assert names["nrt_execute"] == names["forward"] == 2 and names["nrt_tensor_write"] >= 4
    assert not list(Path().glob("device_profile*"))


def test_xp_traces_a_block_or_through_a_server():
    xp.start_trace("block")
    train(1)
    xp.stop_trace()
    assert "forward" in [event.name for event in tensorboard_events("block")]
    xp.trace(f"localhost:{xp.start_server(0).port}", "served", duration_ms=1)
    assert "forward" not in [event.name for event in tensorboard_events("served")]


def test_the_c_apis_profile(neff):
    execute(neff.read_bytes(), X.numpy())
    model = nrt.nrt_load(neff.read_bytes())
    sets = {usage: {} for usage in nrt.TensorUsage}
    for info in nrt.nrt_get_model_tensor_info(model):
        sets[info.usage][info.name] = nrt.nrt_tensor_allocate(
            nrt.TensorPlacement.DEVICE, 0, info.size, info.name
        )
    for executions in (0, 1):
        nrt.nrt_profile_start(model, "run.ntff")
        for _ in range(executions):
            nrt.nrt_execute(model, *sets.values())
        nrt.nrt_profile_stop("run.ntff")
        assert sum(row.opcode == "MATMUL" for row in ntff.read("run.ntff").instructions) == 2 * executions


def kernel_profile(path, count=1000):
    rows = [
        ntff.Instruction(
            "vector" if i % 2 else "tensor",
            100 * i,
            90,
            MARKUP if i % 2 else "MATMUL",
            Source("kernel.py", 1 + i % 2),
        )
        for i in range(count)
    ]
    ntff.write(path, ntff.DeviceProfile(MARKUP, "trn1", rows))


def status_of(url, **headers):
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        response = opener.open(urllib.request.Request(url, headers=headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status


def test_a_server_has_only_its_own_profile_unless_it_was_given_none(start, tool):
    kernel_profile("a.ntff"), kernel_profile("b.ntff", 10)
    assert 'Profile "mine" is ready' in tool("neuron-profile view -s b.ntff --ingest-only --db-bucket=mine")
    assert "--force" in tool("neuron-profile view -s a.ntff --ingest-only --db-bucket=mine", status=2)
    line = start("neuron-profile view -s a.ntff --port 0").stdout.readline()
    url, root, port = re.fullmatch(
        r"View profile at ((http://localhost:(\d+))/profile/n_[0-9a-f]{40})\n", line
    ).groups()
    assert [status_of(each) for each in (url, f"{root}/profile/mine", f"{root}/a.ntff")] == [200, 404, 404]
    assert status_of(url, Host="example.test") == 403
    assert "Cannot listen" in tool(f"neuron-profile view --port {port}", status=1)
    root = start("neuron-profile view --port 0").stdout.readline().split()[-1]
    assert status_of(f"{root}profile/mine") == 200


def test_the_web_view(start):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium on PATH")
    kernel_profile("profile.ntff")
    Path("kernel.py").write_text("product = matmul(a, b)\n")
    url = (
        start("neuron-profile view -s profile.ntff --port 0 --nki-source-root .")
        .stdout.readline()
        .split()[-1]
    )
    with playwright.sync_playwright() as driver:
        page, happenings = driver.chromium.launch(executable_path=chromium, timeout=HOUR).new_page(), []
        page.set_default_timeout(HOUR)
        for name in ("dialog", "pageerror", "console"):
            # The browser asks for an icon in its own time.
            page.on(name, lambda event: "favicon" in repr(event) or happenings.append(event))
        page.goto(url)
        status, canvas = page.get_by_role("status"), page.get_by_role("img", name="Timeline")
        assert "1,000 events in 99.99 µs" in status.inner_text()
        assert page.locator("h1").inner_text() == MARKUP and page.locator("img").count() == 0
        assert "product = matmul(a, b)" in page.locator("table").first.inner_text()
        page.get_by_label("Search").fill("/^mat.ul$/")
        assert "500 matching events" in status.inner_text()
        page.get_by_label("Search").fill("")
        canvas.click(position={"x": 600, "y": 52})
        assert page.locator("#details").inner_text().startswith(f"{MARKUP} on Vector")
        assert "kernel.py:2" in page.locator("#details").inner_text()
        canvas.drag_to(canvas, source_position={"x": 400, "y": 10}, target_position={"x": 500, "y": 10})
        assert 50 < int(status.inner_text().split()[0]) < 200
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375 and not happenings


def test_the_first_formats_still_open(tool):
    text = tool("neuron-profile view --output-format summary-text -d", ROOT / "tests/golden/profiles_1")
    assert re.findall(r"(?:model_flops|nrt_execute_count) +(\d+)", text) == ["288", "3"]


@pytest.mark.exhaustive
def test_the_manuals_other_lines(tool, neff, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "trn1.32xlarge")
    nodes = "--collectives-workers-per-node 2 --collectives-worker-count 4 --collectives-worker-start-id"
    one = "view -n file.neff -s profile.ntff"
    for line in (
        "capture -n file.neff --enable-dge-notifs",
        "capture -n file.neff --collectives-profile-id 5 --collectives-workers-per-node 12 -s o/profile.ntff",
        f"capture -n file.neff {nodes} 0",
        f"capture -n file.neff {nodes} 2",
        f"{one} --enable-memory-tracker --ingest-only",
        f"{one} --framework-source-root . --db-bucket=my_kernel --ingest-only",
        "view -n file.neff -d o --ingest-only",
        "view --terminology",
    ):
        tool(f"neuron-profile {line}")
    assert {str(path) for path in Path().rglob("*_rank_*")} == {
        "o/profile_rank_5.ntff",
        *(f"profile_rank_{rank}.ntff" for rank in range(4)),
    }
    tool(
        "nccom-test allr allg -b 512kb -e 512kb -r 32 -n 10 -d fp32 -w 1 -f 512", NEURON_RT_INSPECT_ENABLE="1"
    )
    assert "is ready to view" in tool("neuron-profile view -d ./output --ingest-only")
    view = "neuron-profile view -d ./output --output-format perfetto --system-trace-filter-instance-id"
    assert "leave out all" in tool(view, "i-abc123", status=2)
    tool(view, next(Path("output").iterdir()).name.partition("_")[0])
    assert Counter(row[2] for row in slices("system_profile.pftrace"))["nrt_execute"] == 2 * 32 * 11
