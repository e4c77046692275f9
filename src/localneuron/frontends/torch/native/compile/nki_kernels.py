"""NKI kernels on device tensors. Eagerly a call is a graph of its own, and compiled it is one node."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from localneuron import differences
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceError, Source, user_source
from localneuron.frontends.nki import frameworks
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, element_type
from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.native import backend, runtime
from localneuron.frontends.torch.native.compile import forced_breaks, fx_lowering, neffs
from localneuron.frontends.torch.native.compile.execution import Executable
from localneuron.frontends.torch.native.compile.layouts import Input
from localneuron.graph import ops, rewrite
from localneuron.graph.types import NUMPY_TYPES


class _MissingModuleError(DeviceError, ModuleNotFoundError):
    """A refusal that the real stack raises as a failed import."""


_ON_META = differences.Refusal(
    "Under native PyTorch, a direct call of an NKI kernel on `meta` tensors.",
    "manual",
    fix="Move the tensors to the device, call wrap_nki(kernel), or give nki_op a fake_fn.",
    raises=_MissingModuleError,
)
_OFF_DEVICE = differences.Refusal(
    "Under native PyTorch, a call of an NKI kernel on a CPU tensor. The wording is ours.",
    fix='Move it with .to("neuron"), or call nki.simulate(kernel).',
)
_WITH_RANKS = differences.NotBuilt(
    "`nccl` in a kernel of `neuronxcc.nki`, under native PyTorch",
    "Only the `xla` device hands a kernel's `all_reduce` to the graph around it.",
)

_recordings: dict[int, Any] = {}  # Those that a traced graph names, by `id`.


class _Thread(threading.local):
    takes_meta = False


_thread = _Thread()


def _examples(recording: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    from localneuron.kernels import node

    types = node.result_types(recording.kernel)
    return [(x.shape, TORCH_DTYPES["f8E4M3FN" if x.dtype == "f8E4M3" else x.dtype]) for x in types]


def _lowered(recording: Any, source: Source | None, tensors: Sequence[Tensor]) -> list[Tensor]:
    from localneuron.kernels import node

    shaped = zip(tensors, recording.kernel.inputs, strict=True)
    values = node.call(recording.kernel, [ops.reshape(read(x), access.shape) for x, access in shaped])
    rewrite.attribute_to(source, values)
    pairs = zip(values, _examples(recording), strict=True)
    return [wrap(ops.convert(value, element_type(dtype))) for value, (_, dtype) in pairs]


def _update(recording: Any, tensors: Sequence[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Write to the arguments that the kernel writes to, and return them in place of their new values."""
    results = list(outputs)
    for position, output in recording.updates.items():
        tensors[position].detach().copy_(outputs[output].reshape(tensors[position].shape))
        results[output] = tensors[position]
    return results


@cache
def _operator() -> Any:
    """Define the operator that stands for a call in a traced graph. It writes to none of its arguments."""

    @torch.library.custom_op(fx_lowering.KERNEL, mutates_args=())
    def call(name: str, number: int, tensors: list[Tensor]) -> list[Tensor]:
        updated = _recordings[number].updates
        return _eagerly(
            _recordings[number], [x.clone() if i in updated else x for i, x in enumerate(tensors)]
        )

    @call.register_fake
    def _(name: str, number: int, tensors: list[Tensor]) -> list[Tensor]:
        return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in _examples(_recordings[number])]

    fx_lowering.LOWERINGS[fx_lowering.KERNEL] = lambda _, number, xs: _lowered(_recordings[number], None, xs)
    forced_breaks.nki_operators.add(fx_lowering.KERNEL)
    return call


class _Executables:
    """One simulation's kernels that have been called eagerly. Each value keeps its recording's `id` taken."""

    def __init__(self, simulation: Simulation) -> None:
        self.by_call: dict[tuple, tuple[Any, Executable]] = {}


