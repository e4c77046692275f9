"""The Python side of `libnrt`: turn each C call's pointers into a call of our runtime, and back."""

import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from functools import cache
from types import TracebackType
from typing import Any, Generic, TypeVar

import cffi

from localneuron.errors import DeviceError, HostError, LocalNeuronError
from localneuron.frontends import embedding
from localneuron.frontends.nrt import models, session, tensors
from localneuron.frontends.nrt.c import declarations
from localneuron.frontends.nrt.c.declarations import Function
from localneuron.frontends.nrt.tensors import invalid
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status

Pointer = Any
_Object = TypeVar("_Object")

ffi = cffi.FFI()
ffi.cdef(f"{declarations.DEFINITIONS}\n{declarations.TABLE}")

# These read the environment, so they first take over the program's changes to it.
_CONFIGURED = "nrt_init", "nrt_load", "nrt_get_total", "nrt_get_visible", "nrt_get_version"
_UNKNOWN_STATUS = ffi.new("char[]", b"NRT_UNKNOWN_STATUS")
_STATUS_NAMES = {each: ffi.new("char[]", each.c_name.encode()) for each in Status}

# A handle is a number that is never used again, so a stale one is always found out.
_handle_numbers = itertools.count(0x10000, 16)


def _address(pointer: Pointer) -> int:
    return int(ffi.cast("uintptr_t", pointer))


class _Handles(Generic[_Object]):
    """The objects of one kind that the program holds, by their opaque pointers."""

    def __init__(self, what: str, status: Status) -> None:
        self._what, self._status = what, status
        self._objects: dict[int, _Object] = {}

    def add(self, value: _Object, pointer: Pointer = None) -> Pointer:
        pointer = ffi.cast("void *", pointer or next(_handle_numbers))
        self._objects[_address(pointer)] = value
        return pointer

    def __getitem__(self, pointer: Pointer) -> _Object:
        if (value := self._objects.get(_address(pointer))) is None:
            cause = f"{_address(pointer):#x} is no {self._what}, or one that has been freed"
            raise NrtError(self._status, self._status.c_name, cause=cause)
        return value

    def pop(self, pointer: Pointer) -> _Object:
        value = self[pointer]
        del self._objects[_address(pointer)]
        return value


def _text(pointer: Pointer) -> str:
    return os.fsdecode(ffi.string(pointer)) if pointer else ""


def _memory(pointer: Pointer, size: int) -> memoryview:
    if size > sys.maxsize:
        raise invalid(f"no buffer has {size} bytes")
    return memoryview(ffi.buffer(pointer, size))


def _fill(pointer: Pointer, size: int, fields: list[Any]) -> int:
    """Write as much of a struct as the caller has room for, and return how much that was."""
    value = ffi.new(ffi.typeof(pointer), fields)
    ffi.memmove(pointer, value, size := min(size, ffi.sizeof(value[0])))
    return size


