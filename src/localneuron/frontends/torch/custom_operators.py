"""`torch_neuronx.xla_impl.custom_op`: C++ operators as `torch.ops`, each call one node of the graph."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError, NotBuiltError
from localneuron.files import atomic_write, make_folder
from localneuron.frontends.torch.dispatch.recorder import node_of
from localneuron.frontends.torch.kernels import tensors_of
from localneuron.frontends.torch.lazy import recording
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.graph import ops
from localneuron.host.cpp import library
from localneuron.host.cpp.library import Library
from localneuron.kernels import cpp_call
from localneuron.simulations import current_simulation

_OTHER_CORES = differences.PossibleRefusal(
    "A custom C++ operator on a chip other than Trn1 or Inf2.", "manual"
)

_PARAMETERS = {"T": "Tensor", "S": "Scalar", "d": "float", "i": "int"}
_current: dict[str, Library] = {}  # For each operator, the library that defined it last.
_registrations: list[torch.library.Library] = []


def _call(name: str, *arguments: Any) -> Tensor:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if tensors and not any(map(is_lazy, tensors)) and not recording.current():
        raise DeviceError(
            f"Input tensor is not an XLA tensor: {tensors[0].type()}",
            cause=f"the custom operator {name} runs only on the device",
            fix="Move its inputs with .to(xm.xla_device()).",
        )
    if not current_simulation().instance.chip.runs_custom_operators:
        _OTHER_CORES.warn(
            "Custom C++ operators are supported only on Trn1 and Inf2", cause="the instance has other cores"
        )
    operands = [ops.convert(x, "f32") if x.dtype == "f64" else x for x in map(node_of, tensors)]
    if other := next((x.dtype for x in operands if x.dtype not in library.ELEMENT_TYPES), None):
        raise DeviceValueError(
            f"The custom operator {name} cannot take a tensor of type {other}",
            cause=f"GpSimd's tensors are of {', '.join(library.ELEMENT_TYPES)}",
            fix="Convert it first.",
        )
    types = (x.type for x in operands)
    call, type = _current[name].call(name, [next(types) if isinstance(x, Tensor) else x for x in arguments])
    return tensors_of(ops.custom_call(ops.CUSTOM_OPERATOR, operands, [type], cpp_call.encode(call)), name)[0]


def _register(loaded: Library) -> None:
    for name, operator in loaded.operators.items():
        if name in _current and _current[name].operators[name].signature != operator.signature:
            raise NotBuiltError(
                f"The operator {name} cannot be loaded again with other parameters",
                cause="PyTorch keeps an operator's schema for the life of the process",
                fix="Start a new process.",
            )
    for name, operator in loaded.operators.items():
        if name not in _current:
            namespace, _, short = name.partition("::")
            parameters = ", ".join(
                f"{_PARAMETERS[letter]} _{i}" for i, letter in enumerate(operator.signature)
            )
            _registrations.append(registration := torch.library.Library(namespace, "FRAGMENT"))
            registration.define(f"{short}({parameters}) -> Tensor")
            registration.impl(short, partial(_call, name), "CompositeExplicitAutograd")
        _current[name] = loaded


def load(
    name: str,
    compute_srcs: Any,
    shape_srcs: Any,
    extra_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[str] | None = None,
    build_directory: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    multicore: bool = False,
) -> None:
    """Build `lib<name>.so`, leave it in `build_directory` if one is named, and load its operators."""
    from localneuron.host.cpp.build import build

    if name == "builtin" or not re.fullmatch(r"[\w.+-]+", name):
        raise DeviceValueError(
            f"Invalid name for a library of custom operators: {name!r}",
            cause='it names a file, and "builtin" is reserved',
        )
    path = None if build_directory is None else make_folder(build_directory) / f"lib{name}.so"
    if path:
        path.unlink(missing_ok=True)  # If this build fails, the last one must not pass for it.
    compute, shapes = (
        [x] if isinstance(x, str | os.PathLike) else list(x) for x in (compute_srcs, shape_srcs)
    )
    flags = [*(extra_cflags or ()), *(f"-I{folder}" for folder in extra_include_paths or ())]
    data = build(name, compute, shapes, bool(multicore), flags, extra_ldflags or (), verbose)
    _register(library.load(data, f"lib{name}.so"))
    if path:
        with atomic_write(path) as file:
            file.write(data)


def load_library(path: str | os.PathLike[str]) -> None:
    """Load the operators of a library that `load` has built."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise DeviceValueError(
            f"Could not load this library: {os.fspath(path)}",
            cause=str(error.strerror),
            fix="Build it first, with custom_op.load(..., build_directory=...).",
        ) from None
    _register(library.load(data, os.fspath(path)))
