"""The kernel that this thread is recording: its scopes, and the stream of its instructions."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

from localneuron import differences
from localneuron.errors import Source
from localneuron.frontends.nki import limits
from localneuron.frontends.nki.errors import KernelError
from localneuron.frontends.nki.overlaps import Owners
from localneuron.frontends.nki.reporting import Reporter
from localneuron.kernels.ir import Instance, Instruction
from localneuron.kernels.occupancy import Occupancy
from localneuron.kernels.replay import Machine
from localneuron.targets.chips import Chip

_DOCUMENTED = differences.Refusal(
    "The errors in the SDK's list, and the constraints in its API reference, are `SyntaxError`s with the "
    "device's text. A slice that runs past a tensor is one, unless a mask stops it.",
    "manual",
    raises=KernelError,
)

Site = Hashable  # A place in the device's program, which all trips of a loop and all instances share.


@dataclass(eq=False)
class Loop:
    bit: int
    is_affine: bool
    source: Source | None
    site: Site
    is_running: bool = True


class Scope:
    """A kernel's body, one trip of a loop, or a branch on a predicate. Its tensors end with it."""

    __slots__ = ("depth", "is_open", "loop", "parent", "site", "visits")

    def __init__(self, parent: "Scope | None" = None, loop: Loop | None = None, site: Site = None) -> None:
        self.parent, self.loop, self.site, self.is_open = parent, loop, site, True
        self.visits: dict[Source | None, int] = {}
        self.depth: int = (parent.depth if parent else 0) + (loop is not None)

    def visit(self, source: Source | None) -> Site:
        """A line that Python itself repeats, as in a `static_range`, is a new site each time."""
        count = self.visits[source] = self.visits.get(source, 0) + 1
        return self.site, source, count

    def earlier_trip_of(self) -> Loop | None:
        """If this scope has ended, the loop that has gone on to another trip since, if any."""
        scope = self
        while scope.parent and not scope.parent.is_open:
            scope = scope.parent
        return scope.loop if not scope.is_open and scope.loop and scope.loop.is_running else None


class Trace(Reporter):
    def __init__(self, chip: Chip, options: dict[str, Any], machine: Machine | None) -> None:
        """With a `machine`, each instruction is executed at once and not kept."""
        super().__init__(is_simulated=machine is not None)
        self.chip, self.options, self.machine = chip, options, machine
        self.instances: list[Instance] = []
        self.grid: tuple[int, ...] = ()
        self.program: tuple[int, ...] = ()
        self.scope = Scope()
        self.bodies: frozenset[CodeType] = frozenset()  # What counts as the kernel's top level.
        self.depth = 0  # Of the kernels that it has called.
        self.shared: dict[Any, Any] = {}  # Between the instances.
        self.private: dict[Any, Any] = {}  # To the running one.
        # The last instruction's destination is open until the next one: an assignment may yet name it.
        self.pending: Any = None
        self.count = 0
        self.direct: Source | None = None  # The first tensor that is allocated directly, and automatically.
        self.automatic: Source | None = None
        self.placed = 0  # The directly allocated tensors that have been declared.
        self.left_early: Loop | None = None
        self.is_reducing = False  # An in-place operator is reading its own destination.
        self.occupancy = Occupancy(chip.engines)
        self._owners: Owners | None = None

    def begin(self, program: tuple[int, ...], core: int) -> None:
        self.flush()
        self.program, self.private, self.scope = program, {}, Scope()
        self.instances.append(Instance(core, []))

    def flush(self) -> None:
        if (pending := self.pending) is not None:
            self.pending = None
            pending.commit(self)

    def emit(self, instruction: Instruction) -> None:
        self.check(instruction)
        if self.direct:
            self._owners = self._owners or Owners(self.chip.engines)
            for copy in self._owners.add(self, instruction):
                self._run(copy)
        self._run(instruction)

    def check(self, instruction: Instruction) -> None:
        limits.check(self, instruction, self.chip)

    def _run(self, instruction: Instruction) -> None:
        self.count += 1
        self.occupancy.add(instruction)
        if instruction.op == "barrier":
            self.machine = None  # From here the instances must take turns, so all are recorded first.
        if self.machine:
            self.machine.execute(instruction, len(self.instances) - 1)
        else:
            self.instances[-1].instructions.append(instruction)

    def leave(self, scope: Scope) -> None:
        scope.is_open = False
        while not self.scope.is_open and self.scope.parent:
            self.scope = self.scope.parent


class _Thread(threading.local):
    trace: Trace | None = None


_thread = _Thread()


def active() -> Trace | None:
    return _thread.trace


def current() -> Trace:
    trace = _thread.trace
    if trace is None:
        raise KernelError(
            "Calling NKI API outside of NKI kernels is not supported.",
            cause="no kernel is being traced on this thread",
            fix="Decorate the function with @nki.jit, or run it with nki.simulate_kernel.",
        )
    return trace


def refuse(text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
    """Raise one of the documented errors. Under `check` it is recorded instead, and the kernel goes on."""
    current().once(_DOCUMENTED.refuse, text, cause=cause, fix=fix, source=source)


@contextmanager
def activate(trace: Trace) -> Iterator[None]:
    _thread.trace = trace
    try:
        yield
    finally:
        _thread.trace = None


def inlined(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    trace = current()
    trace.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        trace.depth -= 1
