"""A compile request: everything that a compile needs, in a form that can be stored.

Every cached compile starts from this form. So the process that recorded a graph and a worker that finds it
later make the same NEFF.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from localneuron.compiler import flags
from localneuron.compiler.cache import log
from localneuron.compiler.neff import write
from localneuron.compiler.pipeline import compile_program
from localneuron.compiler.program import Program
from localneuron.compiler.reporting import reporting
from localneuron.errors import Source
from localneuron.graph import mlir, printer, reader


@dataclass(frozen=True)
class Request:
    fingerprint: str
    flags: tuple[str, ...]
    graph: bytes  # Portable StableHLO, with source lines.
    aliases: Mapping[int, int]
    positions: Mapping[Source, int]  # `Program.source_positions` of the graph as it was recorded.

    @classmethod
    def of(cls, program: Program, fingerprint: str, flags: Sequence[str]) -> "Request":
        """Make the request for `program`, whose parameters must all be plain inputs."""
        graph = mlir.to_portable(printer.to_text(program.graph))
        return cls(fingerprint, tuple(flags), graph, program.aliases, program.source_positions())

    @classmethod
    def from_table(cls, table: Mapping[str, Any], graph: bytes) -> "Request":
        positions = {Source(*source): position for *source, position in table["positions"]}
        return cls(table["fingerprint"], tuple(table["flags"]), graph, dict(table["aliases"]), positions)

    def table(self) -> dict[str, Any]:
        """Every field but the graph, as data for JSON."""
        return {
            "fingerprint": self.fingerprint,
            "flags": self.flags,
            "aliases": sorted(self.aliases.items()),
            "positions": [[*source, position] for source, position in self.positions.items()],
        }

    @cached_property
    def program(self) -> Program:
        return Program.of(reader.read(mlir.parse_portable(self.graph)), self.aliases)

    @cached_property
    def hlo(self) -> bytes:
        return mlir.to_hlo(printer.to_text(self.program.graph, aliases=self.aliases))

    def compile(self, name: str) -> bytes:
        """Compile the graph, and return the bytes of its NEFF."""
        options, stream = flags.parse_exactly(self.flags)[0], io.BytesIO()
        console = log.console.stream if log.is_verbose() else io.StringIO()
        with reporting(options, always_dots=True, console=console):
            write.write(compile_program(self.program, options), stream, name)
        return stream.getvalue()
