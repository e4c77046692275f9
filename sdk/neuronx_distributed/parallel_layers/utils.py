from localneuron.frontends.torch.xla.transfers import to_cpu as move_all_tensor_to_cpu
from localneuron.frontends.torch.xla.world import local_process_count as get_local_world_size
from localneuron.libraries.nxd.checkpoints.untagged import cast_all
from localneuron.libraries.nxd.gradients import param_is_not_tensor_parallel_duplicate
from localneuron.libraries.nxd.parallel_state import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_size,
)
from localneuron.libraries.nxd.placement import move_model_to_device
from localneuron.libraries.nxd.splits import (
    copy_tensor_model_parallel_attributes,
    divide,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)
from localneuron.libraries.nxd.utilities import (
    EmbeddingUtility,
    get_padding_length,
    is_pjrt_device,
    is_torch_version_greater_than_2,
    requires_init_pg_override,
    split_tensor_along_last_dim,
)

__all__ = [
    "EmbeddingUtility",
    "cast_all",
    "copy_tensor_model_parallel_attributes",
    "divide",
    "get_local_world_size",
    "get_padding_length",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_size",
    "is_pjrt_device",
    "is_torch_version_greater_than_2",
    "move_all_tensor_to_cpu",
    "move_model_to_device",
    "param_is_not_tensor_parallel_duplicate",
    "requires_init_pg_override",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "set_tensor_model_parallel_attributes",
    "split_tensor_along_last_dim",
]
