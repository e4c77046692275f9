"""The main jobs run where Linux's own calls and files are missing, as they are on macOS."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from distributed.launch import free_port
from support import EXACT, command, python

LAPTOP = {"PYTHONPATH": str(Path(__file__).with_name("laptop"))}
LOCALNEURON = Path(sys.executable).with_name("localneuron")

TRAIN = """
import copy, os, shutil, numpy, torch, torch_neuronx, torch_xla.core.xla_model as xm

assert not hasattr(os, "sched_getaffinity")
early = numpy.lib.format.open_memmap("mapped.npy", "w+", "f4", (1,))
torch.manual_seed(0)
model, x = torch.nn.Linear(512, 512), torch.rand(256, 512)
traced = torch_neuronx.trace(model, x)
traced.save("model.pt")
print("traced:", torch.allclose(torch.jit.load("model.pt")(x), model(x), atol=0.05))

def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        xm.mark_step()
    return loss.item()

early[0] = loss = train(copy.deepcopy(model).to("xla"), x.to("xla"))
print("trained:", abs(loss / train(model, x) - 1) < 0.02)
shutil.rmtree("old")
xm.save(model.state_dict(), "new.pt")
"""


def project(folder):
    (folder / "old").mkdir()
    files = {"train.py": TRAIN, "model.pt": "real", "old/step.pt": "real"}
    for name, text in files.items():
        (folder / name).write_text(text)
    return files


def files_in(folder):
    return {str(x.relative_to(folder)): x.read_text("latin-1") for x in folder.rglob("*") if x.is_file()}


def test_a_checked_script_traces_and_trains(tmp_path):
    project(tmp_path)
    done = command("localneuron", "check", "--", sys.executable, "train.py", cwd=tmp_path, **LAPTOP)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "traced: True" in done.stdout and "trained: True" in done.stdout and "PASS" in done.stdout
    assert files_in(tmp_path).keys() == {"train.py", "model.pt", "new.pt", "mapped.npy"}


def test_a_dry_run_leaves_the_files_alone(tmp_path):
    before = project(tmp_path)
    done = command("localneuron", "check", "--dry", "--", sys.executable, "train.py", cwd=tmp_path, **LAPTOP)
    assert done.returncode == 0 and "trained: False" in done.stdout, done.stdout + done.stderr
    assert "not replaced: model.pt" in done.stdout and "not deleted: old" in done.stdout
    assert files_in(tmp_path) == before


def test_a_dry_run_refuses_a_program_that_it_cannot_hold_back(tmp_path):
    before = project(tmp_path)
    done = command("localneuron", "check", "--dry", "--", "sh", "-c", ": >model.pt", cwd=tmp_path, **LAPTOP)
    assert done.returncode and "could destroy your files" in done.stderr
    assert files_in(tmp_path) == before


def test_a_trial_run_of_its_own_leaves_the_files_alone(tmp_path):
    before = project(tmp_path)
    code = """
        import os, shutil
        from localneuron import overlay
        overlay.start()
        for command in ("/bin/rm train.py", "echo > train.py", "find . -delete", "true; /bin/rm train.py"):
            assert os.system(command)
        assert os.system("uname -m") == os.system("rm -r old") == 0
        shutil.copy2("train.py", "model.pt")
        assert sorted(os.listdir()) == ["model.pt", "train.py"]
    """
    python(code, cwd=tmp_path, NEURON_EXTRACT_GRAPHS_ONLY="1", **LAPTOP)
    assert files_in(tmp_path) == before


RANKS = """
import torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.runtime as xr

def work(_):
    total = xm.all_reduce("sum", torch.full((2,), xr.global_ordinal() + 1.0).to("xla"))
    print(f"sum: {total.tolist()}\\n", end="", flush=True)

torch_xla.launch(work, start_method="fork")
"""


@pytest.mark.parametrize("launcher", ["launch", pytest.param("torchrun", marks=pytest.mark.exhaustive)])
def test_two_ranks_add_up(tmp_path, launcher):
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun = f"-m torch.distributed.run --nproc_per_node=2 --master_port={free_port()}".split()
    words = torchrun if launcher == "torchrun" else []
    variables = {"NEURONCORE_NUM_DEVICES": "2", "NEURON_CC_FLAGS": EXACT, **LAPTOP}
    done = command("python", *words, "ranks.py", cwd=tmp_path, **variables)
    assert done.returncode == 0 and done.stdout.count("sum: [3.0, 3.0]") == 2, done.stdout + done.stderr


def test_a_holder_of_cores_is_named_and_gets_the_launchers_signal():
    code = """
import subprocess, sys, time
from localneuron import nrt
nrt.nrt_init()
subprocess.run([sys.argv[1], "doctor"])
print("ready", flush=True)
time.sleep(100)
"""
    words = [LOCALNEURON, "run", "--", sys.executable, "-c", code, LOCALNEURON]
    with subprocess.Popen(words, env=os.environ | LAPTOP, stdout=subprocess.PIPE, text=True) as launcher:
        output = ""
        while (line := launcher.stdout.readline()) not in ("", "ready\n"):
            output += line
        launcher.terminate()
    assert "cores 0-31 are held by process" in output and "nrt_init" in output
    assert launcher.returncode == 128 + signal.SIGTERM
