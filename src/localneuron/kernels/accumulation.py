"""Decide whether each matmul of a strict kernel overwrites PSUM or adds to it, and find hazardous sums."""

import numpy as np

from localneuron.kernels.errors import Reporter, report_hazard
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import FREE, HBM, PSUM, TENSOR, Access, Buffer, Instruction, dense_strides
from localneuron.kernels.memory import is_whole, strided
from localneuron.targets.chips import Chip

INFERRED = "inferred"  # As a matmul's `combine`: overwrite what no matmul has written, and add to the rest.
# What last wrote an element. `_SPENT` is what another engine wrote and has since read.
_UNWRITTEN, _MATMUL, _ZERO, _OTHER, _SPENT = range(5)


class Accumulation:
    def __init__(self, report: Reporter, chip: Chip) -> None:
        self._report, self._adds_to_anything = report, chip.has_mx
        self._states: dict[Buffer, int | np.ndarray] = {}  # One for the whole tile, or one for each byte.
        self._foreign: set[Buffer] = set()  # The tiles that other engines have written.

    def _view(self, x: Access) -> np.ndarray:
        """Return the state of each element's first byte."""
        state = self._states.get(x.buffer, _UNWRITTEN)
        if isinstance(state, int):
            state = self._states[x.buffer] = np.full(x.buffer.nbytes, state, np.uint8)
        size = ITEMSIZES[x.dtype]
        as_bytes = Access(x.buffer, "ui8", x.offset * size, x.shape, tuple(s * size for s in x.strides))
        return strided(state, state.dtype, as_bytes)

    def _found(self, x: Access) -> list[int]:
        state = self._states.get(x.buffer, _UNWRITTEN)
        if isinstance(state, int):
            return [state]
        view = self._view(x)
        return [low] if (low := int(view.min())) == view.max() else np.unique(view).tolist()

    def _set(self, x: Access, state: int) -> None:
        if is_whole(x):
            self._states[x.buffer] = state
        else:
            self._view(x)[...] = state

    def add(self, instruction: Instruction) -> list[Instruction]:
        """Return what must run for an instruction that uses PSUM."""
        for x in instruction.reads() if self._foreign else ():
            if x.buffer in self._foreign:
                view = self._view(x)
                view[view == _OTHER] = _SPENT
        instructions, dst = [instruction], instruction.dsts[0] if instruction.dsts else None
        if instruction.engine == TENSOR and dst:
            if instruction.combine:
                instructions = self._resolved(instruction, dst)
            self._set(dst, _MATMUL)
            return instructions
        for dst in instruction.dsts:
            if dst and dst.buffer.space == PSUM:
                is_zero = instruction.op == "memset" and not instruction.srcs[0]
                self._set(dst, _ZERO if is_zero else _OTHER)
                if not is_zero:
                    self._foreign.add(dst.buffer)
        return instructions

    def _resolved(self, instruction: Instruction, dst: Access) -> list[Instruction]:
        found, is_inferred = self._found(dst), instruction.combine == INFERRED
        foreign = (_OTHER,) if is_inferred else (_OTHER, _SPENT, _ZERO)
        if not self._adds_to_anything and any(state in foreign for state in found):
            self._report.once(
                report_hazard,
                "A matmul accumulates onto PSUM that another instruction wrote",
                cause="before NeuronCore-v4, the tensor engine can add only to what a matmul wrote",
                fix="Pass accumulate=False to the first matmul, and add the other values afterwards.",
                source=instruction.source,
            )
        # Another tile may have begun the sum at a placed address. The replay sees if none has.
        if not is_inferred and _UNWRITTEN in found and not dst.buffer.address and not dst.gathers:
            self._report.once(
                report_hazard,
                "A matmul accumulates onto uninitialized PSUM",
                cause="accumulate=True adds to what the tile holds, and no matmul has written it",
                fix="Pass accumulate=False to the first matmul, as in accumulate=(k > 0).",
                source=instruction.source,
            )
        kept = [_MATMUL, _OTHER] if self._adds_to_anything else [_MATMUL]
        adding = instruction._replace(combine="add")
        if not is_inferred or all(state in kept for state in found):
            return [adding]
        if not any(state in kept for state in found):
            return [instruction._replace(combine=None)]
        # Some elements begin a sum and others go on with one, as in a convolution.
        is_fresh = ~np.isin(self._view(dst), kept)
        table = Buffer(HBM, "i1", 1, dst.size, data=is_fresh.tobytes())
        fresh = Access(table, "i1", 0, dst.shape, dense_strides(dst.shape))
        return [Instruction("select", FREE, (dst,), (fresh, 0.0, dst), (), instruction.source), adding]
