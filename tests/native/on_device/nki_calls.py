"""NKI kernels on device tensors, eagerly and inside `torch.compile`."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import nki
import nki.isa as nisa
import nki.language as nl
from torch_neuronx import nki_op, wrap_nki


def loaded(x):
    tile = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=x)
    return tile


@nki.jit
def combine(a, b, op=nl.add, into=None):
    tile = nl.ndarray(a.shape, dtype=a.dtype, buffer=nl.sbuf)
    nisa.tensor_tensor(dst=tile, data1=loaded(a), data2=loaded(b), op=op)
    out = nl.ndarray(a.shape, dtype=a.dtype, buffer=nl.shared_hbm) if into is None else into
    nisa.dma_copy(dst=out, src=tile)
    return out


@dataclass(frozen=True)
class Scaling(nl.NKIObject):
    factor: float


@nki.jit
def scale(x, how, dtype):
    tile = nl.ndarray(x.shape, dtype=dtype, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=tile, data=loaded(x), op0=nl.multiply, operand0=how.factor)
    out = nl.ndarray(x.shape, dtype=dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=out, src=tile)
    return out


@nki_op("tests::product", mutates_args={})
def product(a: Tensor, b: Tensor) -> Tensor:
    return combine(a, b, nl.multiply)


product.register_autograd(
    lambda ctx, grad: tuple(product(grad, x) for x in reversed(ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@nki_op("tests::add_into", mutates_args={"y"})
def add_into(a: Tensor, b: Tensor, y: Tensor) -> None:
    combine(a, b, into=y)


@pytest.fixture(params=["eager", "compiled"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NEURONX_NEFF_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    return lambda f: torch.compile(f, backend="neuron", fullgraph=True, disable=request.param == "eager")


def operands(**options):
    return [torch.randn(8, 16).to("neuron").requires_grad_(bool(options)) for _ in range(2)]


def test_a_direct_call_takes_constants_and_views_and_has_no_gradient(run):
    def function(a, b):
        doubled = scale(a.t(), Scaling(2.0), nl.bfloat16)
        return combine(a * 2, b, op=nl.subtract), wrap_nki(combine)[2](a, b), doubled

    a, b = operands(requires_grad=True)
    found = run(function)(a, b)
    assert_close(found, (a * 2 - b, a + b, (a.t() * 2).bfloat16()))
    assert not any(x.requires_grad for x in found)


def test_each_value_of_a_constant_is_a_kernel_of_its_own(run):
    function, (x, _) = run(lambda x, how: scale(x, how, nl.float32)), operands()
    for factor in (2.0, 3.0, 5.0):
        assert_close(function(x, Scaling(factor)), x * factor)


def test_writes_to_an_argument_are_visible(run):
    def function(a, b, y, z):
        add_into(a, b, y[:8])
        return combine(a, a, into=z) + 1

    (a, b), y, z = operands(), torch.zeros(10, 16).neuron(), torch.zeros(8, 16).neuron()
    assert_close(run(function)(a, b, y, z), 2 * a + 1)
    assert_close((y[:8], z), (a + b, 2 * a))
    assert not y[8:].any()


def test_an_operator_trains(run):
    a, b = operands(requires_grad=True)
    run(lambda a, b: torch.ops.tests.product(a * 3, b))(a, b).sum().backward()
    assert_close((a.grad, b.grad), (3 * b, 3 * a))


def test_meta_and_cpu_tensors():
    x = torch.empty(8, 16, device="meta")
    with pytest.raises(ModuleNotFoundError, match="pyhlo"):
        combine(x, x)
    assert wrap_nki(combine)(x, x).shape == (8, 16)
    with pytest.raises(RuntimeError, match="tensor on cpu"):
        combine(torch.ones(8, 16), torch.ones(8, 16))
