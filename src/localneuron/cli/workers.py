"""Take cores for a tool that runs all of a node's workers in one process."""

from collections.abc import Sequence

from localneuron import differences, settings
from localneuron.device.collectives import rules
from localneuron.device.cores import Core
from localneuron.errors import DeviceError
from localneuron.settings.declare import temporarily
from localneuron.simulations import current_simulation

differences.Harmless(
    "`nccom-test` and `capture` compute every node's ranks here, and contact no host.", "manual"
)


def take_cores(count: int, world_size: int, option: str, have_collectives: bool = True) -> Sequence[Core]:
    simulation, is_pinned = current_simulation(), settings.RT_VISIBLE_CORES.get() is not None
    most = simulation.cores.visible_count if is_pinned else len(simulation.instance.visible_cores)
    if count > most:
        raise DeviceError(
            f"NeuronCore(s) not available - Requested:{count} Available:{most}",
            cause=f"each worker needs a core, and this {simulation.instance.type.name} shows {most}",
            fix=f"Use fewer workers, or choose a larger instance with {settings.INSTANCE.name}.",
        )
    with temporarily(settings.RT_NUM_CORES.name, str(count)):
        taken = simulation.acquire_cores()[:count]
    if have_collectives:
        rules.check(simulation.instance, [core.id for core in taken], world_size, option)
    return taken
