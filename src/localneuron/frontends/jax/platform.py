"""Start the `neuron` platform: take the cores, and send JAX's compiles to our compiler."""

from collections.abc import Callable
from functools import partial
from typing import Any

from localneuron.frontends.jax import executable, kernels, plugin, private, rules
from localneuron.frontends.jax.memory import ArrayLedger
from localneuron.observe.profiles.profiler import Profiler
from localneuron.simulations import current_events, current_simulation


def start() -> Any:
    if private.process_count() > 1:
        plugin.refuse_processes(private.process_count())
    count = plugin.device_count(current_simulation().cores.visible_count)
    held = current_simulation().acquire_cores()[:count]
    arrays = ArrayLedger()
    kind = f"NC_v{current_simulation().instance.chip.core_version}"
    client = private.make_client(count, kind, lambda index: arrays.statistics(held[index]))
    private.compile_with(client, lambda request: executable.compile_request(request, held, arrays))
    for primitive in private.HOST_CALLBACKS:
        private.lower_with(primitive, rules.refuse_callback)
    private.watch_transfers(client, lambda x, nbytes, on: arrays.note(x, nbytes, [held[i] for i in on]))
    private.refuse_export(rules.refuse_dlpack)
    kernels.install()
    private.follow_profiler(_profile)
    return client


def _profile(folder: str) -> Callable[[], None]:
    if (
        current_events().observer(Profiler).session
    ):  # The variables have started one, and JAX's own trace does not disturb it.
        return lambda: None
    return partial(
        current_events().observer(Profiler).stop,
        current_events().observer(Profiler).start(current_simulation().instance, folder),
    )
