"""Read whatever names a model, and tell a language model from the others."""

from typing import Any

from localneuron.analysis.sizing import configs, probe
from localneuron.analysis.sizing.quantization import checkpoint_of
from localneuron.analysis.sizing.structure import Structure
from localneuron.libraries.decoder.config import read_table


def read_model(source: Any) -> Structure:
    """Read a model from a folder, a file, a name on the hub, a dict or a config object."""
    table, subject = read_table(source)
    config, notes = configs.config_of(table, subject)
    return probe.structure_of(
        configs.generator_class(config), config, checkpoint_of(table, subject), subject, notes
    )
