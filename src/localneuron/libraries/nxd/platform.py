"""What NxD tells a program of the chip that it runs on."""

from enum import IntEnum

from localneuron.frontends.torch.inference.placement import get_platform_target
from localneuron.targets.chips import TARGETS

# The name of a variable. Clients set it aside while they compile, since it asks for weights in a new layout.
NXD_LAYOUT_TRANSFORMATION_OPTIONS = "NXD_LAYOUT_TRANSFORMATION_OPTIONS"


class LogicalNCConfig(IntEnum):
    """How many physical cores make one logical core."""

    LNC_1 = 1
    LNC_2 = 2


def get_platform_lnc() -> LogicalNCConfig:
    return LogicalNCConfig(TARGETS[get_platform_target()].lnc_sizes[0])
