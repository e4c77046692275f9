"""The SDK's names for the parts that are not built. Importing one works, and using it says so."""

from collections.abc import Callable
from typing import Any, NoReturn

from localneuron.errors import NotBuiltError


def unbuilt(name: str, cause: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotBuiltError(f"{name} is not built", cause=cause)

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse


def is_unbuilt(found: object) -> bool:
    function = vars(found).get("__init__") if isinstance(found, type) else found
    return getattr(function, "__code__", None) is unbuilt("", "").__code__


def unbuilt_class(name: str, cause: str) -> Any:
    """Scripts subclass these, and test for them with `isinstance`."""
    return type(name.rpartition(".")[2], (), {"__init__": unbuilt(name, cause)})


# diffusers imports this as soon as it finds `torch_xla`.
flash_attention = unbuilt("torch_xla.experimental.custom_kernel.flash_attention", "it is a kernel for TPUs")

extract_compiled_graph = unbuilt(
    'torch.compile(backend="openxla")', "Neuron 2.24 does not support torch.compile: call the model as it is"
)

XlaFullyShardedDataParallelMiCS = unbuilt_class(
    "torch_neuronx.distributed.fsdp_mics.XlaFullyShardedDataParallelMiCS",
    "only the plain FSDP wrapper is built",
)

_SPMD, _NO_SPMD = "torch_xla.distributed.spmd", "SPMD is not built, and Neuron 2.24 does not support it"

use_spmd = unbuilt("torch_xla.runtime.use_spmd", _NO_SPMD)
Mesh = unbuilt_class(f"{_SPMD}.Mesh", _NO_SPMD)
HybridMesh = unbuilt_class(f"{_SPMD}.HybridMesh", _NO_SPMD)
ShardingSpec = unbuilt_class(f"{_SPMD}.ShardingSpec", _NO_SPMD)
XLAShardedTensor = unbuilt_class(f"{_SPMD}.XLAShardedTensor", _NO_SPMD)
mark_sharding = unbuilt(f"{_SPMD}.mark_sharding", _NO_SPMD)
clear_sharding = unbuilt(f"{_SPMD}.clear_sharding", _NO_SPMD)
get_global_mesh = unbuilt(f"{_SPMD}.get_global_mesh", _NO_SPMD)
set_global_mesh = unbuilt(f"{_SPMD}.set_global_mesh", _NO_SPMD)
SpmdFullyShardedDataParallel = unbuilt_class(
    "torch_xla.experimental.spmd_fully_sharded_data_parallel.SpmdFullyShardedDataParallel", _NO_SPMD
)
