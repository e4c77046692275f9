"""A float that a trace freezes fails the check if the result is computed from it, and a call's differs."""

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize("function", [scaled, in_numpy, logged, logged_by_a_helper, same_branch])
@pytest.mark.parametrize("given", [EXAMPLE, OTHER], ids=["example", "other"])
def test_the_check_fails_exactly_if_the_traced_model_is_wrong(observed, function, given):
    results = []
    report = observed(lambda: results.append(torch_neuronx.trace(function, EXAMPLE)(given)))
    is_right = torch.allclose(results[0], function(given))
    assert is_right == (given is EXAMPLE or function not in (scaled, in_numpy))
    assert report["verdict"] == ("warnings" if is_right else "wrong")
