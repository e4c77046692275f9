"""What fails on the `neuron` device in eager mode."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from localneuron import differences
from localneuron.device import faults
from localneuron.device.cores import Core
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import DeviceNotImplementedError
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.native import backend, generators
from localneuron.frontends.torch.private import Op
from localneuron.settings import native_torch as settings

_NO_KERNEL = differences.Refusal(
    "`nn.GRU`, `nn.GRUCell`, eager `kaiser_window`, and sparse, quantized or nested tensors on the `neuron` "
    "device.",
    "manual",
    raises=DeviceNotImplementedError,
)
_OWN_GENERATOR = differences.Refusal(
    "`rand`, `randn` and `randint` take no `neuron` generator but the device's own. The wording is ours.",
    "manual",
    fix="Seed the device with torch.manual_seed, or draw on the CPU with a CPU generator and move the "
    "result.",
)
_CPU_GENERATOR = differences.Refusal(
    "A CPU generator for a random operator on the `neuron` device.",
    fix="Draw on the CPU and move the result, or seed the device with torch.manual_seed.",
)
_MIXED_DEVICES = differences.Refusal(
    "An operator on the `neuron` device with an operand elsewhere, other than a 0-d CPU tensor or an index.",
    fix='Move the tensor with .to("neuron"), or make it there with device="neuron".',
)
_DATA_PARALLEL = differences.Refusal(
    "`nn.DataParallel` on the `neuron` device. The wording is ours.",
    "manual",
    fix="Use DistributedDataParallel, with one process for each core.",
)
_FUSION = differences.IgnoredOption(
    "`TORCH_NEURONX_ENABLE_CONCATENATION`, `TORCH_NEURONX_MODULE_AUTO_COMPILE`",
    "They fuse eager operators for speed. Here each is launched, and rounded, by itself.",
)

_OTHER_LAYOUTS = """
    _to_sparse _to_sparse.sparse_dim _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc to_mkldnn
    quantize_per_tensor quantize_per_tensor.tensor_qparams quantize_per_tensor_dynamic quantize_per_channel
    _nested_tensor_from_mask _nested_tensor_from_tensor_list
""".split()
# The arguments that PyTorch's accelerators take from the CPU.
_FROM_CPU = frozenset({"indices", "lengths", "batch_sizes", "scalars", "tensor_indices_or_sections"})
_ANY_DEVICE = frozenset(
    {"aten::copy_", "aten::_foreach_copy_", "aten::_ctc_loss", "aten::_ctc_loss_backward"}
)


def _no_kernel(name: str, what: str, fix: str) -> Callable[..., Any]:
    def kernel(*_: Any, **__: Any) -> NoReturn:
        text = f"Could not run 'aten::{name}' with arguments from the 'neuron' backend"
        raise _NO_KERNEL.error(text, cause=f"the device has no {what}", fix=fix)

    return kernel


def _without_own_generator(name: str) -> Callable[..., Any]:
    def kernel(*args: Any, generator: torch.Generator | None, **options: Any) -> Tensor:
        own = generators.resolved(generator)
        if own and own.device.type == backend.NAME and not generators.is_default(own):
            text = f"aten::{name} does not support a custom generator on Neuron"
            _OWN_GENERATOR.refuse(text, cause="the device draws only from its default generator")
        composite = private.composite_kernel(private.find_op(f"aten::{name}"))
        assert composite
        return composite(*args, generator=generator, **options)

    return kernel


KERNELS = {
    **{
        name: _no_kernel(name, "sparse, quantized or nested tensors", "Use a dense tensor of plain numbers.")
        for name in _OTHER_LAYOUTS
    },
    "_thnn_fused_gru_cell": _no_kernel(
        "_thnn_fused_gru_cell", "GRU cell", "Use nn.LSTM, or write the cell's gates with nn.Linear."
    ),
    **dict.fromkeys(
        ("kaiser_window", "kaiser_window.periodic", "kaiser_window.beta"),
        _no_kernel("kaiser_window", "eager Kaiser window", "Make the window on the CPU, and move it."),
    ),
    **{
        name: _without_own_generator(name)
        for name in ("rand.generator", "randn.generator", "randint.generator", "randint.low_generator")
    },
}


def refusing_scatter(scatter: Callable[..., Any]) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise _DATA_PARALLEL.error(
            "nn.DataParallel is not supported on Neuron", cause="it works only with CUDA"
        )

    return refuse


def check_settings() -> None:
    for setting in (settings.CONCATENATION, settings.MODULE_AUTO_COMPILE):
        if setting.get():
            _FUSION.note(setting.name)


def failing_on_nan(run: Callable[..., Any], core: Core) -> Callable[..., Any]:
    """Make an operator fail if it writes a NaN, as any execution does under `NEURON_FAIL_ON_NAN=1`."""

    def checked(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        results = run(op, args, kwargs)
        outputs = filter(backend.is_on_device, private.written(op, args, kwargs) or leaves(results))
        if any(backend.host_view(x).isnan().any() for x in outputs):
            cause, fix = f"a result of {op.name()} holds a NaN", "Check the operator's inputs."
            raise faults.failure("numerical", core, 0, cause=cause, fix=fix)
        return results

    return checked


def check_generator(generator: torch.Generator) -> None:
    if generator.device.type != backend.NAME:
        _CPU_GENERATOR.refuse(
            f"Expected a 'neuron' device type for generator but found '{generator.device.type}'",
            cause="the tensor is on the device, and its generator is not",
        )


def misplaced(op: Op, args: tuple, kwargs: dict[str, Any], device: torch.device) -> Callable[[], None] | None:
    """Return what refuses the call, if an operand is not on `device`."""
    declared = private.schema(op)
    if declared.name in _ANY_DEVICE:
        return None
    written = {argument.name for argument in declared.arguments if argument.is_write}
    for name, value in private.by_name(op, args, kwargs).items():
        for x in (x for x in leaves(value) if isinstance(x, Tensor) and x.device != device):
            is_index = name in _FROM_CPU and (name != "indices" or isinstance(value, list))
            if not x.is_cpu or name in written or (x.dim() and not is_index):
                text = "Expected all tensors to be on the same device, but found at least two devices, "
                text += f"{device} and {x.device}!"
                cause = f"the argument {name!r} of {op.name()} is on {x.device}"
                return lambda: _MIXED_DEVICES.refuse(text, cause=cause)
    return None
