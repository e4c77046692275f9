"""Custom C++ operators, built with the host's compiler."""

from pathlib import Path

import pytest
import torch

import localneuron
import torch_neuronx
import torch_xla.core.xla_model as xm
from localneuron.errors import DeviceError, DeviceWarning, HostError, NotBuiltError
from support import ROOT, execute, python
from torch_neuronx.xla_impl import custom_op

HERE = Path(__file__).parent
X = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
SHARED = """
#include <torch/torch.h>
torch::Tensor number(const torch::Tensor& x) {
    torch::Tensor out = get_dst_tensor();
    size_t share = x.numel() / get_cpu_count();
    float* buffer = (float*)torch::neuron::tcm_malloc(share * sizeof(float));
    x.tcm_accessor().tensor_to_tcm<float>(buffer, share * get_cpu_id(), share);
    for (size_t i = 0; i < share; i++) buffer[i] += STEP * get_cpu_id();
    out.tcm_accessor().tcm_to_tensor<float>(buffer, share * get_cpu_id(), share);
    return x;
}
"""
SHARED_SHAPE = """
#include "torchneuron/register.h"
torch::Tensor alike(torch::Tensor x) { return torch::zeros(x.sizes(), torch::kFloat); }
NEURON_LIBRARY(shared, m) { m.def("number", &alike, "number"); }
"""


@pytest.fixture(scope="module", autouse=True)
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    custom_op.load("tested", [HERE / "operators.cpp"], [HERE / "shapes.cpp"], build_directory=folder)
    return folder / "libtested.so"


def on_device(operator, *arguments):
    return operator(*(x.to(xm.xla_device()) if torch.is_tensor(x) else x for x in arguments)).cpu()


class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.ops.tested.relu(x)

    @staticmethod
    def backward(ctx, slope):
        return torch.ops.tested.relu_backward(slope, *ctx.saved_tensors)


def test_a_saved_model_finds_its_library_again(built, tmp_path):
    traced = torch_neuronx.trace(lambda x: torch.ops.tested.relu(x - 1) * 2, X)
    assert torch.equal(traced(X), (X - 1).relu() * 2)
    torch.jit.save(traced, tmp_path / "model.pt")
    code = """
        import os, sys, torch, torch_neuronx
        model, kept = torch.jit.load("model.pt"), os.environ["LOCALNEURON_HOST_CACHE"]
        os.environ["LOCALNEURON_HOST_CACHE"] = "empty"
        try:
            model(torch.ones(5, 7))
        except RuntimeError as error:
            print("libtested.so" in str(error))
        os.environ["LOCALNEURON_HOST_CACHE"] = kept
        print(model(torch.full((5, 7), 3.0)).mean().item())
        torch_neuronx.xla_impl.custom_op.load_library(sys.argv[1])
        print(torch_neuronx.trace(torch.ops.tested.relu, torch.ones(1, 1))(-torch.ones(1, 1)).item())
    """
    assert python(code, built, cwd=tmp_path).split() == ["True", "4.0", "0.0"]


def test_a_relu_with_its_own_backward_trains_an_mlp():
    losses = []
    for device, relu in (("cpu", torch.relu), (xm.xla_device(), Relu.apply)):
        torch.manual_seed(0)
        layers = torch.nn.ModuleList([torch.nn.Linear(7, 32), torch.nn.Linear(32, 5)]).to(device)
        optimizer, x, labels = (
            torch.optim.SGD(layers.parameters(), 0.2),
            X.to(device),
            torch.arange(5).to(device),
        )
        losses.append([])
        for _ in range(12):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(layers[1](relu(layers[0](x))), labels)
            loss.backward()
            optimizer.step()
            xm.mark_step()
            losses[-1].append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=2e-2) and losses[1][-1] < losses[1][0] / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_tensor_library_and_scalar_arguments(dtype):
    x = X.to(dtype)
    expected = (1 + 0.5 * x.abs().pow(3).double()).to(dtype).clamp(0, 2)
    torch.testing.assert_close(on_device(torch.ops.tested.formula, x, 3, 0.5, 2), expected)


def test_integers():
    x = torch.arange(-4, 4)
    assert torch.equal(on_device(torch.ops.tested.bits, x), ~x | 1)


