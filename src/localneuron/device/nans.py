"""The runtime's numerical error: an execution that fails because an output holds a NaN."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from localneuron import differences, settings
from localneuron.device import faults
from localneuron.device.cores import Core
from localneuron.graph.types import ELEMENT_TYPES, is_float
from localneuron.host import xla
from localneuron.status import NrtError
from localneuron.targets.releases import Release

if TYPE_CHECKING:
    from localneuron.device.simulation import Simulation

STICKY_ERROR = differences.DeviceFault(
    "On Trn1 and Inf2, once an execution has failed with a numerical error, every later one on that core "
    "reports one too. Ours report only their own.",
    "manual",
    fix="Restart the process after a numerical error.",
    is_certain=True,
)
differences.Matched(
    "In 2.24, a NaN in an output fails `nrt_execute` with status 1003, and is returned to PyTorch as it is.",
    "public log",
)
differences.Matched(
    "From 2.25, a NaN fails an execution only under `NEURON_FAIL_ON_NAN=1`, and then in every framework.",
    "manual",
)


def are_asked_for(release: Release) -> bool:
    """Whether the user has turned numerical errors on, in a release where they are off."""
    return not release.nan_fails_execution and (
        settings.FAIL_ON_NAN.get() or settings.NUMERICAL_ERRORS_VERBOSITY.get() == "critical"
    )


class NanWatch:
    """Looks for NaNs in outputs, and remembers the cores that have had one."""

    def __init__(self, simulation: "Simulation") -> None:
        self._core_ids: set[int] = set()

    def error_in(self, outputs: Sequence[xla.Buffer], core: Core, model_id: int) -> NrtError | None:
        for index, output in enumerate(outputs):
            if is_float(ELEMENT_TYPES[output.dtype]) and np.isnan(xla.to_numpy(output)).any():
                self._core_ids.add(core.id)
                fix = "Check the inputs, or compile with --auto-cast=none or --enable-saturate-infinity."
                return faults.failure(
                    "numerical", core, model_id, cause=f"output{index} holds a NaN", fix=fix
                )
        if core.id in self._core_ids and core.instance.chip.keeps_numerical_errors:
            STICKY_ERROR.report(
                "On the device this execution fails with status 1003, although its outputs are valid",
                cause="an earlier one on this core had a numerical error, and the hardware keeps that state",
            )
        return None
