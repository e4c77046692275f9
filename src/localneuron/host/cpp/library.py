"""A built library of custom operators: load it, ask it for shapes, and run its kernels.

A graph names a library by its digest and holds no code. So a library that was loaded is also kept in the
user's own cache, where a saved model finds it again.
"""

import ctypes
import hashlib
import json
import os
import stat
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences
from localneuron.errors import DeviceError, HostError, InputError, Source
from localneuron.files import atomic_write
from localneuron.graph.ir import Node
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import executables
from localneuron.kernels import cpp_call
from localneuron.locks import fork_safe
from localneuron.runtime_log import log
from localneuron.settings import kernels as settings
from localneuron.targets.scratchpads import GPSIMD_CORES

_FOREIGN = differences.NotBuilt(
    "Kernels and custom operators that the real SDK built",
    "They hold machine code for the chip. Build them again from their sources.",
)
_NOT_LOADED = differences.NotBuilt(
    "A saved model with a custom operator, on a machine that has not loaded its library",
    "A NEFF holds no machine code. The error asks for `custom_op.load_library`.",
)
_MULTICORE_MISUSE = differences.DeviceFault(
    "A multicore custom operator gives wrong results unless it uses only TCM accessors and `get_dst_tensor`. "
    "Here its cores run in turn.",
    "manual",
    fix="Use tcm_accessor(), and write the result to get_dst_tensor().",
    is_certain=True,
)
_UNDEFINED = differences.DeviceFault(
    "Incoherent accessors, and TCM buffers that are not from `tcm_malloc`, may give wrong results.", "manual"
)
differences.Matched(
    "A custom operator fails when an accessor leaves its tensor or has another element type. On the device "
    "that is undefined behaviour.",
    "manual",
)

MARK, VERSION = b"localneuron custom operators ", 1
ELEMENT_TYPES = "ui8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32"
_TENSOR, _REAL, _INTEGER = range(3)
_MOST_OPERATORS = 10
_POISON = 0x42

_loaded: dict[str, "Library"] = {}
_loading = fork_safe(threading.RLock())


class _Value(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "type", "rank")),
        ("sizes", ctypes.c_int64 * 8),
        ("bytes", ctypes.c_void_p),
        ("real", ctypes.c_double),
        ("integer", ctypes.c_int64),
    )


class Operator(NamedTuple):
    number: int
    kernel: str
    signature: str  # A letter for each parameter: Tensor, Scalar, double or int64_t.


def _check_shape(name: str, rank: int, shape: Sequence[int]) -> None:
    if rank > 8 or max(shape, default=0) >= (2**16 if rank > 4 else 2**32):
        raise DeviceError(
            f"A tensor of {rank} dimensions, with sizes {list(shape)}, is too large for "
            f"the custom operator {name}",
            cause="it takes up to 8 dimensions of at most 65535, or up to 4 of at most 4294967295",
            fix="Reshape the tensor.",
        )


def _value(x: Any, array: np.ndarray | None = None) -> _Value:
    if not isinstance(x, TensorType):
        is_real = isinstance(x, float)
        return _Value(kind=_REAL if is_real else _INTEGER, real=x, integer=0 if is_real else x)
    address = None if array is None else array.ctypes.data
    return _Value(_TENSOR, ELEMENT_TYPES.index(x.dtype), len(x.shape), x.shape, address)


