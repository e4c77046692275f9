"""JAX's private API, which this front end reaches only here. Each change applies to our own client alone."""

import glob
import math
import os
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax._src import (
    callback,
    compiler,
    config,
    debugging,
    dispatch,
    distributed,
    dlpack,
    profiler,
    source_info_util,
    xla_bridge,
)
from jax._src.interpreters import mlir as lowering
from jax._src.interpreters import pxla
from jaxlib import _hlo, _jax, _xla, xla_client

from localneuron import events, settings
from localneuron.errors import NotBuiltError, Source
from localneuron.frontends.jax.plugin import PLATFORM
from localneuron.simulations import current_events

HOST_CALLBACKS = (
    callback.io_callback_p,
    callback.pure_callback_p,
    debugging.debug_callback_p,
    debugging.debug_print_p,
)
_PLUGIN_PRIORITY = 400
_PARTITIONING = "localneuron_partitioning"
_BEFORE_SCHEDULING = 0
_partitioning = threading.Lock()


def register(start: Callable[[], Any]) -> None:
    # XLA reads its flags once. The user's are meant for the device, but for the number of CPU devices.
    count = re.search(r"--xla_force_host_platform_device_count=\d+", os.getenv(settings.XLA_FLAGS.name, ""))
    with settings.temporarily(settings.XLA_FLAGS.name, count[0] if count else None):
        _jax.CompileOptions()
    xla_bridge.register_backend_factory(
        PLATFORM, start, priority=_PLUGIN_PRIORITY, fail_quietly=False, experimental=True
    )


def process_count() -> int:
    return distributed.global_state.num_processes


def make_client(count: int, kind: str, memory_stats: Callable[[int], Mapping[str, int]]) -> Any:
    """A client of XLA's CPU back end, which holds the arrays, under the device's names."""
    client = xla_client.make_cpu_client(asynchronous=False, num_devices=count)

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
    rename(_jax.Device, "memory_stats", lambda device: memory_stats(device.id))
    rename(_jax.Device, "__str__", lambda device: f"NC_{device.id}")
    rename(_jax.Device, "__repr__", lambda device: f"NeuronCore(id={device.id}, process_index=0)")
    return client


def lower_with(primitive: Any, rule: Callable[..., Any]) -> None:
    lowering.register_lowering(primitive, rule, platform=PLATFORM)


def zero_results(context: Any) -> list[Any]:
    """The results of a primitive that is left out."""
    return [lowering.full_like_aval(context, 0, aval) for aval in context.avals_out]


def has_cache_folder() -> bool:
    return bool(config.compilation_cache_dir.value)


def watch_transfers(client: Any, note: Callable[[Any, int, list[int]], None]) -> None:
    """`note` gets each array that `device_put` copies to `client`, one shard's bytes, and its devices."""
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
                note(array, nbytes, [device.id for device in devices])
        return arrays

    dispatch._batched_device_put_impl = put


def refuse_export(refuse: Callable[[], None]) -> None:
    theirs = dlpack.to_dlpack

    def to_dlpack(array: Any, *args: Any, **kwargs: Any) -> Any:
        if any(device.platform == PLATFORM for device in array.devices()):
            refuse()
        return theirs(array, *args, **kwargs)

    dlpack.to_dlpack = to_dlpack  # type: ignore[assignment]


def hlo_module(proto: bytes) -> Any:
    return _hlo.HloModule.from_serialized_hlo_module_proto(proto)


def source_being_lowered() -> Source | None:
    frame = source_info_util.user_frame(source_info_util.current().traceback)
    return frame and Source(frame.file_name, frame.start_line)


class Request(NamedTuple):
    """One compile that JAX asks for."""

    module: Any
    devices: Any
    options: Any

    @property
    def name(self) -> str:
        return self.module.operation.attributes["sym_name"].value


class Partitioned(NamedTuple):
    """The program that each device runs on its shards, and how the whole arrays are divided."""

    hlo: bytes
    inputs: list[Any] | None
    outputs: list[Any] | None


