"""C, C++ and LibTorch programs, built with the commands that `localneuron libnrt` prints."""

import os
import shlex
import shutil
import socket
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_neuronx
import torch_xla.core.xla_model as xm
from localneuron import nrt
from localneuron.cli.main import main
from localneuron.errors import DeviceError
from support import EXACT, command, execute

pytestmark = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("c++")), reason="no compiler")

PROGRAMS = Path(__file__).with_name("programs")
STRICT = "-Wall", "-Wextra", "-Werror"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    root = tmp_path_factory.mktemp("libnrt") / "the sdk"
    result = command("localneuron", "libnrt", root)
    assert result.returncode == 0, result.stderr
    plain, libtorch = (shlex.split(line) for line in result.stdout.splitlines() if line.startswith("  "))

    def compiled(name, *flags):
        source, program = PROGRAMS / name, root.with_name(Path(name).stem)
        words = libtorch if source.suffix == ".cpp" else [plain[0], *STRICT, *flags, *plain[1:]]
        words = [source if word in ("app.c", "app.cpp") else word for word in words]
        subprocess.run([words[0], "-Wl,--as-needed", *words[1:], "-o", program], check=True)
        return program

    return compiled


def run(program, *arguments, cwd, **variables):
    """Run with no PATH, and with the variables of some other Python."""
    environment = {name: value for name, value in os.environ.items() if name.startswith("LOCALNEURON_")}
    environment |= {"LOCALNEURON_HOME": str(cwd / "home"), "PYTHONHOME": str(cwd), **variables}
    words = [program, *map(str, arguments)]
    return subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=200)


def traced(function, example, folder):
    flags = f"--target trn1 {EXACT}"
    return torch_neuronx.trace(
        function, example, compiler_args=flags, compiler_workdir=folder, cpu_backend=True
    )


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4)).eval()


def test_threads_of_a_cpp_program_give_eager_results_and_check_judges_it(build, model, tmp_path):
    program, inputs = build("threads.c", "-x", "c++"), torch.randn(4, 2, 8)
    traced(model, inputs[0], tmp_path)
    for number, x in enumerate(inputs):
        x.numpy().tofile(tmp_path / f"in{number}.bin")
    result = run(program, "graph.neff", cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "32 cores, 2 visible, 2 replicas\n", "")
    for number, x in enumerate(inputs):
        outputs = torch.from_numpy(np.fromfile(tmp_path / f"out{number}.bin", np.float32))
        torch.testing.assert_close(outputs.view(25, 2, 4), model(x).expand(25, 2, 4))

    passed = command("localneuron", "check", "--", program, "graph.neff", cwd=tmp_path)
    assert passed.returncode == 0 and "PASS" in passed.stdout and "100 executions" in passed.stdout
    failed = command(
        "localneuron", "check", "--instance", "trn2.48xlarge", "--", program, "graph.neff", cwd=tmp_path
    )
    assert failed.returncode == 255 and "FAIL" in failed.stdout and "compiled for trn1" in failed.stdout


def test_a_c_program_gets_the_documented_statuses(build, tmp_path):
    table = torch.nn.Embedding.from_pretrained(torch.arange(15.0).view(5, 3))
    traced(table, torch.zeros(2, dtype=torch.int32), tmp_path)
    result = run(build("statuses.c"), "graph.neff", cwd=tmp_path)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert {k: int(v) for k, v in (line.split("=") for line in result.stdout.splitlines())} == {
        "minor": 26,
        "patch, which had no room": 0,
        "before init": 13,
        "forked before init": 0,
        "forked after init": 1,
        "cut NEFF": 2,
        "NULL result": 2,
        "too many cores": 9,
        "output": 1,
        "columns": 3,
        "address": 1,
        "missing input": 2,
        "no such name": 1,
        "same tensor": 1,
        "row": 3_12_00,
        "read past the end": 2,
        "write of size -1": 2,
        "index out of range": 1006,
        "out of memory": 4,
        "room again": 0,
        "freed": 1,
        "stale tensor": 2,
        "size of a stale tensor": 0,
        "NULL model": 3,
        "stale model": 3,
        "Ctrl-C still ends it": 1,
        "after close": 14,
    }
    assert "model is NULL" in result.stderr and (tmp_path / "profile.ntff").stat().st_size


