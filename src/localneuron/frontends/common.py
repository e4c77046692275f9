"""What all front ends share: compiler options, ahead-of-time compiles, and the model for a NEFF."""

import os
from collections.abc import Sequence
from pathlib import Path

from localneuron import differences, settings
from localneuron.compiler import flags, workdir
from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import compile_program, reporting, run_passes
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.device.model import Model
from localneuron.device.pipeline import Pipeline
from localneuron.errors import DeviceError
from localneuron.graph.ir import Graph
from localneuron.host import xla
from localneuron.host.checks import Checked
from localneuron.host.program import HostProgram, Weight
from localneuron.observe import journal
from localneuron.simulations import current_simulation

differences.Harmless("With no instance named, a process that loads a model for Inf1 is on an `inf1.6xlarge`.")

DEFAULT_INSTANCE = "inf1.6xlarge"  # The smallest on which the usual pipeline, of 16 cores, loads.


def default_options(arguments: Sequence[str] = ()) -> Options:
    """The options of a framework's compile: `NEURON_CC_FLAGS`, and then `arguments`."""
    return options_from([*settings.CC_FLAGS.get(), *arguments])


def options_from(words: Sequence[str]) -> Options:
    """The options that these words give. The target is the instance's chip, unless they name another."""
    instance = current_simulation().instance.type
    options, stray = flags.parse_exactly(words, target=instance.target or "")
    if stray:
        raise flags.usage_error(f"unrecognized arguments: {' '.join(stray)}")
    if not options.target:
        raise DeviceError(
            "torch-neuronx and neuronx-cc do not support Inf1 instances",
            cause=f"the instance is a {instance.name}, and no --target was given",
            fix=f"Use torch_neuron, or set {settings.INSTANCE.name} to an Inf2 or Trn type, or name "
            "one with --target.",
        )
    return options


def compile_neff(
    program: Program, options: Options, words: Sequence[str], folder: Path | None, name: str
) -> Artifact:
    """Compile without the cache. The inputs, the flags in `words` and the NEFF are also kept in `folder`."""
    with reporting(options, always_dots=False):
        if folder:
            workdir.write_inputs(folder, program, options, words)
        artifact = Artifact.from_compiled(compile_program(program, options), name)
        if folder:
            workdir.write_neff(folder, artifact.data, options)
    return artifact


def evaluate(graph: Graph, arguments: list[xla.Buffer], options: Options) -> list[xla.Buffer]:
    """Compute a graph once with the device's numerics, but without a core or a NEFF."""
    program = run_passes(Program.of(journal.runnable(graph)), options)
    named = enumerate(parameter.name for parameter in program.parameters)
    constants = {i: Weight(program.weights[name]) for i, name in named if name in program.weights}
    host = HostProgram(Checked(program.graph, []), list(constants))
    return host.run(arguments + host.prepare(constants))[0]


def choose_instance() -> None:
    """Put this process and its children on Inf1, unless an instance has been named or is in use."""
    if not os.environ.get(settings.INSTANCE.name) and not current_simulation().cores.held:
        os.environ[settings.INSTANCE.name] = DEFAULT_INSTANCE


def model_for(artifact: Artifact) -> Model:
    """Make the model that loads `artifact`: a pipeline, if its NEFF spans several cores."""
    if artifact.compiled.chip.uses_neuron_cc:
        choose_instance()
    return Pipeline(artifact) if artifact.compiled.pipeline_cores > 1 else Model(artifact)
