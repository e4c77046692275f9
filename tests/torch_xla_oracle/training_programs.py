"""Optimizers, schedulers, habits of training loops, layers, and moves of modules."""

import copy
from functools import partial

import torch
import torch.utils.checkpoint
from inputs import DEVICE, floats, initialized, on_device
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import torch_xla.core.xla_model as xm
import torch_xla.utils.checkpoint

SGD = partial(optim.SGD, lr=0.0013)


def network(size):
    return initialized(nn.Sequential(nn.Linear(size, 3), nn.Tanh(), nn.Linear(3, 1)))


def train(size, optimizer=SGD, schedule=None, each=None, call=nn.Module.__call__, every=1):
    model = network(size).to(DEVICE)
    optimizer = optimizer(model.parameters())
    schedule = schedule and schedule(optimizer)
    for step in range(1, 5):
        loss = (call(model, on_device(2, size) * 0.1) - 2).square().mean()
        loss.backward()
        if each:
            each(model, loss)
        if step % every == 0:
            optimizer.step()
            optimizer.zero_grad()
        if schedule:
            schedule.step()
        xm.mark_step()
    return model[2].weight


OPTIMIZERS = {
    "SGD": SGD,
    "SGD with momentum": partial(SGD, momentum=0.9, weight_decay=0.01),
    "Nesterov": partial(SGD, momentum=0.9, nesterov=True),
    "Adam": optim.Adam,
    "AdamW": optim.AdamW,
    "AMSGrad": partial(optim.Adam, amsgrad=True),
    "AdamW in lists": partial(optim.AdamW, foreach=True),
    "capturable AdamW": partial(optim.AdamW, capturable=True),
    "fused AdamW": partial(optim.AdamW, fused=True),
    "fused SGD": partial(SGD, fused=True),
    "Adagrad": optim.Adagrad,
    "Adadelta": optim.Adadelta,
    "Adamax": optim.Adamax,
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "RMSprop": optim.RMSprop,
    "Adafactor": optim.Adafactor,
}
SCHEDULES = {
    "steps": partial(schedules.StepLR, step_size=2),
    "exponential": partial(schedules.ExponentialLR, gamma=0.7),
    "cosine": partial(schedules.CosineAnnealingLR, T_max=9),
    "cosine to zero": partial(schedules.CosineAnnealingLR, T_max=3),
    "linear": schedules.LinearLR,
    "warm-up from zero": partial(schedules.LambdaLR, lr_lambda=lambda step: step / 7),
    "one cycle": partial(schedules.OneCycleLR, max_lr=0.01, total_steps=9, cycle_momentum=False),
}


def checkpointed(checkpoint, **options):
    return {"call": lambda model, x: checkpoint(model, x.requires_grad_(), **options)}


def autocast(model, x):
    with torch.autocast("xla", dtype=torch.bfloat16):
        return model(x * 0).float()


HABITS = {
    "reading the loss": {"each": lambda model, loss: loss.item()},
    "reading the detached loss": {"each": lambda model, loss: loss.detach().cpu()},
    "checking for NaN": {"each": lambda model, loss: bool(loss.isnan())},
    "a closure": {"each": lambda model, loss: xm.add_step_closure(float, [loss])},
    "reading each gradient": {"each": lambda model, loss: [p.grad.norm().item() for p in model.parameters()]},
    "clipping the norm": {"each": lambda model, loss: nn.utils.clip_grad_norm_(model.parameters(), 0.7)},
    "clipping in lists": {
        "each": lambda model, loss: nn.utils.clip_grad_norm_(model.parameters(), 0.7, foreach=True)
    },
    "clipping values": {"each": lambda model, loss: nn.utils.clip_grad_value_(model.parameters(), 0.7)},
    "a step before the update": {"each": lambda model, loss: xm.mark_step()},
    "accumulating": {"every": 2},
    "autocast": {"call": autocast},
    "torch-xla's checkpoint": checkpointed(torch_xla.utils.checkpoint.checkpoint),
    "torch-xla's checkpoint, not reentrant": checkpointed(
        torch_xla.utils.checkpoint.checkpoint, use_reentrant=False
    ),
    "PyTorch's checkpoint": checkpointed(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "PyTorch's reentrant checkpoint": checkpointed(torch.utils.checkpoint.checkpoint, use_reentrant=True),
}

LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 2, batch_first=True),
    "GRU": lambda: nn.GRU(4, 2, batch_first=True),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True, norm_first=True),
    "batch norm": lambda: nn.BatchNorm1d(2),
    "instance norm": lambda: nn.InstanceNorm1d(2, affine=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
}


