"""Every patch that localneuron makes to JAX. Each one acts only on the `neuron` platform's own client.

The real platform is a PJRT plugin, written in C. Ours is XLA's CPU client, with these changes:

| Patched | Why |
|---|---|
| Properties of `Client` and `Device` | The CPU client cannot be given another name, or memory statistics. |
| `compiler.compile_or_get_cached` | JAX has no hook for a compiler that is written in Python. |
| `UnloadedMeshExecutable.build_unsafe_call` | JAX's own dispatch can call only XLA's executables. |
| `dispatch._batched_device_put_impl` | An array takes device memory from the moment it is copied. |
| `dlpack.to_dlpack` | The device refuses DLPack, and the CPU client would allow it. |
| `profiler._profile_state` | Device profiles start and stop with JAX's trace, which has no callback. |

The platform itself and its lowering rules are registered through JAX's public API.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from jax._src import compiler, config, dispatch, dlpack, profiler
from jax._src.interpreters import pxla
from jaxlib import _jax

from localneuron import events, interfaces
from localneuron.frontends.jax import PLATFORM
from localneuron.frontends.jax.private import Loaded, Request, cpu_client, local_position
from localneuron.interfaces import Use
from localneuron.simulations import current_events

_COMPILE_PARAMETERS = "computation", "executable_devices", "compile_options", "host_callbacks"
# Set while a trace runs: to its folder, or in later versions of JAX to a session that has the folder.
_TRACE_STATE = "log_dir" if hasattr(profiler._profile_state, "log_dir") else "session"
_USES = {
    "compiler.compile_or_get_cached": Use(
        "backend", "jax._src.interpreters.pxla._cached_compilation", " ".join(_COMPILE_PARAMETERS)
    ),
    "compiler.backend_compile_and_load": Use("backend module executable_devices options host_callbacks"),
    "interpreters.pxla.UnloadedMeshExecutable.build_unsafe_call": Use(
        "self", "jax._src.interpreters.pxla.UnloadedMeshExecutable.load"
    ),
    "dispatch._batched_device_put_impl": Use(caller="jax.device_put"),
    "dlpack.to_dlpack": Use("x", "jax._src.array.ArrayImpl.__dlpack__"),
    f"profiler._profile_state.{_TRACE_STATE}": Use(caller="jax._src.profiler.stop_trace"),
}
_JAXLIB_USES = {
    "_jax.batched_device_put": Use("aval sharding xs devices committed"),
    "_jax.make_gloo_tcp_collectives": Use("distributed_client", keywords="hostname"),
    "_xla.clear_xla_transform": Use("name stage"),
    "_xla.register_xla_transform": Use("name stage callback"),
    "xla_client.make_cpu_client": Use(keywords="distributed_client node_id num_nodes collectives"),
}


def check() -> None:
    """Raise unless this JAX is still what the patches and `private` take it for."""
    interfaces.check_all("jax._src", _USES)
    interfaces.check_all("jaxlib", _JAXLIB_USES)


def make_client(count: int, kind: str, memory_stats: Callable[[int], Mapping[str, int]]) -> Any:
    """Make a client of XLA's CPU back end, which holds the arrays but reports the device's names."""
    client = cpu_client(count)

    def rename(owner: type, name: str, ours: Callable[[Any], Any]) -> None:
        original = owner.__dict__[name]
        read = original.__get__ if isinstance(original, property) else original

        def choose(self: Any) -> Any:
            return ours(self) if (self if owner is _jax.Client else self.client) is client else read(self)

        setattr(owner, name, property(choose) if isinstance(original, property) else choose)

    rename(_jax.Client, "platform", lambda _: PLATFORM)
    rename(_jax.Client, "_raw_platform", lambda _: PLATFORM)
    rename(_jax.Device, "platform", lambda _: PLATFORM)
    rename(_jax.Device, "device_kind", lambda _: kind)
    rename(_jax.Device, "memory_stats", lambda device: memory_stats(device.local_hardware_id))
    rename(_jax.Device, "__str__", lambda device: f"NC_{device.id}")
    rename(_jax.Device, "__repr__", lambda x: f"NeuronCore(id={x.id}, process_index={x.process_index})")
    return client


def compile_with(client: Any, compile: Callable[[Request], Loaded | None]) -> None:
    """Send the compiles for `client` to `compile`. If that returns None, XLA compiles for the CPU."""
    their_compile, their_call = compiler.compile_or_get_cached, pxla.UnloadedMeshExecutable.build_unsafe_call

    signature = inspect.signature(their_compile)

    def compile_or_get_cached(backend: Any, *args: Any, **kwargs: Any) -> Any:
        if backend is not client:
            return their_compile(backend, *args, **kwargs)
        given = signature.bind(backend, *args, **kwargs).arguments
        module, devices, options, callbacks = (given[name] for name in _COMPILE_PARAMETERS)
        loaded = compile(Request(module, devices, options))
        return loaded or compiler.backend_compile_and_load(backend, module, devices, options, callbacks)

    def build_unsafe_call(self: Any) -> Any:
        theirs = their_call(self)
        return _caller(self, theirs) if isinstance(self.xla_executable, Loaded) else theirs

    compiler.compile_or_get_cached = compile_or_get_cached
    pxla.UnloadedMeshExecutable.build_unsafe_call = build_unsafe_call  # type: ignore[method-assign]


def _caller(unloaded: Any, theirs: Any) -> Callable[..., list[Any]]:
    """Make the function that calls one of our executables, in place of JAX's own dispatcher `theirs`."""
    loaded, avals, mutation = unloaded.xla_executable, unloaded.output_avals, unloaded.mut
    devices, kept = loaded.local_devices(), sorted(unloaded.kept_var_idx)
    pairs = zip(avals, unloaded.output_shardings, strict=True)
    assemble = [_assembler(aval, sharding, devices, unloaded.committed) for aval, sharding in pairs]
    # Random keys and empty gradients are wrapped by JAX's handlers.
    wrapped = [
        i for i, aval in enumerate(avals) if not isinstance(aval.dtype, np.dtype) or not aval.dtype.itemsize
    ]

    def call(*arguments: Any) -> list[Any]:
        if config.no_execution.value:
            return theirs(*arguments)
        used = [arguments[i] for i in kept if i < len(arguments)] + (mutation.in_mut if mutation else [])
        for sent in (x for x in used if isinstance(x, np.ndarray)):
            current_events().emit(events.Transfer(True, sent.nbytes, 0.0, sent.shape))
        results = loaded.run(theirs.in_handler(used), assemble)
        if dispatch.needs_check_special():
            for result in results:
                dispatch.check_special_array(unloaded.name, result)
        for i in wrapped:
            results[i] = theirs.out_handler.handlers[i](results[i])
        if not mutation:
            return results
        for position, result in zip(mutation.out_mut, results, strict=True):
            if position is not None:
                with suppress(AttributeError):  # An empty gradient has no buffer.
                    used[position]._refs._buf._replace_with(result)
        return [x for position, x in zip(mutation.out_mut, results, strict=True) if position is None]

    return call


