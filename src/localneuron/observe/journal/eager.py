"""Journal an eager device's operators.

They are grouped into stretches, each of which is journaled as a graph is: one call of a model, or what runs
between two calls. So steps, requests, prices and budgets mean the same for eager and for compiled work.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from localneuron import events
from localneuron.compiler.cost import Machine
from localneuron.device.eager import Operated, Paused, Work
from localneuron.errors import BACKWARD, Source, is_library
from localneuron.observe import stack
from localneuron.observe.journal.entries import Entry, JournalWriter, Plan
from localneuron.targets import releases
from localneuron.targets.chips import FIXED_CODE_BYTES
from localneuron.targets.instances import INSTANCE_TYPES

_FIX_SHAPES = "Pad the inputs to one shape, or to a few, and drop or pad the last batch."
_GENERATE_FIXES = {
    "generate": 'Pass cache_implementation="static", and pad the prompts to one length, or to a few.',
    "static generate": "The tokens so far grow in eager mode even with a static cache. Pad the prompts to "
    "one length, and warm up with the longest output.",
}


class Stretch(NamedTuple):
    """A stretch that has ended."""

    graph: str
    has_matmuls: bool
    generates: bool  # It began inside a call of `generate`.


@dataclass
class _Recompile:
    """The operators that one pass of the program compiles for new shapes."""

    model: Hashable
    source: Source | None
    cause: str
    driver: str
    shape: tuple[int, ...]  # The first new one.
    operators: int = 0


class Eager:
    def __init__(
        self,
        plan: Plan,
        journal: Callable[[], JournalWriter],
        callers: stack.Callers,
        ended: Callable[[Stretch], None],
    ) -> None:
        self._plan, self._journal, self._callers, self._ended = plan, journal, callers, ended
        self._calls: Counter[Work] = Counter()
        self._first: Operated | None = None  # Of the stretch that is running.
        self._source: Source | None = None
        self._has_backward = self._generates = False
        self._passes: Counter[Hashable] = Counter()  # By model, and under None for the code between calls.
        self._places: dict[Hashable, tuple[int, Work]] = {}  # The pass that first ran an operator at a line.
        self._known: set[Work] = set()
        self._times: dict[str, dict[Work, float]] = {}  # By instance.
        self._recompile: _Recompile | None = None
        self._recompiles = 0
        self._has_computed = False  # A matmul has run since the last read.
        self._weight_shapes: set[tuple[int, ...]] = set()
        self._doubtful: dict[tuple[int, ...], list[Hashable]] = {}  # Recompiles outside any model, by shape.
        self._findings: list[Entry] = []  # About the stretch that is running, whose name is not yet known.

    def operated(self, event: Operated) -> None:
        work, first = event.work, self._first
        if first and first.call is not event.call:
            # What prepares a model for its first call, such as moving its weights, is no part of the job's
            # speed.
            is_new = event.call and not self._passes[event.call.model]
            if is_new and not first.call and not any(each.cost.flops for each in self._calls):
                self._first, self._calls = None, Counter()
            else:
                self.end_stretch()
        if self._first is None:
            self._begin(event)
        self._has_backward |= bool(event.source and event.source.module == BACKWARD)
        self._calls[work] += work.kind != "graph"  # A compiled graph is journaled when it executes.
        if work.kind == "fallback":
            self._note_fallback(work, event.source)
        elif work.kind == "execution":
            self._look_for_recompile(event)
        elif work.kind == "download" and event.call is None and (work.nbytes > 1 or self._has_computed):
            # A result ends a pass. A mere flag, such as whether an initialiser must draw again, is none.
            self._end_pass(None)
        self._has_computed = work.kind != "download" and (self._has_computed or bool(work.cost.flops))

    def weight_made(self, shape: tuple[int, ...]) -> None:
        """Take back what seemed recompiles, if they only prepared this weight."""
        for each in (shape, (*shape[:1], math.prod(shape[1:]))):  # Initialisers treat a weight as a matrix.
            self._weight_shapes.add(each)
            for key in self._doubtful.pop(each, ()):
                self._journal().add(key, dict, -1)

    def paused(self, event: Paused) -> None:
        self.end_stretch()
        self._end_pass(self._recompile.model if self._recompile and event.is_step else None)

    def add_finding(self, entry: Entry) -> None:
        self._findings.append(entry)

    def close(self) -> None:
        self.end_stretch()
        self._end_pass(self._recompile and self._recompile.model)

    def _begin(self, event: Operated) -> None:
        self._first, self._source, self._has_backward = event, stack.current_own_line(), False
        self._generates = bool(stack.outermost_call([stack.GENERATE]))
        if event.call:
            self._passes[None] += bool(self._passes[event.call.model])  # The program has come round again.
            self._end_pass(event.call.model)

    def _end_pass(self, model: Hashable) -> None:
        self._passes[model] += 1
        if (found := self._recompile) and found.model in (model, None):
            self._recompile = None
            if found.model is None and found.shape in self._weight_shapes:
                return  # A loop over the weights, to initialise or to log them, meets each shape once.
            self._recompiles += 1
            name, earlier = f"eager operators {self._recompiles + 1}", f"eager operators {self._recompiles}"
            cause = f"{found.cause}, so the device compiles {found.operators:,} more of its operators"
            # The fixes that `check` knows for `generate` are torch-xla's.
            fix = _GENERATE_FIXES.get(found.driver, _FIX_SHAPES)
            driver = "" if found.driver in _GENERATE_FIXES else found.driver
            event = events.Recompile(name, earlier, "shape", cause, fix, found.source, False)
            entry = {"kind": "recompile", "driver": driver, **event._asdict()}
            self._journal().add(("recompile", name), lambda: entry)
            if found.model is None:
                self._doubtful.setdefault(found.shape, []).append(("recompile", name))

    def _look_for_recompile(self, event: Operated) -> None:
        """A new shape is a recompile if the same line ran the same operator in an earlier pass."""
        work, source, model = event.work, event.source, event.call and event.call.model
        first, before = self._places.setdefault((model, source, work.name), (self._passes[model], work))
        if work in self._known:
            return
        self._known.add(work)
        if not self._recompile and first < self._passes[model] and not self._has_backward:
            if source and is_library(source.file):
                self._callers.recorded(source)
            change = f"takes {work.operands} where it took {before.operands}"
            change = "has other arguments than before" if work.operands == before.operands else change
            self._recompile = _Recompile(model, source, f"{work.name} {change}", stack.driver(), event.shape)
        if self._recompile:
            self._recompile.operators += 1

    def _note_fallback(self, work: Work, source: Source | None) -> None:
        key = work.name, source, self._callers.of(source)
        for kind, amount in (("fallback", 1), ("fallback time", round(work.cost.total_seconds * 1e9))):
            fields = {"kind": kind, "operator": work.name, "source": source, "is_eager": True}
            self._journal().add((kind, key), lambda: fields | {"driver": stack.driver()}, amount)  # noqa: B023

    def end_stretch(self) -> None:
        first, calls, findings = self._first, +self._calls, self._findings
        self._first, self._calls, self._findings = None, Counter(), []
        if first is None or not calls:
            return
        listed = sorted((work.name, work.operands, count) for work, count in calls.items())
        name = hashlib.sha256(repr(listed).encode()).hexdigest()[:16]
        self._journal().add(name, lambda: self._describe(name, first, calls))
        for entry in findings:
            self._journal().add(object(), lambda: entry | {"graph": name})  # noqa: B023
        self._ended(Stretch(name, any(work.cost.flops for work in calls), self._generates))

    def _machines(self, own: Machine) -> dict[str, Machine]:
        instances = map(INSTANCE_TYPES.__getitem__, self._plan.instances)
        return {
            x.name: Machine(x, own.lnc_size) if x.chip is own.instance.chip else Machine.of(x)
            for x in instances
        }

    def _seconds(self, first: Operated, calls: Counter[Work]) -> dict[str, float]:
        totals = {}
        for name, machine in self._machines(first.machine).items():
            other = None if machine.instance.chip is first.machine.instance.chip else machine
            times = self._times.setdefault(name, {})
            times |= {work: work.seconds_on(other) for work in calls.keys() - times.keys()}
            totals[name] = sum(count * times[work] for work, count in calls.items())
        return totals

    def seconds_so_far(self) -> dict[str, float]:
        """Predict the time of the stretch that is running, on each instance."""
        return self._seconds(self._first, self._calls) if self._first else {}

    def _describe(self, name: str, first: Operated, calls: Counter[Work]) -> Entry:
        rest = "backward pass and update" if self._has_backward else "operators"
        launched = [(work.cost, count) for work, count in calls.items() if work.kind == "execution"]
        seconds = self._seconds(first, calls)
        instances = {
            name: {
                "device_ms": seconds[name] * 1e3,
                "hbm_bytes": FIXED_CODE_BYTES * machine.lnc_size,  # The ledger's peak has the tensors.
                "lnc_size": machine.lnc_size,
            }
            for name, machine in self._machines(first.machine).items()
        }
        return {
            "kind": "graph",
            "id": name,
            "name": f"eager {first.call.name if first.call else rest}",
            "source": self._source,
            "release": releases.selected().full_name,
            "is_release_named": True,
            "compiled_by": releases.selected().name,
            "kernels": [],
            "flags": [],
            "is_lazy": True,
            "batch": None,
            "ranks": 1,
            "has_backward": self._has_backward,
            "flops": sum(cost.flops * count for cost, count in launched),
            "operators": calls.total(),
            "instructions": 0,  # The limit is on each operator's own graph.
            "host_bytes": 0,
            "instances": instances,
            "profile": None,
            "launches": sum(count for _, count in launched),
            "idle_ms": sum((cost.total_seconds - cost.device_seconds) * count for cost, count in launched)
            * 1e3,
        }
