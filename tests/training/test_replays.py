"""Recurrent layers and optimizers are recorded as single nodes. The graph must be that of their parts."""

import contextlib
import copy
import re
from collections import Counter

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from localneuron.frontends.torch.dispatch import replay
from localneuron.frontends.torch.lazy.step_graph import StepGraph
from localneuron.graph.rewrite import simplify
from support import EXACT

pytestmark = pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")


def one_by_one():
    """Under a hook, each operator is recorded by itself."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    torch.manual_seed(0)


@pytest.fixture
def replays(monkeypatch):
    calls, call = [], replay.Replay.__call__
    monkeypatch.setattr(replay.Replay, "__call__", lambda *args: calls.append(1) or call(*args))
    return calls


@pytest.fixture
def recorded(monkeypatch):
    """Runs a step. Gives the arithmetic of its graph, with each operator's name, and torch-xla's counters."""
    graphs, init = [], StepGraph.__init__
    monkeypatch.setattr(StepGraph, "__init__", lambda self, *args: graphs.append(self) or init(self, *args))

    def run(step, mode):
        torch_xla.sync()
        met.clear_all()
        graphs.clear()
        with mode():
            result = step()
        torch_xla.sync()
        nodes = simplify(graphs[-1].program({}).graph).nodes
        arithmetic = Counter((x.op, x.type, x.source.operator) for x in nodes if x.op in ARITHMETIC)
        counters = {name: met.counter_value(name) for name in met.counter_names() if re.match("xla::", name)}
        return result, {**arithmetic, **counters}

    return run


ARITHMETIC = {"add", "concatenate", "divide", "dot_general", "logistic", "multiply", "sqrt", "tanh"}
LAYERS = {
    "lstm": lambda: nn.LSTM(5, 6, 2, batch_first=True),
    "projected": lambda: nn.LSTM(5, 6, 1, bias=False, bidirectional=True, proj_size=4),
    "gru": lambda: nn.GRU(5, 6, 1, bidirectional=True),
    "rnn": lambda: nn.RNN(5, 6, 2, nonlinearity="relu"),
}


def gradients(layer, x, picked=0, **options):
    outputs = torch.utils._pytree.tree_leaves(layer(x.flip(0).transpose(0, 1)))
    loss = outputs[picked].transpose(0, 1).square().sum()
    return outputs, torch.autograd.grad(loss, [x, *layer.parameters()], allow_unused=True, **options)


def assert_close(actual, expected):
    torch_xla.sync()
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "picked"), [("lstm", 0), ("projected", 2), ("gru", 1), ("rnn", 0)])
def test_a_recurrent_layer_has_the_graph_and_the_gradients_of_its_parts(name, picked, recorded, replays):
    layer, x = LAYERS[name](), torch.randn(3, 2, 5, requires_grad=True)
    moved, given = copy.deepcopy(layer).to("xla"), x.detach().to("xla").requires_grad_()
    _, expected = recorded(lambda: gradients(moved, given, picked), one_by_one)
    assert not replays
    for _ in range(2):
        actual, graph = recorded(lambda: gradients(moved, given, picked), contextlib.nullcontext)
        assert graph == expected
    assert_close(actual, gradients(layer, x, picked))
    assert len(replays) == 4


def test_dropout_between_layers_draws_the_same_masks():
    layer, x = nn.LSTM(5, 6, 3, dropout=0.5).to("xla"), torch.randn(2, 2, 5).to("xla").requires_grad_()
    torch_xla.manual_seed(1)
    with one_by_one():
        expected = gradients(layer, x)
    torch_xla.manual_seed(1)
    assert_close(gradients(layer, x), expected)


def test_a_step_between_the_passes_and_a_second_derivative():
    def penalty(layer, x, between):
        loss = layer(x)[0].square().sum()
        between()
        first = torch.autograd.grad(loss, x, retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(again.square().sum(), [*layer.parameters()])

    layer, x = nn.GRU(3, 4), torch.randn(2, 2, 3, requires_grad=True)
    expected = penalty(layer, x, lambda: None)
    assert_close(penalty(layer.to("xla"), x.detach().to("xla").requires_grad_(), torch_xla.sync), expected)


def test_the_input_of_a_frozen_layer_may_be_overwritten():
    def gradient(layer, start):
        x = start * 2
        x += layer(x)[0]
        return torch.autograd.grad(x.square().sum(), start)

    layer, x = nn.GRU(3, 3).requires_grad_(False), torch.randn(2, 2, 3, requires_grad=True)
    expected = gradient(layer, x)
    assert_close(gradient(layer.to("xla"), x.detach().to("xla").requires_grad_()), expected)


def test_a_wrong_size_is_refused_and_leaves_nothing_behind():
    layer, state = nn.GRU(3, 4).to("xla"), torch.zeros(1, 2, 4).to("xla")
    with pytest.raises(RuntimeError, match=r"reduction dim|cannot be multiplied"):
        torch.gru(torch.ones(2, 2, 5).to("xla"), state, layer._flat_weights, True, 1, 0, True, False, False)
    pending = state + 1
    torch_xla.sync()
    assert pending.sum().item() == 8


OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.1),
    "amsgrad": lambda weights: torch.optim.Adam(weights, 0.1, weight_decay=0.2, amsgrad=True, maximize=True),
    "adadelta": lambda weights: torch.optim.Adadelta(weights, weight_decay=0.1),
    "adamax": lambda weights: torch.optim.Adamax(weights, 0.1),
    "nadam": lambda weights: torch.optim.NAdam(weights, 0.1),
    "radam": lambda weights: torch.optim.RAdam(weights, 0.1, betas=(0.5, 0.6)),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.1, momentum=0.5, centered=True),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_has_the_graph_and_the_values_of_its_parts(name, recorded, replays):
    start = [torch.randn(shape) for shape in [(3,), (130, 131), (3,), (), (2, 3), (64, 33, 3, 3)]]
    grads = [[torch.randn_like(x) for x in start] for _ in range(4)]

    def trainer(device):
        weights = [nn.Parameter(x.clone().to(device)) for x in start]
        optimizer = OPTIMIZERS[name](weights)

        def step(number):
            for index, (weight, grad) in enumerate(zip(weights, grads[number], strict=True)):
                weight.grad = None if (number, index) == (0, 2) else grad.to(device)  # It then lags a step.
            optimizer.param_groups[0]["lr"] *= 0.7
            optimizer.step()
            return weights, optimizer.state_dict()["state"], [x._version for x in weights]

        return step

    eager, in_parts, replayed = map(trainer, ("cpu", "xla", "xla"))
    for number in range(4):
        _, expected = recorded(lambda: in_parts(number), one_by_one)  # noqa: B023
        actual, graph = recorded(lambda: replayed(number), contextlib.nullcontext)  # noqa: B023
        assert graph == expected
        assert_close(actual[:2], eager(number)[:2])
        assert min(actual[2]) >= number
    assert len(replays) >= 12
