"""The signatures of the C++ functions of jaxlib that `xla` calls, which change between its versions."""

from localneuron import interfaces
from localneuron.interfaces import Use

_USES = {
    "_jax.array_result_handler": Use("aval sharding committed"),
    "_jax.batched_device_put": Use("aval sharding xs devices", keywords="force_copy enable_x64"),
    "_jax.buffer_to_dlpack_managed_tensor": Use("buffer"),
    "_jax.dlpack_managed_tensor_to_buffer": Use("dlpack device stream"),
    "_jax.register_custom_call_target": Use("fn_name fn platform api_version"),
    "_jax.Client.compile_and_load": Use("computation executable_devices compile_options"),
    "_jax.Client.deserialize_executable": Use("serialized executable_devices compile_options"),
    "_jax.Client.serialize_executable": Use(),
    "_jax.ExecuteResults.consume_with_handlers": Use("out_handlers"),
    "_jax.LoadedExecutable.execute_sharded": Use("arguments"),
    "xla_client.make_cpu_client": Use(keywords="asynchronous num_devices"),
}


def check() -> None:
    interfaces.check_all("jaxlib", _USES)
