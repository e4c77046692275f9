"""Replace Python's file functions, in which `pathlib`, `shutil`, NumPy and `pickle` all end.

Under the Python overlay they go through a `View`. Under either overlay they note who writes each file.
"""

import _io
import builtins
import errno
import glob
import io
import os
import pkgutil
import posix
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial, wraps
from importlib import _bootstrap_external
from inspect import unwrap
from types import ModuleType
from typing import Any

from localneuron.overlay import writers
from localneuron.overlay.store import Store
from localneuron.overlay.view import WRITING, Node, View
from localneuron.overlay.writers import is_path

Function = Callable[..., Any]

_UNTOUCHED = ("posix", "_io", "importlib", "_frozen_importlib", __package__)


class _Entry:
    """A stand-in for `os.DirEntry`, which Python code cannot construct."""

    def __init__(self, name: Any, path: Any, place: str) -> None:
        self.name, self.path, self._place = name, path, place

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._place, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._place).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._place)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._place) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._place) and (follow_symlinks or not self.is_symlink())


class Listing(Iterator[Any]):
    """A stand-in for the iterator that `os.scandir` returns."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _Calls:
    """The file functions on a view. Each takes the real function, and then the caller's arguments."""

    def __init__(self, view: View) -> None:
        self._view = view

    def _find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Node:
        return self._view.find(os.fsdecode(path), follow, dir_fd)

    def read(self, real: Function, path: Any, *args: Any, follow: bool = True, **options: Any) -> Any:
        if not is_path(path) or not self._view.store.has_diverged():
            return real(path, *args, **options)
        node = self._find(path, options.get("dir_fd"), options.get("follow_symlinks", follow))
        place = self._view.physical(node)
        return real(place if os.fspath(path) == os.fsdecode(path) else os.fsencode(place), *args, **options)

    def access(self, real: Function, path: Any, mode: int, **options: Any) -> bool:
        try:
            return self.read(real, path, mode, **options)
        except OSError:
            return False

    def change_attributes(self, real: Function, path: Any, *args: Any, **options: Any) -> Any:
        """A real file that is not the run's own keeps its mode, owner and times."""
        if not is_path(path):
            return real(path, *args, **options)
        node = self._find(path, options.get("dir_fd"), options.get("follow_symlinks", True))
        if node.real and node.is_real and not self._view.may_change(node):
            return None
        return real(self._view.physical(node), *args, **options)

    def truncate(self, real: Function, path: Any, length: int) -> None:
        if is_path(path) and (node := self._find(path)).status:
            path = self._view.for_writing(node, keeps_content=True)
        real(path, length)

    def open(
        self, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        if not flags & WRITING or flags & os.O_DIRECTORY:  # Linux's O_TMPFILE has that bit.
            return self.read(real, path, flags, mode, dir_fd=dir_fd, follow=not flags & os.O_NOFOLLOW)
        return real(self._view.for_opening(os.fsdecode(path), flags, mode, dir_fd), flags, mode)

    def open_file(self, real: Function, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if is_path(file) and len(args) < 6 and not options.get("opener"):
            options["opener"] = partial(self.open, posix.open, mode=0o666)
        return real(file, mode, *args, **options)

    def open_raw(
        self, real: Function, file: Any, mode: str = "r", closefd: bool = True, opener: Function | None = None
    ) -> Any:
        return real(file, mode, closefd, opener or partial(self.open, posix.open, mode=0o666))

    def mkdir(self, real: Function, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        real(self._view.for_creating(os.fsdecode(path), stat.S_IFDIR | mode, dir_fd), mode)

    def symlink(
        self,
        real: Function,
        src: Any,
        dst: Any,
        target_is_directory: bool = False,
        *,
        dir_fd: int | None = None,
    ) -> None:
        real(src, self._view.for_creating(os.fsdecode(dst), stat.S_IFLNK, dir_fd))

    def remove(self, real: Function, path: Any, *, dir_fd: int | None = None) -> None:
        self._view.remove(self._find(path, dir_fd, follow=False), as_folder=real.__name__ == "rmdir")

    def rename(
        self,
        real: Function,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        self._view.rename(self._find(src, src_dir_fd, False), self._find(dst, dst_dir_fd, False))

    def link(self, real: Function, src: Any, dst: Any, **options: Any) -> None:
        source = self._find(src, options.get("src_dir_fd"), options.get("follow_symlinks", True))
        self._view.link(source, self._find(dst, options.get("dst_dir_fd"), follow=False))

    def listing(self, real: Function, path: Any = None) -> Any:
        if not self._view.store.has_diverged():
            return real(path)
        folder = self._find(".", path) if isinstance(path, int) else self._find("." if path is None else path)
        # The real listing is far faster, if the path leads to the same folder without the view.
        if not folder.upper and folder.real and (not is_path(path) or self._is_at(path, folder.real)):
            return real(path)
        start = "" if isinstance(path, int) else os.fspath("." if path is None else path)
        encode: Function = os.fsencode if isinstance(start, bytes) else str
        children = {encode(name): node for name, node in self._view.children(folder).items()}
        if real.__name__ == "listdir":
            return list(children)
        return Listing(_Entry(name, os.path.join(start, name), x.path) for name, x in children.items())

    def _is_at(self, path: Any, found: os.stat_result) -> bool:
        return posix.access(path, os.F_OK) and os.path.samestat(posix.stat(path), found)

    def getcwd(self, real: Function) -> str:
        return self._view.visible(real())


def _call_directly(real: Function, *args: Any, **options: Any) -> Any:
    return real(*args, **options)


def _rename_by_copying(real: Function, src: Any, dst: Any, **options: Any) -> None:
    """Overlayfs cannot rename a real folder, or move anything from one of its mounts to another."""
    try:
        real(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(fd is not None for fd in options.values()):
            raise
        source, target = (os.fsdecode(path).rstrip("/") for path in (src, dst))
        is_folder = os.path.isdir(source) and not os.path.islink(source)
        with suppress(FileNotFoundError):  # This fails where the rename would.
            (posix.rmdir if is_folder else posix.unlink)(target)
        if is_folder:
            shutil.copytree(source, target, symlinks=True)
            shutil.rmtree(source)
        else:
            shutil.copy2(source, target, follow_symlinks=False)
            posix.unlink(source)


def _through(store: Store, call: Function, real: Function, ours: Function = _call_directly) -> Function:
    """A replacement for `real`, which uses `call` for the user's code and `ours` for localneuron's."""
    built_in = unwrap(real)

    @wraps(real, updated=())
    def function(*args: Any, **options: Any) -> Any:
        if not store.is_active():
            return ours(real, *args, **options)
        with writers.noting(store, built_in, args, options) as is_ours:
            try:
                return (ours if is_ours else call)(real, *args, **options)
            except OSError as error:
                if error.filename is not None and args and is_path(args[0]):
                    error.filename = os.fspath(args[0])
                raise

    return _Unbound(function)


class _Unbound(partial):
    """Like a built-in function, it does not become a method when a class keeps it."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

    def __reduce__(self) -> tuple[Any, ...]:
        module = "io" if unwrap(self.func) is _io.open else "os"
        return pkgutil.resolve_name, (f"{module}:{self.__name__}",)


def rebind(replacements: Mapping[int, Function], modules: Iterable[str]) -> None:
    """Replace functions, given by their ids, under each name that these modules have for them."""
    for module in modules:
        names = vars(found) if issubclass(type(found := sys.modules.get(module)), ModuleType) else {}
        if str(names.get("__file__")).endswith(".so"):  # Other native code looks its types up there.
            continue
        names.update({name: replacements[id(x)] for name, x in list(names.items()) if id(x) in replacements})


def _rebind_within_classes(replacements: Mapping[int, Function], module: ModuleType) -> None:
    """`tempfile` and `glob` keep file functions in their classes, and as their methods' defaults."""
    for owner in [
        x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__
    ]:
        for name, value in list(vars(owner).items()):
            if id(function := getattr(value, "__func__", value)) in replacements:
                setattr(owner, name, replacements[id(function)])
            elif defaults := getattr(function, "__defaults__", None):
                function.__defaults__ = tuple(replacements.get(id(x), x) for x in defaults)


class StandIn(type):
    """The type of a class that makes instances of `real` by calling `make`, and passes for `real`."""

    real: type
    make: Function

    def __call__(cls, *args: Any, **options: Any) -> Any:
        return cls.make(*args, **options) if "make" in vars(cls) else super().__call__(*args, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.real) if "make" in vars(cls) else super().__instancecheck__(instance)


def _patch_imports(view: View) -> None:
    """Let `import` find the modules that the run has written."""
    calls = _Calls(view)

    class Files:
        def __getattr__(self, name: str) -> Any:
            return getattr(os if name in ("stat", "listdir") and view.store.has_diverged() else posix, name)

    def get_data(loader: Any, path: str) -> bytes:
        return calls.read(partial(read, loader), path) if view.store.is_active() else read(loader, path)

    read = _bootstrap_external.FileLoader.get_data
    vars(_bootstrap_external)["_os"] = Files()
    _bootstrap_external.FileLoader.get_data = get_data  # type: ignore[method-assign, assignment]


def run_overlaid_script(view: View) -> None:
    """If this Python was started on a script that the run has written, start again on the overlay's copy."""
    if view.store.has_diverged() and (script := sys.argv[0]) not in ("", "-", "-c", "-m"):
        node = view.find(script)
        if not node.is_real and script != view.physical(node):
            start = sys.orig_argv[: -len(sys.argv)]
            os.execv(sys.executable, [*start, view.physical(node), *sys.argv[1:]])


def _table(calls: _Calls) -> dict[str, Function]:
    return {
        **dict.fromkeys("stat chdir statvfs getxattr listxattr".split(), calls.read),
        **dict.fromkeys("lstat readlink".split(), partial(calls.read, follow=False)),
        **dict.fromkeys("chflags chmod chown utime setxattr removexattr".split(), calls.change_attributes),
        **dict.fromkeys("remove unlink rmdir".split(), calls.remove),
        **dict.fromkeys("rename replace".split(), calls.rename),
        **dict.fromkeys("listdir scandir".split(), calls.listing),
        **{name: getattr(calls, name) for name in "access getcwd link mkdir open symlink truncate".split()},
    }


def install(store: Store, view: View | None) -> None:
    """Replace the file functions of this process. There is no view under the kernel's overlay."""
    if view:
        calls = _Calls(view)
        replacements = dict.fromkeys(
            [id(io.open), id(_io.open)], _through(store, calls.open_file, builtins.open)
        )
        replacements |= {
            id(real): _through(store, call, real)
            for name, call in _table(calls).items()
            if (real := getattr(os, name, None))  # Linux has no flags, and macOS no extended attributes.
        }
        make = _through(store, calls.open_raw, _io.FileIO)
        replacements[id(_io.FileIO)] = StandIn("FileIO", (_io.FileIO,), {"real": _io.FileIO, "make": make})
        _patch_imports(view)
    else:
        replacements = {}
        for real in writers.CHANGING:
            call = _rename_by_copying if real in writers.RENAMING else _call_directly
            replacements[id(real)] = _through(store, call, real, ours=call)
    for abilities in (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        abilities.update([replacements[id(real)] for real in abilities if id(real) in replacements])
    for module in (glob, tempfile):
        _rebind_within_classes(replacements, module)
    rebind(replacements, [name for name in list(sys.modules) if not name.startswith(_UNTOUCHED)])
