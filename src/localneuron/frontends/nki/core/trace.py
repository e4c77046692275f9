"""The state of the kernel that this thread is tracing: its scopes, its storage and its instructions."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol

from localneuron import differences
from localneuron.errors import Source
from localneuron.graph.types import Shape
from localneuron.kernels.checker import Checker
from localneuron.kernels.errors import KernelError, Reporter, assigned_at
from localneuron.kernels.interpreter import Interpreter
from localneuron.kernels.ir import FREE, HBM, PSUM, VECTOR, Access, Buffer, Instance, Instruction
from localneuron.targets.chips import Chip

_DOCUMENTED = differences.Refusal(
    "The errors in the SDK's list, and the constraints in its API reference, are `SyntaxError`s with the "
    "device's text. A slice that runs past a tensor is one, unless a mask stops it.",
    "manual",
    raises=KernelError,
)

_MAY_REFUSE = differences.PossibleRefusal(
    "What the manual advises against in a kernel, or leaves open: an assignment to or "
    "from HBM, a reshape across partitions, a `!=` mask, a matmul of integers, a number as an activation's "
    "bias, `tensor_reduce` along axes that are not the last."
)


_TRACED_ONCE = differences.DeviceFault(
    "The device traces a loop's body once, so `break`, `enumerate`, `zip` and a tile kept from an earlier "
    "trip do not work as in Python. Here they do.",
    "manual",
    is_certain=True,
)


Site = Hashable  # A place in the device's program, which all iterations of a loop and all instances share.


@dataclass(eq=False)
class Loop:
    """One execution of a device loop."""

    bit: int
    is_affine: bool
    source: Source | None
    site: Site
    is_running: bool = True


class Scope:
    """A kernel's body, one iteration of a loop, or a branch on a predicate. Its tensors end with it."""

    __slots__ = ("depth", "is_open", "loop", "parent", "site", "visits")

    def __init__(self, parent: "Scope | None" = None, loop: Loop | None = None, site: Site = None) -> None:
        self.parent, self.loop, self.site, self.is_open = parent, loop, site, True
        self.visits: dict[Source | None, int] = {}
        self.depth: int = (parent.depth if parent else 0) + (loop is not None)

    def visit(self, source: Source | None) -> Site:
        """Return the site of a line. A line that Python repeats, as in a `static_range`, is new each time."""
        count = self.visits[source] = self.visits.get(source, 0) + 1
        return self.site, source, count

    def loop_that_moved_on(self) -> Loop | None:
        """If this scope has ended, return the loop that has since begun another iteration, if any."""
        scope = self
        while scope.parent and not scope.parent.is_open:
            scope = scope.parent
        return scope.loop if not scope.is_open and scope.loop and scope.loop.is_running else None


class Overloads(Protocol):
    """What Python's operators and NumPy's functions on tensors and index tiles call.

    A tensor only describes memory, and the language decides which instructions `a + b` records. So the
    language hands these functions to the trace, and the tensors do not import it.
    """

    def binary(self, op: str, x: Any, y: Any, dtype: Any = None) -> Any: ...
    def unary(self, op: str, x: Any, dtype: Any = None) -> Any: ...
    def copy(self, src: Any, *, mask: Any = None, dtype: Any = None) -> Any: ...
    def assign(self, dst: Any, value: Any) -> None: ...
    def update(self, dst: Any, op: str, value: Any) -> None: ...
    def to_tile(self, value: Any) -> Any: ...
    def index_table(self, values: Any, loops: int) -> Any: ...
    def numpy_call(self, function: Any, args: tuple, options: dict[str, Any]) -> Any: ...


