"""The constants that kernels size their tiles by."""

import numpy as np

from localneuron.hardware import scratchpads
from localneuron.hardware.chips import PARTITIONS

sbuf_min_align, psum_min_align = 1, 4


class tile_size:
    pmax = PARTITIONS
    psum_fmax = scratchpads.PSUM_BANK_BYTES // 4
    gemm_stationary_fmax = scratchpads.STATIONARY_COLUMNS
    gemm_moving_fmax = scratchpads.MOVING_COLUMNS
    bn_stats_fmax = 512
    sbuf_min_align = sbuf_min_align
    psum_min_align = psum_min_align


class fp32:
    min = float(np.finfo(np.float32).min)
