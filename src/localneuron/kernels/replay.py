"""Run a recorded kernel: its loops, the turns of its instances, and the collectives between its ranks."""

import contextlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from localneuron.errors import HostError, NotBuiltError
from localneuron.kernels import collectives
from localneuron.kernels.errors import KernelHazard
from localneuron.kernels.formats import STORAGE
from localneuron.kernels.interpreter import Interpreter, one_blas_thread
from localneuron.kernels.ir import COLLECTIVE, CONTROL, LOOP, REPEAT, Access, Buffer, Instruction, Kernel
from localneuron.kernels.memory import Memory, Refusal, simulator_index_error
from localneuron.kernels.races import Races, report_race

_MOST_TRIPS = 2**20  # Of one run-time loop.
_Plan = tuple[dict[int, int], dict[int, list[Buffer]]]
# A rank's execution. It yields what its cores bring to a collective, and is sent what every rank brought.
Execution = Generator[collectives.Offer, Sequence[collectives.Offer | None], list[np.ndarray]]


def _plans(kernel: Kernel) -> list[_Plan]:
    """For each instance, map each end of a loop to the other, and each position to the buffers that die."""
    if "plans" not in kernel.memo:
        found, users = [], Counter(x.buffer for x in kernel.outputs)
        for _, instructions in kernel.instances:
            ends, starts, last, used = {}, [], {}, []
            for position, instruction in enumerate(instructions):
                used += instruction.accesses()
                if instruction.op == LOOP:
                    starts.append(position)
                elif instruction.op == REPEAT:
                    ends[position], ends[starts[-1]] = starts[-1], position
                    starts.pop()
                elif not starts:
                    for access in used:
                        last[access.buffer] = position
                    used = []
            for access in used:  # In a loop that ends the kernel.
                last[access.buffer] = len(instructions)
            users.update(last.keys())
            found.append((ends, last))
        kernel.memo["plans"] = plans = [(ends, dict[int, list[Buffer]]()) for ends, _ in found]
        for (_, last), (_, dying) in zip(found, plans, strict=True):
            for buffer, position in last.items():
                if users[buffer] == 1:
                    dying.setdefault(position, []).append(buffer)
    return kernel.memo["plans"]


def _instance(interpreter: Interpreter, kernel: Kernel, number: int) -> Iterator[Instruction]:
    """Run one instance, and yield each instruction at which it must wait for others."""
    instructions, (ends, dying) = kernel.instances[number].instructions, _plans(kernel)[number]
    state, memory, trips, position = interpreter.state(number), interpreter.memory, Counter[int](), 0
    while position < len(instructions):
        instruction = instructions[position]
        if instruction.op not in CONTROL:
            interpreter.step(state, instruction)
        elif instruction.op == REPEAT:
            position = ends[position] - 1
        elif instruction.op != LOOP:
            yield instruction
        elif memory.undefined(instruction.reads()[0]) is not None:
            raise KernelHazard(
                "A run-time loop depends on uninitialized memory",
                cause="its bound or its condition comes from an element that nothing has written",
                fix="Write the tile before a scalar is loaded from it.",
                source=instruction.source,
            )
        elif not memory.read(instruction.reads()[0]).item():
            position, trips[position] = ends[position], 0
        elif trips[position] < _MOST_TRIPS:
            trips[position] += 1
        else:
            raise HostError(
                f"A kernel's run-time loop has not ended after {_MOST_TRIPS:,} trips",
                cause="that is the most that localneuron runs. If it never ends, the device times out",
                fix="Check the loop's bound, or that its body updates the condition.",
                source=instruction.source,
            )
        for buffer in dying.get(position, ()):
            memory.release(buffer)
        position += 1


def _check_meeting(waiting: list[Instruction | None]) -> None:
    if len({x and x.op for x in waiting}) > 1:
        core, instruction = next((core, x) for core, x in enumerate(waiting) if x)
        raise KernelHazard(
            "The two cores of a kernel deadlock",
            cause=f"core {core} waits here, and the other core never comes",
            fix="Make both cores reach the same barriers, exchanges and collectives, in the same order.",
            source=instruction.source,
        )


def _flags(memory: Memory, access: Access) -> np.ndarray:
    found = memory.undefined(access)
    return np.zeros(access.shape, bool) if found is None else found.copy()


