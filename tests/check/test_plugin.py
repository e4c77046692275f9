"""The pytest plugin."""

import json
import re

from support import command

SUITE = """
import os, pathlib, time
import pytest, torch, torch_xla.core.xla_model as xm

def steps(*lengths):
    for length in lengths:
        y = torch.ones(2, length).to("xla") @ torch.full((length, 3), 1.003).to("xla")
        xm.mark_step()

@pytest.fixture(scope="session", autouse=True)
def both_workers_hold_core_0_at_once(worker_id):
    steps(2)
    pathlib.Path(worker_id).write_text(os.environ["LOCALNEURON_INSTANCE"])
    deadline = time.monotonic() + 200
    while not (os.path.exists("gw0") and os.path.exists("gw1")):
        assert time.monotonic() < deadline
        time.sleep(0.05)

def test_within_the_default():
    steps(4, 4, 5)

def test_over_the_default():
    steps(6, 7, 8)

@pytest.mark.localneuron(max_graphs=3, max_hbm="1GiB", max_fallbacks=0, max_drift=0.01)
def test_within_its_own():
    steps(9, 10, 11)

@pytest.mark.localneuron(max_drift=1e-3)
def test_over_in_drift():
    steps(12)

@pytest.mark.localneuron(max_graph=1)
def test_misspelt():
    pass
"""


def test_each_worker_has_an_instance_and_each_test_its_budgets(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    options = "-n 2 -rf --localneuron-instance trn1.2xlarge --localneuron-max-graphs 2"
    result = command("pytest", *options.split(), cwd=tmp_path, NEURON_RT_VISIBLE_CORES="0")
    failed = set(re.findall(r"FAILED test_suite.py::(\w+)", result.stdout))
    assert failed == {"test_over_the_default", "test_over_in_drift", "test_misspelt"}, result.stdout
    assert "2 passed" in result.stdout and (tmp_path / "gw1").read_text() == "trn1.2xlarge"
    assert "max-graphs: 3 is over the budget of 2" in result.stdout and "dimension 1" in result.stdout


SHARED = """
import pytest, torch, torch_neuronx

@pytest.fixture(scope="module")
def model():
    return torch_neuronx.trace(torch.nn.Linear(64, 64).eval(), torch.randn(4, 64))

@pytest.fixture(scope="module")
def others():
    return [torch_neuronx.trace(torch.nn.Linear(1024, 1024).eval(), torch.randn(1, 1024))]

@pytest.mark.parametrize("n", range(3))
@pytest.mark.localneuron(max_drift=1e-6)
def test_drift(model, n):
    model(torch.randn(4, 64))

@pytest.mark.localneuron(max_hbm="97MiB")  # The runtime takes 96, and the other model 2.
def test_memory(others):
    torch_neuronx.trace(torch.nn.Linear(4, 4).eval(), torch.randn(1, 4))

@pytest.mark.localneuron(max_drift=0.01)
def test_nothing_to_measure():
    pass

def test_without_the_device():
    pass

def test_old_finding():
    torch_neuronx.trace(lambda x: x + x.sum().item(), torch.ones(3))

def test_new_finding():
    torch_neuronx.trace(lambda x: x * x.sum().item(), torch.ones(3))
"""


def test_a_test_is_measured_whatever_ran_before_it(tmp_path):
    (tmp_path / "test_suite.py").write_text(SHARED)
    known = {"kind": "warning", "code": "torch_neuronx.trace(lambda x: x + x.sum().item(), torch.ones(3))"}
    (tmp_path / "old.json").write_text(json.dumps({"format": 1, "accepted": [known]}))
    options = "max-latency=1s fail-on=warning baseline=old.json sarif=found.sarif github".split()
    result = command("pytest", "-rf", *(f"--localneuron-{option}" for option in options), cwd=tmp_path)
    failed = re.findall(r"FAILED test_suite.py::test_(\w+)", result.stdout)
    assert failed == [*["drift"] * 3, "nothing_to_measure", "new_finding"], result.stdout
    assert "max-drift: the budget of 1.00% had nothing to measure" in result.stdout
    assert "::error file=test_suite.py,line=32," in result.stdout and "line=29," not in result.stdout
    assert '"startLine": 32' in (tmp_path / "found.sarif").read_text()
