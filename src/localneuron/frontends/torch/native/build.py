"""Build the backend's C++ library. That takes a few seconds, once for each version of it and of PyTorch."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

import torch

from localneuron import settings
from localneuron.errors import HostError
from localneuron.files import make_folder
from localneuron.files.temporary import hidden_folder

_SOURCES = Path(__file__).with_name("csrc")
_TORCH = Path(torch.__file__).parent
_FLAGS = "-std=c++20 -O1 -DNDEBUG -shared -fPIC -fvisibility=hidden -w".split()
_LONGEST_DIAGNOSTICS = 3000
_FIX = "Install g++ 11 or later, for example with `apt install g++`."


def library() -> Path:
    """Return the library's path, after building it if need be."""
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]*")))
    toolchain = repr((_FLAGS, torch.__version__, platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")))
    name = f"backend-{hashlib.sha256(sources + toolchain.encode()).hexdigest()[:16]}.so"
    # Beside the bytecode it lasts as long as the installation, whatever happens to the user's caches.
    own = _SOURCES.with_name("__pycache__")
    cache = Path(os.path.expanduser(settings.XDG_CACHE_HOME.get()), "localneuron", "torch-backend")
    for folder in (own, cache):
        if (folder / name).is_file():
            return folder / name
    path = make_folder(own if os.access(own if own.is_dir() else own.parent, os.W_OK) else cache) / name
    with open(_SOURCES / "backend.cpp") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Ranks start together.
        if not path.is_file():
            _compile(path)
    return path


def _compile(path: Path) -> None:
    text = "The backend of the neuron device cannot be built"
    compiler = shutil.which("c++") or shutil.which("g++")
    if compiler is None:
        raise HostError(text, cause="PyTorch takes a device only from C++, and no c++ is on PATH", fix=_FIX)
    with hidden_folder(path.parent) as folder:
        inputs = "-isystem", _TORCH / "include", _SOURCES / "backend.cpp", "-L", _TORCH / "lib"
        command = [compiler, *_FLAGS, *inputs, "-lc10", "-ltorch_cpu", "-o", folder / path.name]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise HostError(text, cause=f"{compiler} failed:\n{done.stderr[:_LONGEST_DIAGNOSTICS]}", fix=_FIX)
        os.replace(folder / path.name, path)
