"""Failed executions on demand, so that a program's error handling can be tested.

    with faults.inject("hbm", execution=3):
        serve(requests)

`LOCALNEURON_FAULT=hbm,execution=3` does the same to a program that is left unchanged.
"""

from contextlib import AbstractContextManager

from localneuron.device.faults import Fault
from localneuron.settings import FaultPlan
from localneuron.simulations import current_simulation

__all__ = ["Fault", "inject"]


def inject(
    kind: str, *, execution: int = 1, core: int | None = None, times: int = 1
) -> AbstractContextManager[Fault]:
    """Within the block, fail `times` executions in a row from number `execution` on, in any thread.

    `kind` is sram, hbm, dma, collectives, timeout or numerical. With `core`, which is numbered across the
    instance, only the executions on that core count.
    """
    return current_simulation().faults.inject(FaultPlan(kind, execution, core, times))
