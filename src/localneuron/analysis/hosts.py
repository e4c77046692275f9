"""What compiling and loading a model ask of the host. docs/sizing.md lists the public figures."""

import math
from collections.abc import Iterable

from localneuron.analysis.units import in_bytes
from localneuron.targets.chips import GiB
from localneuron.targets.instances import InstanceType

_SECONDS_PER_ROOT_INSTRUCTION, _LEAST_SECONDS = 0.4, 5
_FRAMEWORK_BYTES, _COMPILER_BYTES = 2 * GiB, 2 * GiB


def compile_seconds(instructions: Iterable[float]) -> float:
    """The time to compile graphs of these sizes one after another, to an order of magnitude."""
    return sum(
        max(_SECONDS_PER_ROOT_INSTRUCTION * math.sqrt(count), _LEAST_SECONDS) for count in instructions
    )


def roughly(seconds: float) -> str:
    """Format a duration to one significant digit."""
    size, unit = next((x for x in ((3600, "hour"), (60, "minute")) if seconds >= 0.95 * x[0]), (1, "second"))
    count = max(round(float(f"{seconds / size:.1g}")), 1)
    return f"about {count:,} {unit}{'s' * (count != 1)}"


def memory_concern(checkpoint_bytes: int, instance: InstanceType) -> str:
    """Warn if the host lacks RAM. Loading holds the checkpoint, and compiling holds it and its shards."""
    loading = checkpoint_bytes + _FRAMEWORK_BYTES
    compiling, has = loading + checkpoint_bytes + _COMPILER_BYTES, instance.host_memory_gib * GiB
    start = f"The host has {instance.host_memory_gib:,} GiB of RAM. Compiling needs {in_bytes(compiling)}"
    if loading > has:
        return f"{start} and loading {in_bytes(loading)}, roughly: compile elsewhere, and add swap."
    return f"{start}, roughly: compile elsewhere, or add swap." if compiling > has else ""
