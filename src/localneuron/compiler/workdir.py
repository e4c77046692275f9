"""The compiler's input as files: what `compiler_workdir` keeps, and what `neuronx-cc compile` reads."""

import hashlib
import json
import mmap
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from localneuron.compiler import codes, refusals
from localneuron.compiler.errors import IMPORT_FAILED, CompileError, GraphError
from localneuron.compiler.flags import Options, current_release, usage_error
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.compiler.refusals import refuse
from localneuron.files import atomic_update, atomic_write, make_folder, named
from localneuron.graph import hlo
from localneuron.graph.ir import Graph
from localneuron.graph.mlir import UnreadableGraphError
from localneuron.graph.reader import DynamicShapeError, UnknownTypeError
from localneuron.graph.types import NUMPY_TYPES
from localneuron.stored import MALFORMED

FORMAT_VERSION = 1  # Of the metadata file.

_MODEL, _HLO, _METADATA = "model", "graph.hlo", "metadata.json"


def create(path: str | os.PathLike[str]) -> Path:
    return make_folder(Path(path, _MODEL)).parent


def neff_name(options: Options) -> str:
    return "graph_def.neff" if options.uses_neuron_cc else "graph.neff"


def _write(path: Path, data: Any) -> None:
    with atomic_write(path) as file:
        file.write(data)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write_inputs(folder: Path, program: Program, options: Options, arguments: Sequence[str]) -> None:
    """Write the program's files, and a `command.txt` that compiles them when run in the folder."""
    # If this compile fails, the previous NEFF must not be mistaken for its result.
    with atomic_update(folder, lambda: named(folder, re.escape(neff_name(options)))) as new:
        _write_inputs(create(new), program, options, arguments)


def _write_inputs(folder: Path, program: Program, options: Options, arguments: Sequence[str]) -> None:
    proto = hlo.write(program.graph)
    _write(folder / _MODEL / _HLO, proto)
    entries = []
    for parameter in program.parameters:
        entries.append({"name": parameter.name, "role": parameter.role, "label": parameter.label})
        if parameter.name in program.weights:
            data = _bytes_of(program.weights[parameter.name])
            entries[-1].update(file=f"{parameter.name}.bin", sha256=hashlib.sha256(data.data).hexdigest())
            _write(folder / _MODEL / entries[-1]["file"], data)
    metadata = {
        "localneuron_format": FORMAT_VERSION,
        "hlo_sha256": hashlib.sha256(proto).hexdigest(),
        "parameters": entries,
        "aliases": list(program.aliases.items()),
    }
    _write(folder / _MODEL / _METADATA, json.dumps(metadata, indent=1).encode())
    compiler, target = (
        ("neuron-cc", []) if options.uses_neuron_cc else ("neuronx-cc", ["--target", options.target])
    )
    command = [compiler, "compile", _MODEL, "--framework", "XLA", *target, "--output", neff_name(options)]
    verbosity = [] if any(word.startswith("--verbose") for word in arguments) else ["--verbose=35"]
    _write(folder / "command.txt", f"{shlex.join([*command, *arguments, *verbosity])}\n".encode())


def write_neff(folder: Path, neff: mmap.mmap, options: Options) -> None:
    _write(folder / neff_name(options), neff)


def _damaged(path: Path, why: str) -> CompileError:
    fix = "Give an HLO protobuf, such as model/graph.hlo from a trace's compiler_workdir."
    return GraphError(IMPORT_FAILED, cause=f"{path} is not valid: {why}", fix=fix)


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise usage_error(
                f"no such file: {path}", "Name an HLO protobuf, or a folder that has graph.hlo."
            )
        return path.read_bytes()
    except OSError as error:
        raise usage_error(f"cannot read {path}: {error.strerror}", "Check its permissions.") from None


def read_program(path: Path) -> Program:
    """Read an HLO file, or a model folder. A trace's `graph.hlo` brings the weights that lie beside it."""
    path = path / _HLO if path.is_dir() else path
    if path.is_file() and path.stat().st_size > hlo.MAX_BYTES:
        raise _damaged(path, "a protobuf holds less than 2 GiB")
    proto, beside = _read(path), path.with_name(_METADATA)
    try:
        metadata = json.loads(_read(beside)) if path.name == _HLO and beside.exists() else {}
        version = metadata.get("localneuron_format")
        if version and version > FORMAT_VERSION:
            raise _damaged(beside, f"it has format {version}, and this compiler reads up to {FORMAT_VERSION}")
        if version and metadata["hlo_sha256"] != hashlib.sha256(proto).hexdigest():
            raise _damaged(path, f"it does not match its hash in {_METADATA}")
        graph = _graph(path, proto)
        return _with_metadata(graph, metadata, path.parent) if version else Program.of(graph)
    except MALFORMED as error:
        raise _damaged(beside, f"{type(error).__name__}: {error}") from None


def _graph(path: Path, proto: bytes) -> Graph:
    try:
        return hlo.read(proto)
    except UnknownTypeError as error:
        if re.fullmatch(r"f\dE\w+|u?i[24]", error.dtype) and current_release().has_error_codes:
            raise codes.of_absent_type(error.dtype).error(None, str(path), type=error.dtype.upper()) from None
        raise
    except UnreadableGraphError as error:
        # XLA read the protobuf, and then its own verifier or MLIR's found fault with an instruction.
        is_illegal = re.search(r"(?i)module assembly|shape|dimension", str(error))
        if is_illegal and codes.ILLEGAL_HLO.is_in(current_release()):
            raise codes.ILLEGAL_HLO.error(None, f"{path} ({error})") from None
        raise _damaged(path, f"it is no HLO protobuf, or a damaged one ({error})") from None
    except DynamicShapeError as error:
        raise refuse(f"The type {error}", refusals.DYNAMIC_SHAPE, None) from None


def _with_metadata(graph: Graph, metadata: dict[str, Any], folder: Path) -> Program:
    parameters, weights = [], {}
    for entry, node in zip(metadata["parameters"], graph.inputs, strict=True):
        parameters.append(Parameter(str(entry["name"]), node.type, Role(entry["role"]), str(entry["label"])))
        if "file" in entry:
            file = folder / Path(entry["file"]).name
            data = _read(file)
            if hashlib.sha256(data).hexdigest() != entry["sha256"]:
                raise _damaged(file, f"it does not match its hash in {_METADATA}")
            weights[parameters[-1].name] = np.frombuffer(data, NUMPY_TYPES[node.dtype]).reshape(node.shape)
    return Program(graph, tuple(parameters), weights, dict(metadata["aliases"]))
