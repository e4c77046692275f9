"""`interpolate` and `grid_sample`."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from against_eager import assert_matches_eager, trace_silently

TARGETS = [
    *({"size": size} for size in (1, 3, 7, 14, 23)),
    *({"scale_factor": factor} for factor in (0.3, 0.5, 1.05, 1.7, 2, 2.05, 3)),
]
MODES = [
    *itertools.product(("nearest", "nearest-exact", "area"), (1, 2, 3), [{}]),
    *(
        (mode, rank, {"align_corners": aligned})
        for mode, rank in (("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2))
        for aligned in (False, True)
    ),
    *((mode, 2, {"antialias": True}) for mode in ("bilinear", "bicubic", "lanczos")),
    ("bicubic", 2, {"antialias": True, "align_corners": True}),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("mode", "rank", "options"), MODES, ids=str)
def test_interpolate(mode, rank, options):
    def resized(x):
        return [F.interpolate(x, mode=mode, **target, **options) for target in TARGETS]

    assert_matches_eager(resized, torch.randn(2, 2, *(7, 26, 4)[:rank]), tolerance=2e-5)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_an_image_of_bytes_stays_within_a_level_or_two(mode):
    def resized(x):
        return F.interpolate(x, (7, 30), mode=mode, antialias=mode != "nearest")

    image = torch.randint(256, (1, 3, 20, 17), dtype=torch.uint8)
    actual = trace_silently(resized, image)(image)
    torch.testing.assert_close(actual, resized(image), rtol=0, atol=0 if mode == "nearest" else 2)


def test_resizing_is_not_rounded_by_the_default_cast():
    def resized(x):
        return F.interpolate(x, (5, 30), mode="bicubic", antialias=True)

    x = torch.randn(1, 3, 20, 17)
    torch.testing.assert_close(trace_silently(resized, x, compiler_args=None)(x), resized(x))


@pytest.mark.parametrize(
    "padding", ["zeros", *(pytest.param(p, marks=pytest.mark.exhaustive) for p in ("border", "reflection"))]
)
@pytest.mark.parametrize("rank", [2, 3])
def test_grid_sample(rank, padding):
    modes = ("bilinear", "nearest", "bicubic") if rank == 2 else ("bilinear", "nearest")

    def sampled(x, grid):
        return [F.grid_sample(x, grid, mode, padding, aligned) for mode in modes for aligned in (False, True)]

    x, grid = torch.randn(2, 3, *(5, 6, 1)[:rank]), torch.randn(2, *(4, 7, 2)[:rank], rank) * 2
    assert_matches_eager(sampled, x, grid, tolerance=5e-5)


def test_a_grid_far_outside_the_image_is_no_bad_index():
    grid = torch.tensor([1e12, -1e12, 0.3, 3e9, math.inf, 0.0, 0.1, 0.2]).view(1, 2, 2, 2)

    def sampled(x, grid):
        return F.grid_sample(x, grid, "nearest", "zeros", False), F.grid_sample(
            x, grid, "bilinear", "border", False
        )

    assert_matches_eager(sampled, torch.randn(1, 2, 5, 6), grid)


def test_spatial_transformer():
    def warped(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, (2, 3, 4, 7), align_corners=False), align_corners=False)

    assert_matches_eager(warped, torch.randn(2, 3, 5, 6), torch.randn(2, 2, 3))
