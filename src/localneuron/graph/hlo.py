"""Read and write HLO protobufs."""

from collections.abc import Mapping
from contextlib import suppress

from localneuron.graph import hlo_writer, isolation, mlir, printer, reader, wire
from localneuron.graph.ir import Graph

MAX_BYTES = 2**31 - 1  # Protobuf's own limit.
_OPCODES = 3, 2, 2  # The fields that lead from a module through its computations and their instructions.


def write(graph: Graph) -> bytes:
    return mlir.to_hlo(printer.to_text(graph))


def write_quickly(graph: Graph, aliases: Mapping[int, int]) -> bytes:
    """Write a graph that MLIR has verified and read back, as every compile does for its cache entry."""
    if hlo_writer.can_write(graph):
        return hlo_writer.write(graph, aliases)
    return mlir.to_hlo(printer.to_text(graph, aliases=aliases))


def read(proto: bytes) -> Graph:
    """Read an `HloModuleProto`, or the `HloProto` around one that XLA's dumps hold.

    XLA answers some damaged protobufs by aborting, so it reads them in a process of its own.
    """
    if not proto:
        raise mlir.UnreadableGraphError("the file is empty")
    return reader.read(mlir.parse(isolation.run_in_child(__name__, proto)))


def read_trusted(proto: bytes, locate: reader.Locator | None = None) -> Graph:
    """Read an `HloModuleProto` that an XLA in this process has just written."""
    # XLA converts a copy to an operator that StableHLO does not have.
    proto = wire.replace_strings(proto, _OPCODES, lambda opcode: b"reshape" if opcode == b"copy" else opcode)
    return reader.read(mlir.parse(mlir.from_hlo(proto)), locate)


def module_in(proto: bytes) -> bytes:
    """Return the `HloModuleProto` inside an `HloProto`, or `proto` itself if it already is one."""
    # Field 1 is the module in an HloProto, and the module's name in an HloModuleProto.
    with suppress(ValueError, IndexError):
        if (inner := wire.strings(proto)[1][0]).startswith(b"\n"):
            return inner
    return proto


if __name__ == "__main__":
    isolation.serve(lambda proto: mlir.from_hlo(module_in(proto)))
