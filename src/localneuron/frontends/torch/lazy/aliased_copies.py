"""Notice when it matters that `contiguous` or `reshape` gave a view, where the CPU gives a copy."""

import weakref
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from localneuron import differences
from localneuron.frontends.torch.lazy.cells import Cell, Step, ViewCell

_SHARES_MEMORY = differences.WrongResult(
    "`contiguous`, `reshape` and `flatten` of a transposed or sliced tensor share its memory, so a write to "
    "either changes both.",
    "real library",
    fix="Call .clone() where the program needs a copy.",
)


@dataclass(eq=False)
class AliasedCopy:
    steps: tuple[Step, ...]
    is_spoiled: bool = False  # By a write to its source.


class AliasedCopies:
    """Those of one base, and the writes that reached the base through them."""

    def __init__(self) -> None:
        self.copies: weakref.WeakSet[AliasedCopy] = weakref.WeakSet()
        self._leaks: set[tuple[AliasedCopy, tuple[Step, ...]]] = set()

    def note_write(self, target: Cell | ViewCell) -> None:
        for copy in self.copies:
            copy.is_spoiled |= copy not in target.lineage and _overlap(target.base, copy.steps, target.steps)
        if target.lineage:
            self._leaks.add((target.lineage[-1], target.steps))
        elif not target.steps:
            self._leaks.clear()

    def check_read(self, source: Cell | ViewCell) -> None:
        leaks = {
            (copy, steps)
            for copy, steps in self._leaks
            if copy not in source.lineage and _overlap(source.base, steps, source.steps)
        }
        if leaks or any(copy.is_spoiled for copy in source.lineage):
            self._leaks -= leaks
            for copy in source.lineage:
                copy.is_spoiled = False
            _SHARES_MEMORY.report(
                "This tensor has other values on the device than on the CPU",
                cause="on the device, contiguous() and reshape() never copy, so an earlier in-place write "
                "changed both their result and their source",
            )


def register(view: Cell | ViewCell) -> None:
    copy, base = AliasedCopy(view.steps), view.base
    base.copies = base.copies or AliasedCopies()
    base.copies.copies.add(copy)
    view.lineage += (copy,)


def _overlap(base: Cell, first: tuple[Step, ...], second: tuple[Step, ...]) -> bool:
    if not first or not second:
        return True
    is_plain = all(step.dtype == base.value.dtype for step in first + second)
    return is_plain and _share_elements(base.value.size, first, second)


@lru_cache(maxsize=1024)
def _share_elements(total: int, first: tuple[Step, ...], second: tuple[Step, ...]) -> bool:
    is_taken = np.zeros(total, bool)
    is_taken[_positions(total, first)] = True
    return bool(is_taken[_positions(total, second)].any())


def _positions(total: int, steps: tuple[Step, ...]) -> np.ndarray:
    positions = np.arange(total, dtype=np.min_scalar_type(total))
    for (sizes, strides, offset), _ in steps:
        in_bytes = [stride * positions.itemsize for stride in strides]
        positions = np.lib.stride_tricks.as_strided(positions[offset:], sizes, in_bytes).ravel()
    return positions
