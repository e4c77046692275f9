"""Execute a kernel's instructions with one NumPy call for each, and report problems in their values."""

import ctypes
import importlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences
from localneuron.errors import Source, warn
from localneuron.kernels import functions
from localneuron.kernels.errors import report_hazard
from localneuron.kernels.formats import STORAGE, cast
from localneuron.kernels.ir import HBM, TENSOR, Access, Buffer, Instruction
from localneuron.kernels.memory import POISON, Memory, Refusal, holds, simulator_index_error
from localneuron.kernels.races import Races
from localneuron.kernels.semantics import OPERATIONS, Bits, EngineState, activation_input
from localneuron.locks import fork_safe

_blas_lock = fork_safe(threading.Lock())
_earlier_threads: list[int] = []  # For each kernel that is running, the threads that it found.


@cache
def _blas_controls() -> tuple[Any, Any] | None:
    """Return OpenBLAS's getter and setter of the thread count, or None if NumPy uses another BLAS."""
    try:
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    except (ImportError, OSError):
        return None
    for name in ("scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads64_", "openblas_{}_num_threads"):
        if hasattr(library, name.format("set")):
            return getattr(library, name.format("get")), getattr(library, name.format("set"))
    return None


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's BLAS on one thread while a kernel runs.

    A tile's product is too small to share. On a busy machine the threads wait a whole time slice for each
    other, which made a replay forty times slower.
    """
    if (controls := _blas_controls()) is None:
        yield
        return
    get_threads, set_threads = controls
    with _blas_lock:
        _earlier_threads.append(get_threads())
        set_threads(1)
    try:
        yield
    finally:
        with _blas_lock:
            set_threads(_earlier_threads.pop())  # Whichever ends last gets what the first one found.


_OUT_OF_RANGE = differences.WrongResult(
    "An activation whose input is outside its valid range gives an invalid result. The device's is not "
    "published: ours is the function at the nearest valid input, and in simulation the exact one.",
    "manual",
)
_TRANSPOSED_INFINITY = differences.DeviceFault(
    "On Trn1 and Inf2, a transpose on the tensor engine spoils the neighbours of an infinity or a NaN.",
    "manual",
)
differences.Matched(
    "Memory that nothing wrote, and a gather or a search that misses, give garbage. We warn if it reaches an "
    "output.",
    "manual",
)

_DEFINED = np.zeros((), bool)
_SLACK = 1 + 2**-7  # A bound that was rounded to bf16 is still in range.
# The device's generator runs on from one execution to the next.
_executions = itertools.count()


def _shaped(values: np.ndarray, access: Access) -> np.ndarray:
    return values.reshape(access.shape) if values.size == access.size else values


def _either(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return a if b is None or not b.any() else b if a is None else a | b


class _Origin(NamedTuple):
    """Where undefined values began."""

    source: Source | None
    activation: str | None = None  # The one that was out of range there, if any.


class Interpreter:
    """Executes instructions one at a time, and tracks which values are undefined."""

    def __init__(
        self,
        transposes_spread_nan: bool = False,
        keeps_fp32: bool = False,
        out_of_bounds: Refusal = simulator_index_error,
        is_simulator: bool = False,
        is_strict: bool = False,
        rank: int = 0,
    ) -> None:
        self._rules = transposes_spread_nan, keeps_fp32, out_of_bounds, is_simulator, is_strict, rank
        self._is_strict, self.rank = is_strict, rank
        self._origins: dict[Buffer, _Origin] = {}  # Of the undefined values last written to each buffer.
        self.races: Races | None = None
        self._is_simulator = is_simulator
        self._invalid: dict[tuple[str, Source | None], str] = {}  # Activations out of range.
        self.memory = Memory(keeps_fp32, out_of_bounds)
        self._transposes_spread_nan = transposes_spread_nan
        self._execution = next(_executions)
        self._states: dict[int, EngineState] = {}
        self._undefined_stores: dict[Buffer, Source | None] = {}
        self._warned: set[Source | None] = set()

    def restarted(self) -> "Interpreter":
        """Return an interpreter with empty memory, which draws the same random numbers."""
        other = Interpreter(*self._rules)
        other._execution = self._execution
        return other

    def state(self, instance: int) -> EngineState:
        if instance not in self._states:
            random = np.random.default_rng((self._execution, instance))
            self._states[instance] = EngineState(random, rank=self.rank)
        return self._states[instance]

    def execute(self, instruction: Instruction, instance: int) -> None:
        with np.errstate(all="ignore"):
            self.step(self.state(instance), instruction)

    def step(self, state: EngineState, instruction: Instruction) -> None:
        """Execute an instruction. The caller has silenced NumPy's warnings."""
        memory, op, keep = self.memory, instruction.op, None
        if instruction.keep is not None:
            space: Any = instruction.srcs[0] if op == "reduce" else instruction.dsts[0]
            keep = holds(instruction.keep, space.shape)
        skips = op == "dma" and instruction.params[0]
        values: list[Any] = []
        flags: list[np.ndarray | None] = []
        origin = None
        for operand in instruction.srcs:
            if type(operand) is not Access:
                values.append(operand)
                flags.append(None)
                continue
            places = None
            if operand.gathers:
                operand = self._resolved(operand, instruction)
            if operand.gathers or keep is not None:
                places, keep = memory.addresses(operand, keep, skips, instruction.source)
            value, flag = memory.read(operand, places), memory.undefined(operand, places)
            if self.races:
                self.races.read(operand, places, keep, instruction.source)
            if flag is not None:
                origin = origin or self._origins.get(operand.buffer) or _Origin(instruction.source)
            if instruction.by_rows and value.ndim != 2:
                value = value.reshape(len(value), -1)
                flag = None if flag is None else flag.reshape(value.shape)
            values.append(value)
            flags.append(flag)
        state.instruction, state.keep = instruction, keep
        operation, undefined = OPERATIONS[op], None
        if origin:
            filled = [
                np.broadcast_to(_DEFINED, np.shape(value)) if flag is None else flag
                for value, flag in zip(values, flags, strict=True)
            ]
            undefined = operation.spread(state, values, filled)
            undefined = np.array(undefined) if undefined is not None and undefined.any() else None
        if op == "activation" and instruction.params[0] in functions.VALID_RANGES:
            if (outside := self._out_of_range(state, values, undefined)) is not None:
                undefined, origin = (
                    _either(undefined, outside),
                    _Origin(instruction.source, instruction.params[0]),
                )
        elif operation.garbage:
            undefined = _either(undefined, operation.garbage(state, values))
        elif op == "transpose" and instruction.engine == TENSOR and undefined is None:
            self._check_transposed(values[0], instruction.source)
        if undefined is not None and self._is_strict:
            self._origins |= {x.buffer: origin or _Origin(instruction.source) for x in instruction.dsts if x}
        results = operation.compute(state, *values, *instruction.params)
        results = results if type(results) is tuple else (results,)
        for position, (access, result) in enumerate(zip(instruction.dsts, results, strict=False)):
            if access and position:
                is_lost = undefined is None or len(undefined) != access.shape[0]
                rows: Any = None if is_lost else undefined.reshape(access.shape[0], -1).any(1)  # type: ignore[union-attr]
                shape = (-1, *[1] * (len(access.shape) - 1))
                self._write(instruction, access, result, None if rows is None else rows.reshape(shape), None)
            elif access:
                self._write(instruction, access, result, undefined, None if op == "reduce" else keep)

    def receive(self, access: Access, values: np.ndarray, flags: np.ndarray, source: Source | None) -> None:
        """Write what a collective gave, which `flags` says is undefined in places."""
        undefined = flags.reshape(access.shape) if flags.any() else None
        if undefined is not None:
            self._origins[access.buffer] = _Origin(source)
            self._undefined_stores.setdefault(access.buffer, source)
        self.memory.write(
            access, cast(values, self.memory.format_of(access)).reshape(access.shape), undefined
        )

    def _resolved(self, access: Access, instruction: Instruction) -> Access:
        return self.memory.resolved(access) if self._is_strict else access

    def _write(
        self,
        instruction: Instruction,
        access: Access,
        result: np.ndarray | Bits,
        undefined: np.ndarray | None,
        keep: np.ndarray | None,
    ) -> None:
        memory, places = self.memory, None
        dtype = memory.format_of(access)
        if isinstance(result, Bits):
            result = result.values.astype(STORAGE[dtype] if STORAGE[dtype].kind in "iub" else np.float32)
        result = _shaped(np.asarray(result), access)
        undefined = None if undefined is None else _shaped(undefined, access)
        keep = None if keep is None else _shaped(keep, access)
        if access.gathers:
            access = self._resolved(access, instruction)
        if access.gathers or keep is not None:
            skips = instruction.op == "dma" and instruction.params[0]
            places, keep = memory.addresses(access, keep, skips, instruction.source)
        if self.races:
            self.races.write(access, places, keep, instruction.source)
        if instruction.combine:
            is_plain = instruction.op == "matmul" and dtype == "f32" and places is None and undefined is None
            if is_plain and instruction.combine == "add" and memory.undefined(access) is None:
                total = memory.read(access)
                total += result
                return
            result, tainted = self._combined(instruction.combine, access, result, places, keep)
            undefined = _either(undefined, tainted)
        is_stored = undefined is not None and access.buffer.space == HBM
        if is_stored and (keep is None or (keep & undefined).any()):
            self._undefined_stores.setdefault(access.buffer, instruction.source)
        memory.write(access, cast(result, dtype), undefined, places, keep)

    def _combined(
        self, op: str, access: Access, new: np.ndarray, places: np.ndarray | None, keep: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Accumulate `new` into the destination. Return the result, and where it is undefined.

        What was never written counts for nothing, as PSUM does for a group's first matmul.
        """
        old, flags = self.memory.read(access, places), self.memory.undefined(access, places)
        if access.gathers and places is not None:
            # Every element that has one address gets the total of all of them.
            added = np.where(True if keep is None else keep, np.broadcast_to(new, access.shape), 0)
            _, groups = np.unique(places, return_inverse=True)
            new = np.bincount(groups.ravel(), added.ravel().astype(np.float64))[groups].reshape(access.shape)
        result = functions.apply(op, old, new)
        result = result.astype(old.dtype) if op in functions.BITVEC else result
        if flags is None:
            return result, None
        if self._is_strict:
            return result, flags
        unwritten = flags & (old == np.full(old.itemsize, POISON, np.uint8).view(old.dtype))
        return np.where(unwritten, new.astype(result.dtype), result), flags & ~unwritten

    def _check_transposed(self, x: np.ndarray, source: Source | None) -> None:
        if self._transposes_spread_nan and source not in self._warned and not np.isfinite(x).all():
            self._warned.add(source)
            _TRANSPOSED_INFINITY.report(
                "An infinity or a NaN is transposed on the tensor engine",
                cause="Trn1 and Inf2 multiply by an identity matrix, which turns its neighbours into NaN",
                fix="Replace it with a large finite value first.",
                source=source,
            )

    def _out_of_range(
        self, state: EngineState, values: list, undefined: np.ndarray | None
    ) -> np.ndarray | None:
        """Return where an activation's input is out of range. On a core, clamp it in `values` too."""
        name = state.instruction.params[0]
        low, high = functions.VALID_RANGES[name]
        x = activation_input(*values)
        size = np.abs(x) if name == "reciprocal" else x
        if size.size and low <= size.min() and size.max() <= high:
            return None
        outside = (size < min(low * _SLACK, low)) | (size > high * _SLACK)
        outside &= (x != 0) if name == "sqrt" else True
        outside &= True if undefined is None else ~undefined
        outside &= True if state.keep is None else state.keep
        if not outside.any():
            return None
        found = x[outside][0]
        cause = f"the device gives invalid results outside [{low:.4g}, {high:.4g}], and this has {found:.4g}"
        self._invalid.setdefault((name, state.instruction.source), cause)
        if not self._is_simulator:
            nearest = np.clip(size, low, high) * (np.sign(x) if name == "reciprocal" else 1)
            is_moved = outside & np.isfinite(x) & np.isfinite(functions.ACTIVATIONS[name](x))
            values[:] = np.where(is_moved, nearest, x), 1, None
        return outside

    def _report_invalid(self, is_stored: bool) -> None:
        for (name, source), cause in self._invalid.items():
            (_OUT_OF_RANGE.report if is_stored else warn)(
                f"The input of {name} is outside the scalar engine's valid range",
                cause=cause if is_stored else f"{cause}. No output seems to depend on those results",
                fix="Scale, shift or clamp the input into the range.",
                source=source,
            )

    def _report_hazards(self, outputs: Sequence[Access]) -> None:
        for number, output in enumerate(outputs):
            if (
                output.buffer not in self._undefined_stores
                or (flags := self.memory.undefined(output)) is None
            ):
                continue
            store = self._undefined_stores[output.buffer]
            source, name = self._origins.get(output.buffer) or _Origin(store)
            share = f"{np.count_nonzero(flags):,} of the {flags.size:,} elements of output {number}"
            if name:
                report_hazard(
                    f"The input of {name} is outside the scalar engine's valid range",
                    cause=f"{self._invalid[name, source]}. That spoils {share}",
                    fix="Scale, shift or clamp the input into the range.",
                    source=source,
                )
            else:
                report_hazard(
                    "A kernel reads uninitialized memory",
                    cause=f"this reads elements that nothing has written. They reach {share}, at {store}",
                    fix="Write the whole tile first, as with nisa.memset, or read only the part that is "
                    "written.",
                    source=source,
                )

    def results(self, outputs: Sequence[Access]) -> list[np.ndarray]:
        """Return the outputs, after reporting any undefined or invalid data in them."""
        tainted = {x.buffer for x in outputs if self.memory.undefined(x) is not None}
        stored = {x for x in tainted if x in self._undefined_stores or x.space != HBM}
        if self._is_strict:
            self._report_hazards(outputs)
        else:
            self._report_invalid(bool(stored))
        for number, output in enumerate(outputs):
            if (flags := self.memory.undefined(output)) is None or (
                (self._invalid or self._is_strict) and output.buffer in stored
            ):
                continue
            share = f"{np.count_nonzero(flags):,} of its {flags.size:,} elements"
            if output.buffer in self._undefined_stores:
                warn(
                    f"Undefined data reaches output {number} of a kernel",
                    cause=f"{share} come from memory that nothing wrote, that a mask left out, or that "
                    "a gather or a search missed",
                    fix="Initialize the tile, or give this store and any reduction the mask of the load.",
                    source=self._undefined_stores[output.buffer],
                )
            elif self._is_strict and flags.all():
                report_hazard(
                    f"Output {number} of a kernel is uninitialized",
                    cause="no instruction has written any of it",
                    fix="Store the result with nisa.dma_copy, and check that the loops make a trip.",
                    source=output.buffer.source,
                )
            else:
                warn(
                    f"Output {number} of a kernel is only partly written",
                    cause=f"{share} are never stored to, and hold garbage on the device",
                    fix="Check the loops' bounds, or store a default value first.",
                    source=output.buffer.source,
                )
                if self._is_strict:  # AWS's own tests expect zeros there, as a fresh buffer has.
                    self.memory.read(output)[flags] = 0
        return [cast(self.memory.read(output), output.dtype) for output in outputs]
