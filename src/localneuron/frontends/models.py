"""Make the model for a NEFF of any target."""

import os

from localneuron import differences, settings
from localneuron.device.artifact import Artifact
from localneuron.device.model import Model
from localneuron.device.pipeline import Pipeline
from localneuron.simulations import current_simulation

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
