"""Each operator forward, backward, and with each of its operands left on the CPU."""

from functools import partial

import torch
import torch.nn.functional as F
from inputs import DEVICE, floats, mask, positive, whole

import torch_xla.core.xla_model as xm


def one(n):
    return [floats(3, n)]


def unit(n):
    return [positive(3, n)]


def two(n):
    return [floats(3, n), positive(3, n)]


def three(n):
    return [floats(3, n), positive(3, n), positive(n)]


def with_scalar(n):
    return [floats(3, n), torch.tensor(0.4)]


def integers(n):
    return [whole(11, 3, n), whole(3, 3, n) + 1]


def masked(n):
    return [floats(3, n), mask(3, n)]


def indexed(n):
    return [floats(3, n), torch.tensor([2, 0])]


def scattered(n):
    return [floats(3, n), whole(3, 1, n), positive(1, n)]


def rows_written(n):
    return [floats(3, n), torch.tensor([2, 0]), positive(2, n)]


def matrices(n):
    return [floats(2, n), positive(n, 3)]


def sequence(n):
    return [floats(1, 2, n)]


def image(n):
    return [floats(1, 2, 4, 2 * n)]


def classes(n):
    return [floats(n, 4), whole(4, n)]


def square(n):
    return [floats(n, 2, 2) * 0.2 + torch.eye(2)]


def normalized(n):
    return [floats(n, 4), positive(4), floats(4)]


def definite(x):
    return x @ x.mT


# Their backward pass is a program too.
DIFFERENTIABLE = {
    "add": (torch.add, two),
    "add with alpha": (lambda x, y: x.add(y, alpha=2.5), two),
    "sub": (torch.sub, two),
    "mul": (torch.mul, two),
    "div": (torch.div, two),
    "pow": (lambda x, y: y**x, two),
    "atan2": (torch.atan2, two),
    "maximum": (torch.maximum, two),
    "fmax": (torch.fmax, two),
    "hypot": (torch.hypot, two),
    "logaddexp": (torch.logaddexp, two),
    "xlogy": (torch.xlogy, two),
    "lerp": (torch.lerp, three),
    "addcmul": (torch.addcmul, three),
    "addcdiv": (torch.addcdiv, three),
    "where": (lambda x, chosen: torch.where(chosen, x, 2.5), masked),
    "masked_fill": (lambda x, chosen: x.masked_fill(chosen, -2.5), masked),
    "index by a mask": (lambda x, chosen: x[chosen], masked),
    "index": (lambda x, rows: x[rows], indexed),
    "index_select": (lambda x, rows: x.index_select(0, rows), indexed),
    "embedding": (lambda table, rows: F.embedding(rows, table), indexed),
    "embedding_bag": (lambda table, rows: F.embedding_bag(rows[None], table, mode="sum"), indexed),
    "gather": (lambda x, at: x.gather(0, at), lambda n: scattered(n)[:2]),
    "scatter_add": (lambda x, at, new: x.scatter_add(0, at, new), scattered),
    "index_add": (lambda x, rows, new: x.index_add(0, rows, new), rows_written),
    "cat": (lambda x, y: torch.cat([x, y]), two),
    "stack": (lambda x, y: torch.stack([x, y]), two),
    "mm": (torch.mm, matrices),
    "einsum": (partial(torch.einsum, "ij,jk->ki"), matrices),
    "matmul in batches": (torch.matmul, lambda n: [floats(2, 2, n), positive(2, n, 3)]),
    "linear": (F.linear, lambda n: [floats(2, n), positive(3, n), floats(3)]),
    "conv1d": (F.conv1d, lambda n: [floats(1, 2, n), positive(3, 2, 2), floats(3)]),
    "conv_transpose2d": (F.conv_transpose2d, lambda n: [*image(n), positive(2, 1, 2, 2)]),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
        lambda n: [floats(1, 1, 3, n) * 0.1, positive(1, 1, 3, n)],
    ),
    "layer_norm": (lambda x, scale, shift: F.layer_norm(x, [4], scale, shift), normalized),
    "group_norm": (lambda x: F.group_norm(x, 1), sequence),
    "rms_norm": (lambda x: F.rms_norm(x, [x.shape[-1]]), one),
    "normalize": (F.normalize, one),
    "cross_entropy": (F.cross_entropy, classes),
    "smoothed cross_entropy": (partial(F.cross_entropy, label_smoothing=0.1), classes),
    "mse_loss": (F.mse_loss, two),
    "l1_loss": (F.l1_loss, two),
    "smooth_l1_loss": (F.smooth_l1_loss, two),
    "huber_loss": (F.huber_loss, two),
    "bce with logits": (F.binary_cross_entropy_with_logits, two),
    "kl_div": (partial(F.kl_div, reduction="batchmean"), two),
    "multi_margin_loss": (F.multi_margin_loss, classes),
    "cosine_similarity": (F.cosine_similarity, two),
    "cdist": (torch.cdist, two),
    "prelu": (F.prelu, lambda n: [floats(n, 2), positive(2)]),
    "grid_sample": (partial(F.grid_sample, align_corners=False), lambda n: [*image(n), floats(1, 2, 2, 2)]),
    "relu": (F.relu, one),
    "gelu": (F.gelu, one),
    "silu": (F.silu, one),
    "mish": (F.mish, one),
    "elu": (F.elu, one),
    "softplus": (F.softplus, one),
    "hardswish": (F.hardswish, one),
    "logsigmoid": (F.logsigmoid, one),
    "glu": (partial(F.glu, dim=1), sequence),
    "softmax": (partial(F.softmax, dim=0), one),
    "logit": (torch.logit, unit),
    "exp2": (torch.exp2, one),
    "sinc": (torch.sinc, unit),
    "lgamma": (torch.lgamma, unit),
    "erfinv": (torch.erfinv, unit),
    "std": (lambda x: x.std(0), one),
    "norm": (torch.linalg.norm, one),
    "logsumexp": (lambda x: x.logsumexp(0), one),
    "max of a dimension": (lambda x: x.max(0).values, one),
    "prod": (lambda x: x.prod(0), unit),
    "cumsum": (lambda x: x.cumsum(0), one),
    "cumprod": (lambda x: x.cumprod(0), unit),
    "nansum": (lambda x: x.nansum(0), one),
    "median of a dimension": (lambda x: x.median(0).values, one),
    "topk": (lambda x: x.topk(2, 0).values, one),
    "roll": (lambda x: x.roll(1, 1), one),
    "tril": (torch.tril, one),
    "repeat": (lambda x: x.repeat(2, 1), one),
    "repeat_interleave by a number": (lambda x: x.repeat_interleave(2, 0), one),
    "unfold a dimension": (lambda x: x.unfold(0, 2, 1), one),
    "reflection pad": (lambda x: F.pad(x, (1, 1), "reflect"), sequence),
    "circular pad": (lambda x: F.pad(x, (1, 1), "circular"), sequence),
    "max_pool2d": (partial(F.max_pool2d, kernel_size=2), image),
    "dilated max_pool2d": (partial(F.max_pool2d, kernel_size=2, dilation=2), image),
    "avg_pool2d": (partial(F.avg_pool2d, kernel_size=2), image),
    "avg_pool2d with a ceiling": (partial(F.avg_pool2d, kernel_size=2, ceil_mode=True), image),
    "even adaptive pool": (partial(F.adaptive_avg_pool2d, output_size=2), image),
    "uneven adaptive pool": (partial(F.adaptive_avg_pool2d, output_size=(3, 2)), image),
    "uneven adaptive max pool": (partial(F.adaptive_max_pool2d, output_size=(3, 2)), image),
    "nearest upsampling": (partial(F.interpolate, scale_factor=2.0), image),
    "bilinear upsampling": (partial(F.interpolate, scale_factor=2.0, mode="bilinear"), image),
    "bicubic upsampling": (partial(F.interpolate, scale_factor=2.0, mode="bicubic"), image),
    "linear upsampling": (partial(F.interpolate, scale_factor=2.0, mode="linear"), sequence),
    "pixel_unshuffle": (partial(F.pixel_unshuffle, downscale_factor=2), image),
    "patches": (partial(F.unfold, kernel_size=2), image),
}

