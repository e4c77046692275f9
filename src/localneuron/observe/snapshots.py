"""HLO snapshots: one execution's graph and tensors, saved so that it can be run again.

`XLA_FLAGS` or `NEURON_DUMP_HLO_SNAPSHOT` turns them on. `docs/formats.md` describes the file.
"""

import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences, settings
from localneuron.compiler.cache.entry import Request
from localneuron.device import faults
from localneuron.device.cores import Core
from localneuron.device.model import Model
from localneuron.errors import DeviceValueError, NotBuiltError
from localneuron.files import atomic_write, make_folder
from localneuron.graph.ir import Node
from localneuron.graph.types import ELEMENT_TYPES, NUMPY_TYPES, is_float
from localneuron.host import xla
from localneuron.status import NrtError

differences.NotBuilt(
    "Replaying a snapshot of the real SDK",
    "An error. A snapshot here has a format of localneuron's own.",
)

# Raise this with any change to what a member holds, and keep reading the older ones.
FORMAT_VERSION = 1

_MANIFEST, _GRAPH, _HLO = "localneuron.json", "model.stablehlo", "model.hlo_module.pb"
differences.Matched("The names of snapshots, and the callback that chooses them.", "manual")
differences.Matched("The callback's `execution_count` starts at 0.", "inferred")
differences.Harmless(
    "`NEURON_DUMP_HLO_SNAPSHOT` works beside `XLA_FLAGS`, and needs no other variable.", "manual"
)

Callback = Callable[[str, int, int], str]

_executions = itertools.count()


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


def _dump_hlo_snapshot_callback(name: str, addressable_device_index: int, execution_count: int) -> str:
    return "inputs"


class _Registered:
    callback: Callback = _dump_hlo_snapshot_callback


def register_hlo_snapshot_callback(callback: Callback) -> Callback:
    """`callback(name, addressable_device_index, execution_count)` says what to keep of each execution:
    `"inputs"`, `"outputs"`, both, or `""`. Returns the callback that it replaces."""
    if not callable(callback):
        raise TypeError(f"The snapshot callback must be callable, not {type(callback).__name__}")
    previous, _Registered.callback = _Registered.callback, callback
    return previous


class PendingExecution(NamedTuple):
    """An execution that is about to happen."""

    name: str
    number: int  # Of its graph.
    counts: Iterator[int]  # Numbers the graph's executions while snapshots are switched on.
    request: Callable[[], Request]
    model: Model
    rounding_seed: int | None


def are_enabled() -> bool:
    return settings.XLA_FLAGS.get().snapshots or settings.DUMP_HLO_SNAPSHOT.get() != "0"


def capture_around(
    execute: Callable[[], list[xla.Buffer]], inputs: Sequence[xla.Buffer], pending: PendingExecution
) -> list[xla.Buffer]:
    """Call `execute`. Inputs are written before it, since it may overwrite them, or never return."""
    core, folder = pending.model.cores[0], Path(settings.XLA_FLAGS.get().dump_to or ".")
    files, dump_mode = _chosen_files(pending, folder), _dump_mode(core)
    if not files and not dump_mode:
        return execute()
    make_folder(folder)  # Better to fail now than once the inputs have been overwritten.
    bare = Snapshot(pending.name, pending.request(), core.instance.type.name, pending.rounding_seed)
    before = replace(bare, inputs=_copies(inputs)) if dump_mode or "inputs" in files else bare
    if "inputs" in files:
        write(files["inputs"], before)
    if not dump_mode:
        outputs = execute()
    else:
        name = f"module_{pending.name}.pid_{os.getpid()}.execution_{next(_executions)}.hlo_snapshot.pb"
        outputs = _execute_and_dump(
            execute, before, folder / name, pending.model, only_on_error=dump_mode != "1"
        )
    if "outputs" in files:
        write(files["outputs"], replace(bare, outputs=_copies(outputs)))
    return outputs


def _copies(buffers: Sequence[xla.Buffer]) -> list[np.ndarray]:
    return [xla.copy_to_numpy(buffer) for buffer in buffers]


def _chosen_files(pending: PendingExecution, folder: Path) -> dict[str, Path]:
    if not settings.XLA_FLAGS.get().snapshots:
        return {}
    count = next(pending.counts)
    answer = _Registered.callback(pending.name, 0, count)
    if not isinstance(answer, str | None) or set((answer or "").split()) - {"inputs", "outputs"}:
        raise ValueError(f"A snapshot callback must return 'inputs', 'outputs', both or '', not {answer!r}")
    stem = f"{pending.name}-process000000-executable{pending.number:06}-device000000-execution{count:06}"
    return {kind: folder / f"{stem}.{kind}.decomposed_hlo_snapshot" for kind in (answer or "").split()}


def _dump_mode(core: Core) -> str | None:
    mode = settings.DUMP_HLO_SNAPSHOT.get()
    is_excluded = settings.NC0_ONLY_SNAPSHOT.get() and (core.device, core.nc) != (0, 0)
    return None if mode == "0" or is_excluded else mode


def _execute_and_dump(
    execute: Callable[[], list[xla.Buffer]], before: Snapshot, path: Path, model: Model, only_on_error: bool
) -> list[xla.Buffer]:
    try:
        outputs = execute()
    except NrtError:
        write(path, before)
        raise
    arrays = _copies(outputs)
    has_nan = only_on_error and any(is_float(ELEMENT_TYPES[x.dtype]) and np.isnan(x).any() for x in arrays)
    if has_nan or not only_on_error:
        write(path, replace(before, outputs=arrays))
    if has_nan:
        cause = f"an output of {before.name} holds a NaN, and {settings.DUMP_HLO_SNAPSHOT.name} stops at one"
        fix = f"Examine it with: localneuron replay {path}"
        raise faults.failure("numerical", model.cores[0], model.id, cause=cause, fix=fix)
    return outputs
