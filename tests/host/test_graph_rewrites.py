"""The host's rewrites change no value. Each case is large or shaped enough to set one off."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_neuronx
from support import EXACT, relative_error


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(function, *shapes):
    traced = torch_neuronx.trace(function, tuple(map(torch.zeros, shapes)), compiler_args=EXACT)
    inputs = tuple(map(torch.randn, shapes))
    with torch.no_grad():
        torch.testing.assert_close(traced(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)


def by_hand(q, k, v, bias):
    scores = q @ k.transpose(-1, -2) / 3 + bias
    weights = scores.softmax(-1)
    return weights @ v, weights[..., :5, :]


@pytest.mark.parametrize(
    ("attend", "extra"),
    [
        (lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True) + _, (1,)),
        (lambda q, k, v, keys: F.scaled_dot_product_attention(q, k, v, keys > 0), (2, 1, 1, 901)),
        (F.scaled_dot_product_attention, (1, 3, 803, 901)),
        (lambda q, k, v, gain: ((q @ k.mT).tanh() * gain) @ v, (2, 3, 803, 1)),
        (lambda q, k, v, gain: (q @ k.mT * gain).softmax(-2) @ v, (3, 1, 1)),
        (by_hand, (803, 901)),
    ],
    ids=["causal", "padded", "biased", "scaled rows", "softmax down columns", "weights returned"],
)
def test_long_attention(attend, extra):
    assert_matches(attend, (2, 3, 803, 8), (2, 3, 901, 8), (2, 3, 901, 6), extra)


def test_long_attention_keeps_the_devices_rounding():
    def attend(q, k, v, rounded=lambda x: x):
        return rounded((rounded(q) @ rounded(k).mT).softmax(-1)) @ rounded(v)

    inputs = tuple(torch.randn(3, 5, 1000, 8))
    actual = torch_neuronx.trace(attend, inputs)(*inputs)
    assert relative_error(actual, attend(*inputs, lambda x: x.bfloat16().float())) < 1e-4
    assert relative_error(actual, attend(*inputs)) > 1e-3


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(6, 6, 3, padding=1, groups=6), (2, 6, 9, 8)),
        (lambda: nn.Conv2d(6, 18, (19, 7), (2, 1), (3, 2), (2, 1), groups=6), (2, 6, 45, 12)),
        (lambda: nn.Conv1d(4, 4, 130, stride=3, dilation=2, groups=4), (1, 4, 300)),
        (lambda: nn.Conv3d(2, 2, (3, 44, 3), padding=2, groups=2), (1, 2, 5, 47, 8)),
        (lambda: nn.ConvTranspose2d(4, 8, 8, stride=4, padding=2, groups=4), (1, 4, 5, 6)),
        (lambda: nn.Conv2d(6, 5, 1, stride=2, padding=1), (2, 6, 9, 8)),
        (lambda: nn.ConvTranspose1d(3, 4, 1, stride=3, output_padding=1), (2, 3, 7)),
    ],
)
def test_depthwise_and_pointwise_convolutions(layer, shape):
    assert_matches(layer(), shape)


def test_operators_between_convolutions():
    first, second = nn.Conv2d(3, 4, 3), nn.Conv2d(7, 2, 3)

    def function(x, gain):
        y = F.pad(first(x), (1, 1, 2, 0)).flip(2) * gain
        joined = F.max_pool2d(torch.cat([x, y], 1)[:, :, 1:, ::2], (2, 1))
        return second(joined), joined.amax(2), joined.sum((0, 3)), y.permute(0, 3, 1, 2) + 1

    assert_matches(function, (2, 3, 12, 10), (4, 1, 10))


def test_slices_of_a_tensor_that_was_written_in_parts():
    def function(x):
        y = x * 2
        y[:, 2:5].neg_()
        y[1:3, 6:].add_(1)
        y[:, 4:6].mul_(3)
        inside, outside, across = (y[:, 4:6], y[1:3, 7::2], y[2, 2:4]), y[:, :2], (y[:, 3:5], y[:2, 6:])
        return [part + 0 for part in (*inside, outside, *across)]

    x = torch.arange(40.0).view(4, 10)
    torch.testing.assert_close(list(torch_neuronx.trace(function, x)(x)), function(x))


@pytest.mark.parametrize(
    "spans", [[(4, 9), (0, 4)], [(0, 2), None, (5, 9), (2, 5)], [(0, 5), (4, 8), (8, 9)]]
)
def test_sums_of_padded_slices(spans):
    def function(x):
        def part(n, start, end):
            if n % 2:
                return torch.nn.functional.pad(x[:, : end - start] * n, (start, 9 - end))
            return torch.ops.aten.slice_backward(x[:, : end - start] + n, x.shape, 1, start, end, 1)

        first, *others = (x if span is None else part(n, *span) for n, span in enumerate(spans))
        return sum(others, first)

    x = torch.arange(27.0).view(3, 9)
    assert torch.equal(torch_neuronx.trace(function, x)(x), function(x))
