"""Compile a CPU kernel to machine code with LLVM. The code stays loaded until the process ends."""

import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from llvmlite import binding

from localneuron.graph.ir import Node
from localneuron.host.cpu_kernels import launch
from localneuron.host.cpu_kernels.base import CpuKernel
from localneuron.host.cpu_kernels.llvm import Function
from localneuron.host.executables import ExecutableCache

_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "probe-stack"="inline-asm"'


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(cpu="x86-64", opt=2, jit=True)


@cache
def _compiler() -> tuple[Any, Any, Any]:
    """Return a target machine, a pass builder and an engine. The engine owns a second target machine."""
    machine = _target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
    return machine, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()), engine


def _compiled(text: str) -> bytes:
    machine, builder, _ = _compiler()
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return bytes(machine.emit_object(module))


def _load(functions: Sequence[Function], features: str, host_cache: ExecutableCache | None) -> None:
    declarations = {line: None for function in functions for line in function.declarations}
    attributes = f'attributes #0 = {{ {_ATTRIBUTES} "target-features"="{features}" }}'
    text = "\n".join([*declarations, *map(str, functions), attributes])
    key = hashlib.sha256(f"{binding.llvm_version_info}\n{text}".encode()).hexdigest()
    if not (code := host_cache and host_cache.load(key)):
        code = _compiled(text)
        if host_cache:
            host_cache.store(key, code)
    engine = _compiler()[2]
    engine.add_object_file(binding.ObjectFileRef.from_data(bytes(code)))
    engine.finalize_object()


_launchers: set[int] = set()  # By their number of threads.


@cache
def arena_words() -> "ctypes.Array[ctypes.c_int64]":
    """Return the two words of `launch.ARENA`. They exist once any kernel has been built."""
    return (ctypes.c_int64 * 2).from_address(_compiler()[2].get_global_value_address(launch.ARENA))


def entries(
    kernels: Mapping[CpuKernel, Node], threads: int, host_cache: ExecutableCache | None
) -> dict[CpuKernel, int]:
    """Return the address of each new kernel's entry point, which may be called once `build` has returned.

    Calls of this and of `build` must not overlap, and `threads` must not change.
    """
    if threads not in _launchers:
        _load(launch.launcher(threads), "", host_cache)
        _launchers.add(threads)
    if kernels:
        _load(
            [launch.entry(each.name, x.result_types[0].nbytes) for each, x in kernels.items()], "", host_cache
        )
    return {kernel: int(_compiler()[2].get_function_address(kernel.name)) for kernel in kernels}


def build(kernel: CpuKernel, node: Node, threads: int, host_cache: ExecutableCache | None) -> None:
    """Put the kernel's code behind its entry point, unless that has been done."""
    name, engine = kernel.name, _compiler()[2]
    work = (ctypes.c_int64 * 2).from_address(engine.get_global_value_address(launch.work_of(name)))
    if work[0]:
        return
    code, buffers = (
        Function(f"{name}_task", "void", ["ptr", "i64"]),
        len(node.operands) + len(node.result_types),
    )
    table, task = code.parameters
    tasks = kernel.write_task(code, [(table + 8 * n).load("ptr") for n in range(buffers)], task, threads)
    code.line("ret void")
    _load([code], kernel.processor.features, host_cache)
    work[:] = [engine.get_function_address(f"{name}_task"), tasks]
