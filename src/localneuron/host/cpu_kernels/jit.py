"""Compile a CPU kernel to machine code with LLVM. The code stays loaded until the process ends."""

import ctypes
import hashlib
import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding
from llvmlite.binding import ffi

from localneuron.graph.ir import Node
from localneuron.host.cpu_kernels import launch
from localneuron.host.cpu_kernels.base import CpuKernel
from localneuron.host.cpu_kernels.llvm import Function
from localneuron.host.executables import ExecutableCache
from localneuron.locks import fork_safe

_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "probe-stack"="inline-asm"'


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(cpu="x86-64", opt=2, jit=True)


@cache
def _engine() -> Any:
    """Return the engine that holds all the code. Only the holder of `_loading` uses it."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())


_loading = fork_safe(threading.RLock())
_idle_compilers = queue.SimpleQueue[tuple[Any, Any]]()


@contextmanager
def _compiler() -> Iterator[tuple[Any, Any]]:
    """Lend a target machine and its pass builder, which no other thread has."""
    try:
        machine, builder = _idle_compilers.get_nowait()
    except queue.Empty:
        machine = _target_machine()
        builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    yield machine, builder
    _idle_compilers.put((machine, builder))


def _object_code(machine: Any, module: Any) -> bytes:
    """Do as `machine.emit_object` does, but without llvmlite's lock, which would allow only one core.

    LLVM needs no lock where each thread has its own context and target machine.
    """
    with ffi.OutputString() as error:
        if not (code := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(code), ffi.lib.LLVMPY_GetBufferSize(code))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(code)


def _compiled(text: str) -> bytes:
    with (
        _compiler() as (machine, builder),
        binding.create_context() as context,
        binding.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return _object_code(machine, module)


def _address(name: str) -> int:
    """Return the address of a function or a global."""
    with _loading:
        return int(_engine().get_global_value_address(name))


def _load(functions: Sequence[Function], features: str, host_cache: ExecutableCache | None) -> None:
    declarations = {line: None for function in functions for line in function.declarations}
    attributes = f'attributes #0 = {{ {_ATTRIBUTES} "target-features"="{features}" }}'
    text = "\n".join([*declarations, *map(str, functions), attributes])
    key = hashlib.sha256(f"{binding.llvm_version_info}\n{text}".encode()).hexdigest()
    if not (code := host_cache and host_cache.load(key)):
        code = _compiled(text)
        if host_cache:
            host_cache.store(key, code)
    with _loading:
        _engine().add_object_file(binding.ObjectFileRef.from_data(bytes(code)))
        _engine().finalize_object()


_launchers: set[int] = set()  # By their number of threads.
_building: dict[str, threading.Lock] = {}  # By kernel.


@cache
def arena_words() -> "ctypes.Array[ctypes.c_int64]":
    """Return the two words of `launch.ARENA`. They exist once any kernel has been built."""
    return (ctypes.c_int64 * 2).from_address(_address(launch.ARENA))


def entries(
    kernels: Mapping[CpuKernel, Node], threads: int, host_cache: ExecutableCache | None
) -> dict[CpuKernel, int]:
    """Return the address of each new kernel's entry point, which may be called once `build` has returned.

    Calls must not overlap, and `threads` must not change.
    """
    if threads not in _launchers:
        _load(launch.launcher(threads), "", host_cache)
        _launchers.add(threads)
    if kernels:
        _load(
            [launch.entry(each.name, x.result_types[0].nbytes) for each, x in kernels.items()], "", host_cache
        )
    return {kernel: _address(kernel.name) for kernel in kernels}


def build(kernel: CpuKernel, node: Node, threads: int, host_cache: ExecutableCache | None) -> None:
    """Put the kernel's code behind its entry point, unless that has been done. Any thread may call this."""
    name, buffers = kernel.name, len(node.operands) + len(node.result_types)
    with _building.setdefault(name, threading.Lock()):
        work = (ctypes.c_int64 * 2).from_address(_address(launch.work_of(name)))
        if work[0]:
            return
        code = Function(f"{name}_task", "void", ["ptr", "i64"])
        table, task = code.parameters
        tasks = kernel.write_task(code, [(table + 8 * n).load("ptr") for n in range(buffers)], task, threads)
        code.line("ret void")
        _load([code], kernel.processor.features, host_cache)
        work[:] = [_address(f"{name}_task"), tasks]
