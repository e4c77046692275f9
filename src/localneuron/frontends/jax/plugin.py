"""What JAX calls when it looks for platforms. It does so in every process, so this module stays light."""

import sys
from typing import Any, NoReturn

from localneuron import differences, settings
from localneuron.errors import SettingError
from localneuron.settings import frameworks
from localneuron.simulations import current_simulation

PLATFORM = "neuron"

_PROCESSES = differences.NotBuilt(
    "A JAX job of several processes", "JAX's `RuntimeError`, when the platform starts."
)
_NKI_CALL = differences.Refusal("`jax_neuronx.nki_call` was removed.", "manual")
differences.Matched("JAX's default devices are the visible NeuronCores, except on Inf1.", "manual")
differences.Matched(
    "In a process that has imported `torch_xla` or `torch_neuronx`, JAX stays on the CPU, as it does in a "
    "PyTorch environment, which has no plugin for it."
)


def initialize() -> None:
    import jax

    named = jax.config.values["jax_platforms"]
    if (PLATFORM in named.split(",")) if named else _is_default():
        from localneuron.frontends.jax import private

        private.register(_start)


def _is_default() -> bool:
    if frameworks.FORCE_PLUGIN_REGISTRATION.get():
        return True
    # Beside PyTorch, JAX is some library's helper, and must not take the cores.
    if "localneuron.frontends.torch" in sys.modules:
        return False
    try:
        return not current_simulation().instance.chip.uses_neuron_cc
    except SettingError:
        return True  # JAX only logs what is raised here, and would carry on with the CPU.


def _start() -> Any:
    from localneuron.frontends.jax import platform

    return platform.start()


def device_count(cores: int) -> int:
    """How many of this process's `cores` JAX lists."""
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
        refuse_processes(len(words))
    if int(words[0]) > cores:
        raise SettingError(
            f"Invalid value for {counts.name}: {text!r}",
            cause=f"this process has {cores} NeuronCores",
            fix=f"Lower it, or change {settings.RT_VISIBLE_CORES.name} or {settings.INSTANCE.name}.",
        )
    return int(words[0])


def refuse_processes(count: int) -> NoReturn:
    raise _PROCESSES.error(
        "A JAX job of several processes is not built",
        cause=f"this one has {count}",
        fix=f"Run one process on all the cores of a larger instance, chosen with {settings.INSTANCE.name}.",
    )


def nki_call(*args: Any, **kwargs: Any) -> NoReturn:
    raise _NKI_CALL.error(
        "jax_neuronx.nki_call is no longer supported",
        cause="it was removed in jax-neuronx 0.5.3",
        fix="Decorate the kernel with neuronxcc.nki.jit, and call it on JAX arrays.",
    )
