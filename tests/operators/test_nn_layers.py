"""Normalisation, pooling, padding, patches and convolution, in the corners that OpInfo leaves out."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_neuronx
from against_eager import EXACT, assert_matches_eager, randomized


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


NORMS = {
    "batch, flat": (lambda: nn.BatchNorm1d(6), (4, 6)),
    "batch": (lambda: nn.BatchNorm2d(6), (2, 6, 5, 4)),
    "batch, bare": (lambda: nn.BatchNorm3d(6, affine=False, track_running_stats=False), (2, 6, 2, 3, 4)),
    "group": (lambda: nn.GroupNorm(3, 6), (2, 6, 5, 4)),
    "group, flat": (lambda: nn.GroupNorm(1, 6), (2, 6)),
    "instance": (lambda: nn.InstanceNorm2d(6, affine=True), (2, 6, 5, 4)),
    "instance, tracked": (lambda: nn.InstanceNorm1d(6, track_running_stats=True), (2, 6, 5)),
    "rms": (lambda: nn.RMSNorm((5, 4)), (2, 5, 4)),
    "weight": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 4, 3), dim=2), (2, 6, 9)),
    "spectral": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4)), (2, 6)),
}


@pytest.mark.parametrize(("make", "shape"), NORMS.values(), ids=NORMS)
def test_normalisation(make, shape):
    assert_matches_eager(randomized(make()), torch.randn(shape))


def test_group_norm_keeps_its_precision_far_from_zero():
    x = torch.randn(2, 6, 5, 4) + 1000
    actual = torch_neuronx.trace(lambda x: F.group_norm(x, 3), x, compiler_args=EXACT)(x)
    torch.testing.assert_close(actual, F.group_norm(x.double(), 3).float(), rtol=0, atol=1e-3)


def test_batch_norm_takes_bf16_activations_with_fp32_weights():
    assert_matches_eager(randomized(nn.BatchNorm2d(6)), torch.randn(2, 6, 5, 4).bfloat16(), tolerance=1e-2)


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_training_updates_the_running_statistics(kind):
    class Training(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = randomized(kind(6, momentum=0.3, affine=True, track_running_stats=True)).train()

        def forward(self, x):
            return self.norm(x), self.norm.running_mean, self.norm.running_var

    model, x = Training(), torch.randn(3, 6, 5, 4)
    eager = copy.deepcopy(model)
    aliases = {model.norm.running_mean: 1, model.norm.running_var: 2}
    traced = torch_neuronx.trace(model, x, input_output_aliases=aliases, compiler_args=EXACT)
    for _ in range(2):
        x = torch.randn_like(x) + 1
        torch.testing.assert_close(traced(x), eager(x))


def maxima(x):
    return (
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x, (2, 3), (3, 2), 1, (2, 1), ceil_mode=True, return_indices=True),
        F.max_pool2d(x, x.shape[2:], return_indices=True),
        F.max_pool3d(x, 2, ceil_mode=True, return_indices=True),
        F.max_pool1d(x[0], 3, 1, 1, return_indices=True),
        F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
        F.adaptive_max_pool2d(x, (11, 1), return_indices=True),
    )


@pytest.mark.parametrize("special", [0, -math.inf, math.nan])
def test_maxima_break_ties_as_on_the_cpu(special):
    x = torch.randint(3, (2, 3, 8, 9)).float()
    assert_matches_eager(maxima, x.masked_fill(torch.rand_like(x) < 0.6, special), tolerance=0)


def test_averages():
    def averages(x):
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, (8, 1)),
            F.avg_pool2d(x, (7, 8), 7),
            F.avg_pool3d(x, 2, 3, divisor_override=5),
            F.adaptive_avg_pool2d(x, (4, 4)),
            F.adaptive_avg_pool2d(x, (13, None)),
            F.adaptive_avg_pool3d(x, (2, 3, 3)),
            F.lp_pool2d(x, 2, 2),
        )

    assert_matches_eager(averages, torch.randn(2, 3, 8, 9))


def test_fractional_pooling_follows_its_samples():
    def pooled(x, flat, deep):
        return (
            F.fractional_max_pool2d(x[:, :, 0], (2, 3), (5, 4), return_indices=True, _random_samples=flat),
            F.fractional_max_pool3d(x, 2, (3, 1, 6), return_indices=True, _random_samples=deep),
        )

    assert_matches_eager(pooled, torch.randn(2, 3, 6, 9, 11), torch.rand(2, 3, 2), torch.rand(2, 3, 3))


def test_unpooling():
    def round_trip(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(8, 9))

    assert_matches_eager(round_trip, torch.randn(2, 3, 8, 9), tolerance=0)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding(mode):
    def padded(x):
        widths = (3, 0, 1, 4), (-1, 2, 2, -2) if mode == "circular" else (0, 2, 2, 0), (1, 2, 0, 0, 2, 1)
        return [F.pad(x, width, mode) for width in widths], F.pad(x[0], (5, 2), mode)

    assert_matches_eager(padded, torch.randn(2, 3, 5, 6), tolerance=0)


def test_patches():
    def patches(x):
        options = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (3, 2)}
        columns = F.unfold(x, **options)
        return columns, F.fold(columns, (8, 10), **options), F.fold(F.unfold(x[0], 3), (8, 10), 3)

    assert_matches_eager(patches, torch.randn(2, 3, 8, 10))


CONVOLUTIONS = {
    "same, even kernel": lambda: nn.Conv2d(4, 6, (2, 4), padding="same", dilation=(3, 1)),
    "reflected": lambda: nn.Conv2d(4, 6, 3, padding=2, padding_mode="reflect"),
    "circular": lambda: nn.Conv1d(4, 6, 3, padding=2, padding_mode="circular"),
    "depthwise": lambda: nn.Conv2d(4, 4, 5, stride=2, padding=3, dilation=2, groups=4),
    "depthwise, multiplied": lambda: nn.Conv1d(4, 12, 3, groups=4),
    "pointwise, padded": lambda: nn.Conv3d(4, 6, 1, stride=2, padding=1),
    "transposed, cropping": lambda: nn.ConvTranspose1d(4, 6, 3, 4, padding=5, output_padding=3),
    "transposed, pointwise": lambda: nn.ConvTranspose2d(4, 6, 1, 2, padding=1, output_padding=1),
    "transposed, depthwise": lambda: nn.ConvTranspose2d(4, 4, 4, 2, padding=1, groups=4),
    "transposed, grouped": lambda: nn.ConvTranspose3d(4, 6, (2, 3, 1), (2, 1, 3), groups=2, dilation=2),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("make", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolution(make):
    layer = make()
    assert_matches_eager(layer, torch.randn(2, 4, *(9, 8, 7)[: len(layer.kernel_size)]))


MISTAKES = {
    "channels": lambda x: F.conv2d(x, x.new_ones(4, 5, 3, 3)),
    "kernel too large": lambda x: F.conv2d(x, x.new_ones(4, 3, 9, 9)),
    "bias length": lambda x: F.conv2d(x, x.new_ones(4, 3, 3, 3), x.new_ones(1)),
    "bias type": lambda x: F.conv2d(x, x.new_ones(4, 3, 3, 3), x.new_ones(4).half()),
    "uneven groups": lambda x: F.conv2d(x, x.new_ones(4, 1, 3, 3), groups=3),
    "transposed channels": lambda x: F.conv_transpose2d(x, x.new_ones(4, 3, 3, 3)),
    "output padding": lambda x: F.conv_transpose2d(x, x.new_ones(3, 3, 3, 3), output_padding=1),
    "window too large": lambda x: F.max_pool2d(x, 7),
    "reflection too wide": lambda x: F.pad(x, (6, 0, 0, 0), "reflect"),
    "wraps twice": lambda x: F.pad(x, (7, 0, 0, 0), "circular"),
    "batch norm channels": lambda x: F.batch_norm(x, x.new_ones(1), x.new_ones(1)),
    "group norm channels": lambda x: F.group_norm(x, 2),
    "layer norm shape": lambda x: F.layer_norm(x, (5,)),
    "fold size": lambda x: F.fold(F.unfold(x, 2), (9, 9), 2),
    "grid batch": lambda x: F.grid_sample(x, x.new_ones(1, 2, 2, 2), align_corners=True),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_what_eager_rejects_is_rejected(mistake):
    x = torch.randn(2, 3, 5, 6)
    with pytest.raises(RuntimeError):
        mistake(x)
    with pytest.raises(RuntimeError) as caught:
        torch_neuronx.trace(mistake, x)
    assert type(caught.value) is RuntimeError
