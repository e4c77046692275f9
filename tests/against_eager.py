"""Trace on one set of inputs, and compare with eager PyTorch on another."""

import warnings
from collections.abc import Mapping

import torch

import torch_neuronx
from localneuron.errors import DeviceWarning

EXACT = "--auto-cast=none"


def tensors_in(value):
    """The tensors of a result, in order. A transformers cache counts layer by layer."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [x for item in value for x in tensors_in(item)] if isinstance(value, list | tuple) else []


def relative_error(actual, expected):
    actual, expected = actual.double(), expected.double()
    return float((actual - expected).norm() / expected.norm())


def trace_silently(function, example, compiler_args=EXACT):
    """Any warning of ours, such as one about a frozen value, is a failure."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeviceWarning)
        # These tests are of values. What the device may refuse has tests of its own.
        warnings.filterwarnings("ignore", "The (compiler|tracer) may refuse|Tracer cannot infer|An output of")
        warnings.filterwarnings("ignore", ".* may not be traced on the device")
        return torch_neuronx.trace(function, example, compiler_args=compiler_args)


def assert_matches_eager(function, *inputs, example=None, tolerance=1e-5):
    """Unless it is given, the example has other floats than `inputs`, and the same integers."""
    example = example or tuple(torch.randn_like(x) if x.is_floating_point() else x for x in inputs)
    traced = trace_silently(function, example)
    with torch.no_grad():
        expected = function(*(x.clone() for x in inputs))
    actual = traced(*inputs)
    assert tensors_in(expected)
    torch.testing.assert_close(
        tensors_in(actual), tensors_in(expected), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def randomized(module):
    """In eval mode, and with no bias left at zero and no scale at one, since those would hide faults."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.is_floating_point():
                parameter += torch.randn_like(parameter) * min(
                    0.1, parameter[:1].numel() ** -0.5 if parameter.dim() else 1
                )
        for name, buffer in module.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer += torch.rand_like(buffer) * 0.5
    return module.eval()
