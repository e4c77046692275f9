"""How a trial run reports its graphs and settings to `neuron_parallel_compile`.

The command cannot read them from its own environment, because a script may set them itself.
"""

import json
import re
from pathlib import Path

from localneuron import settings
from localneuron.compiler.cache.entry import Entry
from localneuron.errors import HostError
from localneuron.host import cpu, xla

_VARIANT = re.compile(r"stochastic([01])-bf16_([01])-threads([1-9]\d*)")


def current_variant() -> str:
    """A name for the settings that, together with a NEFF, decide which host executable is built."""
    stochastic, bf16 = settings.rounds_stochastically(), cpu.has_bf16_instructions()
    return f"stochastic{stochastic:d}-bf16_{bf16:d}-threads{xla.thread_count()}"


def environment_of(variant: str) -> dict[str, str]:
    """The variables under which a new process has this variant."""
    names = settings.RT_STOCHASTIC_ROUNDING.name, settings.HOST_BF16.name, settings.THREADS.name
    match = _VARIANT.fullmatch(variant)
    return dict(zip(names, match.groups(), strict=True)) if match else {}


def report(entry: Entry) -> None:
    if path := settings.TRIAL_REPORT.get():
        try:
            # One short append, so that the lines of several processes do not mix.
            with open(path, "ab", buffering=0) as file:
                file.write(f"{json.dumps([entry.location, entry.key])}\n".encode())
        except OSError as error:
            fix = "Make room there, or name another --parallel_compile_workdir."
            raise HostError(f"Cannot write {path}", cause=str(error.strerror), fix=fix) from None


def reported(path: Path) -> list[Entry]:
    """The reported entries, in order of first use. A line that a crash cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(dict.fromkeys(Entry(*json.loads(line)) for line in lines))
