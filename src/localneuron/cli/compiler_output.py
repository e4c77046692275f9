"""What `neuronx-cc` and `neuron-cc` both produce: the version text, and the NEFF file."""

import platform
from pathlib import Path
from typing import TYPE_CHECKING

from localneuron import events, version
from localneuron.compiler.neff.header import VERSION
from localneuron.files import atomic_write
from localneuron.simulations import current_events

if TYPE_CHECKING:
    from localneuron.compiler.compiled import Compiled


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


def write_neff(compiled: "Compiled", path: str) -> None:
    """Write the NEFF, and report it to `localneuron check` if that is watching."""
    from localneuron.compiler.neff.write import write
    from localneuron.compiler.pipeline import log

    name = Path(path).name
    with atomic_write(path) as file:
        write(compiled, file, name)
    log.info("Wrote %s", path)
    if (bus := current_events()).journal:
        from localneuron.device.artifact import Artifact

        bus.record(events.Built(name, Artifact.from_compiled(compiled, name), compiled.program, example=list))
