"""Compile a library of custom operators."""

import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from localneuron import differences, system
from localneuron.errors import DeviceError, DeviceValueError, HostError
from localneuron.host.cpp.compilers import find_compiler
from localneuron.host.cpp.library import MARK, VERSION
from localneuron.settings import kernels as settings

_STACK = differences.PossibleRefusal(
    "A custom operator whose stack, as the host's compiler counts it, exceeds that of GpSimd.", "manual"
)

_HERE = Path(__file__).parent
_LOCAL_STACK_BYTES, _LARGEST_STACK_BYTES = 8 * 1024, 400 * 1024
_LONGEST_DIAGNOSTICS = 6000
_FLAGS = (
    "-std=c++17 -fPIC -fvisibility=hidden -fno-builtin-printf -U_FORTIFY_SOURCE -fwrapv -ffp-contract=off "
    "-Wno-narrowing -fstack-usage"
).split()
_COMMENTS = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)

Paths = Sequence[str | os.PathLike[str]]


def _compiler() -> list[str]:
    if not system.IS_LINUX:
        raise HostError("C++ custom operators need Linux", fix="Run this program in a Linux container.")
    return find_compiler(settings.CXX, ("c++", "g++", "clang++"), "Custom operators need a C++ compiler")


def _code(path: Path) -> str:
    """Return the text of a source file without its comments."""
    try:
        return _COMMENTS.sub(lambda match: match[1] or " ", path.read_text(errors="replace"))
    except OSError as error:
        raise DeviceValueError(f"Cannot read the source file {path}", cause=str(error.strerror)) from None


def _definitions(code: str, names: set[str]) -> dict[str, str]:
    """Map each of `names` that `code` defines to the slowest kind of accessor that it uses."""
    found = {}
    for match in re.finditer(r"\bTensor\s*&?\s*(\w+)\s*\([^;{}]*\)\s*(?:noexcept\s*)?\{", code):
        depth, end = 1, len(code)
        for brace in re.compile("[{}]").finditer(code, match.end()):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                end = brace.end()
                break
        # One that has no accessors of its own leaves the work to other functions of the file.
        body = code[match.end() : end] if "accessor" in code[match.end() : end] else code
        kinds = {"indexed": r"\baccessor\s*<", "stream": "stream_accessor", "tcm": "tcm_accessor"}
        found[match[1]] = next(
            (kind for kind, pattern in kinds.items() if re.search(pattern, body)), "stream"
        )
    return {name: kind for name, kind in found.items() if name in names}


def _stack_bytes(flags: Sequence[str]) -> int:
    named = re.findall(r"-DSTACK_SIZE=(\d+)", " ".join(flags))
    if named and int(named[-1]) > _LARGEST_STACK_BYTES:
        raise DeviceValueError(
            f"STACK_SIZE={named[-1]} exceeds the maximum supported stack size of 400KB",
            cause="GpSimd has no more",
            fix="Keep large arrays in tensors.",
        )
    return max(int(named[-1]) if named else 0, _LOCAL_STACK_BYTES)


def _check_stack(reports: list[Path], limit: int) -> None:
    rows = [line.split("\t") for path in reports if path.exists() for line in path.read_text().splitlines()]
    for place, size, *_ in rows:
        if int(size) > limit:
            _STACK.warn(
                "A custom operator may overflow the stack of GpSimd",
                cause=f"{place} takes {size} bytes on this host, and the stack has about {limit}",
                fix=f"Pass extra_cflags=['-DSTACK_SIZE={2 * int(size)}'], or use tcm_malloc.",
            )


def build(
    name: str,
    compute: Paths,
    shapes: Paths,
    multicore: bool,
    flags: Sequence[str],
    link_flags: Sequence[str],
    verbose: bool,
) -> bytes:
    """Compile and link the sources, and return the bytes of the shared library."""
    compiler, stack = _compiler(), _stack_bytes(flags)
    compute_paths, shape_paths = ([Path(path).absolute() for path in paths] for paths in (compute, shapes))
    names = {word for path in shape_paths for word in re.findall(r'"(\w+)"', _code(path))}

    def run(*arguments: object) -> None:
        command = [*compiler, *map(str, arguments)]
        if verbose:
            print(shlex.join(command))
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
        if done.returncode:
            raise DeviceError(
                "Error building the custom operator library "
                f"'{name}'\n{done.stderr[:_LONGEST_DIAGNOSTICS].rstrip()}",
                cause=f"{compiler[0]} failed with {done.returncode}",
                fix="Correct the source. Of ATen, only what the custom operators' API "
                "reference lists is there.",
            )

    with tempfile.TemporaryDirectory(prefix="localneuron-operators-") as scratch:
        folder, accessors, units = Path(scratch), dict[str, str](), list[Path]()
        for number, path in enumerate(compute_paths):
            defined = _definitions(_code(path), names)
            accessors |= defined
            lines = [f'#include "{path}"', '#include "localneuron/calls.h"']
            lines += [
                f'static bool localneuron_{kernel} = localneuron::add_kernel("{kernel}", '
                f"localneuron::callable(&{kernel}));"
                for kernel in defined
            ]
            units.append(folder / f"compute{number}.cpp")
            units[-1].write_text("\n".join([*lines, ""]))
        about = json.dumps({"format": VERSION, "name": name, "multicore": multicore, "accessors": accessors})
        text = json.dumps(f"{MARK.decode()}{about}")
        (folder / "about.cpp").write_text(
            f'extern "C" __attribute__((used)) const char localneuron_about[] = {text};\n'
        )
        own = [_HERE / "runtime.cpp", folder / "about.cpp"]
        sources = [*own, *units, *shape_paths]
        objects = [folder / f"{number}.o" for number in range(len(sources))]

        def compile_one(source: Path, target: Path) -> None:
            chosen = ["-O1"] if source in own else ["-O2" if source in units else "-O0", *flags]
            run(*_FLAGS, "-I", _HERE / "include", *chosen, "-c", source, "-o", target)

        with ThreadPoolExecutor(len(system.cpus())) as pool:
            list(pool.map(compile_one, sources, objects))
        _check_stack([path.with_suffix(".su") for path in objects[len(own) :][: len(units)]], stack)
        run(
            "-shared",
            "-Wl,--wrap=printf",
            "-Wl,--no-undefined",
            *objects,
            *link_flags,
            "-o",
            folder / "library.so",
        )
        return (folder / "library.so").read_bytes()
