"""Cores for a tool that plays all of a node's workers in one process."""

from collections.abc import Sequence

from localneuron import differences, settings
from localneuron.device import cores, instance
from localneuron.device.collectives import rules
from localneuron.device.cores import Core
from localneuron.errors import DeviceError
from localneuron.settings.declare import temporarily

differences.Harmless(
    "`nccom-test` and `capture` compute every node's ranks here, and contact no host.",
    "manual",
)


def take_cores(count: int, world_size: int, option: str, have_collectives: bool = True) -> Sequence[Core]:
    is_pinned = settings.RT_VISIBLE_CORES.get() is not None
    if count > (most := cores.visible_count() if is_pinned else cores.total_count()):
        raise DeviceError(
            f"NeuronCore(s) not available - Requested:{count} Available:{most}",
            cause=f"each worker needs a core, and this {instance.instance_type().name} shows {most}",
            fix=f"Use fewer workers, or choose a larger instance with {settings.INSTANCE.name}.",
        )
    with temporarily(settings.RT_NUM_CORES.name, str(count)):
        taken = cores.acquire()[:count]
    if have_collectives:
        rules.check([core.id for core in taken], world_size, option)
    return taken
