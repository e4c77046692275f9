"""jaxlib's MLIR bindings and converters. They are private API, so the graph layer uses them only here."""

import hashlib
import os
from contextlib import suppress
from typing import Any

from localneuron.graph import isolation

# Keeps XLA's start-up chatter off the user's terminal, as importing jax would.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")

from jaxlib import _hlo, _jax
from jaxlib.mlir import ir as ir
from jaxlib.mlir import passmanager

# The dialects' own modules would also define a class for each operator, which is slow.
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo

from localneuron import settings
from localneuron.graph.isolation import UnreadableGraphError as UnreadableGraphError

# XLA reads XLA_FLAGS once, and aborts on any that it does not know. The user's are meant for the device.
with settings.temporarily(settings.XLA_FLAGS.name, None):
    _jax.CompileOptions()

# Old enough to have every reader that we ship, new enough for Neuron's fp8 types.
_PORTABLE_VERSION = "1.9.0"

_trusted: set[bytes] = set()  # The digests of bytecode that MLIR's writer is known to have made.


def _context() -> ir.Context:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)  # Each loads when it is first met. Most are for GPUs.
    _mlirHlo.register_mhlo_dialect(context)
    _chlo.register_dialect(context)
    _sdy.register_dialect(context)
    _stablehlo.register_dialect(context)
    return context


def parse(module: str | bytes) -> ir.Module:
    """Parse and verify StableHLO text or bytecode."""
    try:
        return ir.Module.parse(module, _context())
    except ir.MLIRError as error:
        raise UnreadableGraphError(str(error)[:2000]) from None


def without_chlo(module: ir.Module) -> ir.Module:
    """Expand CHLO's special functions into StableHLO, in place."""
    _stablehlo.register_stablehlo_passes()
    passes = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
    passmanager.PassManager.parse(passes, module.context).run(module.operation)
    return module


def to_portable(text: str) -> bytes:
    """Serialise StableHLO as portable bytecode, which later versions promise to read."""
    data = _stablehlo.serialize_portable_artifact(parse(text), _PORTABLE_VERSION)
    mark_trusted(data)
    return data


def mark_trusted(data: bytes | memoryview) -> None:
    """Note that MLIR's writer made this bytecode, so that this process may read it directly."""
    _trusted.add(hashlib.sha256(data).digest())


def is_trusted(data: bytes | memoryview) -> bool:
    return hashlib.sha256(data).digest() in _trusted


def parse_portable(data: bytes) -> ir.Module:
    """Parse portable bytecode, which may be damaged.

    MLIR's bytecode reader can crash on bad input, so this process gives it only trusted bytecode. A child
    process converts any other to text, whose parser checks what it reads.
    """
    if is_trusted(data):
        return deserialize(data)
    answer = isolation.run_in_child(__name__, data)
    if answer[0]:
        mark_trusted(data)
    return parse(answer[1:].decode(errors="replace"))


def deserialize(data: bytes) -> ir.Module:
    context, complaints = _context(), list[str]()

    def note(diagnostic: Any) -> bool:
        with suppress(RuntimeError):  # It may quote bytes that are no text.
            complaints.append(diagnostic.message)
        return True  # Or MLIR prints it.

    with context.attach_diagnostic_handler(note):
        try:
            return _stablehlo.deserialize_portable_artifact(context, data)
        except ValueError as error:
            raise UnreadableGraphError(complaints[0] if complaints else str(error)) from None


def to_hlo(text: str) -> bytes:
    """Convert StableHLO text to a serialised `HloModuleProto`."""
    computation = _jax.mlir.mlir_module_to_xla_computation(text, use_tuple_args=False, return_tuple=True)
    return computation.as_serialized_hlo_module_proto()


def hlo_text(proto: bytes, with_operand_types: bool = False) -> str:
    options = _hlo.HloPrintOptions()
    options.print_operand_shape = with_operand_types
    return _hlo.XlaComputation(proto).get_hlo_module().to_string(options)


def hlo_dot(proto: bytes) -> str:
    return _hlo.XlaComputation(proto).as_hlo_dot_graph()


def from_hlo(proto: bytes) -> bytes:
    """Convert HLO to StableHLO bytecode. Some damaged protobufs abort the process: see `hlo.read`."""
    try:
        return _jax.mlir.hlo_to_stablehlo(proto)
    except _jax.JaxRuntimeError as error:
        raise UnreadableGraphError(str(error).splitlines()[0]) from None


def _bytecode_as_text(data: bytes) -> bytes:
    """Convert bytecode to text, in the child process of `parse_portable`.

    The first byte of the result says whether writing that text gives the same bytecode again.
    """
    text = deserialize(data).operation.get_asm(enable_debug_info=True, binary=True)
    return bytes([to_portable(text.decode(errors="replace")) == data]) + text


if __name__ == "__main__":
    isolation.serve(_bytecode_as_text)
