"""Autocast, loss scaling and the optimizers that skip a step on the device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_neuronx
import torch_xla.amp
import torch_xla.core.xla_model as xm
from support import EXACT
from torch_xla.amp import syncfree
from xla_api.common import assert_same_parameters, executions

BF16, F32 = torch.bfloat16, torch.float32

# From an fp32 and a bf16 matrix: the result's type under torch-xla's lists, and under CUDA's.
RESULTS = {
    "linear": (lambda x, low: F.linear(x, low, x[0]), BF16, BF16),
    "matmul": (lambda x, low: x @ x, BF16, BF16),
    "einsum": (lambda x, low: torch.einsum("ij,jk", x, low), BF16, BF16),
    "conv1d": (lambda x, low: F.conv1d(x[None], x[..., None]), BF16, BF16),
    "attention": (lambda x, low: F.scaled_dot_product_attention(x[None], x[None], low[None]), BF16, BF16),
    "relu": (lambda x, low: x.relu(), BF16, F32),
    "softmax": (lambda x, low: low.softmax(0), F32, F32),
    "mse_loss": (lambda x, low: F.mse_loss(low, low), F32, F32),
    "cross_entropy": (lambda x, low: F.cross_entropy(low, x[0].long()), F32, F32),
    "layer_norm": (lambda x, low: F.layer_norm(low, [4]), BF16, F32),
    "exp": (lambda x, low: low.exp(), BF16, F32),
    "cat": (lambda x, low: torch.cat([x, low]), F32, F32),
    "double": (lambda x, low: x.double() @ x.double(), torch.float64, torch.float64),
    "on the cpu": (lambda x, low: torch.eye(2) @ torch.eye(2), F32, F32),
}


@pytest.mark.parametrize("name", RESULTS)
def test_autocast_follows_the_lists_of_the_device_type_that_it_names(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    function, *expected = RESULTS[name]
    x = torch.ones(4, 4).to("xla")
    for device_type, dtype in zip(("xla", "cuda"), expected, strict=True):
        with torch.autocast(device_type, dtype=BF16):
            assert function(x, x.bfloat16()).dtype == dtype
            with torch.autocast(device_type, enabled=False):
                assert (x @ x).dtype == F32
        assert (x @ x).dtype == F32


def test_autocast_gives_the_cpus_values_and_fp32_gradients():
    layer, x = nn.Linear(16, 8), torch.randn(4, 16)
    moved = copy.deepcopy(layer).to("xla")
    with torch.autocast("cpu", dtype=BF16):
        expected = layer(x)
    with torch_xla.amp.autocast(xm.xla_device()):
        actual = moved(x.to("xla"))
    for output in (expected, actual):
        output.float().square().sum().backward()
    xm.mark_step()
    torch.testing.assert_close(actual.cpu(), expected)
    torch.testing.assert_close(moved.weight.grad.cpu(), layer.weight.grad, rtol=2e-2, atol=2e-2)


def test_autocast_is_traced():
    layer, x = nn.Linear(16, 8), torch.randn(4, 16)

    def function(x):
        with torch.autocast(x.device.type, dtype=BF16):
            return F.linear(x, layer.weight.to(x.device))

    torch.testing.assert_close(torch_neuronx.trace(function, x, compiler_args=EXACT)(x), function(x))


def train(device, make_optimizer, scaler):
    """The first and the fourth step overflow."""
    torch.manual_seed(0)
    model = nn.Linear(4, 2, bias=False).to(device)
    optimizer = make_optimizer(model.parameters())
    for factor in (float("inf"), 1.0, 1.0, float("nan"), 1.0):
        optimizer.zero_grad()
        loss = model(torch.randn(3, 4).to(device)).square().sum() * torch.tensor(factor).to(device)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        xm.mark_step()
    return model, scaler.get_scale()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {"weight_decay": 0.1}),
    ],
)
def test_syncfree_optimizers_skip_overflows_within_one_graph(name, options):
    def made_from(package):
        return lambda parameters: getattr(package, name)(parameters, lr=0.05, **options)

    expected, scale = train("cpu", made_from(torch.optim), torch.amp.GradScaler("cpu", growth_interval=2))
    actual, device_scale = train("xla", made_from(syncfree), torch_xla.amp.GradScaler(growth_interval=2))
    assert executions() == 5 and device_scale == scale == 2**15
    assert_same_parameters(actual, expected)


@pytest.mark.parametrize(("use_zero_grad", "graphs"), [(False, 10), (True, 5)])
def test_the_scaler_serves_any_optimizer(use_zero_grad, graphs):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.05)

    expected, scale = train("cpu", sgd, torch.amp.GradScaler("cpu"))
    actual, device_scale = train("xla", sgd, torch_xla.amp.GradScaler(use_zero_grad=use_zero_grad))
    assert executions() == graphs and device_scale == scale
    assert_same_parameters(actual, expected)


def test_torch_xlas_autocast_is_off_for_fp16():
    x = torch.ones(2, 2).to("xla")
    with pytest.warns(UserWarning, match="Disabling autocast"):
        block = torch_xla.amp.autocast(x.device, dtype=torch.float16)
    with block:
        assert (x @ x).dtype == F32
