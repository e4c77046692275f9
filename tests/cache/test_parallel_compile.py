"""`neuron_parallel_compile`."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import libneuronxla
from cache.jobs import TRAINING, entries, files_in, module, refused, triple
from support import command, python
from torch_neuronx.parallel_compile.neuron_parallel_compile import get_hlos_from_run_log


def tool(*arguments, **variables):
    return command("neuron_parallel_compile", *arguments, **variables)


def summary_in(output):
    return json.loads(re.search(r"(?ms)\|\|NEURON_PARALLEL_COMPILE\|\|: (\{$.*?^\})", output)[1])


def counts():
    found = libneuronxla.create_compile_cache(libneuronxla.CacheUrl.get_cache_url()).get_hlos()
    return dict(zip(["todo", "locked", "done", "failed"], map(len, found), strict=True))


@pytest.fixture
def extract(monkeypatch):
    """Run a job as a trial run does."""

    def run(job, *arguments):
        with monkeypatch.context() as patch:
            patch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
            job(*arguments)

    return run


def square(size):
    return libneuronxla.neuron_xla_compile(module(size), [], "stablehlo")


def test_after_a_precompile_the_real_run_compiles_nothing(cache, tmp_path):
    """The script chooses its own cache, number format, rounding and threads, unseen by the command."""
    own = ["NEURON_CC_FLAGS=--cache_dir=chosen -O1", "XLA_USE_BF16=1", "LOCALNEURON_THREADS=1"]
    Path("train.py").write_text(TRAINING)
    result = tool("--num_parallel", 2, sys.executable, "train.py", *own)
    assert result.returncode == 0, result.stdout
    trial = json.loads(re.search(r'(?m)^\{"losses.*', result.stdout)[0])
    assert trial == {"losses": [0, 0, 0], "hits": 0, "misses": [], "builds": 0, "is_trial": True}
    hlos = [str(entry / "model.hlo_module.pb") for entry in entries(Path("chosen").absolute())]
    Path("trial.log").write_text(result.stdout)
    assert sorted(get_hlos_from_run_log("trial.log")) == sorted(hlos)
    assert summary_in(result.stdout) == {
        "compilation_summary": {"true": 2},
        "compilation_report": {hlo: {"status": True, "retry": 0} for hlo in hlos},
    }
    for line in (
        f"Extracting graphs ({hlos[0]}) for ahead-of-time parallel compilation. No compilation was done.",
        "Current remaining items are 2, locked are 0, failed are 0, done are 0, total is 2",
        "Current remaining items are 0, locked are 0, failed are 0, done are 2, total is 2",
        "Total graphs: 2",
        "Total successful compilations: 2",
        "Total failed compilations: 0",
    ):
        assert line in result.stdout

    real = json.loads(command("python", "train.py", *own).stdout)
    assert (real["hits"], real["misses"], real["builds"]) == (2, [], 0)
    cold = json.loads(command("python", "train.py", *own, "NEURON_CC_FLAGS=--cache_dir=other -O1").stdout)
    assert cold["losses"] == real["losses"] and all("compiled into" in why for why in cold["misses"])
    # XLA numbers each HLO protobuf within its process, so those alone may differ.
    in_process, by_workers = (
        {name: data for name, data in files_in(Path(folder)).items() if not name.endswith(".pb")}
        for folder in ("other", "chosen")
    )
    assert in_process == by_workers and not cache.exists()


@pytest.mark.exhaustive
def test_collect_and_compile_apart_also_prepare_a_new_rounding_mode(cache, rerun):
    script = """if True:
        import logging, os, torch, torch_xla
        os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"] = "1"
        builds = []
        logging.getLogger("localneuron.host").setLevel("DEBUG")
        logging.getLogger("localneuron.host").addFilter(builds.append)
        print((torch.arange(3.0).to("xla") * 3).tolist(), len(builds))"""
    triple()
    before = files_in(cache)
    assert "Total graphs" not in tool("--command", "collect", sys.executable, "-c", script).stdout
    result = tool("--command", "compile", "no-such-program")
    assert result.returncode == 0 and "No todo hlos found in cache" in result.stdout
    assert python(script) == "[0.0, 3.0, 6.0] 0\n"
    assert files_in(cache) == before


def test_failures_are_counted_retried_and_then_skipped(cache, extract):
    extract(refused)
    extract(square, 2)
    assert counts() == {"todo": 2, "locked": 0, "done": 0, "failed": 0}
    variables = {"NEURON_PARALLEL_COMPILE_MAX_RETRIES": "2", "NEURON_PARALLEL_COMPILE_DUMP_RESULTS": "1"}
    result = tool("--command", "compile", **variables)
    summary = summary_in(result.stdout)
    assert result.returncode == 1 and summary["compilation_summary"] == {"true": 1, "false": 1}
    rows = summary["compilation_report"].values()
    assert sorted((row["status"], row["retry"]) for row in rows) == [(False, 2), (True, 0)]
    assert result.stdout.count("Call compiler") == 4 and "aten::sort" in result.stdout
    assert all(0 < row["compile_time"] < summary["compilation_time"] for row in rows)
    assert [json.loads(path.read_text()) for path in Path().glob("*_results_*.json")] == [summary]

    assert tool("--command", "compile").returncode == 0
    assert tool("--command", "compile", NEURON_CC_FLAGS="--retry_failed_compilation").returncode == 1
    scanned = tool("--command", "scan-with-failed").stdout
    assert re.findall(r"(?m)^\w+\[\d+\]", scanned) == ["todo[1]", "locked[0]", "done[1]", "failed[1]"]


def test_a_failing_script_compiles_nothing_unless_told_to(cache):
    code = f"import libneuronxla; libneuronxla.neuron_xla_compile({module(2)!r}, [], 'stablehlo'); 1 / 0"
    result = tool(sys.executable, "-c", code)
    assert result.returncode == 1 and "There was an error in the training script." in result.stdout
    assert "ZeroDivisionError" in result.stdout and counts()["todo"] == 1
    result = tool("NEURON_IGNORE_TRAINING_SCRIPT_ERROR_AND_COMPILE=1", sys.executable, "-c", code)
    assert result.returncode == 0 and counts()["done"] == 1


def test_machines_on_a_static_schedule_split_the_work(extract, scale):
    for size in range(1, 1 + 6 * scale):
        extract(square, size)
    shares = []
    for node in 0, 1:
        result = tool("--command=compile", "--static_schedule", "--world_size=2", f"--node_id={node}")
        shares.append(summary_in(result.stdout)["compilation_summary"]["true"])
    assert sum(shares) == counts()["done"] == 6 * scale


def locked_compile(cache, extract, **variables):
    """A running command whose one worker waits for a lock, that worker's pid, and the lock."""
    extract(square, 2)
    lock = open(entries(cache)[0] / "model.hlo_module.pb.lock", "w")  # noqa: SIM115
    fcntl.flock(lock, fcntl.LOCK_EX)
    code = f"import libneuronxla; libneuronxla.neuron_xla_compile({module(2)!r}, [], 'stablehlo')"
    running = subprocess.Popen(
        [Path(sys.executable).with_name("neuron_parallel_compile"), sys.executable, "-c", code],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    line = next(line for line in running.stdout if "Another process must be compiling" in line)
    return running, int(line.split()[2]), lock


def test_a_killed_worker_is_reported_and_its_graph_tried_again(cache, extract):
    running, worker, lock = locked_compile(cache, extract, NEURON_PARALLEL_COMPILE_MAX_RETRIES="1")
    os.kill(worker, signal.SIGKILL)
    lock.close()
    output = running.stdout.read()
    assert running.wait() == 0 and "Received error code: -9" in output
    assert list(summary_in(output)["compilation_report"].values()) == [{"status": True, "retry": 1}]


def test_ctrl_c_ends_the_workers_and_leaves_the_graph_to_do(cache, extract):
    running, worker, lock = locked_compile(cache, extract)
    with lock:
        running.send_signal(signal.SIGINT)
        assert "Traceback" not in running.stdout.read() and running.wait() == 130
    assert not Path(f"/proc/{worker}").exists() and counts()["todo"] == 1


def test_a_damaged_graph_fails_alone(cache, extract):
    extract(square, 2)
    extract(square, 3)
    (entries(cache)[0] / "model.stablehlo").write_bytes(b"junk")
    result = tool("--command", "compile")
    assert result.returncode == 1 and "Collect the graph" in result.stdout and counts()["done"] == 1
    assert "Traceback" not in result.stdout + result.stderr


def test_maintenance_touches_only_our_own_files(cache, tmp_path):
    triple(7)
    (ours,) = entries(cache)
    real = cache / "neuronxcc-2.19.8089.0+8ab9f450" / ours.name
    shutil.copytree(ours, real)
    (real / "model.hlo_module.pb.lock").touch()
    (cache / "thesis.neff").write_text("mine")
    (ours / "notes.txt").write_text("mine")
    (ours.parent / "MODULE_1+e30acd3a").symlink_to(real)
    others = {name: data for name, data in files_in(cache).items() if "localneuron/" not in name}
    others[str((ours / "notes.txt").relative_to(cache))] = b"mine"
    assert counts()["done"] == 1 and files_in(tmp_path / "host")

    assert tool("--command", "clear-locks").returncode == tool("--command", "clear-neffs").returncode == 0
    assert counts() == {"todo": 1, "locked": 0, "done": 0, "failed": 0}
    assert tool("--command", "compile").returncode == 0 and counts()["done"] == 1
    assert "Cleanup done." in tool("--command", "clean").stdout
    assert files_in(cache) == others and not files_in(tmp_path / "host")


def test_analyze_follows_the_error_codes_of_the_release(cache, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.28")
    Path("train.py").write_text(
        "import torch, torch_xla\ny = torch.arange(4).to('xla').topk(2)\ntorch_xla.sync()\n"
    )
    tool("--command", "analyze", sys.executable, "train.py")
    refused = json.loads(Path("model_analysis_result/result.json").read_text())["unsupported_operators"]
    assert refused["aten"] == [{"kind": "aten::topk", "failureAt": "neuronx-cc", "call": "train.py 2"}]


def test_analyze_lists_what_the_compiler_refuses_with_its_line(cache):
    Path("train.py").write_text(
        "import torch, torch_xla\n"
        "x = torch.rand(4).to('xla').tanh().exp()\n"
        "y = x.sort().values\n"
        "torch_xla.sync()\n"
    )
    result = tool("--command", "analyze", "--analyze-verbosity", 1, sys.executable, "train.py")
    path = Path("model_analysis_result/result.json").absolute()
    assert result.stdout.endswith(f"||ANALYZE||: Model analysis completed. Report - {path}\n")
    report = json.loads(path.read_text())
    good, bad = report["supported_operators"], report["unsupported_operators"]
    assert bad["aten"] == [{"kind": "aten::sort", "failureAt": "neuronx-cc", "call": "train.py 3"}]
    assert [(row["aten_op"], "(f32[4]{0})" in row["hlo_instruction"]) for row in bad["xla"]] == [
        ("aten::sort", True)
    ]
    assert good["aten"]["aten::tanh"] == 1 and "f32[4]{0} tanh(f32[4]{0})" in good["xla"]
    supported = sum(good["aten"].values())
    assert float(report["support_percentage"][:-1]) == pytest.approx(
        100 * supported / (supported + 1), abs=0.01
    )
    assert not cache.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 0, "usage: neuron_parallel_compile"),
        (["--command", "scrape"], 2, "invalid choice"),
        (["--command", "collect"], 2, "needs a script"),
        (["--num_parallel", "0", "true"], 2, "above 0"),
        (["--node_id", "2", "--world_size", "2", "true"], 2, "from 0 to 1"),
        (["python train.py; ls"], 1, "Cannot run 'python train.py; ls'"),
        (["NEURON_PARALLEL_COMPILE_MAX_RETRIES=many", "true"], 1, "Invalid value for NEURON_PARALLEL"),
        (["--parallel_compile_workdir", "/dev/null/work", "true"], 1, "/dev/null/work"),
        (["echo", "--command", "$(its own)"], 0, "\n--command $(its own)\n"),
    ],
)
def test_the_command_line(arguments, status, message):
    result = tool(*arguments)
    assert result.returncode == status and message in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_workers_need_no_pytorch():
    python("import sys, localneuron.cli.neuron_parallel_compile.commands; assert 'torch' not in sys.modules")


def test_a_trial_run_leaves_no_model_of_a_library_in_the_cache(cache):
    """optimum-neuron keeps exported models there, and a later export would be given the zeros."""
    script = f"""
import pathlib, libneuronxla
libneuronxla.neuron_xla_compile({module(2)!r}, [], "stablehlo")
files = libneuronxla.create_compile_cache(libneuronxla.CacheUrl.get_cache_url())
folder = files.get_cache_dir_with_cache_key("MODULE_0123abcd")
files.upload_string_to_file(folder + "/config.json", "zeros")
pathlib.Path(folder, "model.neuron").write_text("zeros")
"""
    result = tool("--command", "collect", sys.executable, "-c", script)
    assert result.returncode == 0, result.stdout
    assert counts()["todo"] == 1 and not list(cache.glob("*/MODULE_0123abcd"))