def partition(request: Request) -> Partitioned:
    """XLA offers its SPMD partitioner only inside a compile, so one is begun, dumped and abandoned."""
    from localneuron.graph import hlo  # Not before `register`, as it has XLA read its flags.

    def abandon(proto: bytes) -> None:
        if _PARTITIONING.encode() in proto[:64]:
            raise InterruptedError

    with request.module.context:
        module = request.module.operation.clone()
        module.attributes["sym_name"] = lowering.ir.StringAttr.get(_PARTITIONING)
    options = xla_client.CompileOptions.ParseFromString(request.options.SerializeAsString())
    with _partitioning, tempfile.TemporaryDirectory() as folder:
        options.env_option_overrides = [
            ("xla_dump_to", folder),
            ("xla_dump_hlo_as_proto", True),
            ("xla_dump_hlo_pass_re", "spmd-partitioning"),
            ("xla_enable_rgv3_materialization", False),  # So that groups of devices are plain lists.
        ]
        failure = ""
        _xla.register_xla_transform(_PARTITIONING, _BEFORE_SCHEDULING, abandon)
        try:
            client = request.devices[0].client
            client.compile_and_load(lowering.module_to_bytecode(module.opview), request.devices, options)
        except (_jax.JaxRuntimeError, InterruptedError) as error:
            failure = str(error)
        finally:
            _xla.clear_xla_transform(_PARTITIONING, _BEFORE_SCHEDULING)
            module.erase()
        dumped = glob.glob("*.after_spmd-partitioning.*.hlo.pb", root_dir=folder)
        if not dumped:
            raise NotBuiltError("This function cannot be divided among the cores", cause=failure[:1000])
        proto = hlo.module_in(Path(folder, dumped[0]).read_bytes())
    parsed = hlo_module(proto)
    inputs, output = parsed.spmd_parameters_shardings, parsed.spmd_output_sharding
    if inputs and request.options.parameter_is_tupled_arguments:
        inputs = _untupled(inputs[0])
    return Partitioned(proto, inputs, output and _untupled(output))


def _untupled(sharding: Any) -> list[Any]:
    return list(sharding.tuple_shardings) if sharding.type == _hlo.OpSharding_Type.TUPLE else [sharding]


class Loaded:
    """What JAX expects of a loaded executable."""

    def __init__(self, request: Request, partitioned: Partitioned | None) -> None:
        self._devices, self._partitioned = list(request.devices), partitioned

    def local_devices(self) -> list[Any]:
        return self._devices

    def get_parameter_shardings(self) -> list[Any] | None:
        return self._partitioned.inputs if self._partitioned else None

    def get_output_shardings(self) -> list[Any] | None:
        return self._partitioned.outputs if self._partitioned else None

    def run(self, arrays: Sequence[Any], assemble: Sequence[Callable[[list[np.ndarray]], Any]]) -> list[Any]:
        """The results for `arrays`. `assemble` makes each one from its shards, in the devices' order."""
        raise NotImplementedError


def _assembler(aval: Any, sharding: Any, devices: list[Any], committed: bool) -> Callable[..., Any]:
    if pxla.dtypes.issubdtype(aval.dtype, pxla.dtypes.extended):
        aval, sharding = pxla.core.physical_aval(aval), pxla.sharding_impls.physical_sharding(aval, sharding)
    elif not aval.dtype.itemsize:  # The gradient of an integer, which XLA holds as booleans.
        aval = aval.update(dtype=np.dtype(bool))
    return lambda shards: _jax.batched_device_put(aval, sharding, shards, devices, committed, enable_x64=True)


def _caller(unloaded: Any, theirs: Any) -> Callable[..., list[Any]]:
    """Takes the place of `theirs`, JAX's own dispatch, which can only call XLA."""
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


def compile_with(client: Any, compile: Callable[[Request], Loaded | None]) -> None:
    """Where `compile` gives None, XLA compiles the function for the CPU."""
    their_compile, their_call = compiler.compile_or_get_cached, pxla.UnloadedMeshExecutable.build_unsafe_call

    def compile_or_get_cached(
        backend: Any, module: Any, grid: Any, options: Any, callbacks: Any, devices: Any, *rest: Any
    ) -> Any:
        if backend is not client:
            return their_compile(backend, module, grid, options, callbacks, devices, *rest)
        loaded = compile(Request(module, devices, options))
        return loaded or compiler.backend_compile_and_load(backend, module, devices, options, callbacks)

    def build_unsafe_call(self: Any) -> Any:
        theirs = their_call(self)
        return _caller(self, theirs) if isinstance(self.xla_executable, Loaded) else theirs

    compiler.compile_or_get_cached = compile_or_get_cached  # type: ignore[assignment]
    pxla.UnloadedMeshExecutable.build_unsafe_call = build_unsafe_call  # type: ignore[method-assign]


def shards_of(array: Any) -> list[np.ndarray]:
    """Views of the array's memory on each device."""
    return [view_of(shard) for shard in array._arrays]


def view_of(shard: Any) -> np.ndarray:
    return shard._single_device_array_to_np_array_did_copy()[0]


def is_replicated(sharding: Any) -> bool:
    return sharding.type == _hlo.OpSharding_Type.REPLICATED


def follow_profiler(begin: Callable[[str], Callable[[], None]]) -> None:
    """`begin` gets a trace's folder, and gives what ends it.

    In some scripts `start_trace` is what starts the platform, too late to wrap it. So its state is watched.
    """
    state, endings = profiler._profile_state, list[Callable[[], None]]()

    class Watched(type(state)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "log_dir" and value is not None:
                endings.append(begin(value))
            elif name == "log_dir" and endings:
                endings.pop()()

    state.__class__ = Watched
