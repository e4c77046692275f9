"""Compile the shims, and write them with their headers into a folder that is laid out as the SDK's is."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from localneuron import system
from localneuron.errors import HostError, InputError
from localneuron.files import atomic_write, make_folder
from localneuron.frontends.nrt.c import declarations, sources
from localneuron.host.cpp.compilers import find_compiler
from localneuron.settings import kernels as settings

_RUNTIME, _LINK, _LIBTORCH = "libnrt.so.1", "libnrt.so", "libtorchneuron.so"
_CANNOT = "Cannot build libnrt"
_LONGEST_DIAGNOSTICS = 3000


def _python_flags() -> list[str]:
    """The flags that embed this Python, and find its library again when the program runs."""
    if not system.IS_LINUX:
        raise HostError(f"{_CANNOT}: it needs Linux", fix="Run this command in a Linux container.")
    variable = sysconfig.get_config_var
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").is_file():
        raise HostError(
            f"{_CANNOT}: Python's headers are missing",
            cause=f"there is no Python.h in {include}",
            fix=f"Install them, as with `apt-get install python{sysconfig.get_python_version()}-dev`.",
        )
    name = variable("INSTSONAME") or ""
    # A Python that was unpacked from an archive still names the folder that it was built in.
    folders = Path(variable("LIBDIR") or sys.base_prefix), Path(sys.base_prefix, "lib")
    folder = next((each for each in folders if ".so" in name and (each / name).is_file()), None)
    if folder is None:
        raise HostError(
            f"{_CANNOT}: this Python has no shared library",
            cause=f"there is no libpython{sysconfig.get_python_version()}.so in {folders[0]}",
            fix="Install your distribution's libpython, or use a Python that was built with --enable-shared.",
        )
    return [f"-I{include}", str(folder / name), "-Xlinker", "-rpath", "-Xlinker", str(folder)]


def _compiled(compiler: list[str], python: list[str], name: str, source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="localneuron-libnrt-") as folder:
        (path := Path(folder, "shim.c")).write_text(source)
        # An interpreter cannot be unloaded, and C++ exceptions pass through libtorchneuron.
        flags = "-shared", "-fPIC", "-pthread", "-fexceptions", f"-Wl,-soname,{name},-z,nodelete"
        output = path.with_name(name)
        command = [*compiler, *flags, str(path), *python, "-ldl", "-o", str(output)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode or not output.is_file():
            raise HostError(
                f"{_CANNOT}: {compiler[0]} failed",
                cause=result.stderr[-_LONGEST_DIAGNOSTICS:].strip() or "it wrote no library",
                fix=f"Name a C compiler for Linux with glibc in {settings.CC.name}.",
            )
        return output.read_bytes()


def _seal(content: bytes) -> bytes:
    """The last line of each file that we write. It tells our own, unchanged files from all others."""
    return f"\n/* localneuron {hashlib.sha256(content).hexdigest()} */\n".encode()


def _is_replaceable(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    if path.name == _LINK:
        return path.is_symlink() and os.readlink(path) == _RUNTIME
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return False
    content, size = path.read_bytes(), len(_seal(b""))
    return content[-size:] == _seal(content[:-size])


def write(root: Path) -> None:
    """Write the headers and the libraries under `root`. No file is replaced unless we wrote it."""
    compiler = find_compiler(settings.CC, ("cc", "gcc", "clang"), "libnrt needs a C compiler")
    python, lib = _python_flags(), root / "lib"
    files = {
        root / "include" / "nrt" / name: sources.header(header).encode()
        for name, header in declarations.HEADERS.items()
    }
    libraries = {lib / _RUNTIME: sources.libnrt(), lib / _LIBTORCH: sources.libtorchneuron()}
    if foreign := [path for path in (*files, *libraries, lib / _LINK) if not _is_replaceable(path)]:
        raise InputError(
            f"Will not replace {', '.join(map(str, foreign))}",
            cause="localneuron did not write that, or it has been changed since",
            fix="Name another folder, or move that away.",
        )
    files |= {path: _compiled(compiler, python, path.name, source) for path, source in libraries.items()}
    for folder in dict.fromkeys(path.parent for path in files):
        make_folder(folder)
    for path, content in files.items():
        with atomic_write(path) as file:
            file.write(content + _seal(content))
    if not (lib / _LINK).is_symlink():
        (lib / _LINK).symlink_to(_RUNTIME)
