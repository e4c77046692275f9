"""What a trace freezes fails the check if that makes a call differ from the model."""

import numpy as np
import pytest
import torch
from torch import nn

import torch_neuronx

pytestmark = pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")
EXAMPLE, OTHER = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 8.0])
SEEN = {}


def scaled(x):
    scale = x.abs().max().item() / 127
    steps = x / scale
    return steps.round()


def in_numpy(x):
    values = np.tanh(x.cpu().numpy())
    return x + torch.from_numpy(values).to(x.device)


def logged(x):
    mean = x.mean().item()
    SEEN["mean"] = mean * 100
    return x.float() * 2


def _norm(x):
    return x.norm().item()


def logged_by_a_helper(x):
    print(_norm(x))
    return x * 2


def same_branch(x):
    largest = float(x.max())
    return x if largest < 100 else x / 2


def _percent(x):
    return 100 * x.mean().item()


def logged_as_a_percentage(x):
    SEEN["mean"] = _percent(x)
    return x * 2


def _with_statistics(x):
    return x * 2, {"mean": x.mean().item() * 100}


def drops_statistics(x):
    y, _ = _with_statistics(x)
    return y


def scaled_by_a_helper(x):
    return x / _norm(x)


def _quantized(x):
    scale = x.max().item() / 4
    return (x / scale).round(), scale


def unpacks_a_helpers_result(x):
    steps, scale = _quantized(x)
    print(scale)
    return steps


class Scale(nn.Module):
    def forward(self, x):
        return torch.stack([x / part.item() for part in x])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Scale(), nn.ReLU())

    def forward(self, x):
        return self.layers(x) + 1


WRONG = [scaled, in_numpy, scaled_by_a_helper, unpacks_a_helpers_result, Nested()]
RIGHT = [logged, logged_by_a_helper, logged_as_a_percentage, drops_statistics, same_branch]


@pytest.mark.parametrize("function", WRONG + RIGHT)
@pytest.mark.parametrize("given", [EXAMPLE, OTHER], ids=["example", "other"])
def test_the_check_fails_exactly_if_the_traced_model_is_wrong(observed, function, given):
    results = []
    report = observed(lambda: results.append(torch_neuronx.trace(function, EXAMPLE)(given)))
    is_right = torch.allclose(results[0], function(given))
    assert is_right == (given is EXAMPLE or function in RIGHT)
    assert report["verdict"] == ("warnings" if is_right else "wrong")


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("state", torch.zeros(4))

    def forward(self, x):
        return self.step(self, x)


def summing(model, x):
    model.state[:2] += x
    return model.state * 2


def shifting(model, x):
    model.state = torch.cat([model.state[2:], x])
    return model.state.sum()


def as_scratch(model, x):
    model.state[:2] = x
    return model.state * 2


def counting(model, x):
    model.state += 1
    return x * 2


@pytest.mark.parametrize(
    ("step", "calls", "is_right"),
    [
        (summing, 2, False),
        (summing, 1, True),
        (shifting, 3, False),
        (as_scratch, 3, True),
        (counting, 2, True),
    ],
)
def test_state_that_a_trace_forgets(observed, step, calls, is_right):
    results, inputs = [], [EXAMPLE + number for number in range(calls)]
    report = observed(lambda: results.extend(map(torch_neuronx.trace(Stateful(step), EXAMPLE), inputs)))
    assert all(map(torch.equal, results, map(Stateful(step), inputs))) == is_right
    assert [x["title"][-7:] for x in report["findings"]] == ([] if is_right else ["'state'"])
    assert report["outcome"] == ("PASS" if is_right else "FAIL")


@pytest.mark.parametrize(
    ("model", "fix"),
    [(nn.Dropout(), "model.eval()"), (lambda x: x + torch.randn_like(x), "CPU"), (nn.Dropout().eval(), None)],
)
def test_random_numbers_that_a_trace_repeats(observed, model, fix):
    report = observed(lambda: torch_neuronx.trace(model, EXAMPLE)(EXAMPLE))
    assert [(x["severity"], fix in x["fix"]) for x in report["findings"]] == [("warning", True)] * bool(fix)


def test_an_xla_tensor_for_a_traced_model_fails_the_check(observed):
    def job():
        with pytest.raises(RuntimeError, match="takes CPU tensors"):
            torch_neuronx.trace(nn.ReLU(), EXAMPLE)(EXAMPLE.to("xla"))

    assert [x["kind"] for x in observed(job)["findings"]] == ["refused"]
