"""Random programs of views and in-place writes, which must alias as they do in eager PyTorch."""

import math
import random

import pytest
import torch

from against_eager import trace_silently

PROGRAMS_PER_TRACE = 8
STEPS = 14


def _dim(rng, x):
    return rng.randrange(-x.dim(), x.dim())


def _slice(rng, x):
    starts = [rng.randrange(max(size - 1, 1)) for size in x.shape]
    index = tuple(
        slice(start, rng.choice([None, None, start + 2, -1]), rng.choice([1, 1, 2, 3]))
        if rng.random() < 0.6
        else slice(None)
        for start in starts
    )
    return lambda t: t[index]


def _select(rng, x):
    dim = _dim(rng, x)
    index = rng.randrange(-x.shape[dim], x.shape[dim])
    return lambda t: t.select(dim, index)


def _permute(rng, x):
    order = rng.sample(range(x.dim()), x.dim())
    return lambda t: t.permute(order)


def _view(rng, x):
    shape, rest = [], x.numel()
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= shape[-1]
    method = rng.choice([torch.Tensor.view, torch.Tensor.reshape])
    return lambda t: method(t, (*shape, rest))


def _diagonal(rng, x):
    arguments = rng.randint(-1, 1), *rng.sample(range(x.dim()), 2)
    return lambda t: t.diagonal(*arguments)


def _unfold(rng, x):
    dim = _dim(rng, x)
    size, step = rng.randint(1, x.shape[dim]), rng.randint(1, 3)
    return lambda t: t.unfold(dim, size, step)


def _expand(rng, x):
    dim = rng.randint(0, x.dim())
    shape = (*x.shape[:dim], rng.randint(1, 3), *x.shape[dim:])
    return lambda t: t.unsqueeze(dim).expand(shape)


def _chunk(rng, x):
    dim, which = _dim(rng, x), rng.choice([0, -1])
    return lambda t: t.chunk(2, dim)[which]


def _as_strided(rng, x):
    sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    strides, offset = [rng.randint(0, 13) for _ in sizes], rng.randint(0, 9)
    return lambda t: t.as_strided(sizes, strides, offset)


def _in_place_metadata(rng, x):
    first, second = _dim(rng, x), _dim(rng, x)
    return lambda t: t.detach().transpose_(first, second).unsqueeze_(first).squeeze_()


def _copy(rng, x):
    return lambda t: t.clone(memory_format=torch.contiguous_format)


VIEWS = [
    *[_slice, _view, _permute] * 2,
    *[_select, _diagonal, _unfold, _expand, _chunk, _as_strided, _in_place_metadata, _copy],
]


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
    lambda t: t.cumsum_(0).remainder_(97),
    lambda t: torch.sub(_numbered(t), t, out=t),
    lambda t: t.view(torch.int32).bitwise_xor_(1 << 22).view(t.dtype).clamp_(-999, 999).round_(),
    _assign_rows,
    _assign_masked,
]


def _overlaps(x):
    """PyTorch leaves a write to such a view undefined."""
    storage = torch.arange(x.untyped_storage().nbytes() // x.element_size())
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).unique().numel() < x.numel()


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
        if is_write and _overlaps(chosen):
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
