"""The constants that kernels size their tiles by."""

import numpy as np

from localneuron.frontends.nki.indices import Grid, mgrid
from localneuron.targets import scratchpads
from localneuron.targets.chips import PARTITIONS

sbuf_min_align, psum_min_align = 1, 4


class tile_size:
    pmax = PARTITIONS
    psum_fmax = scratchpads.PSUM_BANK_BYTES // 4
    gemm_stationary_fmax = scratchpads.STATIONARY_COLUMNS
    gemm_moving_fmax = scratchpads.MOVING_COLUMNS
    bn_stats_fmax = 512
    sbuf_min_align = sbuf_min_align
    psum_min_align = psum_min_align


def gemm_grid() -> Grid:
    """Index tiles for the largest result of a matmul."""
    return mgrid[0 : tile_size.gemm_stationary_fmax, 0 : tile_size.gemm_moving_fmax]


def gemm_stationary_grid() -> Grid:
    """Index tiles for the largest stationary operand of a matmul."""
    return mgrid[0 : tile_size.pmax, 0 : tile_size.gemm_stationary_fmax]


class fp32:
    min = float(np.finfo(np.float32).min)
