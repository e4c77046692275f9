"""The compiler's private kernels, called as optimum-neuron calls them, against eager PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import neuronxcc.nki.language as nl
import torch_neuronx
from neuronx_distributed.parallel_layers import ColumnParallelLinear
from neuronx_distributed.trace.model_builder import BaseModelInstance, ModelBuilder
from neuronxcc import nki
from neuronxcc.nki import nccl
from neuronxcc.nki._private_kernels.attention import attention_isa_kernel
from neuronxcc.nki._private_kernels.cumsum import cumsum
from neuronxcc.nki._private_kernels.llama3_transformer import matmul_o_proj
from neuronxcc.nki._private_kernels.mlp import mlp_fused_add_isa_kernel, mlp_isa_kernel
from neuronxcc.nki._private_kernels.qkv import rmsnorm_qkv_isa_kernel
from support import EXACT
from torch_neuronx.xla_impl.ops import nki_jit


def written(kernel, shape, *inputs, after=(), **options):
    """Trace a kernel that writes to the argument after `inputs` and `after`, and return what it wrote."""

    def call(*inputs):
        out = torch.zeros(shape, device=inputs[0].device)
        nki_jit()(kernel)[nl.nc(1),](*inputs, *after, out, **options)
        return out

    return torch_neuronx.trace(call, inputs, compiler_args=EXACT)(*inputs)


def test_cumsum_carries_its_sums_from_tile_to_tile():
    x = torch.rand(130, 2100)
    torch.testing.assert_close(written(cumsum, x.shape, x, axis=1), x.cumsum(1), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("length", [16, 200])
def test_causal_attention_writes_features_by_positions(length):
    q, k, v = torch.randn(3, 2, length, 16)
    name = "CausalAttentionMMSoftmaxMMWithoutSwap"
    found = written(attention_isa_kernel, (2, 16, length), q.mT, k.mT, v, after=[0.25], kernel_name=name)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(found.mT, expected, rtol=1e-4, atol=1e-4)


def test_the_mlp_and_qkv_kernels():
    (x, residual), gains, (gate, up, down) = torch.randn(2, 2, 3, 8), torch.rand(1, 8), torch.randn(3, 8, 12)
    weights = gains, gate, up, down.T

    def normed(x):
        return F.rms_norm(x, [8], gains[0], 0.1)

    def mlp(x):
        return (F.silu(x @ gate) * (x @ up)) @ down.T

    found = (
        written(mlp_isa_kernel, x.shape, x, *weights, eps=0.1, kernel_name="MLP"),
        written(mlp_isa_kernel, x.shape, x, after=weights, fused_rmsnorm=False),
        written(mlp_fused_add_isa_kernel, (2, 6, 8), x, residual, *weights, eps=0.1, store_add=True),
        written(rmsnorm_qkv_isa_kernel, (2, 3, 12), x, gate, gains, eps=0.1, kernel_name="QKV"),
    )
    added = torch.cat([mlp(normed(x + residual)), x + residual], 1)
    torch.testing.assert_close(found, (mlp(normed(x)), mlp(x), added, normed(x) @ gate), rtol=1e-4, atol=1e-4)
    with pytest.raises(SyntaxError, match=r"down_w must be \[12, ?8\]"):
        written(mlp_isa_kernel, x.shape, x, gains, gate, up, down)


class Transposed(torch.nn.Module):
    """Holds its weight as (inputs, outputs), as the kernels take it. It is square, so no shape would tell."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(4, 4))
        self.weight.get_tensor_from_state_dict = lambda prefix, state: state[f"{prefix}weight"].T

    def forward(self, x):
        return x @ self.weight


def test_a_weight_may_fetch_itself_from_the_checkpoint():
    x, weight = torch.randn(2, 4, 4)
    builder = ModelBuilder(None, 1, lambda: {"0.weight": weight})
    instance = BaseModelInstance(lambda: torch.nn.Sequential(Transposed()), {})
    torch.testing.assert_close(builder.add("main", instance, [(x,)]).trace()(x), F.linear(x, weight))


@nki.jit
def projection(x, weight, goes_on=False):
    shape = 1, x.shape[2], weight.shape[1]
    out = nl.ndarray(shape, x.dtype, buffer=nl.shared_hbm)
    part = nl.ndarray(shape, x.dtype, buffer=nl.shared_hbm)
    matmul_o_proj(self_attn_out=x, W_o=weight, o_proj=part)
    whole = out[0, nl.arange(shape[1])[None, :, None], nl.arange(shape[2])[None, None, :]]
    nccl.all_reduce(op=np.add, srcs=[part], dsts=[whole], replica_groups=[[0, 1]], dtype=x.dtype)
    if goes_on:
        nl.store(out[0, :1], nl.load(out[0, :1]) + 1)
    return out


class Projected(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = ColumnParallelLinear(4, 12, bias=False, gather_output=False)
        self.second = ColumnParallelLinear(5, 12, bias=False, gather_output=False)

    def forward(self, x):
        return projection[2,](self.first(x).mT, self.second.weight)


def test_a_kernel_that_ends_with_an_all_reduce_sums_over_the_ranks():
    x, first, second = torch.randn(1, 200, 4), torch.randn(12, 4), torch.randn(12, 5)
    builder = ModelBuilder(None, 2, lambda: {"first.weight": first, "second.weight": second})
    model = builder.add("main", BaseModelInstance(Projected, {}), [(x,)]).trace()
    torch.testing.assert_close(model(x), x @ first.T @ second, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("goes_on", "cause"), [(True, "goes on after it"), (False, "only PyTorch's kernels")]
)
def test_other_uses_of_nccl_are_not_built(goes_on, cause):
    with pytest.raises(NotImplementedError, match=cause):
        projection(np.ones((1, 4, 4), np.float32), np.ones((4, 4), np.float32), goes_on)
