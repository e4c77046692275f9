"""The steps of a trace: capture a whole function, compile it to one NEFF, and load that on a core."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from localneuron import events, settings
from localneuron.compiler import flags, workdir
from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import compile_program, reporting
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceValueError, tell
from localneuron.frontends.common import default_options
from localneuron.frontends.torch.dtypes import to_numpy
from localneuron.frontends.torch.tracing import script_module, tracer_rules
from localneuron.frontends.torch.tracing.binding import Binding, bind
from localneuron.frontends.torch.tracing.capture import Capture, capture, warn_of_unused
from localneuron.frontends.torch.tracing.loader import Settings
from localneuron.frontends.torch.tracing.modules import Keys, checkpoint_keys
from localneuron.observe import journal
from localneuron.simulations import current_events, current_simulation
from localneuron.status import NrtError

Folder = str | os.PathLike[str]


def trace_whole(
    func: Callable[..., Any],
    inputs: tuple,
    keys: Mapping[str, Keys] | None = None,
    *,
    input_output_aliases: Mapping[Tensor, int] | None = None,
    compiler_workdir: Folder | None = None,
    compiler_args: str | Sequence[str] | None = None,
    inline_weights_to_neff: bool = True,
    cpu_backend: bool = False,
    options: Options | None = None,
    name: str = "",
    is_checked: bool = False,
) -> torch.jit.ScriptModule:
    """Trace `func` as one graph, with no CPU partitions.

    If `func` is only a part of a model, it has a `name`, and `keys` are those of the whole model. `options`
    replace `compiler_args` for a compiler other than `neuronx-cc`. `is_checked` says that the caller has
    already applied the tracer's rules to the outputs.
    """
    words = flags.split(compiler_args)
    if cpu_backend and not flags.parse_exactly([*settings.CC_FLAGS.get(), *words])[0].target:
        raise DeviceValueError(
            "cpu_backend=True needs the --target compiler flag",
            cause="with no device, nothing says which chip to compile for",
            fix='Pass compiler_args="--target trn1", or inf2 or trn2.',
        )
    separate = not inline_weights_to_neff
    captured, artifact = compiled(
        func, inputs, input_output_aliases, words, compiler_workdir, separate, name, options, is_checked
    )
    [binding] = bind([artifact], Settings())
    if not current_simulation().shapes_only:
        binding.call_checks = captured.call_checks
    if captured.noise:
        tell(captured.noise)
    if not cpu_backend:
        load_if_possible([binding])
    return script_module.build(captured, binding, keys or (checkpoint_keys(func) if separate else {}))


def compiled(
    func: Callable[..., Any],
    inputs: tuple,
    aliases: Mapping[Tensor, int] | None,
    words: Sequence[str],
    compiler_workdir: Folder | None,
    separate_weights: bool = False,
    name: str = "",
    options: Options | None = None,
    is_checked: bool = False,
) -> tuple[Capture, Artifact]:
    """Capture and compile `func`. A library passes a `name`, and gets no warning of unused inputs."""
    options = options or default_options(words)
    folder = workdir.create(compiler_workdir) if compiler_workdir is not None else None
    tracer_rules.check_inputs(inputs)
    captured = capture(func, inputs, options, aliases, separate_weights)
    if not name:
        warn_of_unused(captured.program)
    if not name and not is_checked:
        tracer_rules.check_results(captured.returned, captured.outputs, func)
        tracer_rules.warn_of_repeats(inputs)
    name = name or getattr(func, "__name__", type(func).__name__)
    return captured, compile_captured(captured, options, words, folder, name)


def compile_captured(
    captured: Capture, options: Options, words: Sequence[str], folder: Path | None, name: str
) -> Artifact:
    """Compile what was captured. Its inputs and its NEFF are also kept in `folder`, which must exist."""
    program = captured.program.with_graph(journal.runnable(captured.program.graph))
    with reporting(options, always_dots=False):
        if folder:
            workdir.write_inputs(folder, captured.program, options, words)
        artifact = Artifact.from_compiled(compile_program(program, options), workdir.neff_name(options))
        if folder:
            workdir.write_neff(folder, artifact.data, options)
    current_events().record(
        events.Built(name, artifact, program, example=partial(_example, program.graph.inputs))
    )
    return artifact


def _example(leaves: Sequence[Any]) -> list[Any]:
    return [] if any(leaf.data.is_meta for leaf in leaves) else [to_numpy(leaf.data) for leaf in leaves]


def load_if_possible(bindings: Sequence[Binding]) -> None:
    """Load the models if a core is free. Otherwise the first call tries again, and raises."""
    if (
        bindings[0].model.matches_instance(current_simulation().instance)
        and not bindings[0].loader.needs_other_ranks
    ):
        try:
            bindings[0].loader.load()
        except NrtError:
            return
        for binding in bindings:
            binding.prepare()


def arguments_of(func: Callable[..., Any], example_inputs: Any) -> tuple:
    """Return the positional arguments. A list is one argument, unless `func` clearly wants its items."""
    if isinstance(func, type) or not callable(func):
        given = f"the class {func.__name__}" if isinstance(func, type) else f"a {type(func).__name__}"
        raise TypeError(f"func must be a module or a function, not {given}")
    if isinstance(example_inputs, tuple):
        return example_inputs
    if isinstance(example_inputs, list):
        try:
            signature = inspect.signature(getattr(func, "forward", func))
        except (TypeError, ValueError):
            return tuple(example_inputs)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        required = [p for p in named if p.default is p.empty]
        first = str(named[0].annotation).lower() if named else ""
        wants_tensor = "tensor" in first and not any(word in first for word in ("list", "sequence", "tuple"))
        if len(required) > 1 or wants_tensor or (named and named[0].kind is named[0].VAR_POSITIONAL):
            return tuple(example_inputs)
    return (example_inputs,)
