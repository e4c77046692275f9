"""Inputs that are the same under every version of PyTorch."""

import math

import torch

DEVICE = torch.device("xla", 0)


def floats(*shape):
    return (torch.arange(math.prod(shape), dtype=torch.float64) * 1.7 + len(shape)).sin().float().view(shape)


def positive(*shape):
    return floats(*shape).abs() * 0.8 + 0.1


def whole(limit, *shape):
    return (torch.arange(math.prod(shape)) * 7 % limit).view(shape)


def mask(*shape):
    return whole(3, *shape) == 0


def on_device(*shape):
    return floats(*shape).to(DEVICE)


def initialized(module):
    for index, parameter in enumerate(module.parameters()):
        parameter.data = floats(*parameter.shape).roll(index) * 0.3
    return module
