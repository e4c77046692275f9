"""Python numbers that change, views, reads, and what else a script asks of a tensor."""

import copy
import io
import pickle
from functools import partial

import torch
import torch.nn.functional as F
from inputs import DEVICE, floats, on_device, whole

import torch_xla.core.xla_model as xm

WITH_A_NUMBER = {
    "add": lambda x, v: x + v,
    "subtract from": lambda x, v: v - x,
    "multiply": lambda x, v: x * v,
    "multiply in place": lambda x, v: x.mul_(v),
    "divide": lambda x, v: x / (v + 1),
    "floor divide": lambda x, v: x // (v + 1),
    "remainder": lambda x, v: x % (v + 1),
    "alpha": lambda x, v: x.add(x, alpha=v),
    "addcmul": lambda x, v: x.addcmul(x, x, value=v),
    "lerp": lambda x, v: x.lerp(x * x, v),
    "exponent": lambda x, v: x.abs() ** v,
    "base": lambda x, v: (v + 2) ** x,
    "compare": lambda x, v: x * 4 > v,
    "clamp": lambda x, v: x.clamp(min=-v),
    "where": lambda x, v: torch.where(x > 0, x, v),
    "masked_fill": lambda x, v: x.masked_fill(x > 0, v),
    "fill": lambda x, v: x.fill_(v),
    "full": lambda x, v: torch.full(x.shape, v, device=DEVICE) * x,
    "assign": lambda x, v: x.__setitem__(0, v) or x,
    "scalar tensor": lambda x, v: x * torch.tensor(float(v), device=DEVICE),
    "pad": lambda x, v: F.pad(x, (1, 1), value=v),
    "dropout": lambda x, v: F.dropout(x, (v + 1) / 10).isfinite(),
    "leaky_relu": lambda x, v: F.leaky_relu(x, v),
    "twice": lambda x, v: x * v + 3,
}
NUMBERS = {"other floats": (2.5, 3.5, 4.5), "from zero": (0, 1, 2, 3, 4.0)}


def changing(function, numbers, size):
    x = on_device(size)
    for number in numbers:
        result = function(x, number)
        xm.mark_step()
    return result


VIEWS = {
    "row": lambda x: x[1],
    "column": lambda x: x[:, 2],
    "slice": lambda x: x[1:, ::2],
    "transpose": lambda x: x.t(),
    "flatten": lambda x: x.flatten(),
    "unsqueeze": lambda x: x[None],
    "chunk": lambda x: x.chunk(2)[1],
    "diagonal": lambda x: x.diagonal(),
    "row of a transpose": lambda x: x.t()[3],
    "contiguous transpose": lambda x: x.t().contiguous(),
    "reshaped transpose": lambda x: x.t().reshape(-1),
    "viewed slice": lambda x: x[:, 1:].view(-1)[2:],
    "detached row": lambda x: x[2].detach(),
}


def read_after_the_step(view, size):
    x = on_device(4, size) * 2.5
    xm.mark_step()
    return view(x)


def read_before_its_base(view, size):
    x = on_device(4, size) * 2.5
    return view(x).cpu(), x


def read_twice(view, size):
    part = view(on_device(4, size))
    return part.cpu(), part


def alive_at_the_step(view, size):
    part = view(on_device(4, size) * 2.5)
    xm.mark_step()
    return part


def written(view, size):
    x = on_device(4, size)
    view(x).add_(2.5)
    xm.mark_step()
    return x


def after_its_base_changed(view, size):
    x = on_device(4, size)
    part = view(x)
    x += 2.5
    return part


def layout(view, size):
    part = view(on_device(4, size))
    return part.is_contiguous(), part.stride()


def stepping(function, size):
    x, row = on_device(5, size), on_device(size)
    for index in range(4):
        result = function(x, row, index)
        xm.mark_step()
    return result


def saved(data, **options):
    file = io.BytesIO()
    torch.save(data, file, **options)
    return io.BytesIO(file.getvalue())


def in_inference_mode(function, size):
    x = on_device(2, size)
    with torch.inference_mode():
        return function(x).cpu()


def with_data(tensor, data):
    tensor.data = data
    return tensor.device.type, tensor


def transposed_in_place(size):
    x = on_device(2, size).t_()
    return x.is_contiguous(), x


def gradients_of_views(function, size):
    """Neither gradient may share memory with the other, nor with a broadcast."""
    a, b = (on_device(2, size).requires_grad_() for _ in range(2))
    for _ in range(2):
        function(a, b).backward()
    a.grad.mul_(2.5)
    xm.mark_step()
    return a.grad, b.grad


def shared_gradient(a, b):
    left, right = a * 2.5, b * 3.5
    return ((left.t() + right.t()) * (left * right).t()).sum() + left.sum()


