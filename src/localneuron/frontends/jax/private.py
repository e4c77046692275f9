"""The private API of JAX that this front end calls. What it changes in JAX is in `patches`."""

import glob
import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax._src import callback, config, debugging, distributed, source_info_util
from jax._src.interpreters import mlir as lowering
from jaxlib import _hlo, _jax, _xla, xla_client

from localneuron import settings
from localneuron.errors import NotBuiltError, Source

HOST_CALLBACKS = (
    callback.io_callback_p,
    callback.pure_callback_p,
    debugging.debug_callback_p,
    debugging.debug_print_p,
)
_PARTITIONING = "localneuron_partitioning"
_BEFORE_SCHEDULING = 0
_JOIN_MILLISECONDS = 300_000  # As long as `jax.distributed.initialize` waits.
_partitioning = threading.Lock()


def read_xla_flags() -> None:
    """Make XLA read `XLA_FLAGS` now, which it does only once, and hide the flags meant for the device."""
    count = re.search(r"--xla_force_host_platform_device_count=\d+", os.getenv(settings.XLA_FLAGS.name, ""))
    with settings.temporarily(settings.XLA_FLAGS.name, count[0] if count else None):
        _jax.CompileOptions()


def list_groups_of_devices() -> None:
    """Have a collective list its devices, as the device's compiler needs, and not name a mesh's axes."""
    if "jax_use_rgv3" in config.config.values:
        config.config.update("jax_use_rgv3", False)


def process_count() -> int:
    return distributed.global_state.num_processes


def process_index() -> int:
    return distributed.global_state.process_id


def coordinator() -> Any:
    """The client of the job's key-value store, or None before `jax.distributed.initialize`."""
    return distributed.global_state.client


def cpu_client(count: int) -> Any:
    """A client of XLA's CPU back end with `count` devices, which also lists those of the other processes."""
    if process_count() == 1:
        return xla_client.make_cpu_client(asynchronous=False, num_devices=count)
    _forget_topology("before")
    client = xla_client.make_cpu_client(
        asynchronous=False,
        num_devices=count,
        distributed_client=coordinator(),
        node_id=process_index(),
        num_nodes=process_count(),
        # They carry nothing, but without them XLA does not partition a graph among processes.
        collectives=_jax.make_gloo_tcp_collectives(coordinator(), hostname="127.0.0.1"),
    )
    _forget_topology("after")
    return client


def _forget_topology(when: str) -> None:
    """Delete the keys under which CPU clients announce their devices, since JAX's own uses the same."""
    store = coordinator()
    store.wait_at_barrier(f"localneuron_read_{when}", _JOIN_MILLISECONDS)
    if process_index() == 0:
        for key in ("cpu:local_topology", "cpu:global_topology"):
            store.key_value_delete(key)
    store.wait_at_barrier(f"localneuron_deleted_{when}", _JOIN_MILLISECONDS)


def local_position(device: Any) -> int | None:
    """A device's place among those of this process, or None if it is another's."""
    return device.local_hardware_id if device.process_index == process_index() else None


def zero_results(context: Any) -> list[Any]:
    """Zeros in place of the results of a primitive that is left out."""
    return [lowering.full_like_aval(context, 0, aval) for aval in context.avals_out]


def has_cache_folder() -> bool:
    return bool(config.compilation_cache_dir.value)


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
    """Run XLA's SPMD partitioner on the module.

    XLA offers it only inside a compile. So this starts a compile, has it dump the partitioned module, and
    aborts it.
    """
    from localneuron.graph import hlo  # Not before `read_xla_flags`, since this import has the same effect.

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
    """The interface that JAX expects of a loaded executable."""

    def __init__(self, request: Request, partitioned: Partitioned | None) -> None:
        self._devices = [x for x in request.devices if local_position(x) is not None]
        self._partitioned = partitioned

    def local_devices(self) -> list[Any]:
        return self._devices

    def get_parameter_shardings(self) -> list[Any] | None:
        return self._partitioned.inputs if self._partitioned else None

    def get_output_shardings(self) -> list[Any] | None:
        return self._partitioned.outputs if self._partitioned else None

    def run(self, arrays: Sequence[Any], assemble: Sequence[Callable[[list[np.ndarray]], Any]]) -> list[Any]:
        """Run on `arrays`. `assemble` has a function for each result that builds it from its shards."""
        raise NotImplementedError


def shards_of(array: Any) -> list[np.ndarray]:
    """Views of the array's memory on each device."""
    return [view_of(shard) for shard in array._arrays]


def view_of(shard: Any) -> np.ndarray:
    return shard._single_device_array_to_np_array_did_copy()[0]


def is_replicated(sharding: Any) -> bool:
    return sharding.type == _hlo.OpSharding_Type.REPLICATED
