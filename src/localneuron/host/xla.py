"""A private client of XLA's CPU back end. This is the only module that uses jaxlib's runtime."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from localneuron import settings, system
from localneuron.errors import HostError, NotBuiltError
from localneuron.graph import mlir, ops, printer  # noqa: F401  (mlir quietens jaxlib, so it comes first)
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rewrite
from localneuron.graph.types import NUMPY_TYPES, Shape, TensorType
from localneuron.host import cpu, precision, signatures
from localneuron.host.cpu_kernels.base import CpuKernel, cpu_kernel_of
from localneuron.host.executables import ExecutableCache
from localneuron.host.outlining import outlined
from localneuron.host.workers import meanwhile
from localneuron.locks import fork_safe

from jaxlib import _jax, xla_client  # isort: skip
from jaxlib.version import __version__ as jaxlib_version  # isort: skip


Buffer = Any  # An array that XLA can read.

log = logging.getLogger("localneuron.host")

_OPTIONS = {
    # Else XLA removes the roundings that stand for the device's.
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_min_max": False,
    # Frees each temporary early, so that the working set stays in cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # YNNPACK's matmul is faster than Eigen's, and its convolution slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
}
_MOST_ELEMENTS_ON_ONE_THREAD = 2**19
_FEWEST_BYTES_FOR_HUGE_PAGES = 2**23  # The C library keeps smaller blocks for the next call.
# Later versions of jaxlib have no such argument.
_SKIP_CHECKS = (True,) * ("_skip_checks" in str(_jax.array_result_handler.__doc__))


class _Client:
    def __init__(self) -> None:
        signatures.check()
        self.threads = self.build_threads = thread_count()
        with settings.temporarily("PJRT_NPROC", str(self.threads)):
            self.client = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
        self.device = self.client.devices()[0]
        self.devices = xla_client.DeviceList((self.device,))
        # Describes later buffers, without an import of jax's own types.
        sample = _jax.dlpack_managed_tensor_to_buffer(np.zeros(1).__dlpack__(), self.device, None)
        self.sharding, self._description = sample.sharding, sample.aval
        self.describe, self.handler = lru_cache(4096)(self._describe), lru_cache(4096)(self._handler)

    def _describe(self, shape: Shape, dtype: np.dtype) -> Any:
        return self._description.update(shape=shape, dtype=dtype)

    def _handler(self, type: TensorType) -> Any:
        """Return what wraps a result. Without one, each call describes each of its results anew in Python."""
        described = self.describe(type.shape, NUMPY_TYPES[type.dtype])
        return _jax.array_result_handler(described, self.sharding, True, *_SKIP_CHECKS)


class _Process:
    """This process's XLA client. A forked child inherits none of its threads, and must not destroy it."""

    lock = fork_safe(threading.Lock())
    client: _Client | None = None
    pid: int | None = None  # Of the process that began to make the client.


