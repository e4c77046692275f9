"""NxD's flash attention, against PyTorch's."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_xla.core.xla_model as xm
from neuronx_distributed.kernels.flash_attn import nki_flash_attn_func
from support import relative_error


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("is_transposed", "keys", "causal"),
    [(False, 2048, True), (True, 2048, True), (True, 4096, False), (True, 4096, True)],
)
def test_values_and_gradients_in_either_layout(is_transposed, keys, causal):
    torch.manual_seed(0)
    *inputs, weights = (torch.randn(1, 2, tokens, 8) for tokens in (2048, keys, keys, 2048))
    on_cpu = [x.clone().requires_grad_() for x in inputs]
    expected = scaled_dot_product_attention(*on_cpu, is_causal=causal)
    expected.backward(weights)
    leaves = [x.to(xm.xla_device()).requires_grad_() for x in inputs]
    actual = nki_flash_attn_func(
        *(x.mT if is_transposed else x for x in leaves), causal=causal, transpose_nki_inputs=is_transposed
    )
    actual.backward(weights.to(actual.device))
    xm.mark_step()
    assert relative_error(actual.detach().cpu(), expected.detach()) < 2e-2
    for ours, theirs in zip(leaves, on_cpu, strict=True):
        assert relative_error(ours.grad.cpu(), theirs.grad) < 2e-2


def test_a_sequence_must_be_of_whole_tiles():
    with pytest.raises(NotImplementedError, match=r"(?s)multiples of 2K.*has 512"):
        nki_flash_attn_func(*torch.zeros(3, 1, 1, 8, 512))
    with pytest.raises(NotImplementedError, match=r"(?s)has 8.*transpose_nki_inputs=False"):
        nki_flash_attn_func(*torch.zeros(3, 1, 1, 2048, 8))
    with pytest.raises(AssertionError, match="not supported on trn1"):
        nki_flash_attn_func(*torch.zeros(3, 1, 1, 8, 2048), lnc=2)
