"""Partition a framework's graph into segments that alternate between the CPU and the device."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Operator = TypeVar("Operator", bound=Hashable)


def segments(
    operators: Sequence[Operator],
    needs: Callable[[Operator], Iterable[Operator]],
    on_device: Callable[[Operator], bool],
) -> list[tuple[bool, list[Operator]]]:
    """Return the segments in order, each with whether it runs on the device.

    `operators` must be in topological order. A CPU operator joins the earliest segment that it can, and a
    device operator the latest. That way a side branch does not split the main path.
    """
    levels: dict[Operator, int] = {}  # Odd on the device.
    for operator in operators:
        level = max((levels.get(other, 0) for other in needs(operator)), default=0)
        levels[operator] = level + (level % 2 != on_device(operator))
    first_use: dict[Operator, int] = {}
    for operator in reversed(operators):
        if on_device(operator) and operator in first_use:
            levels[operator] = first_use[operator] - (first_use[operator] + 1) % 2
        for other in needs(operator):
            first_use[other] = min(levels[operator], first_use.get(other, levels[operator]))
    runs: dict[int, list[Operator]] = defaultdict(list)
    for operator in operators:
        runs[levels[operator]].append(operator)
    return [(level % 2 == 1, runs[level]) for level in sorted(runs)]
