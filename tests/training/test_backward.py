"""The backward operators that have lowerings of their own, on seeded random geometries."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

import torch_xla.core.xla_model as xm
from support import EXACT


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)


def assert_same_gradients(cases):
    """Each case is a function and its tensors. They all go in one graph."""

    def gradients(device):
        for function, *tensors in cases:
            leaves = [x.to(device).requires_grad_() for x in map(torch.clone, tensors)]
            result = function(*leaves)
            weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
            yield torch.autograd.grad(result, leaves, weights.to(device))

    expected, actual = list(gradients("cpu")), list(gradients(xm.xla_device()))
    xm.mark_step()
    for case, ours, theirs in zip(cases, actual, expected, strict=True):
        on_cpu = [x.cpu() for x in ours]
        torch.testing.assert_close(on_cpu, list(theirs), rtol=1e-4, atol=1e-4, msg=f"{case[0]}: {{}}".format)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank, transposed):
    choose, cases = random.Random(rank), []
    for groups, inputs, outputs in ((1, 2, 3), (1, 17, 2), (2, 2, 3), (3, 1, 1), (2, 1, 2)):
        taps, stride, dilation = ([choose.randint(1, most) for _ in range(rank)] for most in (3, 3, 2))
        options = {"stride": stride, "dilation": dilation, "groups": groups}
        options["padding"] = [choose.randint(0, 2) for _ in range(rank)]
        if transposed:
            options["output_padding"] = [choose.randrange(max(p)) for p in zip(stride, dilation, strict=True)]
        function = partial(getattr(functional, f"conv{'_transpose' * transposed}{rank}d"), **options)
        x = torch.randn(2, groups * inputs, *(choose.randint(5, 7) for _ in range(rank)))
        channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        cases.append((function, x, torch.randn(*channels, *taps), torch.randn(groups * outputs)))
    assert_same_gradients(cases)


def test_a_kernel_too_large_to_unroll():
    x = torch.randn(2, 4, 20, 20)
    plain, grouped = partial(functional.conv2d, stride=9), partial(functional.conv2d, groups=2)
    assert_same_gradients([(plain, x, torch.randn(3, 4, 9, 9)), (grouped, x, torch.randn(2, 2, 9, 9))])


def test_max_pooling_sends_a_tie_to_the_first_maximum():
    choose, cases = random.Random(0), []
    for _ in range(8):
        taps = [choose.randint(1, 4) for _ in range(2)]
        stride, dilation = ([choose.randint(1, most) for _ in range(2)] for most in (3, 2))
        pool = torch.nn.MaxPool2d(
            taps, stride, [n // 2 for n in taps], dilation, ceil_mode=choose.random() < 0.5
        )
        x = torch.randint(-2, 2, (2, 3, 9, 8)[choose.randint(0, 1) :]).float()
        cases.append((pool, x.masked_fill(x == -2, -torch.inf)))
    assert_same_gradients([*cases, (torch.nn.MaxPool2d(9), torch.randn(1, 2, 18, 9))])


def test_a_lazy_module_must_find_its_shape_before_it_moves():
    layer, x = torch.nn.LazyLinear(3), torch.randn(2, 4)
    with pytest.raises(RuntimeError, match="Call it once on the CPU"):
        layer.to("xla")
    layer(x)
    layer.to("xla")(x.to("xla")).sum().backward()
    torch.testing.assert_close(layer.weight.grad.cpu(), x.sum(0).expand(3, 4))
