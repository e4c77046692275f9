"""The MX instructions' arithmetic. A group is 8 partitions by 4 neighbouring values, and has one scale."""

import numpy as np

from localneuron.targets.formats import (
    MX_FORMATS,
    MX_GROUP_PARTITIONS,
    MX_PACK,
    dequantize_mx_tile,
    quantize_mx_tile,
)


def quantize(x: np.ndarray, element: str, ocp: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed elements [P, F/4] and the scales [P/8, F/4] of a tile [P, F]."""
    return quantize_mx_tile(x, MX_FORMATS[element], ocp=ocp)


def dequantize(packed: np.ndarray, scales: np.ndarray, element: str) -> np.ndarray:
    """Return the values of packed elements [P, F] as [4P, F], so that a matmul contracts the first axis."""
    values = dequantize_mx_tile(packed, scales, MX_FORMATS[element])
    return values.reshape(len(packed), -1, MX_PACK).transpose(0, 2, 1).reshape(-1, packed.shape[1])


def undefined_groups(flags: np.ndarray) -> np.ndarray:
    groups = flags.reshape(len(flags) // MX_GROUP_PARTITIONS, MX_GROUP_PARTITIONS, -1, MX_PACK)
    return groups.any((1, 3)).repeat(MX_GROUP_PARTITIONS, 0)


def undefined_elements(packed: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return (packed | scales.repeat(MX_GROUP_PARTITIONS, 0)).repeat(MX_PACK, 0)
