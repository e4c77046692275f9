"""The compiler's pipeline: its passes in order, the function that runs them, and its progress output."""

import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from localneuron import settings
from localneuron.compiler import cost, limits, memory, refusals
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.errors import CompileError
from localneuron.compiler.flags import Options
from localneuron.compiler.passes import cast
from localneuron.compiler.passes.demote import without_64_bits
from localneuron.compiler.passes.expand import expand, expand_complex_views
from localneuron.compiler.passes.hazards import mark_faults
from localneuron.compiler.passes.integers import downcast, mark_downcasts, saturate_narrowing
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.errors import HostError, LocalNeuronError
from localneuron.files import atomic_write, make_folder
from localneuron.graph import ops, printer, rewrite
from localneuron.targets.chips import INF1_STAND_IN
from localneuron.targets.instances import largest_of

Pass = Callable[[Program, Options], Program]

log = logging.getLogger("localneuron.compiler")
_LARGEST_INLINE_BYTES = 16 * 1024
_compiles = itertools.count()


def legality(program: Program, options: Options) -> Program:
    if options.uses_neuron_cc:
        refusals.check_for_inf1(program.graph)
    return refusals.checked(program, options)


def demote(program: Program, options: Options) -> Program:
    """Give values the types that the chip holds them in."""
    for step in (expand_complex_views, mark_downcasts, without_64_bits, saturate_narrowing):
        program = step(program, options)
    return program


def simplify(program: Program, options: Options) -> Program:
    return program.with_graph(rewrite.simplify(program.graph))


def saturate(program: Program, options: Options) -> Program:
    """Run `cast.saturate`. On Inf1 the flag acts as it does on Inf2."""
    return cast.saturate(
        program, replace(options, target=INF1_STAND_IN) if options.uses_neuron_cc else options
    )


def auto_cast(program: Program, options: Options) -> Program:
    return cast.auto_cast(cast.reinterpret_fp8(program, options), options)


def outline(program: Program, options: Options) -> Program:
    """Turn large constants into weights, which a NEFF stores raw and the runtime maps into memory."""
    graph = program.graph
    large = [n for n in graph.nodes if n.op == "constant" and n.type.nbytes > _LARGEST_INLINE_BYTES]
    if not large:
        return program
    inputs = {node: ops.parameter(node.type) for node in large}
    named = {f"constant{i}": node for i, node in enumerate(large)}
    return replace(
        program,
        graph=rewrite.substitute(graph, [*graph.inputs, *inputs.values()], inputs),
        parameters=(
            *program.parameters,
            *(Parameter(name, n.type, Role.WEIGHT) for name, n in named.items()),
        ),
        weights={**program.weights, **{name: node.attrs["value"].array for name, node in named.items()}},
    )


PASSES: tuple[Pass, ...] = (
    expand,
    legality,
    demote,
    saturate,
    auto_cast,
    downcast,
    simplify,
    mark_faults,
    outline,
)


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
    """Run the passes, predict memory and time, and check the limits on size."""
    try:
        return _compile(program, options)
    except CompileError as error:
        if options.uses_neuron_cc:
            error.of_inf1()
        raise


def _compile(program: Program, options: Options) -> Compiled:
    log.info("Compiling %d operators with %s", len(program.graph.nodes), " ".join(options.code_flags()))
    program = run_passes(program, options)
    plan, schedule = cost.estimate(program, cost.Machine(largest_of(options.target), options.lnc_size))
    plan = _per_pipeline_stage(plan, options.pipeline_cores)
    log.info("Predicted device memory: %d bytes; predicted device time: %.6f s", plan.total, schedule.seconds)
    # Neighbouring stages of a pipeline draw on one device's memory.
    capacity = options.chip.bank_bytes // min(options.pipeline_cores, options.chip.physical_cores)
    limits.check(program, plan, capacity, options)
    return Compiled(
        program,
        options.target,
        options.lnc_size,
        tuple(options.code_flags()),
        plan,
        schedule,
        options.release,
    )


def _per_pipeline_stage(plan: memory.MemoryPlan, cores: int) -> memory.MemoryPlan:
    """The memory of each core, when the model is divided evenly among a pipeline of `cores`."""
    divided = "code", "constants", "io", "resident", "dma_rings"
    return replace(plan, **{name: -(-getattr(plan, name) // cores) for name in divided})


def _dumper() -> Callable[[int, str, Program], None]:
    folder = settings.DUMP_PASSES.get()
    prefix = f"{os.getpid()}-{next(_compiles)}"

    def dump(number: int, name: str, program: Program) -> None:
        if folder:
            with atomic_write(make_folder(folder) / f"{prefix}-{number:02}-{name}.mlir") as file:
                file.write(printer.to_text(program.graph).encode())

    return dump


_SECONDS_PER_DOT = 2.0
_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(process)d [neuronx-cc]: %(message)s")

log.setLevel(logging.DEBUG)
log.propagate = False
log.addHandler(logging.NullHandler())


@contextmanager
def _logging_to(handler: logging.Handler, lowest: int, highest: int) -> Iterator[None]:
    thread = threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread and lowest <= record.levelno <= highest)
    handler.setFormatter(_FORMAT)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def _log_file(path: str) -> logging.Handler:
    try:
        return logging.FileHandler(path, encoding="utf-8", errors="replace")
    except OSError as error:
        cause = f"{error.strerror} (folder: {Path(path).absolute().parent})"
        raise HostError(
            f"Cannot write {path}", cause=cause, fix="Name another file with --logfile."
        ) from None


@contextmanager
def _dots(always: bool, console: TextIO) -> Iterator[None]:
    finished, shown = threading.Event(), threading.Event()

    def dot() -> None:
        shown.set()
        print(".", end="", file=console, flush=True)

    def tick() -> None:
        while not finished.wait(_SECONDS_PER_DOT):
            dot()

    ticker = threading.Thread(target=tick, name="compile-progress", daemon=True)
    if always:
        dot()
    ticker.start()
    status = "ERROR"
    try:
        yield
        status = "PASS"
    finally:
        finished.set()
        ticker.join()
        if shown.is_set():
            print(f"\nCompiler status {status}", file=console, flush=True)


@contextmanager
def reporting(options: Options, *, always_dots: bool, console: TextIO | None = None) -> Iterator[None]:
    """Show a compile's progress, and write its log. The caller shows any error.

    A quick compile prints nothing, unless `always_dots` is set.
    """
    console = console or sys.stdout
    with ExitStack() as stack:
        if options.logfile:
            level = min(options.verbose, logging.INFO)
            stack.enter_context(_logging_to(_log_file(options.logfile), level, logging.CRITICAL))
        stack.enter_context(_logging_to(logging.StreamHandler(console), options.verbose, logging.INFO))
        stack.enter_context(_dots(always_dots, console))
        try:
            yield
        except LocalNeuronError as error:
            log.error("%s", error)
            raise
