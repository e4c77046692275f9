"""The compiler: its passes, in order."""

import itertools
import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace

from localneuron import events, settings
from localneuron.compiler import cost, memory
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.errors import BAD_GRAPH, CompileError
from localneuron.compiler.flags import Options
from localneuron.compiler.passes.cast import auto_cast, saturate
from localneuron.compiler.passes.demote import demote
from localneuron.compiler.passes.expand import expand
from localneuron.compiler.passes.legality import legality
from localneuron.compiler.passes.outline import outline
from localneuron.compiler.program import Program
from localneuron.errors import warn
from localneuron.files import atomic_write, make_folder
from localneuron.graph import printer, rewrite
from localneuron.hardware.chips import GiB
from localneuron.hardware.instances import largest_of

Pass = Callable[[Program, Options], Program]

log = logging.getLogger("localneuron.compiler")
_compiles = itertools.count()


def simplify(program: Program, options: Options) -> Program:
    return program.with_graph(rewrite.simplify(program.graph))


PASSES: tuple[Pass, ...] = (expand, legality, demote, saturate, auto_cast, simplify, outline)


def run_passes(program: Program, options: Options) -> Program:
    dump = _dumper()
    dump(0, "input", program)
    for number, step in enumerate(PASSES, 1):
        started = time.perf_counter()
        program = step(program, options)
        seconds = time.perf_counter() - started
        log.debug("Pass %s: %d operators, %.3f s", step.__name__, len(program.graph.nodes), seconds)
        dump(number, step.__name__, program)
    return program


def compile_program(program: Program, options: Options) -> Compiled:
    log.info("Compiling %d operators with %s", len(program.graph.nodes), " ".join(options.code_flags()))
    program = run_passes(program, options)
    plan, schedule = cost.estimate(program, cost.Machine(largest_of(options.target), options.lnc_size))
    plan = _share(plan, options.pipeline_cores)
    log.info("Predicted device memory: %d bytes; predicted device time: %.6f s", plan.total, schedule.seconds)
    # Neighbouring stages of a pipeline draw on one device's memory.
    _check_fit(plan, options.chip.bank_bytes // min(options.pipeline_cores, options.chip.physical_cores))
    return Compiled(program, options.target, options.lnc_size, tuple(options.code_flags()), plan, schedule)


def _share(plan: memory.MemoryPlan, cores: int) -> memory.MemoryPlan:
    """What each stage of an evenly cut pipeline holds."""
    divided = "code", "constants", "io", "resident"
    return replace(plan, **{name: -(-getattr(plan, name) // cores) for name in divided})


def _check_fit(plan: memory.MemoryPlan, capacity: int) -> None:
    if plan.total <= capacity:
        return
    events.observe(events.Demand(plan.total))
    parts = {
        "weights and state": plan.constants + plan.resident,
        "inputs and outputs": plan.io,
        "intermediates": plan.scratchpad,
    }
    summary = ", ".join(f"{name} {nbytes / GiB:.2f} GiB" for name, nbytes in parts.items())
    largest = "".join(
        f"\n         {tensor.nbytes / GiB:.2f} GiB {tensor.type} at {tensor.source or 'an unknown line'}"
        for tensor in plan.largest[:5]
        if plan.scratchpad
    )
    cause = f"one core cannot hold the graph. Predicted: {summary}{largest}"
    fix = "Use a smaller batch or a narrower type, or split the model over several cores."
    # Weights and state are the runtime's to refuse, when it allocates them.
    if plan.total - plan.constants - plan.resident <= capacity:
        warn(
            f"This model will not load: it needs {plan.total / GiB:.2f} GiB on one core",
            cause=cause,
            fix=fix,
            topic="memory",
        )
        return
    raise CompileError(
        BAD_GRAPH,
        f"[XCG815]  Estimated peak HBM usage ({plan.total / GiB:f}) exceeds {capacity // GiB}GB. "
        "Neff won't be able to load on chip",
        cause=cause,
        fix=fix,
    )


def _dumper() -> Callable[[int, str, Program], None]:
    folder = settings.DUMP_PASSES.get()
    prefix = f"{os.getpid()}-{next(_compiles)}"

    def dump(number: int, name: str, program: Program) -> None:
        if folder:
            with atomic_write(make_folder(folder) / f"{prefix}-{number:02}-{name}.mlir") as file:
                file.write(printer.to_text(program.graph).encode())

    return dump
