"""torch-xla's loops and its limit on graphs. Literal values are the real torch-xla 2.7's."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import torch_xla
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from xla_api.common import executions


@pytest.fixture
def xs():
    return torch.arange(6.0).view(3, 2).to("xla")


def test_scan_carries_and_stacks_in_one_graph(xs):
    carry, ys = scan(lambda c, x: (c + x, {"a": c * x, "b": None}), torch.zeros(2, device="xla"), xs)
    assert executions() == 0
    assert (carry.tolist(), ys["a"].tolist(), ys["b"]) == ([6, 9], [[0, 0], [0, 3], [8, 20]], None)


def test_scan_refuses_what_torch_xla_cannot_trace(xs):
    start = torch.zeros(2, device="xla")
    for function, words in (
        (lambda c, x: (c + x.contiguous() * start, None), "convert all Tensors to FakeTensors"),
        (lambda c, x: (c + x.sum().item(), None), "_local_scalar_dense"),
        (lambda c, x: (torch.cat([c, x]), None), "keep the `carry` shape unchanged"),
    ):
        with pytest.raises(AssertionError, match=words):
            scan(function, start, xs)
    with pytest.raises(ValueError, match="same leading dimension size"):
        scan(lambda c, x: (c, None), start, (xs, xs[:2]))


def test_scanned_layers_get_the_gradients_of_a_plain_loop():
    plain = nn.Sequential(*(nn.TransformerEncoderLayer(4, 2, 8, 0) for _ in range(3)))
    layers, x = copy.deepcopy(plain).to("xla"), torch.randn(5, 2, 4)
    result, expected = scan_layers(layers, x.to("xla")), plain(x)
    result.sin().sum().backward(), expected.sin().sum().backward(), torch_xla.sync()
    found = [result.cpu(), *(each.grad.cpu() for each in layers.parameters())]
    torch.testing.assert_close(found, [expected, *(p.grad for p in plain.parameters())], rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="Layer 1 has mismatched keys"):
        scan_layers([nn.Linear(4, 4), nn.Linear(4, 4, bias=False)], x)


def test_gradient_accumulation_adds_the_mean_gradient(xs):
    model = nn.Linear(2, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias), model.to("xla")
    (loss,) = gradient_accumulation(lambda x: model(x).sum(), (xs,), model)
    assert (loss.item(), model.weight.grad.tolist()) == (pytest.approx(5), [pytest.approx([2, 3])])
    start = (torch.zeros(2, device="xla"),)
    _, total = gradient_accumulation(lambda x, c: (model(x).sum(), c + x), (xs,), model, start)
    assert (total.tolist(), model.weight.grad.tolist()) == ([6, 9], [pytest.approx([4, 6])])


def test_a_compiled_function_may_have_only_so_many_graphs(monkeypatch):
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.26")
    scaled = torch_xla.compile(lambda x, factor: x * factor, max_different_graphs=2)
    for size, factor in ((2, 3.0), (2, 4.0), (3, 5.0), (2, 6.0)):
        assert scaled(torch.randn(size).fill_(1).to("xla"), factor).tolist() == [factor] * size
    with pytest.raises(RuntimeError, match="different graphs allowed per function exceeded: 2"):
        scaled(torch.ones(4).to("xla"), 3.0)


def keeps_a_part(x, y, is_second):
    part = x.exp()
    return part + x, part if is_second else None


@pytest.mark.parametrize(
    ("function", "is_allowed"),
    [
        (lambda x, y, is_second: x * (4.0 if is_second else 3.0), True),
        (lambda x, y, is_second: x * (1.0 if is_second else 3.0), False),
        (lambda x, y, is_second: x + (y if is_second else x), True),
        (lambda x, y, is_second: (is_second and x.exp(), x + x)[1], False),
        (keeps_a_part, True),
    ],
    ids=["another number", "the number one", "another operand", "an unused operator", "another output"],
)
def test_what_makes_a_different_graph(monkeypatch, function, is_allowed):
    """The answers are those of torch-xla 2.7's detector, which also counts across wrappers of a function."""
    monkeypatch.setenv("LOCALNEURON_RELEASE", "2.26")
    x, y = torch.rand(2).to("xla"), torch.rand(2).to("xla")
    torch_xla.compile(function, max_different_graphs=1)(x, y, False)
    with nullcontext() if is_allowed else pytest.raises(RuntimeError, match="per function exceeded: 1"):
        torch_xla.compile(function, max_different_graphs=1)(x, y, True)


@pytest.mark.exhaustive
def test_torch_compile_is_not_supported(xs):
    with pytest.warns(UserWarning, match=r"does not support torch\.compile"):
        assert torch.compile(lambda x: x.T.contiguous() + 1, backend="openxla")(xs)[0].tolist() == [1, 3, 5]
    with pytest.raises(RuntimeError, match=r"Neuron does not support torch\.compile"):
        torch.compile(lambda x: x * 2)(xs)
