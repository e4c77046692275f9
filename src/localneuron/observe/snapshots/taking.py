"""Take snapshots around an execution, in the style of `XLA_FLAGS` or of `NEURON_DUMP_HLO_SNAPSHOT`."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from localneuron import differences, settings
from localneuron.compiler.cache.request import Request
from localneuron.device import faults
from localneuron.device.cores import Core
from localneuron.device.model import Model
from localneuron.files import make_folder
from localneuron.graph.types import ELEMENT_TYPES, is_float
from localneuron.host import xla
from localneuron.observe.snapshots import file
from localneuron.observe.snapshots.file import Snapshot
from localneuron.status import NrtError

differences.Matched("The names of snapshots, and the callback that chooses them.", "manual")
differences.Matched("The callback's `execution_count` starts at 0.", "inferred")
differences.Harmless(
    "`NEURON_DUMP_HLO_SNAPSHOT` works beside `XLA_FLAGS`, and needs no other variable.", "manual"
)

Callback = Callable[[str, int, int], str]

_executions = itertools.count()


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


class Subject(NamedTuple):
    """An execution that is about to happen."""

    name: str
    number: int  # Of its graph.
    counts: Iterator[int]  # Numbers the graph's executions while snapshots are switched on.
    request: Callable[[], Request]
    model: Model
    rounding_seed: int | None


def are_wanted() -> bool:
    return settings.XLA_FLAGS.get().snapshots or settings.DUMP_HLO_SNAPSHOT.get() != "0"


def around(
    execute: Callable[[], list[xla.Buffer]], inputs: Sequence[xla.Buffer], subject: Subject
) -> list[xla.Buffer]:
    """Call `execute`. Inputs are written before it, since it may overwrite them, or never return."""
    core, folder = subject.model.cores[0], Path(settings.XLA_FLAGS.get().dump_to or ".")
    files, old_mode = _chosen_files(subject, folder), _old_style_mode(core)
    if not files and not old_mode:
        return execute()
    make_folder(folder)  # Better to fail now than once the inputs have been overwritten.
    bare = Snapshot(subject.name, subject.request(), core.instance.type.name, subject.rounding_seed)
    before = replace(bare, inputs=_copies(inputs)) if old_mode or "inputs" in files else bare
    if "inputs" in files:
        file.write(files["inputs"], before)
    if not old_mode:
        outputs = execute()
    else:
        name = f"module_{subject.name}.pid_{os.getpid()}.execution_{next(_executions)}.hlo_snapshot.pb"
        outputs = _old_style(execute, before, folder / name, subject.model, only_on_error=old_mode != "1")
    if "outputs" in files:
        file.write(files["outputs"], replace(bare, outputs=_copies(outputs)))
    return outputs


def _copies(buffers: Sequence[xla.Buffer]) -> list[np.ndarray]:
    return [xla.copy_to_numpy(buffer) for buffer in buffers]


def _chosen_files(subject: Subject, folder: Path) -> dict[str, Path]:
    if not settings.XLA_FLAGS.get().snapshots:
        return {}
    count = next(subject.counts)
    answer = _Registered.callback(subject.name, 0, count)
    if not isinstance(answer, str | None) or set((answer or "").split()) - {"inputs", "outputs"}:
        raise ValueError(f"A snapshot callback must return 'inputs', 'outputs', both or '', not {answer!r}")
    stem = f"{subject.name}-process000000-executable{subject.number:06}-device000000-execution{count:06}"
    return {kind: folder / f"{stem}.{kind}.decomposed_hlo_snapshot" for kind in (answer or "").split()}


def _old_style_mode(core: Core) -> str | None:
    mode = settings.DUMP_HLO_SNAPSHOT.get()
    is_excluded = settings.NC0_ONLY_SNAPSHOT.get() and (core.device, core.nc) != (0, 0)
    return None if mode == "0" or is_excluded else mode


def _old_style(
    execute: Callable[[], list[xla.Buffer]], before: Snapshot, path: Path, model: Model, only_on_error: bool
) -> list[xla.Buffer]:
    try:
        outputs = execute()
    except NrtError:
        file.write(path, before)
        raise
    arrays = _copies(outputs)
    has_nan = only_on_error and any(is_float(ELEMENT_TYPES[x.dtype]) and np.isnan(x).any() for x in arrays)
    if has_nan or not only_on_error:
        file.write(path, replace(before, outputs=arrays))
    if has_nan:
        cause = f"an output of {before.name} holds a NaN, and {settings.DUMP_HLO_SNAPSHOT.name} stops at one"
        fix = f"Examine it with: localneuron replay {path}"
        raise faults.failure("numerical", model.cores[0], model.id, cause=cause, fix=fix)
    return outputs
