"""Explain recompiles: why a graph is compiled although a similar one already was."""

from collections import OrderedDict
from collections.abc import Hashable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from localneuron import events
from localneuron.compiler.program import Program
from localneuron.errors import BACKWARD, Source, is_library, user_source, warn
from localneuron.events import EventBus
from localneuron.graph.attributes import Literal
from localneuron.graph.types import Shape
from localneuron.observe import stack, step_parts

_MOST_REMEMBERED = 64
_MOST_SUMMARIES = 256
# A first step, a last batch and an evaluation each add a graph in any healthy job.
_VARIANTS_BEFORE_WARNING = 3
_GROWTHS_BEFORE_WARNING = 4
_VARIANTS_OF_A_PART = 4  # A part starts or continues a gradient sum, in step 1 or later.
_MOST_ATTRIBUTES = 64  # Of one line.
_FIX_CONSTANT = "Pass what changes as a tensor, and keep sizes fixed."
_FIX_BRANCH = "Take the same path in every step: compute both sides, and choose with torch.where or a mask."
# The sequences that `generate` builds grow with each token, which no padding of the batch can change.
GENERATE_FIXES = {
    "generate": 'Pass cache_implementation="static", prompts padded to one length, and a logits '
    "processor that calls xm.mark_step(). Some shapes still grow with each token, so serve the model with "
    "NxD Inference.",
    "static generate": "The cache is static already, and no option stops generate from growing its token ids "
    "and masks. Serve the model with NxD Inference, or write a decode loop over tensors of fixed shape.",
}


class _Summary(NamedTuple):
    inputs: list[tuple[Shape, Source | None]]  # With the line that first uses each.
    lines: dict[Source | None, int]  # A hash of each line's shapes and constants.
    operators: int
    name: str
    step: int
    attributes: dict[Source | None, list[tuple[str, Any]]]  # The start of what each hash covers.

    @property
    def places(self) -> dict[tuple, Source]:
        return {source[:2]: source for source in reversed(self.lines) if source}

    @property
    def shapes(self) -> set[Shape]:
        return {shape for shape, _ in self.inputs if shape}

    @property
    def has_backward(self) -> bool:
        return any(source and source.module == BACKWARD for source in self.lines)


@dataclass
class _Family:
    """The graphs that were recorded from one set of lines."""

    latest: _Summary
    part: Hashable
    variants: int = 1
    growths: int = 0  # Since the last step.
    has_warned: bool = False
    graphs: int = 1


class _Reason(NamedTuple):
    change: str
    cause: str
    fix: str
    source: Source | None


def _summarise(program: Program, name: str, step: int, in_detail: bool) -> _Summary:
    graph = program.graph
    lines: dict[Source | None, int] = {}
    for node in graph.nodes:
        lines[node.source] = hash((lines.get(node.source), node.op, node.type, *node.attrs.values()))
    inputs = [(x.shape, next((user.source for user in graph.users[x]), None)) for x in graph.inputs]
    attributes: dict[Source | None, list[tuple[str, Any]]] = {}
    for node in graph.nodes if in_detail else ():
        if len(known := attributes.setdefault(node.source, [])) < _MOST_ATTRIBUTES:
            known += [*node.attrs.items(), *([] if node.is_tuple else [("shape", node.shape)])]
    return _Summary(inputs, lines, len(graph.nodes), name, step, attributes)


def _paired_inputs(old: _Summary, new: _Summary) -> list[tuple[Shape, Shape, Source | None]]:
    """Pair two graphs' inputs. If their number differs, as with new optimizer state, pair them by line."""
    if len(old.inputs) == len(new.inputs):
        return [(before, *after) for (before, _), after in zip(old.inputs, new.inputs, strict=True)]
    shapes: dict[Source | None, tuple[list[Shape], list[Shape]]] = {}
    for side, summary in enumerate((old, new)):
        for shape, source in summary.inputs:
            shapes.setdefault(source, ([], []))[side].append(shape)
    alike = ((source, sides) for source, sides in shapes.items() if len(sides[0]) == len(sides[1]))
    return [(before, after, source) for source, sides in alike for before, after in zip(*sides, strict=True)]


def _changed_shape(old: _Summary, new: _Summary) -> _Reason | None:
    for before, after, source in _paired_inputs(old, new):
        if before != after and len(before) == len(after):
            dim = next(d for d in range(len(after)) if before[d] != after[d])
            cause = f"dimension {dim} of an input changed from {before[dim]} to {after[dim]}"
            fix = (
                "Pad every batch to one shape, or to a few, in the collator. Drop a last batch that is short."
            )
            return _Reason("shape", f"{cause} (shape {list(before)}, then {list(after)})", fix, source)
    return None


def _changed_attribute(old: _Summary, new: _Summary, source: Source) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, Literal):
            return str(value.array.tolist())[:80] if value.type.size <= 8 else "a table"
        return str(list(value) if isinstance(value, tuple) else value)[:80]

    pairs = zip(old.attributes.get(source, ()), new.attributes.get(source, ()), strict=False)
    for (name, before), (other, after) in (pair for pair in pairs if pair[0] != pair[1]):
        return f" ({name.replace('_', ' ')} {shown(before)}, then {shown(after)})" if name == other else ""
    return ""


