from localneuron.libraries.nxd.checkpoints.untagged import load, save
from localneuron.libraries.nxd.gradients import clip_grad_norm
from localneuron.libraries.nxd.layers import ColumnParallelLinear, ParallelEmbedding, RowParallelLinear
from localneuron.libraries.nxd.mappings import (
    copy_to_tensor_model_parallel_region,
    gather_from_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
    scatter_to_tensor_model_parallel_region,
)
from localneuron.libraries.nxd.parallel_state import initialize_model_parallel
from localneuron.libraries.nxd.placement import move_model_to_device
from localneuron.libraries.nxd.random import get_xla_rng_tracker, model_parallel_xla_manual_seed
from localneuron.libraries.nxd.splits import (
    copy_tensor_model_parallel_attributes,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)
from localneuron.libraries.nxd.utilities import split_tensor_along_last_dim
from localneuron.libraries.nxd.vocab_parallel import parallel_cross_entropy
from neuronx_distributed.parallel_layers import (
    checkpointing,
    grads,
    layer_norm,
    layers,
    loss_functions,
    mappings,
    pad,
    parallel_state,
    random,
    utils,
)

__all__ = [
    "ColumnParallelLinear",
    "ParallelEmbedding",
    "RowParallelLinear",
    "checkpointing",
    "clip_grad_norm",
    "copy_tensor_model_parallel_attributes",
    "copy_to_tensor_model_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "get_xla_rng_tracker",
    "grads",
    "initialize_model_parallel",
    "layer_norm",
    "layers",
    "load",
    "loss_functions",
    "mappings",
    "model_parallel_xla_manual_seed",
    "move_model_to_device",
    "pad",
    "parallel_cross_entropy",
    "parallel_state",
    "random",
    "reduce_from_tensor_model_parallel_region",
    "save",
    "scatter_to_tensor_model_parallel_region",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "set_tensor_model_parallel_attributes",
    "split_tensor_along_last_dim",
    "utils",
]
