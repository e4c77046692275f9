"""The SDK's names that are not built. Each can be imported, and raises `NotBuiltError` when it is called."""

from collections.abc import Callable
from typing import Any, NoReturn

from localneuron import differences
from localneuron.errors import NotBuiltError

differences.NotBuilt(
    "FSDP's MiCS",
    "AWS shows it only as an option of one sample. Use the plain FSDP wrapper, which takes "
    "`sharding_groups`.",
)
differences.NotBuilt(
    "`torch_xla.stablehlo`",
    "It exports models for other runtimes, and uses no part of Neuron. Run it with the real torch-xla on a "
    "CPU, or print a graph with `xm.get_stablehlo`.",
)
differences.NotBuilt(
    "In `torch_xla`: `utils.dlpack`, `xla_builder.call_jax`, `experimental.assume_pure` and the kernels for "
    "TPUs",
    "They share memory with a GPU library, or go through JAX or Pallas, and AWS documents none of them. "
    "Write "
    "the function in PyTorch, or as an NKI kernel.",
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

XlaFullyShardedDataParallelMiCS = unbuilt_class(
    "torch_neuronx.distributed.fsdp_mics.XlaFullyShardedDataParallelMiCS",
    "only the plain FSDP wrapper is built",
)

_STABLEHLO, _NO_EXPORT = "torch_xla.stablehlo", "only xm.get_stablehlo exports a graph"

exported_program_to_stablehlo = unbuilt(f"{_STABLEHLO}.exported_program_to_stablehlo", _NO_EXPORT)
save_as_stablehlo = unbuilt(f"{_STABLEHLO}.save_as_stablehlo", _NO_EXPORT)
save_torch_model_as_stablehlo = unbuilt(f"{_STABLEHLO}.save_torch_model_as_stablehlo", _NO_EXPORT)

_DLPACK, _NO_ADDRESS = "torch_xla.utils.dlpack", "device memory has no address that another library could use"

to_dlpack = unbuilt(f"{_DLPACK}.to_dlpack", _NO_ADDRESS)
from_dlpack = unbuilt(f"{_DLPACK}.from_dlpack", _NO_ADDRESS)

call_jax = unbuilt("torch_xla.core.xla_builder.call_jax", "a PyTorch graph cannot hold a JAX function")

assume_pure = unbuilt("torch_xla.experimental.assume_pure.assume_pure", "it traces with JAX: leave it out")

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
