from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla.devices import device_count as addressable_device_count
from localneuron.frontends.torch.xla.devices import device_count as addressable_runtime_device_count
from localneuron.frontends.torch.xla.devices import (
    device_type,
    get_master_ip,
    get_num_cached_compilation_graph,
    global_runtime_device_attributes,
    initialize_cache,
    is_bf16_supported,
    is_spmd,
    runtime_device_attributes,
    set_device_type,
    xla_device,
)
from localneuron.frontends.torch.xla.unsupported import use_spmd
from localneuron.frontends.torch.xla.world import (
    global_ordinal,
    host_index,
    local_ordinal,
    local_process_count,
    world_size,
)
from localneuron.frontends.torch.xla.world import global_ordinal as process_index
from localneuron.frontends.torch.xla.world import local_process_count as local_device_count
from localneuron.frontends.torch.xla.world import world_size as global_device_count
from localneuron.frontends.torch.xla.world import world_size as global_runtime_device_count
from localneuron.frontends.torch.xla.world import world_size as process_count

__all__ = [
    "addressable_device_count",
    "addressable_runtime_device_count",
    "device_type",
    "get_master_ip",
    "get_num_cached_compilation_graph",
    "global_device_count",
    "global_ordinal",
    "global_runtime_device_attributes",
    "global_runtime_device_count",
    "host_index",
    "initialize_cache",
    "is_bf16_supported",
    "is_spmd",
    "local_device_count",
    "local_ordinal",
    "local_process_count",
    "process_count",
    "process_index",
    "runtime_device_attributes",
    "set_device_type",
    "use_spmd",
    "world_size",
    "xla_device",
]

_names.follow_release(globals())