def _lend(kernel: Kernel, arrays: Sequence[np.ndarray], memory: Memory) -> None:
    for access, array in zip(kernel.inputs, arrays, strict=True):
        memory.lend(access.buffer, array.astype(STORAGE[access.dtype], copy=False))


def _order_matters(kernel: Kernel, arrays: Sequence[np.ndarray], first: Interpreter) -> bool:
    """Run a kernel again with the other core ahead, and return whether its outputs change."""
    second = first.restarted()
    _lend(kernel, arrays, second.memory)
    running = [_instance(second, kernel, number) for number in reversed(range(len(kernel.instances)))]
    with contextlib.redirect_stdout(None):  # The first run has printed.
        while any(waiting := [next(instance, None) for instance in running]):
            if any(x and x.op == COLLECTIVE for x in waiting):
                return True  # The other ranks have moved on, so the suspicion stands.
    return any(first.memory.read(x).tobytes() != second.memory.read(x).tobytes() for x in kernel.outputs)


def execution(kernel: Kernel, arrays: Sequence[np.ndarray], interpreter: Interpreter) -> Execution:
    """Run one rank of a kernel on `arrays`, which are not changed."""
    _lend(kernel, arrays, memory := interpreter.memory)
    running = [_instance(interpreter, kernel, number) for number in range(len(kernel.instances))]
    races = interpreter.races = Races(kernel, memory) if kernel.is_strict and len(running) > 1 else None
    while running:
        waiting = []
        for core, instance in enumerate(running):
            if races:
                races.core = core
            waiting.append(next(instance, None))
        if races:
            _check_meeting(waiting)
            races.synchronize()
        running = [instance for instance, met in zip(running, waiting, strict=True) if met]
        if met := [x for x in waiting if x and x.op == COLLECTIVE]:
            operands = [[memory.resolved(x) for x in each.srcs if type(x) is Access] for each in met]
            values = [[memory.read(x).copy() for x in each] for each in operands]
            flags = [[_flags(memory, x) for x in each] for each in operands]
            offers = yield collectives.Offer(met[0].params, met[0].source, values, flags)
            for core, instruction in enumerate(met):
                results = collectives.results(offers, interpreter.rank, core)
                for dst, (result, undefined) in zip(instruction.dsts, results, strict=False):
                    assert dst
                    interpreter.receive(memory.resolved(dst), result, undefined, instruction.source)
    if races and races.suspicions and _order_matters(kernel, arrays, interpreter):
        for source, suspicion in races.suspicions.items():
            report_race(source, *suspicion)
    return interpreter.results(kernel.outputs)


def run_ranks(
    executions: Sequence[Execution],
    gather: Callable[[list[Any]], list[Any]] = list,
    failed: Callable[[int, Exception], Exception] | None = None,
) -> list[list[np.ndarray]]:
    """Run ranks in step, and return their outputs.

    `gather` adds the offers of the ranks that other processes run, and `failed` may wrap a rank's error.
    """
    outputs: dict[int, list[np.ndarray]] = {}
    offers: Any = None
    with one_blas_thread(), np.errstate(all="ignore"):
        while True:
            made: list[collectives.Offer | None] = [None] * len(executions)
            for rank, each in enumerate(executions):
                try:
                    made[rank] = None if rank in outputs else each.send(offers)
                except StopIteration as end:
                    outputs[rank] = end.value
                except Exception as error:
                    if failed is None:
                        raise
                    raise failed(rank, error) from error
            if len(outputs) == len(executions):
                return [outputs[rank] for rank in range(len(executions))]
            offers = gather(made)


def replay(
    kernel: Kernel,
    arrays: Sequence[np.ndarray],
    transposes_spread_nan: bool,
    out_of_bounds: Refusal = simulator_index_error,
) -> list[np.ndarray]:
    """Run a kernel on `arrays`, which are not changed. A result may share memory with one of them."""
    if kernel.sampling != 1:
        raise NotBuiltError(
            f"The kernel {kernel.name} cannot be executed from this file",
            cause="nki.benchmark or nki.profile recorded only a sample of its large grid",
            fix="Save the NEFF with nki.baremetal.",
        )
    interpreter = Interpreter(transposes_spread_nan, False, out_of_bounds, is_strict=kernel.is_strict)
    return run_ranks([execution(kernel, arrays, interpreter)])[0]
