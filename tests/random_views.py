"""Random views. Each function takes a generator and a tensor, and gives a function that fits the tensor."""

import torch


def any_dim(rng, x):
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
    dim = any_dim(rng, x)
    index = rng.randrange(-x.shape[dim], x.shape[dim])
    return lambda t: t.select(dim, index)


def _permute(rng, x):
    order = rng.sample(range(x.dim()), x.dim())
    return lambda t: t.permute(order)


def _shares_memory(x, y):
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


def _view(rng, x):
    shape, rest = [], x.numel()
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= shape[-1]
    method = rng.choice([torch.Tensor.view, torch.Tensor.reshape])
    if not _shares_memory(x, method(x, (*shape, rest))):
        return lambda t: method(t, (*shape, rest)).clone()  # The device would make no copy.
    return lambda t: method(t, (*shape, rest))


def _diagonal(rng, x):
    arguments = rng.randint(-1, 1), *rng.sample(range(x.dim()), 2)
    return lambda t: t.diagonal(*arguments)


def _unfold(rng, x):
    dim = any_dim(rng, x)
    size, step = rng.randint(1, x.shape[dim]), rng.randint(1, 3)
    return lambda t: t.unfold(dim, size, step)


def _expand(rng, x):
    dim = rng.randint(0, x.dim())
    shape = (*x.shape[:dim], rng.randint(1, 3), *x.shape[dim:])
    return lambda t: t.unsqueeze(dim).expand(shape)


def _chunk(rng, x):
    dim, which = any_dim(rng, x), rng.choice([0, -1])
    return lambda t: t.chunk(2, dim)[which]


def _as_strided(rng, x):
    if not x.is_contiguous() or (x._is_view() and not x._base.is_contiguous()):
        raise ValueError("Strides count in the order that the device shows, which is not the CPU's")
    sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
    strides, offset = [rng.randint(0, 13) for _ in sizes], rng.randint(0, 9)
    return lambda t: t.as_strided(sizes, strides, offset)


def _in_place_metadata(rng, x):
    first, second = any_dim(rng, x), any_dim(rng, x)
    return lambda t: t.detach().transpose_(first, second).unsqueeze_(first).squeeze_()


def _copy(rng, x):
    return lambda t: t.clone(memory_format=torch.contiguous_format)


VIEWS = [
    *[_slice, _view, _permute] * 2,
    *[_select, _diagonal, _unfold, _expand, _chunk, _as_strided, _in_place_metadata, _copy],
]


def overlaps(x):
    """PyTorch leaves a write to such a view undefined."""
    storage = torch.arange(x.untyped_storage().nbytes() // x.element_size())
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).unique().numel() < x.numel()
