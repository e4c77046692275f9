"""`torch.neuron`, the device module of the native stack."""

import threading

from localneuron.frontends.torch.native import memory, runtime
from localneuron.frontends.torch.native.compile.metrics import get_dynamo_metrics, reset_dynamo_metrics
from localneuron.frontends.torch.native.devices import (
    current_device,
    device,
    device_count,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from localneuron.frontends.torch.native.generators import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from localneuron.frontends.torch.native.memory import *  # noqa: F403
from localneuron.frontends.torch.native.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    query,
    record_event,
    set_stream,
    stream,
    wait_event,
    wait_stream,
)
from localneuron.locks import fork_safe

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_dynamo_metrics",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "memory",
    "query",
    "record_event",
    "reset_dynamo_metrics",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
    "wait_event",
    "wait_stream",
]


_installing = fork_safe(threading.RLock())
_initialized = True  # Without it, `torch.utils.checkpoint` would not restore the generator.


def _lazy_init() -> None:
    """PyTorch calls this before it first uses the device. The runtime starts only with the first tensor."""
    from localneuron.frontends.torch.native import kernels

    with _installing:  # Threads may come at once, as those that load a checkpoint do.
        kernels.install()


def _is_in_bad_fork() -> bool:
    return runtime.process.is_in_bad_fork
