"""Kernels as nodes of training graphs and of traced models."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import localneuron
import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
import torch_neuronx
import torch_xla.core.xla_model as xm
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceError
from localneuron.simulations import current_simulation, release_cores, using
from neuronxcc import nki
from nki_kernels import subjects
from nki_kernels.tiles import close, normal
from support import EXACT, ROOT, command, counted, execute, python

FACTOR = 2.0


@nki.jit
def swish(x, slope=None):
    """Or its gradient."""
    out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x)
    nl.store(out, nl.silu(tile) if slope is None else nl.silu_dx(tile) * nl.load(slope))
    return out


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return swish(x)

    @staticmethod
    def backward(ctx, slope):
        return swish(*ctx.saved_tensors, slope=slope)


class Projection(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(normal(128, 512)) / 10)

    def forward(self, x):
        return subjects.matmul_reloading(swish(x + 1).T, swish(self.weight)).tanh()

    def eager(self, x):
        return (torch.nn.functional.silu(x + 1) @ torch.nn.functional.silu(self.weight)).tanh()


def test_a_saved_model_runs_without_the_kernels_source(tmp_path):
    model, x = Projection(), torch.tensor(normal(128, 128))
    traced = torch_neuronx.trace(model, torch.zeros(128, 128), compiler_args=EXACT)
    with ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(traced, [x + number for number in range(4)])):
            torch.testing.assert_close(result, model.eager(x + number), atol=1e-4, rtol=1e-4)
    torch.jit.save(traced, tmp_path / "model.pt")
    torch.save((x, traced(x)), tmp_path / "pair.pt")
    code = """
        import sys, torch, torch_neuronx
        x, expected = torch.load("pair.pt")
        print(torch.equal(torch.jit.load("model.pt")(x), expected))
        print("localneuron.frontends.nki.kernel" in sys.modules)
    """
    assert python(code, cwd=tmp_path).split() == ["True", "False"]


def test_a_prediction_counts_the_kernels_time():
    def predicted(kernel):
        example = torch.zeros(2048, 2048, dtype=torch.bfloat16)
        return localneuron.predict(lambda x: kernel(x, x), example).latency_ms

    assert predicted(subjects.matmul_reloading) > predicted(subjects.matmul_in_blocks) + 1


def test_training_matches_the_cpu_and_compiles_once():
    losses, compiles = {}, []
    for device, activation in (("cpu", torch.nn.functional.silu), (xm.xla_device(), Swish.apply)):
        weights = [
            torch.tensor(normal(*shape) / 4).to(device).requires_grad_() for shape in ((8, 16), (16, 1))
        ]
        optimizer, x = torch.optim.SGD(weights, 0.1), torch.tensor(normal(32, 8)).to(device)
        for _ in range(6):
            optimizer.zero_grad()
            loss = (activation(x @ weights[0]) @ weights[1] - x[:, :1]).square().mean()
            loss.backward()
            optimizer.step()
            xm.mark_step()
            losses.setdefault(str(device), []).append(loss.item())
            compiles.append(counted("CompileTime"))
    expected, actual = losses.values()
    assert actual == pytest.approx(expected, rel=2e-2) and actual[-1] < actual[0] / 2
    assert compiles[-1] == compiles[-5]


def test_arguments_are_written_through():
    @torch_neuronx.nki_jit
    def scaled(x, out):
        nl.store(out, nl.load(x) * FACTOR)

    @nki.jit
    def incremented(x: nt.mutable_tensor):
        nl.store(x, nl.load(x) + 1)
        return x

    x = torch.arange(12.0).reshape(3, 4)
    given, out = x.to(xm.xla_device()), torch.zeros(2, 3, 4, device=xm.xla_device())
    scaled(given, out[1])
    assert incremented(given) is given
    assert torch.equal(out.cpu(), torch.stack([0 * x, 2 * x])) and torch.equal(given.cpu(), x + 1)
    with pytest.raises(DeviceError, match="not an XLA tensor"):
        incremented(x)


def test_a_kernel_is_traced_again_only_when_what_it_reads_has_changed(monkeypatch, capsys):
    def factor():
        return FACTOR

    @nki.jit
    def scaled(x, offsets):
        print("traced")
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(out, nl.load(x) * factor() + offsets[0])
        return out

    x = torch.ones(2, 2, dtype=torch.bfloat16, device=xm.xla_device())
    results = [scaled(x, [0]), scaled(x, [0]), scaled(x, [1])]
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    assert [result[0, 0].item() for result in (*results, scaled(x, [1]))] == [2, 2, 3, 6]
    assert capsys.readouterr().out.count("traced") == 3


def test_each_simulation_traces_a_kernel_for_itself(capsys):
    @nki.jit
    def doubled(x):
        print("traced")
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(out, nl.load(x) * 2)
        return out

    x, own = normal(2, 2), current_simulation()
    release_cores()
    for _ in range(2):
        with using(Simulation(own.instance, own.release)):
            close(doubled(doubled(x)), x * 4)
        assert capsys.readouterr().out.count("traced") == 1


def test_a_method_is_a_kernel_and_follows_its_object():
    class Base:
        offset = 0

        def shift(self, x):
            out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
            nl.store(out, nl.load(x) * self.factor + self.offset)
            return out

    class Scale(Base):
        held, kernel = swish, nki.jit(Base.shift)

        def __init__(self, factor):
            self.factor = factor

    x = normal(2, 3)
    close(nki.simulate_kernel(Scale(2).kernel, x), 2 * x)
    close(Scale(2).kernel[1](x), 2 * x)
    for factor, Base.offset in ((3, 0), (4, 0), (4, 1)):
        close(nki.jit(Scale(factor).shift)(x), factor * x + Base.offset)
    close(Scale(2).held(x), x / (1 + np.exp(-x)))


def test_threads_trace_kernels_of_their_own():
    def run(number):
        x = normal(4, 4 + number)
        with pytest.raises(SyntaxError, match="Out-of-bound"):
            nki.simulate_kernel(lambda x: nl.load(x[0:5]), x)
        close(nki.simulate_kernel(swish, x), x / (1 + np.exp(-x)))
        close(swish(x), x / (1 + np.exp(-x)))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(run, range(16)))


def test_the_first_format_still_runs():
    x, rows = normal(8, 6), np.array([[3], [0], [3], [7]], np.int32)
    (result,) = execute((ROOT / "tests" / "golden" / "kernel_1.neff").read_bytes(), x, rows)
    close(result, np.tril(np.exp(x[rows[:, 0]]) @ np.eye(6)[::-1]))


def test_check_reports_a_kernels_hazards(tmp_path):
    (tmp_path / "job.py").write_text(
        "import numpy as np, neuronxcc.nki as nki, neuronxcc.nki.language as nl\n"
        "@nki.jit\n"
        "def kernel(x, rows):\n"
        "    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)\n"
        "    nl.store(out, nl.log(nl.load(x[0:rows])))\n"
        "    return out\n"
        "kernel(np.zeros((4, 4), np.float32), 4)\n"
        "kernel(np.zeros((4, 4), np.float32), 5)\n"
    )
    result = command("localneuron", "check", "--json", "out.json", "--", "python", "job.py", cwd=tmp_path)
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert result.returncode, result.stderr
    assert [(x["severity"], x["title"].split()[:4], x["source"]["line"]) for x in findings] == [
        ("error", ["Out-of-bound", "access", "for", "tensor"], 5),
        ("error", ["The", "input", "of", "log"], 5),
    ]


@pytest.mark.parametrize("name", ["kernels.md", "neuronxcc-nki.md"])
def test_the_pages_examples_run(name, tmp_path):
    page = (ROOT / "docs" / name).read_text()
    for file, source in re.findall(r"(?s)```cpp\n// (\S+)\n(.*?)```", page):
        (tmp_path / file).write_text(source)
    for example in re.findall(r"(?s)```python\n(.*?)```", page):
        (tmp_path / "guide.py").write_text(example)
        result = command("python", "-W", "error::UserWarning", "guide.py", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        assert ("Bottleneck" in result.stdout) == ("nki.benchmark" in example)