@pytest.fixture
def joint(tmp_path, monkeypatch):
    """A module with collectives among two ranks, whose NEFF is in `tmp_path`."""
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        return traced(lambda x: xm.all_gather(xm.all_reduce("sum", x) * x), torch.ones(4), tmp_path)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("processes", [{"0-1": (0, 1)}, {"0": (0,), "1": (1,)}], ids=["threads", "processes"])
def test_ranks_exchange_data(build, joint, tmp_path, processes):
    program, root = build("ranks.c"), free_address()

    def start(cores):
        variables = {"NEURON_RT_ROOT_COMM_ID": root, "NEURON_RT_VISIBLE_CORES": cores}
        return run(program, "graph.neff", 2, *processes[cores], cwd=tmp_path, **variables)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(start, processes))
    assert [(each.returncode, each.stderr) for each in results] == [(0, "")] * len(processes)
    rows = np.loadtxt(sorted(line for each in results for line in each.stdout.splitlines()))
    inputs = np.array([[[rank + 1, 10 * rank, step, -2] for rank in (0, 1)] for step in (0, 1)])
    expected = (inputs.sum(1, keepdims=True) * inputs).reshape(2, 8)
    np.testing.assert_array_equal(rows[:, 2:], np.tile(expected, (2, 1)))


def test_a_neff_with_collectives_runs_only_as_a_rank(joint, tmp_path, monkeypatch):
    neff = (tmp_path / "graph.neff").read_bytes()
    with pytest.raises(DeviceError, match="collectives among 2 ranks"):
        joint(torch.ones(4))

    def refusal(load, *arguments):
        with pytest.raises(nrt.NrtError) as caught:
            load(neff, *arguments)
        assert caught.value.status == 2
        return str(caught.value)

    nrt.nrt_init()
    assert "nrt_load_collectives" in refusal(execute, np.ones(4, np.float32))
    assert "NEURON_RT_ROOT_COMM_ID" in refusal(nrt.nrt_load_collectives, 0, 1, 0, 2)
    monkeypatch.setenv("NEURON_RT_ROOT_COMM_ID", free_address())
    assert "rank 0 of 1" in refusal(nrt.nrt_load_collectives, 0, 1, 0, 1)
    assert "rank 2 of 2" in refusal(nrt.nrt_load_collectives, 0, 1, 2, 2)
    nrt.nrt_load_collectives(neff, 0, 1, 0, 2)
    assert "already rank 0" in refusal(nrt.nrt_load_collectives, 0, 1, 1, 2)
    nrt.nrt_close()


def test_a_libtorch_program_gives_eager_results_from_several_threads(build, model, tmp_path):
    program, x = build("libtorch.cpp"), torch.arange(16.0).view(2, 8)
    traced(model, x, tmp_path).save(tmp_path / "model.pt")
    result = run(program, "model.pt", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    outputs = torch.tensor([float(word) for word in result.stdout.split()])
    torch.testing.assert_close(outputs.view(4, 2, 4), torch.stack([model(x * n) for n in range(1, 5)]))
    assert "caught:" in result.stderr and "Incorrect tensor shape at input #0" in result.stderr
    # The program's own `setenv` counts, although Python started before `main`.
    assert "NEURON_RT_VISIBLE_CORES=99" in run(program, "model.pt", 99, cwd=tmp_path).stderr


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["include/nrt/nrt.h", "lib/libnrt.so.1", "lib/libnrt.so"])
def test_a_file_that_we_did_not_write_is_never_replaced(tmp_path, capsys, name):
    (path := tmp_path / name).parent.mkdir(parents=True)
    path.write_text("the real SDK's")
    assert main(["libnrt", str(tmp_path)]) == 2
    assert name in capsys.readouterr().err and contents(tmp_path) == {path: b"the real SDK's"}


def test_our_own_files_are_replaced_unless_they_were_edited(tmp_path):
    (other := tmp_path / "notes.txt").write_text("mine")
    assert main(["libnrt", str(tmp_path)]) == main(["libnrt", str(tmp_path)]) == 0
    assert other.read_text() == "mine" and os.readlink(tmp_path / "lib/libnrt.so") == "libnrt.so.1"
    header = tmp_path / "include/nrt/nrt.h"
    header.write_text(f"// An edit.\n{header.read_text()}")
    before = contents(tmp_path)
    assert main(["libnrt", str(tmp_path)]) == 2 and contents(tmp_path) == before


@pytest.mark.parametrize("missing", ["C compiler", "headers", "shared library"])
def test_a_missing_tool_is_named(tmp_path, monkeypatch, capsys, missing):
    if missing == "C compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif missing == "headers":
        paths = sysconfig.get_paths() | {"include": str(tmp_path)}
        monkeypatch.setattr(sysconfig, "get_path", paths.get)
    else:
        monkeypatch.setitem(sysconfig.get_config_vars(), "INSTSONAME", "libpython3.a")
    assert main(["libnrt", str(tmp_path)]) == 1
    assert missing in capsys.readouterr().err and not list(tmp_path.iterdir())
