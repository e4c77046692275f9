"""Start the `neuron` platform: take the cores, and send JAX's compiles to our compiler."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from jax.interpreters.mlir import register_lowering

from localneuron import differences, settings
from localneuron.errors import SettingError
from localneuron.frontends.jax import PLATFORM, executable, kernels, patches, private, rules
from localneuron.frontends.jax.memory import ArrayLedger
from localneuron.observe.profiles.profiler import Profiler
from localneuron.settings import frameworks
from localneuron.simulations import current_events, current_simulation

_PROCESSES = differences.NotBuilt(
    "A JAX job of several processes", "JAX's `RuntimeError`, when the platform starts."
)


def start() -> Any:
    if private.process_count() > 1:
        _refuse_processes(private.process_count())
    simulation = current_simulation()
    count = _device_count(simulation.cores.visible_count)
    held = simulation.acquire_cores()[:count]
    arrays = ArrayLedger()
    kind = f"NC_v{simulation.instance.chip.core_version}"
    client = patches.make_client(count, kind, lambda index: arrays.statistics(held[index]))
    patches.compile_with(client, lambda request: executable.compile_request(request, held, arrays))
    for primitive in private.HOST_CALLBACKS:
        register_lowering(primitive, rules.refuse_callback, platform=PLATFORM)
    patches.watch_transfers(client, lambda x, nbytes, on: arrays.note(x, nbytes, [held[i] for i in on]))
    patches.refuse_export(rules.refuse_dlpack)
    kernels.install()
    patches.follow_profiler(_profile)
    return client


def _profile(folder: str) -> Callable[[], None]:
    """Start a device profile in `folder`, and return the function that stops it."""
    profiler = current_events().observer(Profiler)
    if profiler.session:  # Environment variables have started one, and JAX's own trace does not disturb it.
        return lambda: None
    return partial(profiler.stop, profiler.start(current_simulation().instance, folder))


def _device_count(cores: int) -> int:
    """How many of this process's `cores` JAX lists as devices."""
    counts, index = frameworks.PROCESSES_NUM_DEVICES, frameworks.PROCESS_INDEX
    if not (text := counts.get()):
        return cores
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 6 and int(word) for word in words):
        raise SettingError(
            f"Invalid value for {counts.name}: {text!r}",
            cause="it holds a positive count of cores for each process, with commas between",
        )
    if (position := index.get() or 0) >= len(words):
        raise SettingError(
            f"Invalid value for {index.name}: {position}",
            cause=f"{counts.name} names {len(words)} processes, numbered from 0",
        )
    if len(words) > 1:
        _refuse_processes(len(words))
    if int(words[0]) > cores:
        raise SettingError(
            f"Invalid value for {counts.name}: {text!r}",
            cause=f"this process has {cores} NeuronCores",
            fix=f"Lower it, or change {settings.RT_VISIBLE_CORES.name} or {settings.INSTANCE.name}.",
        )
    return int(words[0])


def _refuse_processes(count: int) -> NoReturn:
    raise _PROCESSES.error(
        "A JAX job of several processes is not built",
        cause=f"this one has {count}",
        fix=f"Run one process on all the cores of a larger instance, chosen with {settings.INSTANCE.name}.",
    )
