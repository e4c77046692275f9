"""Send through a view the libraries that open files in C++ or Rust, where Python does not see it."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from localneuron.overlay.calls import StandIn, is_path, rebind
from localneuron.overlay.view import View

READ, WRITE, UPDATE, READ_FOLDER, WRITE_FOLDER = "r", "w", "a", "read folder", "write folder"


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
        _Function("_C.import_ir_module", 1, "", READ),
        _Function("UntypedStorage.from_file", 0, "filename", READ),
    ],
    "safetensors": [
        _Function("serialize_file", 1, "filename", WRITE),
        _Function("safe_open", 0, "filename", READ),
    ],
    "tokenizers": [
        _Function("Tokenizer.save", 1, "path", WRITE),
        _Function("Tokenizer.from_file", 0, "path", READ),
    ],
    "pyarrow": [_Function("memory_map", 0, "path", None), _Function("OSFile", 0, "path", None)],
    "pyarrow.parquet": [
        _Function("ParquetWriter.__init__", 1, "where", WRITE),
        _Function("read_table", 0, "source", READ),
    ],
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
    if text.startswith("file:") or (mode in ("r", "rb") and not view.has_diverged()):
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
        if not view.is_active():
            return real(*args, **options)
        given, at = list(args), function.position
        mode = function.mode or options.get("mode", (*args[at + 1 :], READ)[0])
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


def install(view: View) -> None:
    for name in _FUNCTIONS.keys() & sys.modules.keys():
        _patch(view, sys.modules[name])
    sys.meta_path.insert(0, _Finder(view))