def _changed_line(old: _Summary, new: _Summary) -> _Reason | None:
    for source, content in new.lines.items():
        if source and old.lines.get(source) != content:
            cause = f"a size, an offset or a constant of {source.operator or 'an operator'} changed"
            return _Reason("constant", cause + _changed_attribute(old, new, source), _FIX_CONSTANT, source)
    return None


def _overlap(a: Set, b: Set) -> float:
    return len(a & b) / len(a | b) if a or b else 1


class Recompiles:
    """An observer that compares each new graph with the earlier ones."""

    def __init__(self, bus: EventBus) -> None:
        self._bus, self._steps = bus, 0
        self._families: OrderedDict[int, _Family] = OrderedDict()
        self._summaries = OrderedDict[str, tuple[_Summary, Hashable]]()  # With their step parts, by name.
        self._seen: set[str] = set()  # The names of the graphs that have come up since `start_afresh`.
        bus.subscribe(self._forget_growth, events.Step)

    def _forget_growth(self, _: events.Step) -> None:
        for family in self._families.values():
            family.growths = 0
        self._steps += 1

    def _record(self, old: _Summary, new: _Summary, reason: _Reason, may_be_warm_up: bool = False) -> None:
        self._bus.record(events.Recompile(new.name, old.name, *reason, may_be_warm_up))

    def _record_branch(self, new: _Summary, part: Hashable) -> None:
        """Compare with the nearest graph of the same kind, if they share most lines and inputs."""
        places = new.places
        alike = (family.latest for family in reversed(self._families.values()) if family.part == part)
        peers = (summary for summary in alike if summary.has_backward == new.has_backward)
        old = max(peers, key=lambda old: _overlap(old.places.keys(), places.keys()), default=None)
        if (
            old is None
            or min(_overlap(old.places.keys(), places.keys()), _overlap(old.shapes, new.shapes)) < 0.5
        ):
            return
        before = old.places
        added = [source for place, source in places.items() if place not in before]
        gone = [source for place, source in before.items() if place not in places]
        cause = f"this line {'ran' if added else 'did not run'}, unlike in an earlier step"
        self._record(
            old, new, _Reason("branch", cause, _FIX_BRANCH, min(added or gone)), may_be_warm_up=not added
        )

    def explain(self, program: Program, name: str) -> str:
        """Say how a graph differs from an earlier one from the same lines. Warn once if it keeps on."""
        self._summaries[name] = known = (
            _summarise(program, name, self._steps, bool(self._bus.journal)),
            step_parts.current.get(),
        )
        while len(self._summaries) > _MOST_SUMMARIES:
            self._summaries.popitem(last=False)
        return self._explain(*known)

    def start_afresh(self) -> None:
        """Compare later graphs only with each other, so that earlier tests do not count."""
        self._families.clear()
        self._seen.clear()

    def explain_again(self, name: str) -> None:
        """Count a graph that was compiled before `start_afresh` as new when it first runs again."""
        if name not in self._seen and name in self._summaries:
            summary, part = self._summaries[name]
            self._explain(summary._replace(step=self._steps), part)

    def _explain(self, new: _Summary, part: Hashable) -> str:
        self._seen.add(new.name)
        key = hash((part, frozenset(source[:2] for source in new.lines if source)))
        family = self._families.get(key)
        if family is None:
            if self._bus.journal:
                self._record_branch(new, part)
            self._families[key] = _Family(new, part)
            while len(self._families) > _MOST_REMEMBERED:
                self._families.popitem(last=False)
            return ""
        self._families.move_to_end(key)
        old, family.latest = family.latest, new
        family.graphs += 1
        is_settled = part is None or family.graphs > _VARIANTS_OF_A_PART
        reason = _changed_shape(old, new)
        if reason is None and new.operators == old.operators:
            reason = _changed_line(old, new)
        if reason:
            self._record(old, new, reason)
        elif is_settled and new.step != old.step and (other := _changed_line(old, new)):
            cause = (
                f"this line's operators changed, and the graph went from {old.operators} to {new.operators}"
            )
            self._record(old, new, other._replace(cause=cause), may_be_warm_up=family.graphs == 2)
        if reason:
            family.variants += 1
        elif new.operators > old.operators:
            family.growths += 1
            cause = f"the graph grew from {old.operators} operators to {new.operators}"
            reason = _Reason("growth", cause, "Call xm.mark_step() at the end of each step.", None)
            if new.step == old.step:
                self._record(old, new, reason._replace(source=user_source()))
        else:
            return ""
        too_many = family.variants >= _VARIANTS_BEFORE_WARNING or family.growths >= _GROWTHS_BEFORE_WARNING
        if too_many and not family.has_warned:
            family.has_warned = True
            text = "The same lines keep being compiled again, and on the device each compile can take minutes"
            is_in_generate = (
                reason.source is None or is_library(reason.source.file) or reason.change == "shape"
            )
            fix = GENERATE_FIXES.get(stack.driver(), reason.fix) if is_in_generate else reason.fix
            warn(text, cause=reason.cause, fix=fix, source=reason.source, topic="recompile")
        return f"{reason.cause}, at {reason.source}" if reason.source else reason.cause
