"""Read a NEFF that localneuron wrote. Its content is validated, and never executed as code."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from localneuron import differences, stored
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.cost import Schedule
from localneuron.compiler.flags import release_of_compiler
from localneuron.compiler.memory import LiveTensor, MemoryPlan
from localneuron.compiler.neff import archive
from localneuron.compiler.neff.header import MARK, SIZE, VERSION, Header, NeffVersionError, invalid, text_of
from localneuron.compiler.program import Outcome, Parameter, Program, Remark, Role
from localneuron.compiler.refusals import RUNNABLE
from localneuron.errors import HostError, NotBuiltError
from localneuron.graph import mlir, ops, portable
from localneuron.graph.ir import Graph
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.targets.chips import TARGETS

REAL_NEFF = differences.NotBuilt(
    "Running a NEFF or a saved model from the real SDK",
    "It holds machine code for the chip, and no graph. The error names it as AWS's.",
)
differences.Harmless("A NEFF's hash is always checked. The device checks it only on request.", "manual")

MAX_TABLE_BYTES = 64 * 2**20
_MOST_OPERATIONS = 2**128  # A long loop can pass 64 bits.


@dataclass(frozen=True)
class Neff:
    header: Header
    compiled: Compiled
    digests: dict[str, str]  # Of each weight's data, so that equal weights can be shared between models.
    is_trusted: bool  # MLIR's writer is known to have made its graph.

    @property
    def name(self) -> str:
        return text_of(self.header.name)


def is_ours(data: memoryview) -> bool:
    """Whether localneuron wrote this NEFF. Either of two marks counts, in case one is damaged."""
    first_member = bytes(data[SIZE : SIZE + len(archive.MANIFEST)])
    return (
        Header.unpack(data).neff_build_version.startswith(MARK) or first_member == archive.MANIFEST.encode()
    )


def verify(data: memoryview) -> Header:
    """Check that the NEFF is ours, of a version that we know, and that no bit of it has changed."""
    if data[:4] == b"PK\3\4":
        raise invalid(
            "it is a ZIP archive, as a saved model is",
            "Load it with torch.jit.load, or trace with compiler_workdir and use the graph.neff there.",
        )
    header = Header.unpack(data)
    if not is_ours(data):
        header.check_size(len(data))
        raise real_sdk_error(f"This NEFF (build {text_of(header.neff_build_version) or 'unknown'})")
    version = header.neff_version_major, header.neff_version_minor
    if version > VERSION:
        raise version_error("{}.{}".format(*VERSION), "{}.{}".format(*version))
    header.check_size(len(data))
    if header.uuid != header.digest() or header.hash != hashlib.sha256(data[SIZE:]).digest():
        raise invalid("it is damaged: its content does not match its hash")
    return header


def real_sdk_error(subject: str) -> NotBuiltError:
    return REAL_NEFF.error(
        f"Invalid NEFF: {subject} was compiled by the real AWS Neuron SDK",
        cause="a real NEFF holds machine code for the chip, and no graph that localneuron could run",
        fix="Trace or compile the model again with localneuron.",
    )


def version_error(supported: str, received: str) -> NeffVersionError:
    return NeffVersionError(
        f"NEFF version mismatch supported: {supported} received: {received}",
        cause="the artifact is newer than this runtime",
        fix="Upgrade localneuron, or compile the model again with this version.",
    )


def parse(data: memoryview, is_trusted: bool = False) -> Neff:
    """Read a NEFF that `verify` has passed. Its weights stay views of `data`.

    Pass `is_trusted` if an earlier read found the same NEFF trusted. That saves starting a child process.
    """
    header, body = Header.unpack(data), data[SIZE:]
    if archive.is_compressed(body):
        raise invalid("its archive is compressed, which localneuron's never are")
    with archive.opened(body) as (_, files):
        members = {file.name: body[file.offset_data : file.offset_data + file.size] for file in files}
    try:
        if is_trusted:
            mlir.mark_trusted(members[archive.GRAPH])
        return _parse(header, members)
    except stored.MALFORMED as error:
        raise invalid(f"its content is malformed ({type(error).__name__}: {str(error)[:200]})") from None


def _parse(header: Header, members: dict[str, memoryview]) -> Neff:
    def table(name: str) -> Any:
        if len(members[name]) > MAX_TABLE_BYTES:
            raise invalid(f"{name} has over {MAX_TABLE_BYTES} bytes")
        return json.loads(bytes(members[name]))

    manifest = table(archive.MANIFEST)
    if manifest["format"] > archive.FORMAT_VERSION:
        raise version_error(f"localneuron format {archive.FORMAT_VERSION}", f"format {manifest['format']}")
    if header.lnc_size not in TARGETS[manifest["target"]].lnc_sizes:
        raise invalid(f"{manifest['target']} has no logical cores of size {header.lnc_size}")
    variables = table(archive.TENSORS)["var"]
    program = _program(_graph(members[archive.GRAPH]), variables, members[archive.WEIGHTS])
    remarks = (
        Remark(Outcome(outcome), str(text), str(cause), str(fix), stored.source(at))
        for outcome, text, cause, fix, at in manifest.get("remarks", ())
    )
    compiled = Compiled(
        replace(program, remarks=tuple(remarks)),
        manifest["target"],
        header.lnc_size,
        tuple(map(str, manifest["flags"])),
        _memory(table(archive.MEMORY)),
        _schedule(table(archive.SCHEDULE)),
        release_of_compiler(manifest.get("compiler")),
    )
    digests = {name: str(v["sha256"]) for name, v in variables.items() if "offset" in v}
    return Neff(header, compiled, digests, mlir.is_trusted(members[archive.GRAPH]))


def _graph(data: memoryview) -> Graph:
    try:
        graph = portable.read(bytes(data))
    except (HostError, NotBuiltError):
        raise
    except RuntimeError as error:  # How MLIR's bindings refuse a name that is not UTF-8.
        raise mlir.UnreadableGraphError(str(error)) from None
    for node in graph.walk():
        if node.op not in RUNNABLE and not ops.is_runtime_op(node):
            raise invalid(f"its graph has the operator {node.op}, which the compiler never leaves in one")
    return graph


def _memory(table: dict[str, Any]) -> MemoryPlan:
    largest = [LiveTensor(stored.count(n), str(t), stored.source(at)) for n, t, at in table.pop("largest")]
    return MemoryPlan(**{name: stored.count(size) for name, size in table.items()}, largest=tuple(largest))


def _schedule(table: dict[str, Any]) -> Schedule:
    counts = {name: stored.count(table.pop(name), _MOST_OPERATIONS) for name in ("flops", "instructions")}
    seconds = {name: stored.amount(value) for name, value in table.items()}
    return Schedule(**counts | seconds)


def _program(graph: Graph, variables: dict[str, Any], blob: memoryview) -> Program:
    types = [TensorType(tuple(entry["shape"]), entry["dtype"]) for entry in variables.values()]
    if types != [node.type for node in (*graph.inputs, *graph.outputs)]:
        raise invalid("its tensor table does not match its graph")
    entries = list(variables.items())
    parameters, weights = [], {}
    for (name, entry), node in zip(entries, graph.inputs, strict=False):
        parameters.append(Parameter(name, node.type, Role(entry["role"]), str(entry["label"])))
        if "offset" in entry:
            if not 0 <= entry["offset"] <= len(blob) - node.type.nbytes:
                raise invalid(f"the weight {name} claims {node.size} elements, more than the file holds")
            array = np.frombuffer(blob, NUMPY_TYPES[node.dtype], node.size, entry["offset"])
            weights[name] = array.reshape(node.shape)
    outputs = enumerate(entry for _, entry in entries[len(parameters) :])
    aliases = {index: stored.count(entry["alias"]) for index, entry in outputs if "alias" in entry}
    if any(parameters[target].type != graph.outputs[index].type for index, target in aliases.items()):
        raise invalid("an output overwrites a tensor of another type")
    return Program(graph, tuple(parameters), weights, aliases)
