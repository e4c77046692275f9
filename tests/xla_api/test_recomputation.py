"""The device's random numbers, and activation checkpointing, which must repeat them."""

import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from localneuron.libraries.nxd.recomputation import checkpoint as nxd_checkpoint
from torch_xla.utils.checkpoint import checkpoint

FORMS = pytest.mark.parametrize("call", [checkpoint, nxd_checkpoint], ids=["torch_xla", "nxd"])


def draw():
    return torch.rand(4, device="xla").tolist()


def test_the_devices_generator_is_apart_from_the_cpus():
    torch_xla.manual_seed(5)
    on_cpu, first = torch.get_rng_state(), draw()
    assert torch.equal(torch.get_rng_state(), on_cpu)
    torch.manual_seed(5)
    assert draw() != first
    xm.set_rng_state(5)
    assert xm.get_rng_state() == 5 and draw() == first


def test_every_state_of_the_generator_survives_a_tensor():
    xm.set_rng_state(2**64 - 3)
    state, first = torch.tensor(xm.get_rng_state()), draw()
    xm.set_rng_state(state.item())
    assert draw() == first


def test_a_fork_puts_the_generator_back():
    with xm.fork_rng():
        inside = draw()
    assert draw() == inside


def gradients(call, context):
    torch.manual_seed(0)
    xm.set_rng_state(0)
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.GELU()).to("xla")
    x = torch.randn(5, 3, 4).to("xla").requires_grad_()
    with context():
        y = call(block, x.transpose(0, 1))
    y.float().square().sum().backward()
    xm.mark_step()
    return x.grad.cpu(), block[0].weight.grad.cpu(), xm.get_rng_state()


@FORMS
@pytest.mark.parametrize("autocast", [None, "xla", "cuda"])
def test_a_checkpoint_changes_no_gradient(call, autocast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    context = partial(torch.autocast, autocast, torch.bfloat16) if autocast else nullcontext
    *actual, state = gradients(call, context)
    *expected, expected_state = gradients(lambda block, x: block(x), context)
    torch.testing.assert_close(actual, expected)
    assert state == expected_state


def predicted_peak(call):
    """In GiB, of a step that is too large for a core either way, so the compiler's refusal gives it."""
    blocks = [nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).to("xla") for _ in range(4)]
    x = torch.randn(1, 64).to("xla").requires_grad_()
    rows = x * torch.arange(2**23, device="xla")[:, None]
    for block in blocks:
        rows = call(block, rows)
    rows.square().sum().backward()
    del rows
    with pytest.raises(RuntimeError, match="XCG815") as refusal:
        xm.mark_step()
    return float(re.search(r"HBM usage \(([\d.]+)\)", str(refusal.value))[1])


@FORMS
def test_a_checkpoint_lowers_the_predicted_memory(call):
    """An activation is 2 GiB. There are 32 of them, or else 4 inputs of blocks and one block's 8."""
    assert 32 * 2 <= predicted_peak(lambda block, x: block(x)) <= 35 * 2
    assert 11 * 2 <= predicted_peak(call) <= 15 * 2


def test_a_barrier_changes_no_value():
    x = torch.arange(4.0).to("xla")
    xm.optimization_barrier_([x[1:3]])
    assert "optimization_barrier" in torch_xla._XLAC._get_xla_tensors_text([x])
    assert x.tolist() == [0.0, 1.0, 2.0, 3.0]


def test_torch_xlas_checkpoint_refuses_what_it_does_on_the_device():
    with pytest.raises(ValueError, match="XLA currently does not support use_reentrant==False"):
        checkpoint(torch.sin, torch.ones(1), use_reentrant=False)
    with pytest.raises(ValueError, match="Unexpected keyword arguments: debug"):
        checkpoint(torch.sin, torch.ones(1), debug=True)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_pytorchs_checkpoint_is_refused_also_inside_torch_xlas(use_reentrant):
    stock = partial(torch.utils.checkpoint.checkpoint, torch.sin, use_reentrant=use_reentrant)
    x = torch.ones(2).to("xla").requires_grad_()
    for call in (stock, partial(checkpoint, stock)):
        with pytest.raises(AttributeError, match="module 'torch' has no attribute 'xla'"):
            call(x)
    assert stock(x.cpu()).is_cpu