def thread_count() -> int:
    """Return the number of compute threads, which is fixed once the client has started."""
    if _Process.client is not None and not is_forked():
        return _Process.client.threads
    inherited, workers = os.environ.get("OMP_NUM_THREADS", ""), settings.local_worker().size
    # torchrun sets 1 wherever the user has set nothing.
    is_chosen = inherited.isdecimal() and (workers == 1 or int(inherited) > 1)
    named = settings.THREADS.get() or (int(inherited) if is_chosen else None)
    return named or max(len(system.cpus()) // workers, 1)


def _started() -> _Client:
    if _Process.client is None or _Process.pid != os.getpid():
        check_process()
        with _Process.lock:
            _Process.pid = os.getpid()
            _Process.client = _Process.client or _Client()
    return _Process.client


def start() -> None:
    """Start the client. After this, a forked child fails in `check_process`."""
    _started()


def start_for_building(build_threads: int) -> None:
    """Start with this many threads to generate code. The code is the same, whatever their number.

    XLA has no option for it: its pool takes the size of the CPU set that it is made under. The set is
    restored afterwards, since XLA also reads it to decide how far to spread a loop.
    """
    cpus = system.cpus()
    with settings.temporarily(settings.THREADS.name, str(thread_count())):
        system.pin(sorted(cpus)[:build_threads])
        try:
            x = ops.parameter(TensorType((), "f32"))
            Executable(Graph([x], [-x]))
            _started().build_threads = build_threads
        finally:
            for thread in system.threads():
                with suppress(ProcessLookupError):
                    system.pin(cpus, thread)


def build_thread_count() -> int:
    return _started().build_threads


def is_forked() -> bool:
    return _Process.pid not in (None, os.getpid())


def check_process() -> None:
    if is_forked():
        raise HostError(
            "A model cannot run in a process that was forked after another one had been loaded",
            cause="neither the executor's threads nor the parent's NeuronCores pass to a child",
            fix="Load models after the fork (no --preload), or use the 'spawn' start method.",
        )


_active_cache = ContextVar[ExecutableCache | None]("host_cache", default=None)


@contextmanager
def using_cache(host_cache: ExecutableCache | None) -> Iterator[None]:
    """Load the executables of this block from `host_cache`, and store the new ones there."""
    token = _active_cache.set(host_cache)
    try:
        yield
    finally:
        _active_cache.reset(token)


def _leaves_little_to_xla(graph: Graph) -> bool:
    """Whether our kernels do all the large work. XLA's loops then lose by a change of thread."""
    others = (x for x in graph.walk() if x.op not in ("custom_call", "reshape", "result", "while"))
    sizes = (type.size for x in others for type in x.result_types)
    return any(map(cpu_kernel_of, graph.walk())) and max(sizes, default=0) <= _MOST_ELEMENTS_ON_ONE_THREAD


def _options(graph: Graph, aliases: Mapping[int, int] | None) -> dict[str, object]:
    options: dict[str, object] = dict(_OPTIONS)
    if settings.HOST_ROUTINES.get() == "avx2":
        options["xla_cpu_max_isa"] = "AVX2"
    # XLA's arctangent gives garbage on vectors of 512 bits.
    elif not any(node.op == "atan2" for node in graph.walk()):
        options["xla_cpu_prefer_vector_width"] = 512
    # A training step has many independent operators, which XLA spreads over its threads anyway.
    if not aliases and _leaves_little_to_xla(graph):
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return options


def _without_narrowed_operands(graph: Graph) -> Graph:
    """Avoid a crash of XLA on `and` and `or` of two integers that were both just narrowed.

    De Morgan's laws put another operator in between, which LLVM then removes.
    """
    duals = {"and": "or", "or": "and"}

    def dual(node: Node) -> Node | None:
        if node.op not in duals or node.dtype not in ("i8", "i16", "i32"):
            return None
        return ops.unary("not", ops.binary(duals[node.op], *(ops.unary("not", x) for x in node.operands)))

    is_affected = any(node.op in duals and node.dtype != "i1" for node in graph.walk())
    return rewrite(graph, dual) if is_affected else graph


def _text(graph: Graph, aliases: Mapping[int, int] | None) -> str:
    return printer.to_text(outlined(graph), sources=False, aliases=aliases)


def _load_or_build(started: _Client, graph: Graph, aliases: Mapping[int, int] | None) -> Any:
    graph = _without_narrowed_operands(graph)
    host_cache, text = _active_cache.get(), _text(graph, aliases)
    options = _options(graph, aliases)

    def build() -> Any:
        loaded = _build(started, text, options)
        if any(map(precision.is_narrow_matmul, graph.walk())) and _has_bare_bf16_matmul(loaded):
            wide = precision.without_narrow_matmuls(graph)
            return _build(started, _text(wide, aliases), options)
        return loaded

    # Machine code is only safe on a processor that is known to be the same.
    if host_cache is None or not cpu.description():
        return build()
    host = repr((options, jaxlib_version, platform.machine(), cpu.description(), started.threads))
    key = hashlib.sha256(f"{host}\n{text}".encode()).hexdigest()
    stored = host_cache.load(key)
    # The ranks of a job all come to a new graph at once, and one build serves them all.
    with host_cache.build_lock(key) if not stored and settings.local_worker().size > 1 else nullcontext():
        if stored := stored or host_cache.load(key):
            with suppress(_jax.JaxRuntimeError):
                return started.client.deserialize_executable(stored, started.devices, None)
        loaded = build()
        with suppress(_jax.JaxRuntimeError):  # XLA cannot serialise every executable.
            host_cache.store(key, started.client.serialize_executable(loaded))
    return loaded


def _has_bare_bf16_matmul(loaded: Any) -> bool:
    """Whether XLA left a bf16 matmul outside its bf16 library, which would fail only when it runs."""
    computations = loaded.hlo_modules()[0].to_string().split("\n\n")
    fused = set(re.findall(r"calls=(%[\w.-]+)", "".join(computations)))
    for text in computations:
        if text.split(" ", 1)[0] not in fused:
            narrow = set(re.findall(r"(%[\w.-]+) = bf16\[", text))
            if not narrow.isdisjoint(re.findall(r" dot\((%[\w.-]+)", text)):
                return True
    return False


def _build(started: _Client, text: str, overrides: Mapping[str, object]) -> Any:
    began, options = time.perf_counter(), xla_client.CompileOptions()
    options.env_option_overrides = list(overrides.items())
    try:
        loaded = started.client.compile_and_load(text, started.devices, options)
    except _jax.JaxRuntimeError as error:
        cause = f"XLA's CPU back end refused it: {str(error)[:1000]}"
        raise NotBuiltError("This graph cannot be computed on the host", cause=cause) from None
    log.debug("Built machine code in %.3f s", time.perf_counter() - began)
    return loaded


_registered: set[CpuKernel] = set()
_registering = fork_safe(threading.Lock())
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))


