"""`torch_neuronx.trace`, and `record`, which stops before the NEFF is written."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import run_passes
from localneuron.compiler.program import Program
from localneuron.frontends.support import note_use
from localneuron.frontends.torch.dispatch import device
from localneuron.frontends.torch.inference.partitioner import PartitionerConfig, partition
from localneuron.frontends.torch.install import install
from localneuron.frontends.torch.tracing.capture import capture
from localneuron.frontends.torch.tracing.pipeline import arguments_of, trace_whole


def trace(
    func: Callable[..., Any],
    example_inputs: Any,
    *positional: Any,
    input_output_aliases: Mapping[Tensor, int] | None = None,
    compiler_workdir: str | os.PathLike[str] | None = None,
    compiler_args: str | Sequence[str] | None = None,
    partitioner_config: PartitionerConfig | None = None,
    inline_weights_to_neff: bool = True,
    cpu_backend: bool = False,
) -> torch.jit.ScriptModule:
    """Record `func` on `example_inputs`, compile it, and return a ScriptModule that runs the result.

    Args:
        func: A module or a function. A module is left as it was.
        example_inputs: One argument, or a tuple of them. Each is a tensor, or tuples, lists and dicts of
            tensors. Their shapes and types are fixed from here on, as is the path taken through `func`.
        input_output_aliases: State: maps a tensor of the module to the index of the output that
            overwrites it after each call.
        compiler_workdir: A folder in which to leave the HLO, the command and the NEFF.
        compiler_args: Flags for `neuronx-cc`, as a list or as a shell would quote them.
        partitioner_config: Lets operators that the device refuses run on the CPU.
        inline_weights_to_neff: If false, the weights stay outside the NEFF and can be replaced.
        cpu_backend: Take no NeuronCore until the first call. Needs `--target` in `compiler_args`.
    """
    keywords: dict[str, Any] = {
        "input_output_aliases": input_output_aliases,
        "compiler_workdir": compiler_workdir,
        "compiler_args": compiler_args,
        "partitioner_config": partitioner_config,
        "inline_weights_to_neff": inline_weights_to_neff,
        "cpu_backend": cpu_backend,
    }
    if len(positional) > len(keywords):
        raise TypeError(f"trace() takes 2 positional arguments but {2 + len(positional)} were given")
    if given := dict(zip(keywords, positional, strict=False)):
        text = f"Positional arguments to trace() are deprecated; taking them as {list(given)}"
        warnings.warn(text, stacklevel=2)
        keywords |= given
    note_use("xla-inference")
    inputs = arguments_of(func, example_inputs)
    if (config := keywords.pop("partitioner_config")) is not None:
        return partition(func, inputs, config, keywords)
    return trace_whole(func, inputs, **keywords)


def record(
    func: Callable[..., Any],
    inputs: tuple,
    options: Options,
    aliases: Mapping[Tensor, int] | None = None,
    separate_weights: bool = False,
) -> Program:
    """Trace a function and run the compiler's passes, for a prediction. It needs no core and no values."""
    if torch._C._get_privateuse1_backend_name() == "neuron":  # Native PyTorch has none of torch-xla's rules.
        device.install()
    else:
        install()
    # A function under `torch.compile` is recorded whole, like any other.
    is_compiling = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if is_compiling else nullcontext():
        program = capture(func, inputs, options, aliases, separate_weights).program
    return run_passes(program, options)
