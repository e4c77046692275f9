"""Write a NEFF. Equal programs give equal bytes."""

import hashlib
import json
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, BinaryIO

import numpy as np

from localneuron import version
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.neff import archive, header
from localneuron.compiler.program import Program, Role
from localneuron.graph import portable
from localneuron.graph.types import TensorType

Chunk = bytes | memoryview


def write(compiled: Compiled, file: BinaryIO, name: str) -> None:
    digest, size = hashlib.sha256(), 0
    file.write(bytes(header.SIZE))
    for chunk in _archive(_members(compiled)):
        digest.update(chunk)
        size += file.write(chunk)
    fields = header.Header(
        data_size=size,
        neff_build_version=header.MARK + f" {version.LOCALNEURON}".encode(),
        hash=digest.digest(),
        name=name.encode(errors="replace")[-255:],
        num_tpb=compiled.pipeline_cores,
        requested_tpb_count=compiled.pipeline_cores,
        tpb_per_node=bytes([compiled.pipeline_cores]),
        lnc_size=compiled.lnc_size,
    )
    file.seek(0)
    file.write(fields._replace(uuid=fields.digest()).pack())
    file.flush()


def _archive(members: dict[str, Sequence[Chunk]]) -> Iterator[Chunk]:
    for name, chunks in members.items():
        member = tarfile.TarInfo(name)
        member.size = sum(map(len, chunks))
        yield member.tobuf(tarfile.GNU_FORMAT)
        yield from chunks
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _json(value: Any) -> list[bytes]:
    return [json.dumps(value, indent=1).encode()]


def _members(compiled: Compiled) -> dict[str, Sequence[Chunk]]:
    manifest = {
        "format": archive.FORMAT_VERSION,
        "compiler": compiled.release.neuronx_cc,
        "target": compiled.target,
        "flags": compiled.flags,
        **({"remarks": compiled.program.remarks} if compiled.program.remarks else {}),
    }
    table, weights = _tensors(compiled.program)
    # One tensor to a line, since Python indents JSON ten times as slowly as it writes it.
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in table.items())
    return {
        archive.MANIFEST: _json(manifest),
        archive.GRAPHS: _json({"graphs": [{"name": "sg00", "definition": archive.TENSORS}]}),
        archive.TENSORS: [f'{{"var": {{\n{rows}\n}}}}'.encode()],
        archive.GRAPH: [portable.write(compiled.program.graph)],
        archive.MEMORY: _json(asdict(compiled.memory)),
        archive.SCHEDULE: _json(asdict(compiled.schedule)),
        archive.WEIGHTS: weights,
    }


def _tensors(program: Program) -> tuple[dict[str, dict[str, Any]], list[Chunk]]:
    table: dict[str, dict[str, Any]] = {}
    chunks: list[Chunk] = []
    offset = 0

    def add(name: str, kind: str, type: TensorType) -> dict[str, Any]:
        entry = {
            "type": kind,
            "var_id": len(table),
            "size": type.nbytes,
            "dtype": type.dtype,
            "shape": type.shape,
        }
        return table.setdefault(name, entry)

    for parameter in program.parameters:
        entry = add(parameter.name, "file" if parameter.role is Role.WEIGHT else "input", parameter.type)
        entry.update(role=parameter.role, label=parameter.label)
        if parameter.name in program.weights:
            data = np.ascontiguousarray(program.weights[parameter.name]).reshape(-1).view(np.uint8).data
            entry.update(offset=offset, sha256=hashlib.sha256(data).hexdigest())
            chunks += [data, bytes(-len(data) % archive.WEIGHT_ALIGNMENT)]
            offset += len(data) + len(chunks[-1])
    for index, output in enumerate(program.graph.outputs):
        entry = add(f"output{index}", "output", output.type)
        if index in program.aliases:
            entry["alias"] = program.aliases[index]
    return table, chunks
