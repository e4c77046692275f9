"""Record an optimizer's update of each weight as one node. Operator by operator, it took half of a step.

PyTorch's own code updates the first weight, which gives this step's Python numbers. The others replay it.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron.frontends.torch import patches
from localneuron.frontends.torch.dispatch.replay import Replay, can_replay, rehearsing
from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.frontends.torch.lazy.tensor import cell, read, wrap, write
from localneuron.graph import ops
from localneuron.graph.ir import Node, reachable

Row = list[Any]  # One weight's entry of each list: the weight, its gradient and its states.
Update = Callable[[Row], None]

_MOST_KEPT = 256  # Kinds of update, each with a replay for each shape.
_PLAIN = Tensor, torch.nn.Parameter
_replays: dict[Hashable, dict[Hashable, tuple[Replay, list[int]]]] = {}


def _kind(row: Row) -> Hashable:
    """Return what, beside shapes, decides a row's operators and numbers. Return None if it is unusual."""
    kind: list[Hashable] = []
    for x in row:
        if type(x) not in _PLAIN or not (dtype := x.dtype).is_floating_point:
            return None
        if x.is_xla:
            kind.append(dtype)
        elif len(kind) < 2 or x.dim():  # Only a number, such as the count of steps, is on the CPU.
            return None
        else:
            kind.append(x.item())
    return tuple(kind)


class _Leader(NamedTuple):
    """What updating the first row of a kind did."""

    counts_before: dict[int, Tensor]  # The CPU tensors, by position in the row.
    counts_after: dict[int, float]
    numbers: list[Node]
    replays: dict[Hashable, tuple[Replay, list[int]]]
    written: list[Tensor]  # By the rows that repeated it.

    @classmethod
    def of(cls, update: Update, row: Row) -> "_Leader":
        before = {n: x.clone() for n, x in enumerate(row) if not x.is_xla}
        born = ops.full((), 0, "f32").serial
        update(row)
        written = reachable((cell(x).base.value for x in row if x.is_xla), lambda node: node.serial < born)
        calls = [node for node in written if node.op == "call" and node.serial > born]
        if len(_replays) >= _MOST_KEPT:
            _replays.clear()
        replays = _replays.setdefault(tuple((node.regions, node.source) for node in calls), {})
        numbers = [x for node in calls for x in node.operands if isinstance(x, Number)]
        return cls(before, {n: row[n].item() for n in before}, numbers, replays, [])  # type: ignore[arg-type]

    def _rehearsed(self, update: Update, row: Row, values: Sequence[Node]) -> tuple[Replay, list[int]]:
        inputs = [ops.parameter(x.type) for x in values]
        with rehearsing() as rehearsal:
            given = iter(inputs)
            row = [
                wrap(next(given)) if x.is_xla else self.counts_before[n].clone() for n, x in enumerate(row)
            ]
            update(row)
        written = [n for n, x in enumerate(row) if x.is_xla and cell(x).version]
        written.sort(key=lambda n: cell(row[n]).value.serial)
        return Replay(inputs, [read(row[n]) for n in written], rehearsal.counts), written

    def repeat(self, update: Update, row: Row) -> None:
        values = [read(x) for x in row if x.is_xla]
        types = tuple([x.type for x in values])
        if types not in self.replays:
            self.replays[types] = self._rehearsed(update, row, values)
        replay, written = self.replays[types]
        for n, value in zip(written, replay(values + self.numbers), strict=True):
            write(row[n], value)
            self.written.append(row[n])
        for n, count in self.counts_after.items():
            row[n].fill_(count)


def _replaying(loop: Callable[..., None]) -> Callable[..., None]:
    """Wrap a loop over weights, whose positional arguments are lists with an entry for each, or empty."""

    @wraps(loop)
    def replay(*lists: list[Any], **options: Any) -> None:
        if torch.compiler.is_compiling() or not lists[0] or not lists[0][0].is_xla:
            return loop(*lists, **options)
        if torch.is_grad_enabled() or not can_replay() or any(map(torch.is_tensor, options.values())):
            return loop(*lists, **options)
        filled = [entries for entries in lists if entries]

        def update(row: Row) -> None:
            singles = iter(boxes := [[x] for x in row])
            loop(*(next(singles) if entries else entries for entries in lists), **options)
            row[:] = (x for (x,) in boxes)  # It may have made a state.

        leaders: dict[Hashable, _Leader] = {}
        with live.lock:
            for index, row in enumerate(map(list, zip(*filled, strict=True))):
                if (kind := _kind(row)) is None:
                    update(row)
                    for entries, x in zip(filled, row, strict=True):
                        entries[index] = x
                elif kind in leaders:
                    leaders[kind].repeat(update, row)
                else:
                    leaders[kind] = _Leader.of(update, row)
            for leader in leaders.values():
                torch.autograd.graph.increment_version(leader.written)

    return replay


@cache
def install() -> None:
    patches.wrap(_replaying, *patches.OPTIMIZER_LOOPS)