def _register_cpu_kernels(started: _Client, graph: Graph) -> list[Callable[[], None]]:
    """Register the entry points of the graph's CPU kernels. Return the calls that build their code."""
    kernels = {kernel: node for node in graph.walk() if (kernel := cpu_kernel_of(node))}
    if not kernels:
        return []
    from localneuron.host.cpu_kernels import jit  # Most small graphs never need LLVM.

    host_cache = _active_cache.get()
    with _registering:
        new = {kernel: node for kernel, node in kernels.items() if kernel not in _registered}
        for kernel, entry in jit.entries(new, started.threads, host_cache).items():
            _jax.register_custom_call_target(kernel.name, _capsule(entry, None, None), "Host", 1)
            _registered.add(kernel)
    return [partial(jit.build, kernel, node, started.threads, host_cache) for kernel, node in kernels.items()]


def _set_arena_size(nbytes: int) -> None:
    """Tell the CPU kernels the size of XLA's temporaries, so that they can ask for huge pages.

    A call on another thread may overwrite the size, which only costs some page faults.
    """
    from localneuron.host.cpu_kernels import jit

    jit.arena_words()[:] = [nbytes, 0]


def compute_error(error: Exception) -> HostError:
    return HostError(
        "The host could not compute this graph",
        cause=str(error)[:1000],
        fix="If it ran out of memory, use a larger machine or a smaller batch.",
    )


class Executable:
    """A graph that XLA has compiled for this host."""

    def __init__(self, graph: Graph, aliases: Mapping[int, int] | None = None) -> None:
        """Load or build `graph`. A call consumes the inputs in `aliases`, and reuses them for outputs."""
        started = _started()
        kernels = _register_cpu_kernels(started, graph)
        with meanwhile(kernels, started.build_threads):  # XLA needs only their entry points.
            self._loaded = _load_or_build(started, graph, aliases)
        self._arena_bytes = self._loaded.get_compiled_memory_stats().temp_size_in_bytes if kernels else 0
        self._handlers = [started.handler(x.type) for x in graph.outputs]

    def keep_memory_between_calls(self) -> None:
        """Keep glibc from giving a call's memory back, only to fault it in again in the next one.

        It keeps twice the size of the largest block that was ever freed, of those under 32 MiB.
        """
        sizes = self._loaded.get_compiled_memory_stats()
        np.empty(min(2 * (sizes.temp_size_in_bytes + sizes.output_size_in_bytes), 2**25 - 2**13), np.uint8)

    def __call__(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        if has_large_arena := self._arena_bytes >= _FEWEST_BYTES_FOR_HUGE_PAGES:
            _set_arena_size(self._arena_bytes)
        try:
            results = self._loaded.execute_sharded(arguments).consume_with_handlers(self._handlers)
            if results:
                results[0].block_until_ready()
        except _jax.JaxRuntimeError as error:
            raise compute_error(error) from None
        finally:
            if has_large_arena:
                _set_arena_size(0)
        return results


def from_dlpack(capsule: Any) -> Buffer:
    """Wrap a DLPack tensor. Its memory is shared if it is contiguous and aligned, and else copied."""
    return _jax.dlpack_managed_tensor_to_buffer(capsule, (_Process.client or _started()).device, None)


def from_numpy(array: np.ndarray, copy: bool = False) -> Buffer:
    """Wrap an array. Its memory is shared if it is contiguous and aligned, and else copied."""
    started = _started()
    described = started.describe(array.shape, array.dtype)
    return _jax.batched_device_put(
        described, started.sharding, [array], [started.device], force_copy=copy, enable_x64=True
    )


def owned_copy(array: np.ndarray) -> Buffer:
    """Copy an array into memory that XLA owns, since only such a buffer can be updated in place."""
    buffer = from_numpy(array, copy=True)
    buffer.block_until_ready()
    return buffer


def address(buffer: Buffer) -> int:
    return buffer.unsafe_buffer_pointer()


def memory_of(buffer: Buffer, type: TensorType) -> np.ndarray:
    """Return a writable view of a buffer. Unlike `to_numpy`, it still lets XLA update the buffer."""
    buffer.block_until_ready()
    shape, start = (type.nbytes,), address(buffer) if type.nbytes else 1
    interface = {"shape": shape, "typestr": "|u1", "data": (start, False), "version": 3}
    owner = SimpleNamespace(buffer=buffer, __array_interface__=interface)
    return np.asarray(owner).view(NUMPY_TYPES[type.dtype]).reshape(type.shape)


to_dlpack = _jax.buffer_to_dlpack_managed_tensor


def to_numpy(buffer: Buffer) -> np.ndarray:
    return np.asarray(buffer)


def copy_to_numpy(buffer: Buffer) -> np.ndarray:
    """Return a copy that does not refer to `buffer`, which can thus still be updated in place."""
    return np.array(buffer)
