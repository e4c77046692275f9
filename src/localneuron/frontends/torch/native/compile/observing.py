"""Tell `localneuron check` of Dynamo's graph breaks and recompiles, and of what each costs."""

import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from localneuron import events
from localneuron.device.simulation import Simulation
from localneuron.errors import Source, is_internal, own_source, user_source
from localneuron.frontends.torch.native import runtime
from localneuron.observe import stack
from localneuron.simulations import current_events, current_simulation

_COMPILED_CALL = "/torch/_dynamo/eval_frame.py", "compile_wrapper"
_LONGEST_REASON = 300
_OUR_HOOK = (
    "`_watch_optimizers."  # Only a check has it, and PyTorch breaks around an optimizer's step anyway.
)

_FIX_READ = "Read the value outside the compiled region, and choose between tensors with torch.where."
_FIX_SHAPES = "Pad the inputs to one shape, or to a few, and drop or pad the last batch."
_FIX_VALUE = (
    "Pass a number that changes as a tensor, and build any lazy state before the first compiled call."
)
# The first fix whose pattern is in Dynamo's reason is used.
_FIXES = (
    (
        "Neuron backend.*(more than|or more)",
        "Keep it under that limit, or move it out of the compiled region.",
    ),
    ("Neuron backend", "Use operators that compile, or move this call out of the compiled region."),
    (r"Data-dependent|\.item\(\)|tolist|Data dependent", _FIX_READ),
    ("Dynamic shape", "Keep the shape fixed and mask the values instead, with torch.where."),
    ("print|[Ll]ogg", "Print or log outside the compiled region."),
    ("", "Move this line out of the compiled region. fullgraph=True raises at each break, with its details."),
)


def _break_at(message: str, frames: Sequence[traceback.FrameSummary]) -> events.GraphBreak | None:
    """Describe a break, unless it is PyTorch's own, ours, or one that the program asks for."""
    frame = next((x for x in reversed(frames) if not is_internal(x.filename)), None)
    if _OUR_HOOK in message:
        return None
    if frame is None or re.search(
        r"_dynamo\.graph_break\(\)|compiler\.disable\(\)", message.partition("\n")[0]
    ):
        return None
    explained = re.search(r"Explanation: (.*)", message)
    reason = (explained[1] if explained else message.partition("\n")[0])[:_LONGEST_REASON]
    fix = next(fix for pattern, fix in _FIXES if re.search(pattern, message.partition("Hint:")[0]))
    return events.GraphBreak(Source(frame.filename, frame.lineno or 0), "split", reason.strip(), fix)


def _compiled_call() -> FrameType | None:
    return stack.outermost_call([_COMPILED_CALL])


def _call_site() -> Source | None:
    """Return the line that called the compiled function."""
    frame = _compiled_call()
    return frame and (user_source(frame) or own_source(frame))


def _charge(found: events.GraphBreak, seconds: float, operators: int) -> None:
    """Journal a cost of a break. The first in each call of a compiled function also counts that call."""
    frame = _compiled_call()
    seen = stack.notes_of(frame).setdefault("breaks", set()) if frame else {found}
    calls = int(found not in seen)
    seen.add(found)
    current_events().record(found._replace(calls=calls, seconds=seconds, operators=operators))


class _EagerWork:
    """Charges each eager operator inside a compiled function to the break that left it out of a graph."""

    def __init__(self, simulation: Simulation) -> None:
        self.by_line: dict[tuple[str, int], events.GraphBreak] = {}
        self.by_function: dict[CodeType, events.GraphBreak] = {}  # Those that Dynamo has given up on.
        self._watching = ExitStack()
        self._watching.enter_context(runtime.current().watching(self._launched))

    def _launched(self, plan: runtime.Plan, source: Source | None) -> None:
        if plan.work.kind == "graph" or not current_events().journal:
            return
        found = None
        for frame, line in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if found and code.co_name == _COMPILED_CALL[1]:
                return _charge(found, plan.work.cost.total_seconds, 1)
            found = found or self.by_function.get(code) or self.by_line.get((code.co_filename, line))


@dataclass
class Traced:
    """One frame that Dynamo is tracing for this backend."""

    code: CodeType
    uses_device: bool
    failed_guards: list[str] = field(default_factory=list)  # Of its earlier graphs, the latest first.
    latest_break: events.GraphBreak | None = None

    def note_break(self, message: str, frames: Sequence[traceback.FrameSummary]) -> None:
        if current_events().journal and (found := _break_at(message, frames)):
            self.latest_break = found

    def give_up(self, is_at_limit: bool) -> None:
        """Note that the whole function runs in eager mode from now on."""
        if not current_events().journal:
            return
        found = self.latest_break and self.latest_break._replace(effect="skipped")
        if is_at_limit and self.failed_guards:
            change, reason = _changed(self.failed_guards[0])
            fix = f"{_FIX_SHAPES if change == 'shape' else _FIX_VALUE} Or raise recompile_limit."
            found = events.GraphBreak(_call_site(), "limit", reason, fix)
        self.latest_break = None
        if found:
            current_simulation().cache(_EagerWork).by_function[self.code] = found


class _Thread(threading.local):
    traced: Traced | None = None


_thread = _Thread()


def current() -> Traced | None:
    return _thread.traced


@contextmanager
def tracing(code: CodeType, uses_device: bool) -> Iterator[Traced]:
    outer, _thread.traced = _thread.traced, (traced := Traced(code, uses_device))
    try:
        yield traced
    finally:
        _thread.traced = outer
    if (found := traced.latest_break) and found.source and traced.uses_device:
        current_simulation().cache(_EagerWork).by_line[found.source[:2]] = found
        _charge(found, 0.0, 0)


def _changed(guard: str) -> tuple[str, str]:
    """Classify a failed guard, and say what it means."""
    text = re.sub(r"^\d+/\d+: |\s+#.*", "", guard.partition("\n")[0]).strip()
    if size := re.search(r"tensor '(.*)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)", text):
        return "shape", f"dimension {size[2]} of {size[1]} changed from {size[3]} to {size[4]}"
    change = "shape" if re.search("(rank|stride) mismatch", text) else "constant"
    return change, f"Dynamo's guard failed: {text[:_LONGEST_REASON]}"


@dataclass
class Origin:
    """Why Dynamo made a graph: the break that ends it, and the guard whose failure led to it."""

    ended_by: events.GraphBreak | None = None
    failed_guard: str = ""
    call_site: Source | None = None

    def launched(self, seconds: float) -> None:
        """Without the break, this graph and the next would be one launch."""
        if self.ended_by and current_events().journal:
            _charge(self.ended_by, seconds, 0)

    def compiled(self, name: str) -> None:
        # Training and evaluation need a graph each, whatever the program does.
        if not self.failed_guard or re.search(r"grad_mode|\.training\b", self.failed_guard):
            return
        change, cause = _changed(self.failed_guard)
        fix = _FIX_SHAPES if change == "shape" else _FIX_VALUE
        current_events().record(events.Recompile(name, "", change, cause, fix, self.call_site, False))


def origin_of(graph: Any) -> Origin:
    if (traced := current()) is None:
        return Origin()
    traced.uses_device = True
    reason = getattr(graph, "compile_subgraph_reason", None)
    ended_by = traced.latest_break if reason and reason.graph_break else None
    frame = _compiled_call() if traced.failed_guards and current_events().journal else None
    # One change in a call makes Dynamo trace each part of a broken graph again.
    if frame is None or stack.notes_of(frame).setdefault("recompiled", id(graph)) != id(graph):
        return Origin(ended_by)
    return Origin(ended_by, traced.failed_guards[0], _call_site())
