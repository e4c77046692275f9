"""What all front ends share: compiler options, ahead-of-time compiles, and the model for a NEFF."""

import os
from collections.abc import Sequence

from localneuron import differences, settings
from localneuron.compiler import flags
from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import run_passes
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


def default_options(arguments: Sequence[str] = ()) -> Options:
    """The options of a framework's compile: its flags, with the instance's chip unless they name one."""
    options, stray = flags.parse_exactly(
        [*settings.CC_FLAGS.get(), *arguments], target=current_simulation().instance.type.target or ""
    )
    if stray:
        raise flags.usage_error(f"unrecognized arguments: {' '.join(stray)}")
    if not options.target:
        raise DeviceError(
            "torch-neuronx and neuronx-cc do not support Inf1 instances",
            cause=f"the instance is a {current_simulation().instance.type.name}, and no --target was given",
            fix=f"Use torch_neuron, or set {settings.INSTANCE.name} to an Inf2, Trn1 or Trn2 type, or name "
            "one with --target.",
        )
    return options


def evaluate(graph: Graph, arguments: list[xla.Buffer], options: Options) -> list[xla.Buffer]:
    program = run_passes(Program.of(journal.runnable(graph)), options)
    named = enumerate(parameter.name for parameter in program.parameters)
    constants = {i: Weight(program.weights[name]) for i, name in named if name in program.weights}
    host = HostProgram(Checked(program.graph, []), list(constants))
    return host.run(arguments + host.prepare(constants))[0]


differences.Harmless("With no instance named, a process that loads a model for Inf1 is on an `inf1.6xlarge`.")

DEFAULT_INSTANCE = "inf1.6xlarge"  # The smallest on which the usual pipeline, of 16 cores, loads.


def choose_instance() -> None:
    """Put this process and its children on Inf1, unless an instance has been named or is in use."""
    if not os.environ.get(settings.INSTANCE.name) and not current_simulation().cores.held:
        os.environ[settings.INSTANCE.name] = DEFAULT_INSTANCE


def model_for(artifact: Artifact) -> Model:
    if artifact.compiled.chip.uses_neuron_cc:
        choose_instance()
    return Pipeline(artifact) if artifact.compiled.pipeline_cores > 1 else Model(artifact)
