"""The kernels that the SDK ships, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from neuronxcc import nki
from neuronxcc.nki import kernels
from neuronxcc.nki._private_kernels.attention import attention_isa_kernel
from neuronxcc.nki.docs.examples.layer_norm import layer_norm_nki_kernel
from neuronxcc.nki.docs.examples.layernorm import layernorm_nki_kernel
from neuronxcc.nki.kernels.attention import FlashConfig, flash_attn_bwd, flash_fwd
from nki_kernels.tiles import close, normal

SEED = np.array([3], np.int32)


def attention(q, k, v, **options):
    """Of arrays that have their features last."""
    return F.scaled_dot_product_attention(*map(torch.as_tensor, (q, k, v)), **options)


def turned(x):
    return np.ascontiguousarray(np.swapaxes(x, -1, -2))


@pytest.mark.parametrize("is_causal", [False, True])
def test_flash_attention_and_its_gradients(is_causal):
    length = 2304 if is_causal else 256  # The longer one takes two steps of the running softmax.
    q, k, v, dy = (normal(1, 1, length, 16, seed=seed) for seed in range(4))
    options = {"use_causal_mask": is_causal, "mixed_precision": False}
    o, lse = flash_fwd[1, 1](turned(q), turned(k), v, None, config=FlashConfig(seq_tile_size=256), **options)
    leaves = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    expected = attention(*leaves, is_causal=is_causal)
    close(o, expected.detach(), 1e-4)
    scores = np.where(np.tri(length) + (not is_causal), q[0, 0] @ k[0, 0].T / 4, -np.inf)
    close(lse[0, 0].T.ravel(), np.logaddexp.reduce(scores, 1), 1e-4)
    expected.backward(torch.tensor(dy))
    for actual, leaf in zip(
        flash_attn_bwd[1, 1](*map(turned, (q, k, v, o, dy)), lse, SEED, **options), leaves, strict=True
    ):
        close(turned(actual), leaf.grad, 1e-3)


def test_grouped_heads_a_bias_and_transposed_values_in_bf16():
    q, k, v, bias = (
        normal(2, 4, 128, 32),
        normal(2, 2, 512, 32),
        normal(2, 2, 512, 32, seed=1),
        normal(1, 1, 128, 512),
    )
    config = FlashConfig(seq_tile_size=512, training=False, should_transpose_v=True)
    result = nki.simulate_kernel(
        flash_fwd[2, 2], *map(turned, (q, k, v)), None, bias, 0.1, False, config=config
    )
    close(result, attention(q, k, v, attn_mask=torch.tensor(bias), scale=0.1, enable_gqa=True), 1e-2)


def test_both_directions_drop_the_same_weights():
    q, k, identity = (
        normal(1, 1, 128, 128),
        normal(1, 1, 128, 128, seed=1),
        np.eye(128, dtype=np.float32)[None, None],
    )
    options = {"use_causal_mask": False, "mixed_precision": False, "dropout_p": 0.5}
    weights, lse = flash_fwd[1, 1](q, k, identity, SEED, config=FlashConfig(seq_tile_size=128), **options)
    assert 0.45 < (weights == 0).mean() < 0.55
    close(flash_attn_bwd[1, 1](q, k, identity, turned(weights), identity, lse, SEED, **options)[2], weights)


def test_attention_for_small_heads():
    q, k, v = (normal(2, 256, 64, seed=seed) for seed in range(3))
    expected, out = attention(q, k, v), np.zeros_like(v)
    close(kernels.fused_self_attn_for_SD_small_head_size[2](turned(q), k, v), expected, 1e-2)
    close(
        kernels.allocated_fused_self_attn_for_SD_small_head_size[2](turned(q), turned(k), v), expected, 1e-2
    )
    attention_isa_kernel(turned(q), turned(k), v, 0.125, out, kernel_name="AttentionMMSoftmaxMMWithoutSwap")
    close(out, expected, 1e-4)


def test_the_vision_kernels_and_the_fused_projection():
    images = torch.tensor(normal(2, 70, 10, 12).round(), requires_grad=True)  # With ties.
    resized = kernels.resize_nearest_fixed_dma_kernel(
        images.detach().permute(0, 2, 3, 1).numpy(), (2, 15, 30, 70)
    )
    close(resized, F.interpolate(images.detach(), (15, 30)).permute(0, 2, 3, 1))
    slopes = normal(2, 70, 5, 6)
    F.max_pool2d(images, 3, 2, 1).backward(torch.tensor(slopes))
    close(kernels.select_and_scatter_kernel(images.detach().numpy(), slopes), images.grad)
    hidden, weights = normal(2, 130, 200), normal(200, 600)
    expected = F.rms_norm(torch.tensor(hidden), [200], eps=1e-6).numpy() @ weights
    close(kernels.allocated_fused_rms_norm_qkv(hidden, weights), expected, 1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_the_layer_norms_that_the_tutorial_imports(version):
    kernel = getattr(layernorm_nki_kernel, f"nki_layernorm_kernel_v{version}")
    assert kernel is getattr(layer_norm_nki_kernel, f"nki_layer_norm_kernel_v{version}")
    x, gain, shift = normal(130, 600), normal(600), normal(600, seed=1)
    expected = F.layer_norm(torch.tensor(x), [600], torch.tensor(gain), torch.tensor(shift))
    close(kernel(x, 1e-5, gain, shift), expected, 1e-4)
