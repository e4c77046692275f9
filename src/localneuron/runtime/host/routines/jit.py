"""Turn a routine into machine code, with LLVM. The code stays for as long as the process."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import binding

from localneuron.runtime.host.routines import launch
from localneuron.runtime.host.routines.llvm import Function
from localneuron.runtime.host.routines.routine import Routine


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(cpu="x86-64", opt=2, jit=True)


@cache
def _compiler() -> tuple[Any, Any]:
    """An engine takes the machine that it is given, so there are two."""
    return _target_machine(), binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())


def _address(functions: Sequence[Function], name: str, features: str = "") -> int:
    machine, engine = _compiler()
    declarations = {line: None for function in functions for line in function.declarations}
    attributes = (
        f'nounwind "target-features"="{features}" "min-legal-vector-width"="512" "probe-stack"="inline-asm"'
    )
    text = "\n".join([*declarations, *map(str, functions), f"attributes #0 = {{ {attributes} }}"])
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, _pass_builder())
        engine.add_object_file(binding.ObjectFileRef.from_data(machine.emit_object(module)))
    engine.finalize_object()
    return int(engine.get_function_address(name))


def _pass_builder() -> Any:
    return binding.create_pass_builder(_compiler()[0], binding.create_pipeline_tuning_options())


@cache
def _launcher(threads: int) -> int:
    return _address(launch.launcher(threads), "launch")


def build(routine: Routine, buffers: int, threads: int) -> int:
    """The address of its entry. Only one thread may build at a time."""
    name = routine.name
    code = Function(f"{name}_task", "void", ["ptr", "i64"])
    table, task = code.parameters
    pointers = [(table + 8 * number).load("ptr") for number in range(buffers)]
    tasks = routine.write_task(code, pointers, task, threads)
    code.line("ret void")
    entry = launch.entry(name, _launcher(threads), f"{name}_task", tasks)
    return _address([code, entry], name, routine.processor.features)
