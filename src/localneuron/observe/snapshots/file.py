"""The snapshot file. `docs/formats.md` describes it."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.compiler.cache.request import Request
from localneuron.errors import DeviceValueError, NotBuiltError
from localneuron.files import atomic_write, make_folder
from localneuron.graph.ir import Node
from localneuron.graph.types import NUMPY_TYPES

differences.NotBuilt(
    "Replaying a snapshot of the real SDK", "An error. A snapshot's content is localneuron's own."
)

# Raise this with any change to what a member holds, and keep reading the older ones.
FORMAT_VERSION = 1

_MANIFEST, _GRAPH, _HLO = "localneuron.json", "model.stablehlo", "model.hlo_module.pb"


@dataclass(frozen=True)
class Snapshot:
    name: str
    request: Request
    instance: str
    rounding_seed: int | None  # None means rounding to nearest.
    inputs: Sequence[np.ndarray] | None = None
    outputs: Sequence[np.ndarray] | None = None


def write(path: Path, snapshot: Snapshot) -> None:
    request, tensors = snapshot.request, {"input": snapshot.inputs, "output": snapshot.outputs}
    manifest = {
        "format": FORMAT_VERSION,
        "name": snapshot.name,
        "instance": snapshot.instance,
        "rounding_seed": snapshot.rounding_seed,
        "holds": [kind for kind, arrays in tensors.items() if arrays is not None],
        **request.table(),
    }
    make_folder(path.parent)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        archive.writestr(_GRAPH, request.graph)
        archive.writestr(_HLO, request.hlo)
        for kind, arrays in tensors.items():
            for index, array in enumerate(arrays or ()):
                archive.writestr(f"{kind}{index}.bin", array.tobytes())


def invalid(path: Path, cause: str, fix: str = "Copy it again, or take it again.") -> DeviceValueError:
    return DeviceValueError(f"Invalid HLO snapshot: {path}", cause=cause, fix=fix)


def read(path: Path) -> Snapshot:
    if not path.is_file():
        raise invalid(path, "there is no such file", "Name a file from the folder of --xla_dump_to.")
    try:
        with path.open("rb") as file:
            if (start := file.read(2)) and start != b"PK":
                raise NotBuiltError(
                    f"{path} is not a snapshot that localneuron wrote",
                    cause="it is damaged, or is some other file; the real SDK's snapshots cannot be read",
                    fix="Take the snapshot under localneuron.",
                )
            with zipfile.ZipFile(file) as archive:
                return _parse(path, archive)
    except (DeviceValueError, NotBuiltError):
        raise
    except Exception as error:  # zipfile alone has seven kinds of error for a damaged archive.
        raise invalid(path, f"it is damaged ({type(error).__name__}: {str(error)[:200]})") from None


def _parse(path: Path, archive: zipfile.ZipFile) -> Snapshot:
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise invalid(path, "its members are compressed, which a snapshot's never are")
    manifest: Any = json.loads(archive.read(_MANIFEST))
    if manifest["format"] > FORMAT_VERSION:
        cause = f"it has format {manifest['format']}, and this release reads up to {FORMAT_VERSION}"
        raise invalid(path, cause, "Upgrade localneuron.")
    request, seed = Request.from_table(manifest, archive.read(_GRAPH)), manifest["rounding_seed"]

    def tensors(kind: str, nodes: Sequence[Node]) -> list[np.ndarray] | None:
        if kind not in manifest["holds"]:
            return None
        return [
            np.frombuffer(archive.read(f"{kind}{index}.bin"), NUMPY_TYPES[node.dtype]).reshape(node.shape)
            for index, node in enumerate(nodes)
        ]

    graph = request.program.graph
    return Snapshot(
        str(manifest["name"]),
        request,
        str(manifest["instance"]),
        None if seed is None else int(seed),
        tensors("input", graph.inputs),
        tensors("output", graph.outputs),
    )
