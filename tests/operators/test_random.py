"""The device draws other numbers than the CPU, so their distributions are compared instead."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_xla.core.xla_model as xm
from against_eager import EXACT, trace_silently

COUNT = 100_000
WEIGHTS = torch.tensor([0.0, 5.0, 1.0, 0.0, 2.5, 0.5])


def _weights(x, rows):
    return WEIGHTS.to(x.device).expand(rows, -1)


def _attention(x):
    keys = x.view(-1, 4, 1)
    return F.scaled_dot_product_attention(x.view(-1, 4, 1), keys, keys.cumsum(1), dropout_p=0.25)


# Each takes a vector of ones.
SAMPLERS = {
    "rand": torch.rand_like,
    "uniform": lambda x: x.clone().uniform_(-3, 5),
    "randn": torch.randn_like,
    "randn in bf16": lambda x: torch.randn_like(x, dtype=torch.bfloat16),
    "normal": lambda x: x.clone().normal_(2, 0.5),
    "normal of tensors": lambda x: torch.normal(x * 3, x * 2),
    "log-normal": lambda x: x.clone().log_normal_(0.5, 0.7),
    "exponential": lambda x: x.clone().exponential_(3),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: x.clone().bernoulli_(0.2),
    "bernoulli of a tensor": lambda x: torch.bernoulli(x * 0.7),
    "randint": lambda x: torch.randint(-3, 8, x.shape, device=x.device),
    "randint_like": lambda x: torch.randint_like(x, 1000),
    "random_": lambda x: x.to(torch.uint8).random_(),
    "multinomial with replacement": lambda x: torch.multinomial(_weights(x, 1), len(x), replacement=True),
    "multinomial's second pick": lambda x: torch.multinomial(_weights(x, len(x)), 2)[:, 1],
    "steps of a permutation": lambda x: torch.randperm(len(x), device=x.device).diff(),
    "gumbel softmax": lambda x: F.gumbel_softmax(_weights(x, len(x)), tau=2)[:, 2],
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout of channels": lambda x: F.dropout2d(x.view(1, -1, 1, 1).expand(1, -1, 2, 1), 0.4).sum(2),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.2, training=True),
    "attention's dropout": _attention,
    "rrelu": lambda x: F.rrelu(-x, 0.1, 0.4, training=True),
    "product of two draws": lambda x: torch.randn_like(x) * torch.randn_like(x),
    "sum of neighbours": lambda x: torch.rand(len(x), 2, device=x.device).sum(1),
}


def assert_same_distribution(actual, expected):
    """By the Kolmogorov-Smirnov distance, at a level that chance exceeds once in a million."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # Rounded, so that a value with a probability of its own is the same value on both sides.
    actual, expected = (x.flatten().double().round(decimals=4).sort().values for x in (actual, expected))
    points = torch.cat([actual, expected])
    first, second = (torch.searchsorted(x, points, right=True) / len(x) for x in (actual, expected))
    assert (first - second).abs().max() < math.sqrt(math.log(2e6) / len(actual))


@pytest.fixture(autouse=True)
def seeded_and_exact(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    torch.manual_seed(0)
    xm.set_rng_state(0)


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_distribution(sampler):
    ones = torch.ones(COUNT)
    assert_same_distribution(sampler(ones.to("xla")).cpu(), sampler(ones))


def test_the_comparison_notices_a_slightly_wider_distribution():
    with pytest.raises(AssertionError):
        assert_same_distribution(torch.randn(COUNT) * 1.1, torch.randn(COUNT))


def test_a_seed_repeats_its_draws_and_no_others():
    def draws(seed):
        xm.set_rng_state(seed)
        return [torch.randn(COUNT, device="xla").cpu() for _ in range(2)]

    first, again, other = draws(1), draws(1), draws(2)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    correlations = torch.corrcoef(torch.stack([*first, *other])) - torch.eye(4)
    assert correlations.abs().max() < 5 / math.sqrt(COUNT)


def test_dropout_masks_the_gradient_as_it_masked_the_value():
    x = torch.ones(1000).to("xla").requires_grad_()
    y = F.dropout(x, 0.5)
    value = y.detach().cpu()
    y.sum().backward()
    assert set(value.tolist()) == {0, 2}
    assert torch.equal(x.grad.cpu(), value)


def test_draws_without_replacement_never_repeat():
    assert torch.randperm(5000, device="xla").cpu().sort().values.tolist() == list(range(5000))
    picks = torch.multinomial(WEIGHTS.to("xla").expand(500, -1), 4).cpu()
    assert picks.sort().values.unique(dim=0).tolist() == [[1, 2, 4, 5]]


def test_a_narrow_uniform_never_rounds_up_to_its_open_end():
    values = torch.rand(COUNT, dtype=torch.bfloat16, device="xla").cpu()
    assert 0 <= values.min() < 0.01 < 0.99 < values.max() < 1


def test_a_traced_model_draws_the_same_numbers_at_every_call():
    ones = torch.ones(COUNT)
    traced = trace_silently(lambda x: x + torch.randn_like(x), ones)
    assert_same_distribution(traced(ones), ones + torch.randn(COUNT))
    assert torch.equal(traced(ones), traced(ones))