class Trace(Reporter):
    """Records the instructions of one call of a kernel, for all instances of its grid."""

    def __init__(
        self, chip: Chip, options: dict[str, Any], overloads: Overloads, interpreter: Interpreter | None
    ) -> None:
        """With an `interpreter`, each instruction is executed at once and not kept."""
        super().__init__(is_simulated=interpreter is not None)
        self.chip, self.options, self.overloads, self.interpreter = chip, options, overloads, interpreter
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
        self.checker = Checker(self, chip)

    def warn_may_refuse(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        """Warn that the device may refuse this."""
        self.once(_MAY_REFUSE.warn, text, cause=cause, fix=fix, source=source)

    def report_traced_once(self, text: str, *, cause: str, fix: str, source: Source | None = None) -> None:
        """Report Python that would work only if the device ran it in every iteration of a loop."""
        self.once(_TRACED_ONCE.report, text, cause=cause, fix=fix, source=source)

    def begin(self, program: tuple[int, ...], core: int) -> None:
        self.flush()
        self.program, self.private, self.scope = program, {}, Scope()
        self.instances.append(Instance(core, []))

    def flush(self) -> None:
        """Emit the pending instruction, whose destination is now final."""
        if (pending := self.pending) is not None:
            self.pending = None
            pending.commit(self)

    def emit(self, instruction: Instruction) -> None:
        """Check an instruction, and then execute it or keep it."""
        for each in self.checker.add(instruction, self.direct is not None):
            self.count += 1
            if each.op == "barrier":
                self.interpreter = None  # From here the instances must take turns, so all are recorded first.
            if self.interpreter:
                self.interpreter.execute(each, len(self.instances) - 1)
            else:
                self.instances[-1].instructions.append(each)

    def leave(self, scope: Scope) -> None:
        scope.is_open = False
        while not self.scope.is_open and self.scope.parent:
            self.scope = self.scope.parent


class _Thread(threading.local):
    trace: Trace | None = None
    # While a kernel of the top-level `nki` is traced, this raises.
    intruded: Callable[[], None] | None = None


_thread = _Thread()


def active() -> Trace | None:
    """Return this thread's trace, or None outside a kernel."""
    if _thread.intruded:
        _thread.intruded()
    return _thread.trace


def current() -> Trace:
    """Return this thread's trace, and raise outside a kernel."""
    trace = _thread.trace
    if trace is None and (trace := active()) is None:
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


@contextmanager
def forbidden(intruded: Callable[[], None]) -> Iterator[None]:
    """Call `intruded` if this thread uses `neuronxcc.nki` within the block."""
    _thread.intruded = intruded
    try:
        yield
    finally:
        _thread.intruded = None


def inlined(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call a kernel from inside another one."""
    trace = current()
    trace.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        trace.depth -= 1


INDEX_TABLE = "<indices>"  # The label of a tile that stands for an index expression.
Locate = Callable[[tuple[int, ...], int, int], tuple[int, int]]


@dataclass(frozen=True)
class Placement:
    """A value of `buffer=`: a memory, and for direct allocation the function that gives addresses."""

    space: str
    is_shared: bool = False
    # From a block's index, partitions and bytes in each, to its first partition and byte.
    locate: Locate | None = None


sbuf, psum = Placement("sbuf"), Placement(PSUM)
hbm = private_hbm = Placement(HBM)
shared_hbm = Placement(HBM, is_shared=True)


class Storage:
    """The memory behind a tensor. On chip each block is a buffer of its own, made when it is first used."""

    __slots__ = (
        "__weakref__", "addresses", "blocks", "buffers", "dtype", "fill", "first_offset",
        "is_immutable", "is_written", "label", "latest",
        "owners", "partitions", "row", "scope", "source", "space", "valid", "writes",
    )  # fmt: skip

    def __init__(
        self, trace: Trace, space: str, dtype: str, shape: Shape, source: Source | None, blocks: int = 0
    ) -> None:
        self.space, self.dtype, self.scope, self.source = space, dtype, trace.scope, source
        self.blocks = shape[:blocks]
        self.partitions = 1 if space == HBM else shape[blocks]
        self.row = math.prod(shape if space == HBM else shape[blocks + 1 :])
        self.buffers: dict[int, Buffer] = {}
        self.label: str | None = None
        self.addresses: list[tuple[int, int]] | None = None  # Of each block, if the kernel chose them.
        self.fill: tuple[int | float, bool] | None = None  # The first value, and whether that costs time.
        self.valid: Any = None  # The region that a masked instruction wrote, with the shape of its result.
        self.is_immutable = self.is_written = False
        self.first_offset: int | None = None
        # For the race detector in `accesses`.
        self.writes: dict[Any, Any] | None = None
        self.latest: Any = None
        self.owners: Any = None

    @property
    def name(self) -> str:
        return self.label or assigned_at(self.source) or "tmp"

    def buffer(self, trace: Trace, block: int = 0) -> Buffer:
        buffer = self.buffers.get(block)
        if buffer is None:
            buffer = self.buffers[block] = Buffer(
                self.space, self.dtype, self.partitions, self.row, self.source
            )
            if self.addresses:
                buffer.address = self.addresses[block]
            if self.fill:
                value, is_charged = self.fill
                whole = Access(buffer, self.dtype, 0, (self.partitions, self.row), (self.row, 1))
                trace.emit(
                    Instruction("memset", VECTOR if is_charged else FREE, (whole,), (value,), (), self.source)
                )
        return buffer
