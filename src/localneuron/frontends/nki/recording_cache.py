"""A cache of recordings, so that a training step does not trace its kernels again.

A kernel may read globals, so a recording's key has the values of all that its code can name.
"""

import enum
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from localneuron.errors import is_internal
from localneuron.frontends.nki.recording import Call, Recording, record

_PYTHON_VALUES = type(None), int, float, str, bytes, range, enum.Enum, BuiltinFunctionType
_IMMUTABLE = *_PYTHON_VALUES, np.dtype, np.generic, np.ufunc
_LIBRARIES = frozenset("builtins localneuron math ml_dtypes neuronxcc nki nkilib numpy".split())
_MOST_VALUES = 5000
_LARGEST_ARRAY_BYTES = 2**20
_MOST_INSTRUCTIONS = 400_000
_MOST_RECORDINGS = 256


class _Uncacheable(Exception):
    """Raised for a value whose state cannot be put in a key."""


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)
    )
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _is_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] in _LIBRARIES


class _KeyBuilder:
    def __init__(self) -> None:
        self._seen: dict[Hashable, Any] = {}
        self._left = _MOST_VALUES

    def state(self, value: Any, names: tuple[str, ...] = ()) -> Any:
        """Return a hashable snapshot of `value`. `names` are the attributes that may be read of a module."""
        self._left -= 1
        if self._left < 0:
            raise _Uncacheable
        if isinstance(value, _IMMUTABLE):
            return type(value), repr(value)
        if isinstance(value, list | tuple | set | frozenset):
            return type(value), *(self.state(item, names) for item in value)
        if isinstance(value, dict):
            return self.state(list(value.items()), names)
        if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY_BYTES:
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, ModuleType | type | FunctionType) and _is_library(value):
            return value
        key = id(value), names if isinstance(value, ModuleType) else ()
        if key in self._seen:
            return list(self._seen).index(key)
        self._seen[key] = value
        return self._inside(value, names)

    def _inside(self, value: Any, names: tuple[str, ...]) -> Hashable:
        if isinstance(value, FunctionType):
            code = value.__code__
            if is_internal(code.co_filename) and not hasattr(value, "__wrapped__"):
                return value
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            named = [value.__globals__.get(name) for name in _names(code)]
            return (
                code,
                code.co_filename,
                self.state([named, cells, value.__defaults__, value.__kwdefaults__], _names(code)),
            )
        if isinstance(value, MethodType):
            return self.state([value.__func__, value.__self__])
        if isinstance(value, functools.partial):
            return self.state([value.func, value.args, value.keywords])
        if isinstance(value, staticmethod | classmethod | property):
            return self.state(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, ModuleType):
            return value, self.state([vars(value).get(name) for name in names], names)
        if isinstance(value, type):
            own = [item for name, item in vars(value).items() if name == "__call__" or name[:2] != "__"]
            return value, self.state([own, value.__bases__])
        if hasattr(value, "recorded_state"):
            return self.state(value.recorded_state())
        if not hasattr(value, "__dict__") or hasattr(value, "__array__"):
            raise _Uncacheable
        return self.state([type(value), vars(value)], names)


def snapshot(values: list[Any]) -> Hashable | None:
    """Return a key that holds the state of `values`, or None if that cannot be read."""
    try:
        hash(key := _KeyBuilder().state(values))
    except (_Uncacheable, RecursionError, TypeError, ValueError):
        return None
    return key


class RecordingCache:
    """A simulation's most recently used recordings."""

    def __init__(self, _simulation: object) -> None:
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, call: Call) -> Recording:
        """Return the recording of `call`. A kernel whose state cannot be read is traced every time."""
        key = snapshot([call.function, call.args, call.kwargs, call.grid, call.options])
        return self.kept(key and (call.chip, key), lambda: record(call))

    def kept(self, key: Hashable | None, make: Callable[[], Recording]) -> Recording:
        """Return the recording under `key`, and make it if there is none. With no key, nothing is kept."""
        if key is None:
            return make()
        kept = self._recordings
        with self._lock:
            if key in kept:
                kept.move_to_end(key)
                return kept[key]
        recording = make()
        with self._lock:
            kept[key] = recording
            while len(kept) > _MOST_RECORDINGS or (
                len(kept) > 1 and sum(len(each.kernel) for each in kept.values()) > _MOST_INSTRUCTIONS
            ):
                kept.popitem(last=False)
        return recording