def _compiled(recording: Any, tensors: Sequence[Tensor]) -> tuple[str, fx_lowering.Lowered, neffs.Neff]:
    name, line = f"nki::{recording.kernel.name}", user_source() or Source("", 0)

    def run(*lazy: Tensor) -> list[Tensor]:
        outputs = _lowered(recording, line._replace(operator=name), lazy)
        _update(recording, lazy, outputs)
        return [x for position, x in enumerate(outputs) if position not in recording.updates.values()]

    lowered = fx_lowering.of_function(run, tensors, [Input(i, None) for i in range(len(tensors))])
    title = f"kernel {recording.kernel.name}"
    return title, lowered, neffs.compiled(title, lowered.program)


def _eagerly(recording: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    device, known = tensors[0].device, runtime.current().simulation.cache(_Executables).by_call
    key, outputs = (id(recording), device.index, *((x.shape, x.dtype) for x in tensors)), None
    with private.plain_dispatch():
        if neffs.only_compiles():
            _compiled(recording, tensors)
        else:
            if key not in known or not known[key][1].is_loaded:
                known[key] = recording, Executable(*_compiled(recording, tensors), device.index)
            outputs = known[key][1](tensors)
        fresh = map(partial(backend.adopt, device=device.index), outputs) if outputs is not None else None
        written = {output: tensors[position] for position, output in recording.updates.items()}
        torch.autograd.graph.increment_version([x for x in written.values() if not x.is_inference()])
        return [
            written[i]
            if i in written
            else next(fresh)
            if fresh
            else torch.zeros(shape, dtype=dtype, device=device)
            for i, (shape, dtype) in enumerate(_examples(recording))
        ]


class _NativeTorch:
    mode = "torchxla"  # The name that `neuronxcc.nki` has for PyTorch.

    def describe(self, value: Any) -> tuple[tuple[int, ...], Any] | None:
        if not isinstance(value, Tensor):
            return None
        if value.device.type == "meta" and not _thread.takes_meta:
            cause = "a kernel's own call takes only tensors on the neuron device, and one is on meta"
            raise _ON_META.error("No module named 'torch_neuronx.pyhlo'", cause=cause)
        if value.device.type not in (backend.NAME, "meta"):
            text = f"An NKI kernel got a tensor on {value.device}"
            raise _OFF_DEVICE.error(text, cause="it takes PyTorch's tensors only on the neuron device")
        return tuple(map(int, value.shape)), NUMPY_TYPES[element_type(value.dtype)]

    def call(self, recording: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        if recording.reductions:
            raise _WITH_RANKS.error("nccl is not built here", cause="only the xla device's kernels have it")
        if all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta for x in tensors):
            return _eagerly(recording, tensors)
        _recordings[id(recording)] = recording
        outputs = _operator()(recording.kernel.name, id(recording), [x.detach() for x in tensors])
        return _update(recording, tensors, outputs)


class WrappedKernel:
    """A kernel that also takes `meta` tensors, and then gives only its outputs' shapes."""

    def __init__(self, kernel: Any) -> None:
        update_wrapper(self, kernel, updated=())
        self.kernel = kernel

    def __getitem__(self, grid: Any) -> "WrappedKernel":
        return WrappedKernel(self.kernel[grid])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer, _thread.takes_meta = _thread.takes_meta, True
        try:
            return self.kernel(*args, **kwargs)
        finally:
            _thread.takes_meta = outer


def wrap_nki(kernel: Any) -> WrappedKernel:
    """Return a kernel that also takes `meta` tensors."""
    install()
    return WrappedKernel(kernel)


def nki_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    mutates_args: str | Iterable[str] = (),
    fake_fn: Callable[..., Any] | None = None,
) -> Any:
    """Register a function that calls kernels as the PyTorch operator `namespace::name`.

    `torch.compile` compiles its body into the surrounding graph. `register_autograd` adds its gradient.
    """
    if fn is None:
        return partial(nki_op, name, mutates_args=mutates_args, fake_fn=fake_fn)
    install()
    operator = torch.library.custom_op(name, fn, mutates_args=mutates_args)
    operator.register_fake(fake_fn or fn)

    def inlined(mode: Any, op: Any, types: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        with mode:
            return fn(*args, **kwargs)

    operator.register_torch_dispatch(FunctionalTensorMode, inlined)
    forced_breaks.nki_operators.add(name)
    return operator


def install() -> None:
    frameworks.register(_NativeTorch())
