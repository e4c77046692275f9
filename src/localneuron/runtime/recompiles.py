"""Say why a graph is compiled when one like it already has been."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from localneuron import events
from localneuron.compiler.program import Program
from localneuron.errors import Source, warn
from localneuron.graph.types import Shape

_MOST_REMEMBERED = 64
# A first step, a last batch and an evaluation each add a graph in any healthy job.
_VARIANTS_BEFORE_WARNING = 3
_GROWTHS_BEFORE_WARNING = 4


class _Sketch(NamedTuple):
    inputs: list[tuple[Shape, Source | None]]  # With the line that first uses each.
    lines: dict[Source | None, int]  # A hash of each line's shapes and constants.
    operators: int


@dataclass
class _Family:
    """The graphs that were recorded from one set of lines."""

    latest: _Sketch
    variants: int = 1
    growths: int = 0  # Since the last step.
    has_warned: bool = False


class _Reason(NamedTuple):
    cause: str
    fix: str
    source: Source | None


_families: OrderedDict[int, _Family] = OrderedDict()


def _forget_growth(event: events.Event) -> None:
    if isinstance(event, events.Step):
        for family in _families.values():
            family.growths = 0


events.subscribe(_forget_growth)


def _sketch(program: Program) -> _Sketch:
    graph = program.graph
    lines: dict[Source | None, int] = {}
    for node in graph.nodes:
        lines[node.source] = hash((lines.get(node.source), node.op, node.type, *node.attrs.values()))
    inputs = [(x.shape, next((user.source for user in graph.users[x]), None)) for x in graph.inputs]
    return _Sketch(inputs, lines, len(graph.nodes))


def _changed_shape(old: _Sketch, new: _Sketch) -> _Reason | None:
    for (before, _), (after, source) in zip(old.inputs, new.inputs, strict=True):
        if before != after and len(before) == len(after):
            dim = next(d for d in range(len(after)) if before[d] != after[d])
            cause = f"dimension {dim} of an input changed from {before[dim]} to {after[dim]}"
            fix = "Pad every batch to one shape, or to a few."
            return _Reason(f"{cause} (shape {list(before)}, then {list(after)})", fix, source)
    return None


def _changed_line(old: _Sketch, new: _Sketch) -> _Reason | None:
    for source, content in new.lines.items():
        if source and old.lines.get(source) != content:
            cause = f"a size, an offset or a constant of {source.operator or 'an operator'} changed"
            return _Reason(cause, "Pass what changes as a tensor, and keep sizes fixed.", source)
    return None


def explain(program: Program) -> str:
    """Empty if no earlier graph came from the same lines. Warns once about lines that keep compiling."""
    new = _sketch(program)
    key = hash(frozenset(source[:2] for source in new.lines if source))
    family = _families.get(key)
    if family is None:
        _families[key] = _Family(new)
        while len(_families) > _MOST_REMEMBERED:
            _families.popitem(last=False)
        return ""
    _families.move_to_end(key)
    old, family.latest = family.latest, new
    reason = _changed_shape(old, new) if len(old.inputs) == len(new.inputs) else None
    if reason is None and new.operators == old.operators:
        reason = _changed_line(old, new)
    if reason:
        family.variants += 1
    elif new.operators > old.operators:
        family.growths += 1
        cause = f"the graph grew from {old.operators} operators to {new.operators}"
        reason = _Reason(cause, "Call xm.mark_step() at the end of each step.", None)
    else:
        return ""
    too_many = family.variants >= _VARIANTS_BEFORE_WARNING or family.growths >= _GROWTHS_BEFORE_WARNING
    if too_many and not family.has_warned:
        family.has_warned = True
        text = "The same lines keep being compiled again, and on the device each compile can take minutes"
        warn(text, cause=reason.cause, fix=reason.fix, source=reason.source)
    return f"{reason.cause}, at {reason.source}" if reason.source else reason.cause
