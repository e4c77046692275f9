"""Look up the cost model's constants for a chip."""

from dataclasses import replace

from localneuron.targets.calibration import Calibration
from localneuron.targets.chips import Chip
from localneuron.targets.fitted import FITTED

_UNMEASURED = 1.5  # Widens the ranges of a chip that nobody has published measurements of.


def calibration_of(chip: Chip) -> Calibration:
    """The chip's fitted constants. A chip without any gets the newest generation's, with wider ranges."""
    if chip.core_version in FITTED:
        return FITTED[chip.core_version]
    return replace(FITTED[max(FITTED)].widened(_UNMEASURED), measurements=0, served_measurements=0)