OTHERS = {
    "a moving row": partial(stepping, lambda x, row, i: x[i] * 2.5),
    "a moving view": partial(stepping, lambda x, row, i: x[i]),
    "a moving write": partial(stepping, lambda x, row, i: x.__setitem__(i, row) or x),
    "a growing slice": partial(stepping, lambda x, row, i: x[: i + 1].sum(0)),
    "a row by a tensor": partial(stepping, lambda x, row, i: x.index_select(0, torch.tensor([i]).to(DEVICE))),
    "a row by a scalar tensor": partial(stepping, lambda x, row, i: x[torch.tensor(i + 1).to(DEVICE)] * 2.5),
    "a write by a tensor": partial(
        stepping, lambda x, row, i: x.index_copy_(0, torch.tensor([i]).to(DEVICE), row[None])
    ),
    "a moving range": partial(stepping, lambda x, row, i: torch.arange(i, i + len(row), device=DEVICE) * row),
    "a read of an upload": lambda n: on_device(n),
    "a read of a clone": lambda n: on_device(n).clone(),
    "a read of zeros": lambda n: torch.zeros(n, device=DEVICE),
    "a converted upload": lambda n: floats(n).to(DEVICE, torch.bfloat16),
    "a conversion": lambda n: on_device(n).bfloat16(),
    "elements one by one": lambda n: [x.item() for x in whole(5, 3, n).to(DEVICE)[:, 1]],
    "a list": lambda n: (whole(5, n).to(DEVICE) + 2).tolist()[:3],
    "a text": lambda n: "xla:0" in str(on_device(n) * 2.5),
    "a format": lambda n: f"{on_device(n).max():.1f}",
    "a branch": lambda n: 1 if on_device(n).sum() > -5 else 0,
    "a view as integers": lambda n: on_device(n).view(torch.int32) > 0,
    "strides by hand": lambda n: on_device(3, n).t().as_strided((2, 2), (1, 2)),
    "empty_strided": lambda n: torch.empty_strided((2, n), (1, 2), device=DEVICE).stride(),
    "channels last": lambda n: on_device(1, 2, 2, n).to(memory_format=torch.channels_last).stride(),
    "a broadcast's strides": lambda n: on_device(1, n).expand(3, n).stride(),
    "transposed in place": transposed_in_place,
    "gradients of sums": partial(gradients_of_views, lambda a, b: a.sum() + b.sum()),
    "gradients of transposes": partial(gradients_of_views, lambda a, b: (a.t() + b.t()).square().sum()),
    "gradients that meet": partial(gradients_of_views, shared_gradient),
    "numpy": lambda n: on_device(n).numpy(),
    "an address": lambda n: on_device(n).data_ptr(),
    "a storage's address": lambda n: on_device(n).untyped_storage().data_ptr(),
    "a storage's size": lambda n: on_device(n).untyped_storage().nbytes(),
    "shared memory": lambda n: on_device(n).share_memory_(),
    "pinned memory": lambda n: on_device(n).pin_memory(),
    "a generator": lambda n: torch.Generator(device=DEVICE),
    "torch.xla": lambda n: hasattr(torch, "xla"),
    "fork_rng": lambda n: torch.random.fork_rng(device_type="xla").__enter__(),
    "deepcopy": lambda n: copy.deepcopy(on_device(n) * 2.5),
    "pickle": lambda n: pickle.loads(pickle.dumps(on_device(n) * 2.5)).device.type,
    "load": lambda n: torch.load(saved(on_device(n))).device.type,
    "load on the CPU": lambda n: torch.load(saved(on_device(n) * 2.5), map_location="cpu"),
    "load onto the device": lambda n: torch.load(saved(floats(n)), map_location=DEVICE),
    "load device tensors onto the device": lambda n: torch.load(saved(on_device(n)), map_location="xla"),
    "load no tensor onto the device": lambda n: torch.load(saved([n]), map_location="xla"),
    "data from the device": lambda n: with_data(floats(n), on_device(n)),
    "data from the CPU": lambda n: with_data(on_device(n), floats(n)),
    "data of another shape": lambda n: with_data(on_device(n), on_device(2, n)),
    "arithmetic in inference mode": partial(in_inference_mode, lambda x: x * 2.5),
    "a view in inference mode": partial(in_inference_mode, lambda x: x[0]),
    "a result's view in inference mode": partial(in_inference_mode, lambda x: (x * 2.5).t()),
}

USES = (
    read_after_the_step,
    read_before_its_base,
    read_twice,
    alive_at_the_step,
    written,
    after_its_base_changed,
    layout,
)
PROGRAMS = {
    **{
        f"{name}, numbers: {kind}": partial(changing, function, numbers)
        for name, function in WITH_A_NUMBER.items()
        for kind, numbers in NUMBERS.items()
    },
    **{
        f"view: {name}, {use.__name__.replace('_', ' ')}": partial(use, view)
        for name, view in VIEWS.items()
        for use in USES
    },
    **{f"tensor: {name}": program for name, program in OTHERS.items()},
}