def through(make, size):
    layer = initialized(make()).to(DEVICE)
    for _ in range(2):
        result = layer(on_device(size, 2, 4))
        loss = (result[0] if isinstance(result, tuple) else result).square().mean()
        loss.backward()
        xm.mark_step()
    return loss


def keeps_parameter(start, move, size):
    layer = nn.Linear(size, 1).to(start)
    weight = layer.weight
    weight.mark = True
    move(layer)
    return layer.weight is weight, hasattr(layer.weight, "mark"), layer.weight.device.type


def tied(size, again=False):
    model = initialized(nn.Sequential(nn.Embedding(size, 2), nn.Linear(2, size, bias=False)))
    model[1].weight = model[0].weight
    model.to(DEVICE)
    if again:
        model[1].weight = model[0].weight
    optimizer = SGD(model.parameters(), lr=0.3)
    model(torch.tensor([1]).to(DEVICE)).square().mean().backward()
    optimizer.step()
    xm.mark_step()
    return model[0].weight is model[1].weight, model[0].weight, model[1].weight


def optimizer_before(start, move, size):
    model = network(size).to(start)
    optimizer = SGD(model.parameters(), lr=0.3)
    move(model)(on_device(2, size) * 0.1).sum().backward()
    optimizer.step()
    xm.mark_step()
    return model[2].weight


def moved_with_gradients(size):
    model = network(size)
    model(floats(2, size) * 0.1).sum().backward()
    return model.to(DEVICE)[2].weight.grad


def shared_module(size):
    layer = nn.Linear(size, 1)
    model = nn.Sequential(layer, layer).to(DEVICE)
    return len(list(model.parameters()))


def plain_attribute(size):
    model = network(size)
    model.table = floats(size)
    return model.to(DEVICE).table.device.type


def loaded(assign, size):
    model = nn.Sequential(nn.Linear(size, 3), nn.Tanh(), nn.Linear(3, 1)).to(DEVICE)
    model.load_state_dict(network(size).state_dict(), assign=assign)
    return model(on_device(2, size) * 0.1)


def sparse_gradient(size):
    nn.Embedding(size, 2, sparse=True).to(DEVICE)(torch.tensor([0]).to(DEVICE)).sum().backward()


def evaluated(mode, size):
    model = network(size).to(DEVICE).eval()
    with mode():
        return model(on_device(2, size) * 0.1).cpu()


MOVES = {
    "to the device": partial(keeps_parameter, "cpu", lambda m: m.to(DEVICE)),
    "to the device again": partial(keeps_parameter, DEVICE, lambda m: m.to(DEVICE)),
    "to the CPU": partial(keeps_parameter, DEVICE, nn.Module.cpu),
    "to bf16": partial(keeps_parameter, DEVICE, nn.Module.bfloat16),
    "to the device and bf16": partial(keeps_parameter, "cpu", lambda m: m.to(DEVICE, torch.bfloat16)),
    "from meta": partial(keeps_parameter, "meta", lambda m: m.to_empty(device=DEVICE)),
    "tied weights": tied,
    "weights tied again": partial(tied, again=True),
    "a shared module": shared_module,
    "after the optimizer": partial(optimizer_before, "cpu", lambda m: m.to(DEVICE)),
    "there and back after the optimizer": partial(optimizer_before, DEVICE, lambda m: m.cpu().to(DEVICE)),
    "a conversion after the optimizer": partial(optimizer_before, DEVICE, nn.Module.float),
    "with gradients": moved_with_gradients,
    "a plain attribute": plain_attribute,
    "a deep copy": lambda n: copy.deepcopy(network(n).to(DEVICE))[0].weight,
    "loading a state": partial(loaded, False),
    "assigning a state": partial(loaded, True),
    "none": lambda n: network(n)(on_device(2, n)),
    "a sparse gradient": sparse_gradient,
    "no_grad": partial(evaluated, torch.no_grad),
    "inference mode": partial(evaluated, torch.inference_mode),
}

PROGRAMS = {
    **{f"optimizer: {name}": partial(train, optimizer=each) for name, each in OPTIMIZERS.items()},
    **{f"schedule: {name}": partial(train, schedule=each) for name, each in SCHEDULES.items()},
    **{f"loop: {name}": partial(train, **options) for name, options in HABITS.items()},
    **{f"layer: {name}": partial(through, make) for name, make in LAYERS.items()},
    **{f"module: {name}": program for name, program in MOVES.items()},
}