@pytest.mark.parametrize(
    ("how", "cause"),
    list(
        enumerate(
            ["index 35 is out of bounds", "element type", "than its shape function", "incoherent access"]
        )
    ),
)
def test_undefined_behaviour_is_an_error_and_the_next_call_is_clean(how, cause):
    with pytest.raises(DeviceError, match=cause):
        on_device(torch.ops.tested.misbehave, X, how)
    assert torch.equal(on_device(torch.ops.tested.relu, X), X.relu())


def test_assertions_policies_and_limits():
    with pytest.raises(DeviceError, match=r"operators\.cpp:\d+: Assertion `slope\.sizes"):
        on_device(torch.ops.tested.relu_backward, X, X[:2])
    with pytest.warns(DeviceWarning, match="incoherent access"):
        on_device(torch.ops.tested.misbehave, X, 4)
    with pytest.raises(DeviceError, match="up to 8 dimensions"):
        on_device(torch.ops.tested.relu, torch.zeros(1, 1, 1, 1, 2**16))
    with pytest.raises(DeviceError, match="not an XLA tensor"):
        torch.ops.tested.relu(X)


def test_printf_needs_its_queue_and_keeps_the_newest_bytes(monkeypatch, capfd):
    monkeypatch.setenv("NEURON_RT_LOG_LEVEL", "INFO")
    on_device(torch.ops.tested.misbehave, X, 5)
    assert "then" not in "".join(capfd.readouterr())
    monkeypatch.setenv("NEURON_RT_GPSIMD_STDOUT_QUEUE_SIZE_BYTES", "16")
    on_device(torch.ops.tested.misbehave, X, 5)
    logged = capfd.readouterr().err
    assert "Printing stdout from GPSIMD:" in logged and "1 then 0" in logged and "dropped" not in logged


def test_multicore_rebuilding_and_failed_builds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kernel.cpp").write_text(SHARED)
    Path("shape.cpp").write_text(SHARED_SHAPE)

    def build(*flags):
        custom_op.load(
            "shared", ["kernel.cpp"], ["shape.cpp"], list(flags), build_directory=".", multicore=True
        )

    for step in (1, 10):
        build(f"-DSTEP={step}")
        assert on_device(torch.ops.shared.number, torch.ones(8, 2))[:, 1].tolist() == list(
            range(1, 8 * step + 1, step)
        )
    with pytest.raises(DeviceError, match="only have one CustomOp library"):
        on_device(lambda x: torch.ops.tested.relu(torch.ops.shared.number(x)), torch.ones(8, 2))
    indexed, shared = (
        localneuron.predict(operator, torch.ones(32, 6144)).latency_ms
        for operator in (lambda x: torch.ops.tested.relu(x), lambda x: torch.ops.shared.number(x[:, :512]))
    )
    assert 60 < indexed < 240 and shared < 1  # AWS's MLP, with as many activations, takes 123 ms.
    with pytest.raises(DeviceError, match=r"kernel\.cpp:8:\d+: error: .*STEP"):
        build()
    with pytest.raises(ValueError, match="No such file"):
        custom_op.load_library("libshared.so")


def test_bad_input_is_named(tmp_path, monkeypatch):
    sources = [HERE / "operators.cpp"], [HERE / "shapes.cpp"]
    with pytest.raises(ValueError, match="reserved"):
        custom_op.load("builtin", *sources)
    with pytest.raises(ValueError, match="400KB"):
        custom_op.load("deep", *sources, extra_cflags=["-DSTACK_SIZE=500000"])
    with pytest.raises(ValueError, match=r"absent\.cpp"):
        custom_op.load("absent", ["absent.cpp"], sources[1])
    with pytest.raises(NotBuiltError, match="no library of custom operators"):
        custom_op.load_library(__file__)
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    with pytest.raises(HostError, match="need a C\\+\\+ compiler"):
        custom_op.load("tested", *sources)


def test_a_graph_in_the_first_format_names_its_library():
    with pytest.raises(NotBuiltError, match="operator golden::negate is not loaded"):
        execute((ROOT / "tests" / "golden" / "custom_operator_1.neff").read_bytes(), X.numpy())
