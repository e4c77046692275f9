"""Compute a kernel's values, one NumPy call for each instruction, and warn of what depends on them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from localneuron.errors import NotBuiltError, Source, warn
from localneuron.kernels import blas, functions
from localneuron.kernels.formats import INTEGERS, STORAGE, cast
from localneuron.kernels.ir import (
    HBM,
    TENSOR,
    Access,
    Buffer,
    Instruction,
    Kernel,
    in_order,
    last_uses,
)
from localneuron.kernels.memory import IndexOutOfBounds, Memory, Refusal, holds
from localneuron.kernels.semantics import OPERATIONS, Bits, Core, activation_input

_DEFINED = np.zeros((), bool)
_SLACK = 1 + 2**-7  # A bound that was rounded to bf16 is still in range.
# The device's generator runs on from one execution to the next.
_executions = itertools.count()


def _shaped(values: np.ndarray, access: Access) -> np.ndarray:
    return values.reshape(access.shape) if values.size == access.size else values


class Machine:
    """Runs instructions as they come."""

    def __init__(
        self,
        transposes_spread_nan: bool = False,
        keeps_fp32: bool = False,
        out_of_bounds: Refusal = IndexOutOfBounds,
    ) -> None:
        self.memory = Memory(keeps_fp32, out_of_bounds)
        self._transposes_spread_nan = transposes_spread_nan
        self._execution = next(_executions)
        self._cores: dict[int, Core] = {}
        self._undefined_stores: dict[Buffer, Source | None] = {}
        self._warned: set[Source | None] = set()

    def execute(self, instruction: Instruction, instance: int) -> None:
        core = self._cores.get(instance)
        if core is None:
            core = self._cores[instance] = Core(np.random.default_rng((self._execution, instance)))
        with np.errstate(all="ignore"):
            self._execute(core, instruction)

    def _execute(self, core: Core, instruction: Instruction) -> None:
        memory, op, keep = self.memory, instruction.op, None
        if instruction.keep is not None:
            space: Any = instruction.srcs[0] if op == "reduce" else instruction.dsts[0]
            keep = holds(instruction.keep, space.shape)
        skips = op == "dma" and instruction.params[0]
        values: list[Any] = []
        flags: list[np.ndarray | None] = []
        for operand in instruction.srcs:
            if type(operand) is not Access:
                values.append(operand)
                flags.append(None)
                continue
            places = None
            if operand.gathers or keep is not None:
                places, keep = memory.addresses(operand, keep, skips, instruction.source)
            values.append(memory.read(operand, places))
            flags.append(memory.undefined(operand, places))
        core.instruction, core.keep = instruction, keep
        operation, undefined = OPERATIONS[op], None
        if any(flag is not None for flag in flags):
            filled = [
                np.broadcast_to(_DEFINED, np.shape(value)) if flag is None else flag
                for value, flag in zip(values, flags, strict=True)
            ]
            undefined = operation.spread(core, values, filled)
            undefined = np.array(undefined) if undefined is not None and undefined.any() else None
        if op == "activation" or (op == "transpose" and instruction.engine == TENSOR):
            self._check_values(core, values, undefined)
        results = operation.compute(core, *values, *instruction.params)
        results = results if type(results) is tuple else (results,)
        for position, (access, result) in enumerate(zip(instruction.dsts, results, strict=False)):
            if access and position:
                rows: Any = None if undefined is None else undefined.reshape(len(undefined), -1).any(1)
                shape = (-1, *[1] * (len(access.shape) - 1))
                self._write(instruction, access, result, None if rows is None else rows.reshape(shape), None)
            elif access:
                self._write(instruction, access, result, undefined, None if op == "reduce" else keep)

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
            result = result.values.astype(STORAGE[dtype] if dtype in INTEGERS else np.float32)
        result = _shaped(np.asarray(result), access)
        undefined = None if undefined is None else _shaped(undefined, access)
        keep = None if keep is None else _shaped(keep, access)
        if access.gathers or keep is not None:
            skips = instruction.op == "dma" and instruction.params[0]
            places, keep = memory.addresses(access, keep, skips, instruction.source)
        if instruction.combine:
            result = self._combined(instruction.combine, access, result, places, keep)
        is_stored = undefined is not None and access.buffer.space == HBM
        if is_stored and (keep is None or (keep & undefined).any()):
            self._undefined_stores.setdefault(access.buffer, instruction.source)
        memory.write(access, cast(result, dtype), undefined, places, keep)

    def _combined(
        self, op: str, access: Access, new: np.ndarray, places: np.ndarray | None, keep: np.ndarray | None
    ) -> np.ndarray:
        """What was never written counts for nothing, as PSUM does for a group's first matmul."""
        old, unwritten = self.memory.read(access, places), self.memory.undefined(access, places)
        if access.gathers and places is not None:
            # Every element that has one address gets the total of all of them.
            added = np.where(True if keep is None else keep, np.broadcast_to(new, access.shape), 0)
            _, groups = np.unique(places, return_inverse=True)
            new = np.bincount(groups.ravel(), added.ravel().astype(np.float64))[groups].reshape(access.shape)
        result = functions.apply(op, old, new)
        result = result.astype(old.dtype) if op in functions.BITVEC else result
        return result if unwritten is None else np.where(unwritten, new.astype(result.dtype), result)

    def _check_values(self, core: Core, values: list, undefined: np.ndarray | None) -> None:
        instruction = core.instruction
        if instruction.source in self._warned:
            return
        if instruction.op == "transpose":
            if self._transposes_spread_nan and undefined is None and not np.isfinite(values[0]).all():
                self._warned.add(instruction.source)
                warn(
                    "An infinity or a NaN is transposed on the tensor engine",
                    cause="Trn1 and Inf2 multiply by an identity matrix, which turns its neighbours into NaN",
                    fix="Replace it with a large finite value first.",
                    source=instruction.source,
                )
            return
        name = instruction.params[0]
        if name not in functions.VALID_RANGES:
            return
        low, high = functions.VALID_RANGES[name]
        x = activation_input(*values)
        size = np.abs(x) if name == "reciprocal" else x
        outside = (size < min(low * _SLACK, low)) | (size > high * _SLACK)
        outside &= (x != 0) if name == "sqrt" else True
        outside &= True if undefined is None else ~undefined
        outside &= True if core.keep is None else core.keep
        if outside.any():
            self._warned.add(instruction.source)
            warn(
                f"The input of {name} is outside the scalar engine's valid range",
                cause=f"the device gives invalid results outside [{low:.4g}, {high:.4g}], and this input has "
                f"{x[outside][0]:.4g}. The exact function was computed here",
                fix="Scale, shift or clamp the input into the range.",
                source=instruction.source,
            )

    def results(self, outputs: Sequence[Access]) -> list[np.ndarray]:
        for number, output in enumerate(outputs):
            if (flags := self.memory.undefined(output)) is None:
                continue
            share = f"{np.count_nonzero(flags):,} of its {flags.size:,} elements"
            if output.buffer in self._undefined_stores:
                warn(
                    f"Undefined data reaches output {number} of a kernel",
                    cause=f"{share} come from memory that nothing wrote, or that a mask left out",
                    fix="Initialize the tile, or give this store and any reduction the mask of the load.",
                    source=self._undefined_stores[output.buffer],
                )
            else:
                warn(
                    f"Output {number} of a kernel is only partly written",
                    cause=f"{share} are never stored to, and hold garbage on the device",
                    fix="Check the loops' bounds, or store a default value first.",
                    source=output.buffer.source,
                )
        return [self.memory.read(output) for output in outputs]


def replay(
    kernel: Kernel,
    arrays: Sequence[np.ndarray],
    transposes_spread_nan: bool,
    out_of_bounds: Refusal = IndexOutOfBounds,
) -> list[np.ndarray]:
    """`arrays` are left as they are. A result may share the memory of one."""
    if kernel.sampling != 1:
        raise NotBuiltError(
            f"The kernel {kernel.name} cannot be executed from this file",
            cause="nki.benchmark or nki.profile recorded only a sample of its large grid",
            fix="Save the NEFF with nki.baremetal.",
        )
    machine, dying = Machine(transposes_spread_nan, False, out_of_bounds), last_uses(kernel)
    with np.errstate(all="ignore"):
        for access, array in zip(kernel.inputs, arrays, strict=True):
            machine.memory.lend(access.buffer, array.astype(STORAGE[access.dtype], copy=False))
    with blas.one_thread():
        for position, (instance, instruction) in enumerate(in_order(kernel.instances)):
            machine.execute(instruction, instance)
            for buffer in dying.get(position, ()):
                machine.memory.release(buffer)
    return machine.results(kernel.outputs)
