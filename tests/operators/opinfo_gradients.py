"""Compare gradients on the xla device, outside a trace, with eager PyTorch's on the OpInfo samples."""

import os
import warnings
from unittest import mock

import torch

from operators import opinfo
from operators.opinfo import ENTRIES, Call, map_leaves, results_of

DEVICE = torch.device("xla", 0)


def differentiable():
    return [
        name
        for name, op in ENTRIES.items()
        if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    ]


def _needing_gradients(tree):
    return [x for x in results_of(tree) if isinstance(x, torch.Tensor) and x.requires_grad]


def _gradients_of(op):
    """`invariant` is OpInfo's own map from the results to what is well defined about them."""

    def gradients(*args, invariant, **kwargs):
        inputs = _needing_gradients((args, kwargs))
        outputs = _needing_gradients(invariant(op(*args, **kwargs)))
        if not outputs:
            return ()
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(y.shape, generator=generator, device="cpu").to(y) for y in outputs]
        return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, materialize_grads=True)

    return gradients


def _calls_of(op, limit):
    torch.manual_seed(0)
    every = list(op.sample_inputs("cpu", torch.float32, requires_grad=True))
    samples = opinfo.spread(op.full_name, every, limit)
    return [Call(s.input, s.args, s.kwargs | {"invariant": s.output_process_fn_grad}) for s in samples]


def _on_device(function, call, stays_on_cpu):
    def placed(x):
        if isinstance(x, torch.Tensor) and not stays_on_cpu(x):
            return x.detach().to(DEVICE).requires_grad_(x.requires_grad)
        return DEVICE if opinfo.is_cpu_device(x) else x

    x, args, kwargs = map_leaves(placed, call)
    return function(x, *args, **kwargs)


def _fetched(results):
    """With one graph for all of them."""
    tensors = results_of(results)
    assert tensors, "no sample has a gradient"
    assert all(x.device == DEVICE for x in tensors), "a gradient left the device"
    parts = iter(torch.cat([x.flatten() for x in tensors]).cpu().split([x.numel() for x in tensors]))
    return map_leaves(lambda x: next(parts).view(x.shape).to(x.dtype), results)


def compare_gradients(name, limit=opinfo.SAMPLES):
    """Gives the number of samples that match only what eager computes in doubles."""
    function, stays_on_cpu = _gradients_of(ENTRIES[name]), opinfo.stays_on_cpu(name)

    def compare_all(calls):
        actual = [_on_device(function, call, stays_on_cpu) for call in calls]
        return opinfo.check(function, calls, _fetched(actual), opinfo.TOLERANCES[torch.float32])

    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.dict(os.environ, NEURON_CC_FLAGS="--auto-cast=none"),
    ):
        return opinfo.despite_refusals(compare_all, _calls_of(ENTRIES[name], limit))