OTHERS = {
    "add a scalar tensor": (torch.add, with_scalar),
    "compare with a scalar tensor": (torch.gt, with_scalar),
    "where with a scalar tensor": (lambda x, y: torch.where(x > 0, x, y), with_scalar),
    "masked_fill with a scalar tensor": (lambda x, y: x.masked_fill(x > 0, y), with_scalar),
    "minimum with a scalar tensor": (torch.minimum, with_scalar),
    "fill with a scalar tensor": (lambda x, y: x.fill_(y), with_scalar),
    "add in place": (lambda x, y: x.add_(y), two),
    "copy": (lambda x, y: x.copy_(y), two),
    "eq": (torch.eq, integers),
    "less": (torch.lt, two),
    "logical_and": (torch.logical_and, integers),
    "bitwise_and": (torch.bitwise_and, integers),
    "shift": (lambda x, y: x << y, integers),
    "bitwise_left_shift": (torch.bitwise_left_shift, integers),
    "floor division": (lambda x, y: x // y, integers),
    "remainder": (torch.remainder, integers),
    "fmod": (torch.fmod, integers),
    "gcd": (torch.gcd, integers),
    "isin": (torch.isin, integers),
    "equal": (torch.equal, integers),
    "allclose": (torch.allclose, two),
    "clamp between tensors": (lambda x, y: x.clamp(max=y), two),
    "copysign": (torch.copysign, two),
    "masked_select": (torch.masked_select, masked),
    "assign by a mask": (lambda x, chosen: x.index_put_((chosen,), x.new_full((), 2.5)), masked),
    "index_put": (lambda x, rows, new: x.index_put_((rows,), new), rows_written),
    "index_copy": (lambda x, rows, new: x.index_copy(0, rows, new), rows_written),
    "index_fill": (lambda x, rows: x.index_fill(0, rows, 2.5), indexed),
    "take": (torch.take, indexed),
    "scatter": (lambda x, at, new: x.scatter(0, at, new), scattered),
    "scatter_reduce to the largest": (lambda x, at, new: x.scatter_reduce(0, at, new, "amax"), scattered),
    "scatter_reduce to the mean": (lambda x, at, new: x.scatter_reduce(0, at, new, "mean"), scattered),
    "cat onto an empty tensor": (lambda x, y: torch.cat([x, y]), lambda n: [torch.zeros(0), floats(n)]),
    "scaled addmm": (lambda x, y: torch.addmm(y[0], x, y, alpha=0.5), matrices),
    "mv": (torch.mv, lambda n: [floats(2, n), positive(n)]),
    "addmv": (torch.addmv, lambda n: [floats(2), floats(2, n), positive(n)]),
    "dot": (torch.dot, lambda n: [floats(n), positive(n)]),
    "outer": (torch.outer, lambda n: [floats(2), positive(n)]),
    "cross": (partial(torch.linalg.cross, dim=0), two),
    "weighted cross_entropy": (F.cross_entropy, lambda n: [*classes(n), positive(4)]),
    "batch_norm": (lambda x, mean, spread: F.batch_norm(x, spread, mean), normalized),
    "bucketize": (torch.bucketize, lambda n: [floats(n), torch.tensor([-0.5, 0.25])]),
    "inverse": (torch.linalg.inv, square),
    "det": (torch.linalg.det, square),
    "cholesky": (lambda x: torch.linalg.cholesky(definite(x)), square),
    "solve": (lambda x: torch.linalg.solve(x, x + 2.5), square),
    "argmax": (lambda x: x.argmax(0), one),
    "aminmax": (lambda x: tuple(x.aminmax(dim=0)), one),
    "cummin": (lambda x: x.cummin(0).values, one),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), one),
    "cumprod of integers": (lambda x: x.cumprod(0), lambda n: integers(n)[1:]),
    "mode": (lambda x: x.mode(0).values, lambda n: integers(n)[:1]),
    "unique": (torch.unique, lambda n: integers(n)[:1]),
    "unique_consecutive": (torch.unique_consecutive, lambda n: integers(n)[:1]),
    "bincount": (torch.bincount, lambda n: [whole(5, n)]),
    "one_hot": (partial(F.one_hot, num_classes=5), lambda n: [whole(5, n)]),
    "one_hot of unknown width": (F.one_hot, lambda n: [whole(5, n)]),
    "count_nonzero": (torch.count_nonzero, lambda n: [mask(n)]),
    "where of one argument": (torch.where, lambda n: [mask(n)]),
    "any": (lambda x: bool(x.any()), lambda n: [mask(n)]),
    "round to decimals": (partial(torch.round, decimals=1), one),
    "isfinite": (torch.isfinite, one),
    "signbit": (torch.signbit, one),
    "nan_to_num": (lambda x: x.log().nan_to_num(), one),
    "histc": (partial(torch.histc, bins=3), one),
    "magnitudes of a spectrum": (lambda x: torch.fft.rfft(x, dim=0).abs(), one),
    "triu_indices": (lambda x: torch.triu_indices(2, x.shape[1], device=x.device), one),
    "eye": (lambda x: torch.eye(2, x.shape[1], device=x.device), one),
    "linspace": (lambda x: torch.linspace(0, 1, x.shape[1], device=x.device), one),
    "logspace": (lambda x: torch.logspace(0, 1, x.shape[1], device=x.device), one),
    "dropout": (lambda x: F.dropout(x, 0.3).isfinite(), one),
    "randn_like": (lambda x: torch.randn_like(x).isfinite(), one),
    "normal from a generator": (lambda x: x.normal_(generator=torch.Generator()).isfinite(), one),
    "randperm": (lambda x: torch.randperm(x.shape[1], device=x.device).sum(), one),
    "one sample": (lambda x: torch.multinomial(x, 1) >= 0, unit),
    "samples without replacement": (lambda x: torch.multinomial(x, 2) >= 0, unit),
}


def forward(function, make, size, on_cpu=None):
    return function(*(x if i == on_cpu else x.to(DEVICE) for i, x in enumerate(make(size))))


def backward(function, make, size):
    tensors = [x.to(DEVICE).requires_grad_(x.is_floating_point()) for x in make(size)]
    function(*tensors).square().sum().backward()
    xm.mark_step()
    return [x.grad for x in tensors]


PROGRAMS = {}
for name, (function, make) in (DIFFERENTIABLE | OTHERS).items():
    PROGRAMS[name] = partial(forward, function, make)
    if name in DIFFERENTIABLE:
        PROGRAMS[f"{name}, backward"] = partial(backward, function, make)
    for position in range(count) if (count := len(make(3))) > 1 else ():
        PROGRAMS[f"{name}, operand {position} on the CPU"] = partial(forward, function, make, on_cpu=position)

# These end the process of torch-xla.
del PROGRAMS["embedding_bag, operand 0 on the CPU"], PROGRAMS["dilated max_pool2d, backward"]
