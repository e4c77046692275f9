"""Write just-in-time graphs out for people to read, as the debugging variables ask."""

import itertools
from pathlib import Path

from localneuron import differences, settings
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.errors import HostError, user_source
from localneuron.files import atomic_write, make_folder
from localneuron.graph import mlir, printer

differences.Matched("The names of the files that `NEURON_FRAMEWORK_DEBUG` writes.", "manual")
differences.Matched("Only lazy graphs are dumped; for `trace`, use `compiler_workdir`.", "inferred")

_numbers = itertools.count()


def _write(folder: str, name: str, data: bytes | memoryview) -> None:
    with atomic_write(make_folder(folder) / name) as file:
        file.write(data)


def _stablehlo(program: Program, name: str) -> str:
    sources = settings.IR_DEBUG.get() or settings.HLO_DEBUG.get()
    text = printer.to_text(program.graph, sources=sources, aliases=program.aliases)
    return text.replace("module @graph", f"module @{name}", 1)


def _hlo(program: Program, name: str) -> bytes:
    return mlir.to_hlo(_stablehlo(program, name))


def dump_graph(name: str, fingerprint: str, program: Program) -> str | None:
    """Dump a graph before its compile, which may fail. Return the file stem for `dump_neff`, if any."""
    flags, is_debugging = settings.XLA_FLAGS.get(), settings.FRAMEWORK_DEBUG.get()
    wants_text = flags.as_text or not (flags.as_proto or flags.snapshots)
    if not is_debugging and not (flags.dump_to and (wants_text or flags.as_proto)):
        return None
    number, proto = next(_numbers), _hlo(program, name)
    text = mlir.hlo_text(proto).encode()
    if flags.dump_to:
        stem = f"module_{number:04}.{name}.before_optimizations"
        if wants_text:
            _write(flags.dump_to, f"{stem}.txt", text)
        if flags.as_proto:
            _write(flags.dump_to, f"{stem}.hlo.pb", proto)
    if not is_debugging:
        return None
    stem = f"MODULE_{number}_{name}_{int(fingerprint[:16], 16)}"
    _write(".", f"{stem}.hlo_module.pb", proto)
    _write(".", f"{stem}.pbtxt", text)
    return stem


def dump_neff(stem: str, artifact: Artifact) -> None:
    _write(".", f"{stem}.neff", memoryview(artifact.data))


def dump_compile(folder: str, key: str, program: Program, neff: bytes) -> None:
    _write(folder, f"model.{key}.hlo_module.pb", _hlo(program, "graph"))
    _write(folder, f"model.{key}.neff", neff)


def append_execution(path: str, name: str, fingerprint: str, program: Program) -> None:
    """Append an execution's graph to the file whose name is `path` plus the device's ordinal."""
    match settings.SAVE_TENSORS_FORMAT.get():
        case "hlo":
            graph = mlir.hlo_text(_hlo(program, name))
        case "dot":
            graph = mlir.hlo_dot(_hlo(program, name))
        case _:
            graph = _stablehlo(program, name)
    heading = f"[ScheduleSyncTensorsGraph]\nTensorsGraphInfo:\n  {user_source() or 'an unknown line'}\n"
    record = f"{heading}\nHashes: ({fingerprint[:32]})\n\n## BEGIN_GRAPH\n{graph}\n## END_GRAPH\n\n"
    try:
        with Path(f"{path}.0").open("a", encoding="utf-8", errors="replace") as file:
            file.write(record)
    except OSError as error:
        fix = f"Set {settings.SAVE_TENSORS_FILE.name} to a file in a writable folder."
        raise HostError(f"Cannot write {path}.0", cause=str(error.strerror), fix=fix) from None
