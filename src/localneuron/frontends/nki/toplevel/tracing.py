"""The state of the kernel that this thread is tracing."""

import math
import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from localneuron import differences
from localneuron.errors import Source
from localneuron.frontends.nki.core import trace as older
from localneuron.frontends.nki.toplevel import versions
from localneuron.kernels.checker import StrictChecker
from localneuron.kernels.errors import KernelError, NkiValidationError, Reporter
from localneuron.kernels.ir import FREE, HBM, Access, Buffer, Instance, Instruction, dense_strides
from localneuron.settings.kernels import NKI_PE_TRANSPOSE
from localneuron.targets import releases
from localneuron.targets.chips import TARGETS, Chip
from localneuron.targets.scratchpads import PSUM_BANK_BYTES, PSUM_BANKS

_CONSTRAINT = differences.Refusal(
    "A kernel of `nki` that breaks a constraint of the API reference, or uses a name that its release lacks, "
    "raises `NkiValidationError`, which is an `AssertionError`. So it does in `nki.simulate`.",
    "manual",
    raises=NkiValidationError,
)
_TIGHTENED = differences.PossibleRefusal(
    "With no release named, a kernel of `nki` may do what only a later version forbids, as AWS's kernel "
    "library does: `nl.dynamic_range`, `while register:`, and a `reshape` or `dma_transpose` of loose shape.",
    "manual",
)
_OLDER_NKI = differences.NotBuilt(
    "`neuronxcc.nki` inside a kernel of `nki`, in the releases that allow it",
    "Each language has a tracer of its own. From 2.30 the device refuses this too.",
)
_SCHEDULING = differences.IgnoredOption(
    "In `nki`: `depends_on`, `with_schedule`, `no_reorder`, `priority`, `dma_engines` and profiler regions",
    "They steer or label the compiler's schedule, and the predicted one is the same without them.",
)


def fail(text: str, cause: str, fix: str) -> NoReturn:
    raise _CONSTRAINT.error(text, cause=cause, fix=fix)


def require_name(name: str, version: versions.Version) -> None:
    if first := versions.later_version(name, version):
        fail(
            f"NKI {version.name} has no '{name}'",
            f"it came with NKI {first.name}",
            "Name a later release, as in LOCALNEURON_RELEASE=latest.",
        )


def psum_banks() -> int:
    return PSUM_BANKS - NKI_PE_TRANSPOSE.get()


class NeedsNewestChip(BaseException):
    """Ends a trace, past any `except Exception` of the kernel's."""


class Scope:
    """A kernel's body, or the body of a run-time loop."""

    __slots__ = ("is_open", "parent")

    def __init__(self, parent: "Scope | None") -> None:
        self.parent, self.is_open = parent, True


class NkiInstruction:
    """A handle to a traced instruction."""

    __slots__ = ("_scope",)

    def __init__(self, handle: Scope) -> None:
        self._scope = handle

    def depends_on(self, *producers: "NkiInstruction") -> "NkiInstruction":
        """Make this instruction wait for others. Values are those of the program's order either way."""
        for producer in producers:
            scope: Scope | None = self._scope
            while scope and scope is not getattr(producer, "_scope", None):
                scope = scope.parent
            if scope is None:
                fail(
                    "Invalid producer for depends_on",
                    "it must be an instruction, in the same run-time loop as this one or outside it",
                    "Pass what a function of nki.isa returned, from the same loop.",
                )
        current().note_scheduling("depends_on")
        return self


