"""A steady step goes on while the script records the next, and nothing but the time shows it."""

import threading

import pytest
import torch
import torch.nn.functional as F

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from localneuron.device.model import Weights
from localneuron.errors import HostError
from localneuron.frontends import jit
from localneuron.runtime import faults
from support import EXACT, python


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, an execution in the background cannot end. It lists those that passed."""
    gate, run = threading.Event(), Weights.run
    gate.set()
    gate.passed, gate.error = [], None

    def gated(self, *arguments):
        if threading.current_thread() is not threading.main_thread():
            assert gate.wait(120)
            gate.passed.append(self)
            if gate.error:
                raise gate.error
        return run(self, *arguments)

    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    monkeypatch.setattr(Weights, "run", gated)
    monkeypatch.setattr(jit, "_SHORTEST_OVERLAPPED_SECONDS", 0)
    yield gate
    gate.set()
    xm.wait_device_ops()


class Job:
    def __init__(self, device, warm_steps=4):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Embedding(50, 64), torch.nn.Linear(64, 50)).to(device)
        self.optimizer, self.device = torch.optim.Adam(self.model.parameters(), 0.01), device
        for _ in range(warm_steps):
            self.step()

    def step(self, first_id=0, **options):
        ids = torch.arange(first_id, first_id + 40).to(self.device)
        loss = F.cross_entropy(self.model(ids), ids.flip(0) % 50)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        xm.mark_step(**options)
        return loss


def test_the_script_runs_ahead_and_gets_eagers_values(gate):
    job, eager = Job("xla"), Job("cpu")
    executions = met.metric_data("ExecuteTime")[0]
    gate.clear()
    gate.passed.clear()
    losses = [job.step()]
    assert not gate.passed
    gate.set()
    losses += [job.step(n) for n in range(5)]
    assert met.metric_data("ExecuteTime")[0] == executions + len(gate.passed) == executions + 6
    expected = [eager.step(n).item() for n in (0, *range(5))]
    assert [loss.item() for loss in losses] == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(job.model[1].weight.cpu(), eager.model[1].weight)


def test_a_bad_index_fails_its_own_step(gate):
    job = Job("xla")
    with pytest.raises(RuntimeError, match=r"(?s)out-of-bound access.*self\.model\(ids\)"):
        job.step(first_id=11)


def test_an_injected_fault_fails_its_own_step(gate):
    job = Job("xla")
    with faults.inject("hbm", execution=2):
        job.step()
        with pytest.raises(RuntimeError, match="Uncorrectable HBM"):
            job.step()


def test_an_index_that_comes_from_a_matmul_is_waited_for(gate):
    x, table = torch.eye(64).to("xla"), torch.arange(64.0).to("xla")
    for _ in range(4):
        picked = table[(x @ x).argmax(1)]
        xm.mark_step()
    assert picked.tolist() == list(range(64)) and not gate.passed


def test_a_step_can_be_waited_for(gate, monkeypatch):
    job = Job("xla")
    xm.wait_device_ops()
    count = len(gate.passed)
    job.step(wait=True)
    monkeypatch.setenv("XLA_SYNC_WAIT", "1")
    job.step()
    xm.wait_device_ops()
    assert len(gate.passed) == count > 0


def test_a_failure_of_the_host_is_raised_once_and_leaves_no_wrong_value(gate):
    job = Job("xla")
    xm.wait_device_ops()
    gate.clear()
    loss, gate.error = job.step(), HostError("Out of memory")
    gate.set()
    with pytest.raises(HostError, match="Out of memory"):
        xm.wait_device_ops()
    with pytest.raises(HostError, match="has no value"):
        loss.item()
    assert (torch.ones(2).to("xla") + 1).tolist() == [2, 2]


def test_a_process_can_fork_and_end_in_the_middle_of_a_step():
    code = """
        import atexit, torch, torch_xla
        x = torch.eye(1500).to("xla")
        def step():
            x.copy_(x @ x)
            torch_xla.sync()
        for _ in range(4):
            step()
        print(sum(torch.utils.data.DataLoader(range(4), num_workers=1)).item())
        step()
        atexit.register(lambda: (step(), print(x.trace().item())))
    """
    assert python(code).split()[-2:] == ["6", "1500.0"]
