"""Operators that run on the CPU outside a trace, and stay in the graph inside one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

import torch_xla.debug.metrics as met
from against_eager import assert_matches_eager
from localneuron.frontends.torch.xla.rules import fallback

# Every case compiles another graph from the same lines.
pytestmark = pytest.mark.filterwarnings("ignore:The same lines keep being compiled")


def _resized(mode, rank, **options):
    return lambda x: F.interpolate(
        x.view(1, 2, *[(64,), (8, 8), (4, 4, 4)][rank - 1]), 5, mode=mode, **options
    )


def _bags(x):
    indices, offsets = (torch.tensor(values, device=x.device) for values in ([3, 0, 3, 7, 9], [0, 2, 2]))
    return F.embedding_bag(indices, x.view(16, 8), offsets, mode="sum", per_sample_weights=x[:5])


# By the name that is counted. Each takes 128 numbers.
FUNCTIONS = {
    "upsample_linear1d": _resized("linear", 1),
    "upsample_bicubic2d": _resized("bicubic", 2),
    "_upsample_bilinear2d_aa": _resized("bilinear", 2, antialias=True),
    "upsample_nearest3d": _resized("nearest", 3),
    "upsample_trilinear3d_backward": _resized("trilinear", 3, align_corners=True),
    "grid_sampler_2d": lambda x: F.grid_sample(
        x[:96].view(1, 2, 6, 8), x[96:].view(1, 4, 4, 2), padding_mode="reflection", align_corners=False
    ),
    "adaptive_max_pool3d": lambda x: F.adaptive_max_pool3d(x.view(2, 4, 4, 4), 3),
    "im2col": lambda x: F.unfold(x.view(1, 2, 8, 8), 3, padding=1),
    "_embedding_bag": _bags,
    "lgamma": lambda x: x.exp().add(1).lgamma_(),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    met.clear_all()


def with_gradient(function):
    def run(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = function(x)
            return y.detach(), torch.autograd.grad(y.sin().sum(), x)[0]

    return run


@pytest.mark.parametrize("name", FUNCTIONS)
def test_outside_a_trace_it_runs_on_the_cpu_and_is_counted(name):
    run, x = with_gradient(FUNCTIONS[name]), torch.randn(128)
    actual = run(x.to("xla"))
    assert {y.device.type for y in actual} == {"xla"}
    torch.testing.assert_close([y.cpu() for y in actual], run(x), rtol=1e-4, atol=1e-4)
    assert met.counter_value(f"aten::{name}") == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_inside_a_trace_it_is_compiled_with_its_gradient(name):
    assert_matches_eager(with_gradient(FUNCTIONS[name]), torch.randn(128), tolerance=1e-4)
    assert not met.executed_fallback_ops()


def test_what_an_operator_writes_on_the_cpu_comes_back():
    quantizer = FusedMovingAvgObsFakeQuantize()
    on_device = copy.deepcopy(quantizer).to("xla")
    for spread in (1, 5):
        x = torch.randn(64) * spread
        torch.testing.assert_close(on_device(x.to("xla")).cpu(), quantizer(x))
    torch.testing.assert_close(on_device.cpu().state_dict(), quantizer.state_dict())


def test_the_tables_name_real_operators():
    assert [
        name for name in (*fallback._ALWAYS, *fallback._SOMETIMES) if not hasattr(torch.ops.aten, name)
    ] == []
