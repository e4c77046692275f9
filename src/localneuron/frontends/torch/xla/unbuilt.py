"""The SDK's names that are not built. Each can be imported, and raises `NotBuiltError` when it is called."""

from collections.abc import Callable
from typing import Any, NoReturn

from localneuron import differences
from localneuron.errors import NotBuiltError

differences.NotBuilt(
    "SPMD and `torch.compile` on the `xla` device; FSDP's MiCS",
    "AWS's pages call SPMD unsupported up to PyTorch 2.8, and `torch.compile` up to 2.9. Only the plain "
    "FSDP wrapper is built.",
)
differences.NotBuilt(
    "In `torch_xla`: `experimental.scan`, `scan_layers`, `fori_loop` and `gradient_accumulation`; "
    "`stablehlo`; `utils.dlpack`; `xla_builder.call_jax`; `xm.send` and `xm.recv`; the kernels for TPUs",
    "The `xla` device records no loop and no JAX function, its memory has no address, and only "
    "collectives move data between ranks. Only `xm.get_stablehlo` exports a graph.",
)


def unbuilt(name: str, cause: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotBuiltError(f"{name} is not built", cause=cause)

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    vars(refuse)["is_unbuilt"] = True
    return refuse


def is_unbuilt(found: object) -> bool:
    function = vars(found).get("__init__") if isinstance(found, type) else found
    return getattr(function, "is_unbuilt", None) is True


def unbuilt_class(name: str, cause: str) -> Any:
    """Make a class whose constructor raises. Scripts can subclass it, and use it in `isinstance`."""
    return type(name.rpartition(".")[2], (), {"__init__": unbuilt(name, cause)})


# diffusers imports this as soon as it finds `torch_xla`.
flash_attention = unbuilt("torch_xla.experimental.custom_kernel.flash_attention", "it is a kernel for TPUs")

extract_compiled_graph = unbuilt(
    'torch.compile(backend="openxla")',
    "Neuron does not support torch.compile on the xla device: call the model as it is",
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
get_1d_mesh = unbuilt(f"{_SPMD}.get_1d_mesh", _NO_SPMD)
enable_manual_sharding = unbuilt(f"{_SPMD}.enable_manual_sharding", _NO_SPMD)
disable_manual_sharding = unbuilt(f"{_SPMD}.disable_manual_sharding", _NO_SPMD)

_EXPERIMENTAL, _NO_LOOPS = "torch_xla.experimental", "graphs with loops are not recorded: use a Python loop"

scan = unbuilt(f"{_EXPERIMENTAL}.scan.scan", _NO_LOOPS)
scan_layers = unbuilt(f"{_EXPERIMENTAL}.scan_layers.scan_layers", _NO_LOOPS)
fori_loop = unbuilt(f"{_EXPERIMENTAL}.fori_loop.fori_loop", _NO_LOOPS)
while_loop = unbuilt(f"{_EXPERIMENTAL}.fori_loop.while_loop", _NO_LOOPS)
gradient_accumulation = unbuilt(f"{_EXPERIMENTAL}.gradient_accumulation.gradient_accumulation", _NO_LOOPS)

_STABLEHLO, _NO_EXPORT = "torch_xla.stablehlo", "only xm.get_stablehlo exports a graph"

exported_program_to_stablehlo = unbuilt(f"{_STABLEHLO}.exported_program_to_stablehlo", _NO_EXPORT)
save_as_stablehlo = unbuilt(f"{_STABLEHLO}.save_as_stablehlo", _NO_EXPORT)
save_torch_model_as_stablehlo = unbuilt(f"{_STABLEHLO}.save_torch_model_as_stablehlo", _NO_EXPORT)

_DLPACK, _NO_ADDRESS = "torch_xla.utils.dlpack", "device memory has no address that another library could use"

to_dlpack = unbuilt(f"{_DLPACK}.to_dlpack", _NO_ADDRESS)
from_dlpack = unbuilt(f"{_DLPACK}.from_dlpack", _NO_ADDRESS)

call_jax = unbuilt("torch_xla.core.xla_builder.call_jax", "a PyTorch graph cannot hold a JAX function")

_NO_CHANNELS = "only collectives move data between ranks: use xm.collective_permute"

send = unbuilt("torch_xla.core.xla_model.send", _NO_CHANNELS)
recv = unbuilt("torch_xla.core.xla_model.recv", _NO_CHANNELS)

differences.NotBuilt(
    "The steps of `torch_neuronx.trace` as separate functions, such as `generate_neff`",
    "They are internal, and `trace` records and compiles in one step.",
)

_TRACE, _ONE_STEP = "torch_neuronx.xla_impl.trace", "torch_neuronx.trace records and compiles in one step"

HloArtifacts = unbuilt_class(f"{_TRACE}.HloArtifacts", _ONE_STEP)
NeffArtifacts = unbuilt_class(f"{_TRACE}.NeffArtifacts", _ONE_STEP)
generate_neff = unbuilt(f"{_TRACE}.generate_neff", _ONE_STEP)
hlo_compile = unbuilt(f"{_TRACE}.hlo_compile", _ONE_STEP)
setup_compiler_dirs = unbuilt(f"{_TRACE}.setup_compiler_dirs", _ONE_STEP)
