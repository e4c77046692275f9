"""What `neuronx-cc` and `neuron-cc` both produce: the version text, and the NEFF file."""

import platform

from localneuron import version
from localneuron.compiler.neff.header import VERSION


def version_text(title: str) -> str:
    return "\n".join(
        [
            title,
            "",
            f"Python version {platform.python_version()}",
            "NEFF version {}.{}".format(*VERSION),
            f"Simulated by localneuron {version.LOCALNEURON}",
        ]
    )
