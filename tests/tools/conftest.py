import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import torch_neuronx
from localneuron.simulations import release_cores


@pytest.fixture(autouse=True)
def instance(tmp_path, monkeypatch):
    """Each test has an instance and a working folder of its own, which its commands share."""
    monkeypatch.setenv("LOCALNEURON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LOCALNEURON_INSTANCE", "inf2.xlarge")
    monkeypatch.chdir(tmp_path)
    release_cores()
    yield
    release_cores()


@pytest.fixture
def start():
    """Start an installed command, or one by its full path. It is ended with the test."""
    started = []

    def launch(line, *arguments, **keywords):
        name, *words = line.split()
        keywords = {"stdout": subprocess.PIPE, "text": True} | keywords
        started.append(subprocess.Popen([Path(sys.executable).parent / name, *words, *arguments], **keywords))
        return started[-1]

    yield launch
    for process in started:
        with suppress(BrokenPipeError), process:  # Which closes its pipes, and waits.
            process.kill()


@pytest.fixture
def tool(start):
    """Run an installed command to its end, which must have this status and no traceback."""

    def run(line, *arguments, status=0, stdin="", **variables):
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = start(line, *map(str, arguments), env=os.environ | variables, **pipes)
        out, err = process.communicate(stdin, timeout=300)
        assert process.returncode == status and "Traceback" not in err, err
        return out if status == 0 else out + err

    return run


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = torch.nn.Linear(256, 512), torch.nn.Linear(512, 4)

    def forward(self, x):
        hidden = self.wide(x).tanh()
        return self.narrow(hidden)


@pytest.fixture(scope="session")
def ranker(tmp_path_factory):
    """A folder with `model.pt` and `graph.neff`, for inputs of 8 by 256."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("ranker"), Ranker()
    torch_neuronx.trace(model, torch.ones(8, 256), compiler_workdir=folder).save(folder / "model.pt")
    return folder


@pytest.fixture
def traced(ranker):
    return torch.jit.load(ranker / "model.pt")