class Calls:
    """One method for each declared function. A method that returns nothing has succeeded."""

    def __init__(self) -> None:
        self.models = _Handles[models.ModelHandle]("model", Status.INVALID_HANDLE)
        self.tensors = _Handles[tensors.Tensor]("tensor", Status.INVALID)
        self.sets = _Handles[tensors.TensorSet]("tensor set", Status.INVALID)
        self.infos = _Handles[list[Pointer]]("tensor info", Status.INVALID)
        self.pointers = weakref.WeakKeyDictionary[tensors.Tensor, Pointer]()
        self.started_in: int | None = None  # The process that called `nrt_init`.

    def nrt_get_status_as_str(self, status: int) -> Pointer:
        return _STATUS_NAMES.get(status, _UNKNOWN_STATUS)  # type: ignore[call-overload]

    def nrt_init(self, framework: int, fw_version: Pointer, fal_version: Pointer) -> None:
        self.started_in = os.getpid()
        embedding.watch_exit()
        session.nrt_init(framework, _text(fw_version), _text(fal_version))

    def nrt_close(self) -> None:
        session.nrt_close()

    def nrt_get_total_nc_count(self, nc_count: Pointer) -> None:
        nc_count[0] = session.nrt_get_total_nc_count()

    def nrt_get_visible_nc_count(self, nc_count: Pointer) -> None:
        nc_count[0] = session.nrt_get_visible_nc_count()

    def nrt_get_model_nc_count(self, model: Pointer, nc_count: Pointer) -> None:
        nc_count[0] = models.nrt_get_model_nc_count(self.models[model])

    nrt_get_total_vnc_count = nrt_get_total_nc_count
    nrt_get_visible_vnc_count = nrt_get_visible_nc_count
    nrt_get_model_vnc_count = nrt_get_model_nc_count

    def nrt_get_model_instance_count(self, model: Pointer, instance_count: Pointer) -> None:
        instance_count[0] = models.nrt_get_model_instance_count(self.models[model])

    def nrt_get_version(self, ver: Pointer, size: int) -> None:
        _fill(ver, size, [x.encode() if isinstance(x, str) else x for x in session.nrt_get_version()])

    def nrt_get_vnc_memory_stats(self, vnc: int, stats: Pointer, size_in: int, size_out: Pointer) -> None:
        written = _fill(stats, size_in, list(session.nrt_get_vnc_memory_stats(vnc)))
        if size_out:
            size_out[0] = written

    def nrt_load(self, neff: Pointer, size: int, start_nc: int, nc_count: int, model: Pointer) -> None:
        model[0] = self.models.add(models.nrt_load(_memory(neff, size), start_nc, nc_count))

    def nrt_load_collectives(
        self, neff: Pointer, size: int, start_nc: int, nc_count: int, rank: int, ranks: int, model: Pointer
    ) -> None:
        loaded = models.nrt_load_collectives(_memory(neff, size), start_nc, nc_count, rank, ranks)
        model[0] = self.models.add(loaded)

    def nrt_unload(self, model: Pointer) -> None:
        models.nrt_unload(self.models[model])
        self.models.pop(model)

    def nrt_get_model_tensor_info(self, model: Pointer, tensor_info: Pointer) -> None:
        infos = models.nrt_get_model_tensor_info(self.models[model])
        shapes = [ffi.new("uint32_t[]", list(info.shape)) for info in infos]
        rows = [
            [info.name.encode(), info.usage, info.size, info.dtype, shape, info.ndim]
            for info, shape in zip(infos, shapes, strict=True)
        ]
        array = ffi.new("nrt_tensor_info_array_t *", [len(rows), rows])
        tensor_info[0] = self.infos.add([array, *shapes], array)

    def nrt_free_model_tensor_info(self, tensor_info: Pointer) -> None:
        self.infos.pop(tensor_info)

    def nrt_execute(self, model: Pointer, input_set: Pointer, output_set: Pointer) -> None:
        models.nrt_execute(self.models[model], self.sets[input_set], self.sets[output_set])

    def nrt_execute_repeat(self, model: Pointer, input_set: Pointer, output_set: Pointer, count: int) -> None:
        models.nrt_execute_repeat(self.models[model], self.sets[input_set], self.sets[output_set], count)

    def nrt_profile_start(self, model: Pointer, filename: Pointer) -> None:
        models.nrt_profile_start(self.models[model], _text(filename))

    def nrt_profile_stop(self, filename: Pointer) -> None:
        models.nrt_profile_stop(_text(filename))

    def _give(self, tensor: tensors.Tensor, result: Pointer) -> None:
        result[0] = self.pointers[tensor] = self.tensors.add(tensor)

    def nrt_tensor_allocate(
        self, placement: int, core: int, size: int, name: Pointer, result: Pointer
    ) -> None:
        self._give(tensors.nrt_tensor_allocate(placement, core, size, _text(name)), result)

    def nrt_tensor_allocate_empty(self, name: Pointer, result: Pointer) -> None:
        self._give(tensors.nrt_tensor_allocate_empty(_text(name)), result)

    def nrt_tensor_allocate_slice(
        self, source: Pointer, offset: int, size: int, name: Pointer, result: Pointer
    ) -> None:
        self._give(tensors.nrt_tensor_allocate_slice(self.tensors[source], offset, size, _text(name)), result)

    def nrt_tensor_attach_buffer(self, tensor: Pointer, buffer: Pointer, size: int) -> None:
        tensors.nrt_tensor_attach_buffer(self.tensors[tensor], _memory(buffer, size))

    def nrt_tensor_free(self, tensor: Pointer) -> None:
        if tensor[0]:
            tensors.nrt_tensor_free(self.tensors.pop(tensor[0]))
            tensor[0] = ffi.NULL

    def nrt_tensor_read(self, tensor: Pointer, buf: Pointer, offset: int, size: int) -> None:
        ffi.memmove(buf, tensors.nrt_tensor_read(self.tensors[tensor], offset, size), size)

    def nrt_tensor_write(self, tensor: Pointer, buf: Pointer, offset: int, size: int) -> None:
        tensors.nrt_tensor_write(self.tensors[tensor], _memory(buf, size), offset)

    def nrt_tensor_copy(
        self, src: Pointer, src_offset: int, dst: Pointer, dst_offset: int, size: int
    ) -> None:
        tensors.nrt_tensor_copy(self.tensors[src], src_offset, self.tensors[dst], dst_offset, size)

    def nrt_tensor_memset(self, tensor: Pointer, offset: int, value: int, size: int) -> None:
        tensors.nrt_tensor_memset(self.tensors[tensor], offset, value, size)

    def nrt_tensor_get_size(self, tensor: Pointer) -> int:
        return tensors.nrt_tensor_get_size(self.tensors[tensor])

    def nrt_tensor_get_va(self, tensor: Pointer) -> Pointer:
        return ffi.cast("void *", tensors.nrt_tensor_get_va(self.tensors[tensor]))

    def nrt_allocate_tensor_set(self, result: Pointer) -> None:
        result[0] = self.sets.add(tensors.nrt_allocate_tensor_set())

    def nrt_destroy_tensor_set(self, tensor_set: Pointer) -> None:
        if tensor_set[0]:
            tensors.nrt_destroy_tensor_set(self.sets.pop(tensor_set[0]))
            tensor_set[0] = ffi.NULL

    def nrt_add_tensor_to_tensor_set(self, tensor_set: Pointer, name: Pointer, tensor: Pointer) -> None:
        tensors.nrt_add_tensor_to_tensor_set(self.sets[tensor_set], _text(name), self.tensors[tensor])

    def nrt_get_tensor_from_tensor_set(self, tensor_set: Pointer, name: Pointer, result: Pointer) -> None:
        result[0] = self.pointers[tensors.nrt_get_tensor_from_tensor_set(self.sets[tensor_set], _text(name))]