class Library:
    """A loaded shared library of custom operators."""

    def __init__(self, data: bytes, digest: str, origin: str) -> None:
        about = _metadata(data, origin)
        self.digest, self.name, self.is_multicore = digest, about["name"], about["multicore"]
        self._accessors, self._lock = about["accessors"], threading.Lock()
        # The loader knows a library by its path, so a rebuilt one needs a new path.
        with tempfile.NamedTemporaryFile(prefix=digest, suffix=".so") as file:
            file.write(data)
            file.flush()
            try:
                self._code = code = ctypes.CDLL(file.name)
            except OSError as error:
                raise HostError(
                    f"Cannot load {origin}", cause=str(error), fix="Build it on this machine."
                ) from None
        for entry in ("operators", "shape", "run", "printed", "warnings"):
            getattr(code, f"localneuron_{entry}").restype = ctypes.c_char_p
        rows = [line.split("\t") for line in code.localneuron_operators().decode().splitlines()]
        self.operators = {f"{row[0]}::{row[1]}": Operator(i, *row[2:4]) for i, row in enumerate(rows)}
        self._check(rows)

    def _check(self, rows: list[list[str]]) -> None:
        def refusal(text: str, cause: str) -> DeviceError:
            return DeviceError(f"Invalid custom operator library '{self.name}': {text}", cause=cause)

        if not 0 < len(rows) <= _MOST_OPERATORS or len(rows) != len(self.operators):
            cause = f"NEURON_LIBRARY must define from 1 to {_MOST_OPERATORS}, each with a name of its own"
            raise refusal(f"it registers {len(rows)} functions", cause)
        for _, name, kernel, shape_signature, signature in rows:
            if signature == "?":
                cause = (
                    f'm.def("{name}", ...) names it, and no compute source defines '
                    f"`torch::Tensor {kernel}(...)`"
                )
                raise refusal(f"undefined reference to `{kernel}'", cause)
            if signature != shape_signature:
                raise refusal(f"the two functions of {name} disagree", "they must take the same parameters")

    def call(self, name: str, arguments: Sequence[Any]) -> tuple[cpp_call.Call, TensorType]:
        """Run an operator's shape function, and return the call and its result's type.

        Each of `arguments` is a tensor's type or a number.
        """
        operator, result = self.operators[name], _Value()
        for x in arguments:
            if isinstance(x, TensorType):
                _check_shape(name, len(x.shape), x.shape)
        values = (_Value * len(arguments))(*map(_value, arguments))
        with self._lock:
            error = self._code.localneuron_shape(
                ctypes.c_int64(operator.number), values, ctypes.byref(result)
            )
        if error:
            raise DeviceError(f"The shape function of {name} failed", cause=error.decode(errors="replace"))
        type = TensorType(tuple(result.sizes[: result.rank]), ELEMENT_TYPES[result.type])
        _check_shape(name, result.rank, type.shape)
        kept = tuple(x.dtype if isinstance(x, TensorType) else x for x in arguments)
        accessor = self._accessors[operator.kernel]
        return cpp_call.Call(
            self.name, self.digest, name, kept, type.dtype, accessor, self.is_multicore
        ), type

    def run(
        self, call: cpp_call.Call, arrays: Sequence[np.ndarray], type: TensorType, source: Source | None
    ) -> np.ndarray:
        operator, given, values, copies = self.operators.get(call.operator), iter(arrays), [], []
        is_tensor = [isinstance(x, str) for x in call.arguments]
        if (
            operator is None
            or is_tensor != [letter == "T" for letter in operator.signature]
            or sum(is_tensor) != len(arrays)
        ):
            raise InputError(
                "A custom operator in this graph is damaged", cause="its library has no such function"
            )
        for x in call.arguments:
            if isinstance(x, str):
                copies.append(np.array(next(given), NUMPY_TYPES[x], order="C"))  # The kernel may write to it.
            values.append(
                _value(TensorType(copies[-1].shape, x), copies[-1]) if isinstance(x, str) else _value(x)
            )
        output = np.full(type.nbytes, _POISON, np.uint8).view(NUMPY_TYPES[type.dtype]).reshape(type.shape)
        queue, cores = settings.GPSIMD_STDOUT_BYTES.get(), GPSIMD_CORES if self.is_multicore else 1
        with self._lock:
            error = self._code.localneuron_run(
                ctypes.c_int64(operator.number),
                (_Value * len(values))(*values),
                ctypes.byref(_value(type, output)),
                ctypes.c_int64(cores),
                ctypes.c_int64(queue),
            )
            printed, warnings = self._code.localneuron_printed(), self._code.localneuron_warnings()
        if queue and printed:
            text = printed[-queue:].decode(errors="replace").removesuffix("\n")
            log(
                "INFO",
                "TDRV",
                "pool_stdio_queue_consume_all_entries",
                f"Printing stdout from GPSIMD:\n{text}",
            )
        for cause in warnings.decode().splitlines():
            kind = _MULTICORE_MISUSE if cause.startswith("in multicore mode") else _UNDEFINED
            kind.report(
                f"The custom operator {call.operator} has undefined behaviour", cause=cause, source=source
            )
        if error:
            raise DeviceError(
                f"The custom operator {call.operator} failed",
                cause=error.decode(errors="replace"),
                source=source,
            )
        return output


def _metadata(data: bytes, origin: str) -> dict[str, Any]:
    """Read the JSON description that `build` embeds in a library."""
    start = data.find(MARK)
    try:
        about = json.loads(data[start + len(MARK) : data.index(b"\0", start)]) if start >= 0 else None
    except ValueError:
        about = None
    if not isinstance(about, dict) or about.get("format") != VERSION:
        raise _FOREIGN.error(
            f"{origin} is no library of custom operators that this localneuron built",
            cause="a library from the real SDK holds code for GpSimd, and one from PyTorch links LibTorch",
            fix="Build it again from its sources, with custom_op.load.",
        )
    return about


def _cache_path(digest: str) -> Path:
    return executables.root() / "operators" / f"{digest}.so"


def load(data: bytes, origin: str) -> Library:
    """Load a library from its bytes, and keep a copy in the host cache."""
    digest = hashlib.sha256(data).hexdigest()
    with _loading:
        if digest not in _loaded:
            _loaded[digest] = Library(data, digest, origin)
        with suppress(OSError, HostError):  # Without the copy, another process must load the library itself.
            if not (path := _cache_path(digest)).exists():
                executables.root().mkdir(0o700, parents=True, exist_ok=True)
                path.parent.mkdir(0o700, exist_ok=True)
                with atomic_write(path) as file:
                    file.write(data)
        return _loaded[digest]


def _find(call: cpp_call.Call, source: Source | None) -> Library:
    if call.digest in _loaded:
        return _loaded[call.digest]
    with suppress(OSError):
        path = _cache_path(call.digest)
        folder = path.parent.lstat()
        if folder.st_uid == os.geteuid() and not folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            data = path.read_bytes()
            if hashlib.sha256(data).hexdigest() == call.digest:
                return load(data, str(path))
    raise _NOT_LOADED.error(
        f"The library of the custom operator {call.operator} is not loaded",
        cause="a NEFF of localneuron's holds no machine code, and this machine has "
        "not loaded that build of it",
        fix=f"Call custom_op.load_library on the lib{call.library}.so that the model was traced with.",
        source=source,
    )


def run_node(node: Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
    call = cpp_call.decode(node.attrs["backend_config"])
    return [_find(call, node.source).run(call, arrays, TensorType(node.shape, call.result), node.source)]
