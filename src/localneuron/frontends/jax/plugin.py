"""The entry point that JAX calls to discover the platform. Every JAX process imports it, so keep it light."""

import sys
from typing import Any, NoReturn

from localneuron import differences
from localneuron.errors import SettingError
from localneuron.frontends.jax import PLATFORM
from localneuron.settings import frameworks
from localneuron.simulations import current_simulation

_PRIORITY = 400  # As for any PJRT plugin: above that of the CPU.

_NKI_CALL = differences.Refusal("`jax_neuronx.nki_call` was removed.", "manual")
differences.Harmless(
    "JAX is one version in every release, and partitions with Shardy. Before 2.30 the device's took GSPMD.",
    "manual",
)
differences.Matched("JAX's default devices are the visible NeuronCores, except on Inf1.", "manual")
differences.Matched(
    "In a process that has imported `torch_xla` or `torch_neuronx`, JAX stays on the CPU, as it does in a "
    "PyTorch environment, which has no plugin for it."
)


def initialize() -> None:
    import jax

    named = jax.config.values["jax_platforms"]
    if (PLATFORM in named.split(",")) if named else _is_default():
        from jax.extend.backend import register_backend_factory

        from localneuron.frontends.jax import private

        private.read_xla_flags()
        register_backend_factory(PLATFORM, _start, priority=_PRIORITY, fail_quietly=False, experimental=True)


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


def nki_call(*args: Any, **kwargs: Any) -> NoReturn:
    raise _NKI_CALL.error(
        "jax_neuronx.nki_call is no longer supported",
        cause="it was removed in jax-neuronx 0.5.3",
        fix="Decorate the kernel with neuronxcc.nki.jit, and call it on JAX arrays.",
    )
