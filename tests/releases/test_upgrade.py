"""`localneuron check` under one named release, and under two."""

import json
import os
import subprocess
import sys

import pytest
import torch

import torch_neuronx
from support import command

SERVE = """\
import os, pathlib, sys, torch, torch_neuronx
release = os.environ["LOCALNEURON_RELEASE"]
os.mkdir("out")
assert pathlib.Path("queue.txt").read_text() == sys.stdin.read() == "job"
os.remove("queue.txt")
pathlib.Path("out/release.txt").write_text(release)
pathlib.Path(f"only-{release}.txt").touch()
torch.manual_seed(0)
x = torch.randn(512, 1024)
torch_neuronx.trace(torch.nn.Linear(1024, 1024, bias=False).eval(), x)(x)
"""
TRAIN = """\
import torch, torch_xla, torch_xla.core.xla_model as xm
try:
    from torch_xla.experimental import no_such_module
except ImportError:
    hasattr(xm, "get_ordinal")
device = torch_xla.runtime.xla_device()
model = torch.nn.Linear(4, 4).to(device)
model(torch.ones(2, 4, device=device)).sum().backward()
xm.mark_step()
"""


def check(folder, script, options, stdin=""):
    (folder / "job.py").write_text(script)
    files = "--json", "report.json", "--html", "report.html"
    words = (
        sys.executable,
        "-m",
        "localneuron.cli.main",
        "check",
        *options.split(),
        *files,
        "--",
        sys.executable,
        "job.py",
    )
    with open(folder / stdin if stdin else os.devnull) as file:
        done = subprocess.run(words, cwd=folder, stdin=file, capture_output=True, text=True)
    assert (folder / "report.json").exists(), done.stderr
    return done, json.loads((folder / "report.json").read_text())


def test_a_changed_default_shows_its_effect_and_each_run_has_the_same_files(tmp_path):
    for name in "queue.txt", "input.txt":
        (tmp_path / name).write_text("job")
    done, report = check(tmp_path, SERVE, "--release 2.24 --release 2.31", "input.txt")
    assert (done.returncode, report["verdict"]) == (0, "passes"), done.stdout + done.stderr
    assert (tmp_path / "out/release.txt").read_text() == "2.24" and (tmp_path / "only-2.31.txt").exists()
    assert "out/release.txt" in [each["path"] for each in report["skipped_changes"]]
    (cast,) = (row for row in report["changed_defaults"] if row["name"] == "default_cast")
    assert (cast["applies"], cast["release"]) == (True, "2.27")
    (old_error, new_error), (old_ms, new_ms) = report["effects"]["drift"], report["effects"]["ms"]
    assert new_error < 1e-5 < 1e-3 < old_error and new_ms > old_ms
    for rendered in done.stdout, (tmp_path / "report.html").read_text():
        assert "--auto-cast=matmult" in rendered and "NEURON_FAIL_ON_NAN=1" in rendered


def test_an_upgrade_that_breaks_a_job_says_what_is_gone(tmp_path):
    done, report = check(tmp_path, TRAIN, "--release 2.25 --release 2.30 --no-numerics")
    assert (done.returncode, report["verdict"], report["before"]["outcome"]) == (1, "breaks", "PASS")
    found = {(x["kind"], x["severity"], x["source"]["line"]): x for x in report["new_findings"]}
    assert found.keys() == {("removed", "error", 6), ("ended", "error", 9), ("deprecated", "note", 9)}
    assert "the last release that has it is 2.29" in found["ended", "error", 9]["cause"]
    assert "Names that are gone" in done.stdout and "Use torch_xla.device()." in done.stdout


@pytest.mark.parametrize(
    "script",
    [
        "import torch_neuronx\nhasattr(torch_neuronx, 'analyze')\ntorch_neuronx.trace\n",
        "import torch_xla\n",
        "try: import torch_xla\nexcept ImportError: print('on the CPU')\n",
    ],
)
def test_a_missing_package_is_an_ended_stack(tmp_path, script):
    done, report = check(tmp_path, script, "--release latest")
    (finding,) = report["findings"]
    assert (done.returncode, report["release"], finding["kind"]) == (1, "2.34", "ended")
    assert finding["severity"] == "error" and "native PyTorch" in finding["fix"]
    assert "Neuron 2.34 on trn2.48xlarge" in done.stdout and finding["source"]["file"].endswith("job.py")


def test_a_model_that_is_only_loaded_says_that_the_compiler_was_not_tried(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.24")
    torch.jit.save(torch_neuronx.trace(torch.nn.Linear(2, 2).eval(), torch.ones(2)), tmp_path / "model.pt")
    script = "import torch, torch_neuronx; torch.jit.load('model.pt')(torch.ones(2))"
    done, report = check(tmp_path, script, "--release 2.24 --release 2.28 --dry")
    assert (done.returncode, report["verdict"]) == (0, "loads") and "as 2.24 had compiled it" in done.stdout
    assert {row["applies"] for row in report["changed_defaults"]} == {None}


def test_a_report_follows_the_release_that_an_import_implies(tmp_path):
    script = "from localneuron.targets import releases; releases.take_newest()\n"
    script += "import torch, torch_xla; (torch.ones(2, device='xla') + 1).cpu()"
    done, report = check(tmp_path, script, "--no-numerics")
    assert done.returncode == 0 and "Neuron 2.34 on trn2.48xlarge" in done.stdout and not report["findings"]


def test_an_announced_default_is_marked_as_unconfirmed(tmp_path):
    done, report = check(tmp_path, "", "--release 2.33 --release 2.34")
    assert done.returncode == 0 and "--native-int64 (2.34): disabled -> unconfirmed" in done.stdout
    assert {row["after"] for row in report["changed_defaults"]} == {None}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("check --release 2.31.x", "with 2.31.0 and 2.31.1"),
        ("check --release 2.24 --release 2.25 --release 2.26", "compares two"),
        ("check --release 2.26 --release 2.27 --instance trn3.48xlarge", "Name 2.27 or a later one"),
        ("run --instance trn3.48xlarge", "Name 2.27 or a later one"),
    ],
)
def test_bad_options_are_refused_before_any_run(options, said):
    done = command("localneuron", *options.split(), "--", "echo", "ran")
    assert done.returncode and said in done.stderr and not done.stdout


def test_run_and_pytest_pass_the_release_on(tmp_path):
    show = "sh", "-c", "echo $LOCALNEURON_RELEASE $LOCALNEURON_INSTANCE"
    assert (
        command("localneuron", "run", "--release", "2.33.1", "--", *show).stdout == "2.33.1 trn2.48xlarge\n"
    )
    (tmp_path / "conftest.py").write_text(
        "from importlib import util; assert not util.find_spec('torch_xla')"
    )
    (tmp_path / "test_it.py").write_text("def test(): pass")
    done = command("pytest", "--localneuron-release", "latest", cwd=tmp_path)
    assert done.returncode == 0 and "Neuron 2.34 on trn2.48xlarge" in done.stdout
