"""Get a just-in-time graph's NEFF through the persistent cache."""

from collections.abc import Mapping
from typing import NamedTuple

from localneuron.compiler.pipeline import compile_program
from localneuron.compiler.program import Program
from localneuron.errors import Source
from localneuron.runtime.artifact import Artifact
from localneuron.runtime.evaluate import default_options


class Obtained(NamedTuple):
    artifact: Artifact
    positions: Mapping[Source, int]  # `Program.source_positions` of whoever compiled it.


def obtain(program: Program, fingerprint: str, reason: str) -> Obtained:
    """`reason` says why the graph is new, if it resembles an earlier one."""
    artifact = Artifact.from_compiled(compile_program(program, default_options()), "model.neff")
    return Obtained(artifact, program.source_positions())


def extract(program: Program, fingerprint: str, reason: str) -> None:
    """Leave the graph in the cache, for `neuron_parallel_compile` to compile."""
