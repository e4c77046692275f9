"""Random programs of views and in-place writes, which must alias as they do in eager PyTorch."""

import math
import random

import pytest
import torch

from against_eager import trace_silently
from random_views import VIEWS, overlaps

PROGRAMS_PER_TRACE = 8
STEPS = 14


def _numbered(t):
    return torch.arange(t.numel(), device=t.device, dtype=t.dtype).view(t.shape)


def _assign_rows(t):
    t[torch.tensor([-1, 0], device=t.device)[: len(t)]] = 7


def _assign_masked(t):
    t = torch.atleast_1d(t)
    t[t % 3 == 0] = -5


WRITES = [
    lambda t: t.add_(_numbered(t)),
    lambda t: t.copy_(_numbered(t) - t.amax()),
    lambda t: t.copy_(t.flip(0)),
    lambda t: t.fill_(3),
    lambda t: t.neg_(),
    lambda t: t.cumsum_(0).remainder_(97) if t.numel() else t,
    lambda t: torch.sub(_numbered(t), t, out=t),
    lambda t: t.view(torch.int32).bitwise_xor_(1 << 22).view(t.dtype).clamp_(-999, 999).round_(),
    _assign_rows,
    _assign_masked,
]


def _apply(step, tensors):
    position, function, is_write = step
    result = function(tensors[position])
    if not is_write:
        tensors.append(result)


def _random_program(rng):
    """An input, and steps that eager PyTorch accepts."""
    shape = [rng.choice([1, 2, 3, 4, 5, 6]) for _ in range(rng.randint(1, 4))]
    x = torch.tensor(rng.sample(range(2000), math.prod(shape)), dtype=torch.float32).view(shape)
    tensors, steps = [x.clone()], []
    while len(steps) < STEPS:
        position = rng.choice([-1, rng.randrange(len(tensors))])
        chosen, is_write = tensors[position], rng.random() < 0.35
        if is_write and overlaps(chosen):
            continue
        try:
            step = position, rng.choice(WRITES) if is_write else rng.choice(VIEWS)(rng, chosen), is_write
            _apply(step, tensors)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        steps.append(step)
    return x, steps


@pytest.mark.parametrize("seed", range(8))
def test_views_and_writes_alias_as_in_eager(seed):
    rng = random.Random(seed)
    inputs, programs = zip(*(_random_program(rng) for _ in range(PROGRAMS_PER_TRACE)), strict=True)

    def run(*inputs):
        alive = [[x.clone()] for x in inputs]
        for tensors, steps in zip(alive, programs, strict=True):
            for step in steps:
                _apply(step, tensors)
        return inputs, tuple(map(tuple, alive))

    traced = trace_silently(run, tuple(map(torch.zeros_like, inputs)))
    torch.testing.assert_close(traced(*inputs), run(*inputs), rtol=0, atol=0)


def test_a_view_keeps_the_value_that_was_read_before_a_write():
    def swap_rows(x):
        x = x.clone()
        first = x[0].clone()
        x[0], x[1] = x[1], first
        return x, first

    x = torch.arange(6.0).view(2, 3)
    torch.testing.assert_close(trace_silently(swap_rows, torch.zeros(2, 3))(x), (x.flip(0), x[0]))


@pytest.mark.parametrize("strides", [(8, 13, 0), (2, 1, 1)], ids=["repeated", "overlapping"])
def test_a_write_reaches_the_base_through_a_view_that_overlaps_itself(strides):
    def written(x):
        x = x.clone()
        x.as_strided((2, 2, 4), strides, 8).diagonal(-1, 2, 1)[:1].fill_(-1)
        x.as_strided((2, 2, 4), strides, 40).diagonal(-1, 2, 1).fill_(-2)
        return x

    x = torch.arange(100.0).view(5, 5, 4)
    assert torch.equal(trace_silently(written, x)(x), written(x))
