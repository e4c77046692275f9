"""Loops, the launch grid, and reductions across either."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from localneuron import differences
from localneuron.frontends.nki import signatures
from localneuron.frontends.nki.core import accesses, dtypes, emit
from localneuron.frontends.nki.core.assignment import Reduction
from localneuron.frontends.nki.core.loop_index import GRID, LoopIndex
from localneuron.frontends.nki.core.tensors import Tensor, sizes_of
from localneuron.frontends.nki.core.trace import Loop, Scope, current
from localneuron.frontends.nki.language import maths
from localneuron.frontends.nki.signatures import note_hint, operator_name
from localneuron.kernels.errors import KernelValueError
from localneuron.kernels.functions import IDENTITIES
from localneuron.kernels.ir import EITHER, FREE, SBUF

_DYNAMIC_SLICE = differences.NotBuilt(
    "`nl.ds` whose start is a tile",
    "A slice's start must be known while tracing. Subscript with the tile plus an index tile.",
)


class DeviceLoop(Sequence):
    """A loop of the device's program. Each iteration is a scope."""

    def __init__(self, values: range, is_affine: bool) -> None:
        self._values, self._is_affine = values, is_affine

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, key: Any) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[LoopIndex]:
        trace = current()
        source = trace.source()
        loop = Loop(GRID << trace.scope.depth + 1, self._is_affine, source, trace.scope.visit(source))
        try:
            for value in self._values:
                scope = trace.scope = Scope(trace.scope, loop, loop.site)
                try:
                    yield LoopIndex.of_loop(value, loop.bit)
                except GeneratorExit:
                    trace.left_early = loop if value != self._values[-1] else trace.left_early
                    raise
                else:
                    trace.flush()
                finally:
                    trace.leave(scope)
        finally:
            loop.is_running = False


def static_range(*args: int) -> range:
    """A loop that is unrolled while tracing, so that its index is an ordinary number."""
    return range(*args)


@signatures.api
def affine_range(*args: int) -> DeviceLoop:
    """A loop whose iterations may run in any order. Only a reduction may carry a value between them."""
    return DeviceLoop(range(*args), is_affine=True)


@signatures.api
def sequential_range(*args: int) -> DeviceLoop:
    """A loop whose iterations run in order."""
    return DeviceLoop(range(*args), is_affine=False)


def ds(start: Any, size: int) -> Any:
    """The slice of `size` elements from `start`."""
    if type(start) is Tensor:
        raise _DYNAMIC_SLICE.error(
            "nl.ds is not built for a start that is a tile",
            cause="its value is known only at run time",
            fix="Subscript with the tile plus an index tile, as in t[offset + nl.arange(n)[None, :]].",
        )
    start = start if type(start) is LoopIndex else LoopIndex(first := operator.index(start), first, 0)
    return slice(start, start + size)


@signatures.api
def loop_reduce(x: Any, op: Any, loop_indices: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    """Fold `x` into the tensor that the result is assigned to, over the iterations of the named loops."""
    trace, x = current(), emit.on_chip(x, "x", "loop_reduce")
    name = operator_name(op, IDENTITIES, "op", "loop_reduce")
    indices = loop_indices if isinstance(loop_indices, list | tuple) else [loop_indices]
    bits = functools.reduce(operator.or_, (getattr(index, "loops", 0) for index in indices), 0)
    home = scope = trace.scope
    while scope.parent:
        home, scope = scope.parent if scope.loop and scope.loop.bit & bits else home, scope.parent
    trace.flush()
    key = "total", trace.source()
    total = trace.private.get(key)
    if total is None or total.storage.scope is not home or total.sizes != x.sizes:
        format = x.format if dtype is None else dtypes.name_of(dtype)
        total = trace.private[key] = emit.new_tile(trace, x.sizes, format, SBUF, trace.source())
        total.storage.scope = home
    trace.pending = Reduction(x, name, mask, total)
    return total


@dataclass(frozen=True)
class spmd_dim:
    """An axis of the launch grid, as factors with the slowest first. `nc` factors choose the core."""

    factors: tuple[tuple[int, bool], ...]

    def __init__(self, *factors: Any) -> None:
        parts = (x.factors if isinstance(x, spmd_dim) else ((operator.index(x), False),) for x in factors)
        object.__setattr__(self, "factors", tuple(itertools.chain(*parts)))

    def __mul__(self, other: Any) -> "spmd_dim":
        return spmd_dim(self, other)

    def __rmul__(self, other: Any) -> "spmd_dim":
        return spmd_dim(other, self)

    @property
    def size(self) -> int:
        return math.prod(size for size, _ in self.factors)

    @property
    def cores(self) -> int:
        return math.prod(size for size, is_core in self.factors if is_core)

    def core_of(self, position: int) -> int:
        core = 0
        for size, is_core in reversed(self.factors):
            position, digit = divmod(position, size)
            core = core * size + digit if is_core else core
        return core


def nc(count: int) -> spmd_dim:
    """A factor of the launch grid that runs over physical cores."""
    dim = spmd_dim()
    object.__setattr__(dim, "factors", ((operator.index(count), True),))
    return dim


def _axes(axes: Any, api: str) -> tuple[int, ...]:
    rank = len(current().grid)
    chosen = sizes_of(range(rank) if axes is None else axes)
    if not all(0 <= axis < rank for axis in chosen) and rank:
        raise KernelValueError(
            f"Invalid axis {axes} for '{api}': the launch grid has {rank} dimensions",
            cause="an axis counts the entries of kernel[...], from 0",
        )
    return chosen if rank else ()


def program_id(axis: int) -> Any:
    """This instance's position along an axis of the launch grid."""
    return LoopIndex.of_loop(current().program[axis], GRID) if _axes(axis, "program_id") else 0


def num_programs(axes: Any = None) -> int:
    """The instances along some axes of the launch grid, or along all."""
    return math.prod(current().grid[axis] for axis in _axes(axes, "num_programs"))


def program_ndim() -> int:
    return len(current().grid)


@signatures.api
def all_reduce(
    x: Any,
    op: Any,
    program_axes: Any,
    *,
    dtype: Any = None,
    mask: Any = None,
    parallel_reduce: bool = True,
    asynchronous: bool = False,
) -> Tensor:
    """Reduce a tile over the instances along some axes of the grid. Each gets the result."""
    trace, x = current(), emit.on_chip(x, "x", "all_reduce")
    name, axes = operator_name(op, IDENTITIES, "op", "all_reduce"), _axes(program_axes, "all_reduce")
    if asynchronous or not parallel_reduce:
        note_hint("asynchronous" if asynchronous else "parallel_reduce")
    turn = trace.private["all_reduce"] = trace.private.get("all_reduce", -1) + 1
    choices = [range(size) if axis in axes else [trace.program[axis]] for axis, size in enumerate(trace.grid)]
    offers = {}
    for program in itertools.product(*choices):
        fresh = emit.new_tile(trace, x.sizes, x.format, SBUF, trace.source())
        offers[program] = trace.shared.setdefault(("offer", turn, program), fresh)
        offers[program].storage.scope, offers[program].storage.label = trace.scope, x.name
    emit.perform("copy", EITHER, [accesses.written(trace, offers[trace.program])], [accesses.read(trace, x)])
    emit.perform("barrier", FREE, (), ())
    total = functools.reduce(lambda a, b: maths.binary(name, a, b, mask=mask), offers.values())
    return maths.copy(total, dtype=x.dtype if dtype is None else dtype, mask=mask)
