"""Redirect the file access of C++ and Rust libraries to the overlay.

A process that is not under the `guard` also starts its subprocesses under it.
"""

import importlib.util
import inspect
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from localneuron import settings
from localneuron.overlay import launch, writers
from localneuron.overlay.calls import StandIn, rebind
from localneuron.overlay.store import Mark, Store
from localneuron.overlay.view import View
from localneuron.overlay.writers import is_path

READ, WRITE, UPDATE, READ_FOLDER, WRITE_FOLDER = "r", "w", "a", "read folder", "write folder"
MAP = "map"  # It is updated if the argument after the path, `shared`, is true, and else only read.


class _Function(NamedTuple):
    name: str  # Within its module.
    position: int  # Of the path among its arguments, counting `self`.
    keyword: str
    mode: str | None  # None if it takes a `mode` after the path, as `open` does.


_FUNCTIONS = {
    "torch": [
        _Function("_C.PyTorchFileWriter.__init__", 1, "", WRITE),
        _Function("_C.PyTorchFileReader.__init__", 1, "", READ),
        _Function("_C.ScriptModule.save", 1, "filename", WRITE),
        _Function("_C.ScriptFunction.save", 1, "filename", WRITE),
        _Function("_C.ScriptModule._save_for_mobile", 1, "filename", WRITE),
        _Function("from_file", 0, "filename", MAP),
        _Function("_C.import_ir_module", 1, "", READ),
        _Function("UntypedStorage.from_file", 0, "filename", MAP),
    ],
    "safetensors": [
        _Function("serialize_file", 1, "filename", WRITE),
        _Function("safe_open", 0, "filename", READ),
    ],
    "tokenizers": [
        _Function("Tokenizer.save", 1, "path", WRITE),
        _Function("Tokenizer.from_file", 0, "path", READ),
    ],
    "pyarrow": [
        _Function("memory_map", 0, "path", None),
        _Function("OSFile", 0, "path", None),
        _Function("output_stream", 0, "source", WRITE),
        _Function("create_memory_map", 0, "path", WRITE),
    ],
    "pyarrow.parquet": [
        _Function("ParquetWriter.__init__", 1, "where", WRITE),
        _Function("read_table", 0, "source", READ),
    ],
    "pyarrow.feather": [
        _Function("write_feather", 1, "dest", WRITE),
        _Function("read_table", 0, "source", READ),
    ],
    "pyarrow.csv": [
        _Function("write_csv", 1, "output_file", WRITE),
        _Function("CSVWriter", 0, "sink", WRITE),
        _Function("read_csv", 0, "input_file", READ),
    ],
    "pyarrow.ipc": [
        _Function("RecordBatchFileWriter.__init__", 1, "sink", WRITE),
        _Function("RecordBatchStreamWriter.__init__", 1, "sink", WRITE),
        _Function("RecordBatchFileReader.__init__", 1, "source", READ),
        _Function("RecordBatchStreamReader.__init__", 1, "source", READ),
    ],
    "pyarrow.orc": [_Function("ORCWriter.__init__", 1, "where", WRITE)],
    "pyarrow.dataset": [_Function("write_dataset", 1, "base_dir", WRITE_FOLDER)],
    "tensorflow.python.saved_model.save": [_Function("save_and_return_nodes", 1, "export_dir", WRITE_FOLDER)],
    "tensorflow.python.saved_model.load": [_Function("load_partial", 0, "export_dir", READ_FOLDER)],
    "tf_keras.src.saving.legacy.save": [
        _Function("save_model", 1, "filepath", WRITE_FOLDER),
        _Function("load_model", 0, "filepath", READ_FOLDER),
    ],
    "h5py": [_Function("File.__init__", 1, "name", None)],
    "sqlite3": [_Function("connect", 0, "database", UPDATE)],
}


def _place(view: View, path: Any, mode: str) -> Any:
    if not is_path(path) or (text := os.fsdecode(path)) in ("", ":memory:") or ":/" in text:
        return path
    if text.startswith("file:") or (mode in ("r", "rb") and not view.store.has_diverged()):
        return path
    node = view.find(text)
    if mode in ("r", "rb", READ_FOLDER):
        return view.physical(node, prefers_changes=mode == READ_FOLDER)
    if mode == WRITE_FOLDER:
        return view.for_writing_folder(node)
    return view.for_writing(node, keeps_content=not mode.startswith("w"))


def _redirected(view: View, function: _Function, real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real, updated=())
    def call(*args: Any, **options: Any) -> Any:
        if not view.store.is_active():
            return real(*args, **options)
        given, at = list(args), function.position
        mode = function.mode or options.get("mode", (*args[at + 1 :], READ)[0])
        if mode == MAP:
            mode = UPDATE if options.get("shared", (*args[at + 1 :], False)[0]) else READ
        if at < len(given):
            given[at] = _place(view, given[at], mode)
        elif function.keyword in options:
            options[function.keyword] = _place(view, options[function.keyword], mode)
        return real(*given, **options)

    return call


def _patch(view: View, module: ModuleType) -> None:
    for function in _FUNCTIONS[module.__name__]:
        *owners, name = function.name.split(".")
        owner: Any = module
        for each in owners:
            owner = getattr(owner, each)
        if (real := getattr(owner, name, None)) is None:  # Another release of the library lacks it.
            continue
        call = _redirected(view, function, real)
        if isinstance(real, type):
            call = StandIn(name, (), {"real": real, "make": staticmethod(call)})
        if isinstance(owner, ModuleType):
            rebind({id(real): call}, [each for each in list(sys.modules) if not each.startswith("_")])
        setattr(owner, name, staticmethod(call) if owners and function.position == 0 else call)


class _Finder:
    """Patches a library as soon as it has been imported."""

    def __init__(self, view: View) -> None:
        self._view, self._searching = view, set[str]()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _FUNCTIONS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _patch(self._view, module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _guard_subprocesses(store: Store) -> None:
    execute, system = subprocess.Popen._execute_child, os.system  # type: ignore[attr-defined]
    signature = inspect.signature(execute)

    def execute_guarded(*args: Any, **options: Any) -> None:
        bound = signature.bind(*args, **options)
        given = bound.arguments
        if store.is_active() and writers.current() != Mark.OURS:
            words = [*map(os.fsdecode, [given["args"]] if is_path(given["args"]) else given["args"])]
            words = ["/bin/sh", "-c", *words] if given["shell"] else words
            program = os.fsdecode(given["executable"] or words[0])
            path = os.path.join(os.fsdecode(given["cwd"] or ""), program) if os.sep in program else program
            if shutil.which(path, path=os.pathsep.join(os.get_exec_path(given["env"]))):  # Else Popen raises.
                given.update(args=launch.wrapped(store, words, program), executable=None, shell=False)
        execute(*bound.args, **bound.kwargs)

    @wraps(system)
    def system_guarded(command: Any) -> int:
        guarded = launch.wrapped(store, ["/bin/sh", "-c", os.fsdecode(command)])
        return system(f"exec {shlex.join(guarded)}" if store.is_active() else command)

    subprocess.Popen._execute_child = execute_guarded  # type: ignore[attr-defined]
    os.system = system_guarded


def install(view: View) -> None:
    if not settings.OVERLAY_GUARD.get():
        _guard_subprocesses(view.store)
    for name in _FUNCTIONS.keys() & sys.modules.keys():
        _patch(view, sys.modules[name])
    sys.meta_path.insert(0, _Finder(view))