def _report(function: Function, error: BaseException) -> None:
    if isinstance(error, DeviceError):
        log("ERROR", "NRT", function.name, str(error))
    elif isinstance(error, LocalNeuronError):
        print(f"{function.name}: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)


def _callback(calls: Calls, function: Function, type: Any) -> Pointer:
    """Make the C function that checks a call's pointers, runs its method and turns an error into a status."""
    method: Callable[..., Any] = getattr(calls, function.name)
    has_status, is_configured = function.result == "NRT_STATUS ", function.name.startswith(_CONFIGURED)
    required = [
        (position, name)
        for position, (name, kind) in enumerate(zip(function.arguments, type.args, strict=True))
        # A model's handle has a status of its own.
        if kind.kind == "pointer"
        and name not in declarations.OPTIONAL
        and kind != ffi.typeof("nrt_model_t *")
    ]

    def call(*arguments: Any) -> Any:
        if calls.started_in not in (None, os.getpid()):
            raise HostError(
                "The runtime cannot be used in a process that was forked after nrt_init",
                cause="the child has none of the runtime's threads, and its parent owns the cores",
                fix="Fork first, and call nrt_init in each child.",
            )
        if is_configured:
            embedding.follow_environment()
        for position, name in required:
            if not arguments[position]:
                raise invalid(f"{name} is NULL")
        result = method(*arguments)
        return Status.SUCCESS if has_status else result

    def on_error(_: object, error: BaseException, trace: TracebackType) -> Status | None:
        # To `check`, an error that has left its last Python frame is one that the program has been given.
        _report(function, error.with_traceback(trace))
        return error.status if has_status and isinstance(error, NrtError) else None

    return ffi.callback(type, call, Status.FAILURE if has_status else None, on_error)


@cache
def _callbacks() -> dict[str, Pointer]:
    calls, fields = Calls(), dict(ffi.typeof("entries_t").fields)
    return {each.name: _callback(calls, each, fields[each.name].type) for each in declarations.FUNCTIONS}


def start(fingerprint: str, table: int) -> None:
    """Fill in the shim's table of functions, which is at the address `table`."""
    if fingerprint != declarations.FINGERPRINT:
        raise HostError(
            "This libnrt was generated by another version of localneuron",
            cause="the runtime's functions have changed since",
            fix="Run `localneuron libnrt DIR` again, and compile the program again.",
        )
    ffi.cast("entries_t *", table)[0] = _callbacks()