class Trace(Reporter):
    """Records the instructions of one call of a kernel, core by core."""

    def __init__(self, chip: Chip, version: versions.Version, cores: int, has_grid: bool) -> None:
        super().__init__(is_simulated=False)
        self.chip, self.version, self.cores, self.has_grid = chip, version, cores, has_grid
        self.psum_bytes = psum_banks() * PSUM_BANK_BYTES
        self.instances: list[Instance] = []
        self.shared: dict[Hashable, Any] = {}  # Between the cores.
        self.scope = self.top = Scope(None)
        self.scalar_tensors: list[
            tuple[Buffer, Source | None]
        ] = []  # In HBM, and read or written as scalars.
        self.uses_ranks = self.may_need_newest = False

    def begin(self, core: int) -> None:
        self.core, self.counts = core, Counter[Hashable]()
        self.regions: list[tuple[str, Source | None]] = []  # The open ones, of the profiler and `no_reorder`.
        self.loops: list[Any] = []  # The open `while register:` loops.
        # A collective that awaits its trigger.
        self.prepared: tuple[NkiInstruction, str, tuple] | None = None
        self._checker = StrictChecker(self, self.chip, self.psum_bytes)
        self._instructions: list[Instruction] = []
        self.instances.append(Instance(core, self._instructions))

    def end(self) -> None:
        if self.scope is not self.top:
            fail(
                "A kernel ends inside a run-time loop",
                "a run-time value steered an `if`, or `break` or `return` left a loop",
                "Use nl.fori_loop or nl.while_loop, and let the body run to its end.",
            )
        if self.regions or self.prepared:
            what = f"the region {self.regions[-1][0]!r}" if self.regions else "a prepared collective"
            source = self.regions[-1][1] if self.regions else None
            fix = "Close each region, and trigger each prepared collective."
            raise _CONSTRAINT.error(
                f"A kernel leaves {what} open", cause="it has ended", fix=fix, source=source
            )
        self._checker.finish()

    def emit(
        self,
        op: str,
        engine: str,
        dsts: tuple[Access | None, ...],
        srcs: tuple[Any, ...] = (),
        params: tuple[Any, ...] = (),
        combine: str | None = None,
        by_rows: bool = True,
    ) -> NkiInstruction:
        instruction = Instruction(op, engine, dsts, srcs, params, self.source(), None, combine, by_rows)
        self._instructions += self._checker.add(instruction)
        return NkiInstruction(self.scope)

    def derive(self, op: str, dtype: str, shape: tuple[int, ...], srcs: tuple, params: tuple = ()) -> Access:
        """Record a step inside an instruction, which takes no time and no room on chip. Return its result."""
        result = scratch(dtype, shape)
        self.emit(op, FREE, (result,), srcs, params)
        return result

    def shared_key(self, key: Hashable) -> Hashable:
        """Return a key for the next thing of this kind, which is the same on both cores."""
        self.counts[key] += 1
        return key, self.counts[key]

    def require(self, name: str) -> None:
        if not self.counts[name]:
            require_name(name, self.version)
            self.counts[name] = 1

    def warn_deprecated(self, name: str, instead: str) -> None:
        if name in self.version.deprecated and (at := self.source()) and self.is_first(name, at):
            warnings.warn_explicit(
                f"{name} is deprecated. Use {instead}.", DeprecationWarning, at.file, at.line
            )

    def refuse_since(self, text: str, cause: str, fix: str) -> None:
        """Refuse what earlier versions took. With no release named, the kernel may be for one of those."""
        self.once(_CONSTRAINT.refuse if releases.named() else _TIGHTENED.warn, text, cause=cause, fix=fix)

    def note_scheduling(self, option: str) -> None:
        if self.is_first(option, None):
            _SCHEDULING.note(option)

    def require_gen3(self, what: str) -> None:
        if not self.chip.has_gen3_instructions:
            self._lacks(what, 3, "trn2")

    def require_gen4(self, what: str) -> None:
        if not self.chip.has_mx:
            self.prefer_gen4()
            self._lacks(what, 4, "trn3")

    def prefer_gen4(self) -> None:
        """Say that only the newest chip accepts what follows. If the target is open, tracing starts again."""
        if self.may_need_newest:
            raise NeedsNewestChip

    def _lacks(self, what: str, core: int, target: str) -> NoReturn:
        fail(
            f"{what} is only supported on NeuronCore-v{core} and later",
            f"the kernel is traced for {self.chip.name}",
            f"Set NEURON_PLATFORM_TARGET_OVERRIDE={target}, or choose a {target} instance.",
        )


def scratch(dtype: str, shape: tuple[int, ...]) -> Access:
    """Return memory outside SBUF and PSUM, for a register or for a value inside an instruction."""
    return Access(Buffer(HBM, dtype, 1, math.prod(shape)), dtype, 0, shape, dense_strides(shape))


class _Thread(threading.local):
    trace: Trace | None = None


_thread = _Thread()


def active() -> Trace | None:
    return _thread.trace


def current() -> Trace:
    """Return this thread's trace, and raise outside a kernel."""
    if (trace := _thread.trace) is None:
        raise KernelError(
            "NKI APIs can only be called inside a kernel",
            cause="no kernel of the top-level nki is being traced on this thread",
            fix="Decorate the function with @nki.jit, or run it with nki.simulate.",
        )
    return trace


def chip() -> Chip:
    """Return the chip of the kernel that is being traced, or of the next one."""
    return trace.chip if (trace := _thread.trace) else TARGETS[versions.target()]


def _refuse_older_nki() -> NoReturn:
    text, fix = "A kernel of nki uses neuronxcc.nki", "Import nki.language and nki.isa instead."
    if versions.release().refuses_old_nki_in_kernels:
        fail(text, "the neuronxcc.nki namespace is no longer supported inside a kernel", fix)
    raise _OLDER_NKI.error(text, cause="this release only warns, but the two cannot be mixed here", fix=fix)


@contextmanager
def activate(trace: Trace) -> Iterator[None]:
    _thread.trace = trace
    try:
        with older.forbidden(_refuse_older_nki):
            yield
    finally:
        _thread.trace = None