def _assembler(aval: Any, sharding: Any, devices: list[Any], committed: bool) -> Callable[..., Any]:
    if pxla.dtypes.issubdtype(aval.dtype, pxla.dtypes.extended):
        aval, sharding = pxla.core.physical_aval(aval), pxla.sharding_impls.physical_sharding(aval, sharding)
    elif not aval.dtype.itemsize:  # The gradient of an integer, which XLA holds as booleans.
        aval = aval.update(dtype=np.dtype(bool))
    return lambda shards: _jax.batched_device_put(aval, sharding, shards, devices, committed, enable_x64=True)


def watch_transfers(client: Any, note: Callable[[Any, int, list[int]], None]) -> None:
    """Call `note` with each array that `device_put` copies to `client`, a shard's bytes and its devices."""
    theirs = dispatch._batched_device_put_impl

    def put(*values: Any, **options: Any) -> list[Any]:
        arrays = theirs(*values, **options)
        for value, array in zip(values, arrays, strict=True):
            sharding = getattr(array, "sharding", None)
            if not sharding or (devices := sharding._device_assignment)[0].client is not client:
                continue
            source = getattr(value, "sharding", None)
            if not (source and source.is_equivalent_to(sharding, array.ndim)):  # Else it shares the memory.
                nbytes = math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize
                note(array, nbytes, [i for i in map(local_position, devices) if i is not None])
        return arrays

    dispatch._batched_device_put_impl = put


def refuse_export(refuse: Callable[[], None]) -> None:
    """Call `refuse` when an array on a NeuronCore is exported through DLPack."""
    theirs = dlpack.to_dlpack

    def to_dlpack(array: Any, *args: Any, **kwargs: Any) -> Any:
        if any(device.platform == PLATFORM for device in array.devices()):
            refuse()
        return theirs(array, *args, **kwargs)

    dlpack.to_dlpack = to_dlpack  # type: ignore[assignment]


def follow_profiler(begin: Callable[[str], Callable[[], None]]) -> None:
    """Call `begin` with the folder when a JAX trace starts, and call its result when the trace stops.

    In some scripts `start_trace` is what starts the platform, which is too late to wrap that function. So
    this watches the profiler's state instead.
    """
    state, endings = profiler._profile_state, list[Callable[[], None]]()

    class Watched(type(state)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == _TRACE_STATE and (folder := getattr(value, "log_dir", value)) is not None:
                endings.append(begin(folder))
            elif name == _TRACE_STATE and endings:
                endings.pop()()

    state.__class__ = Watched
