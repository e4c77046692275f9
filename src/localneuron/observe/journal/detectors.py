"""Detect and journal NaNs, infinities, gradient underflow and lost weight updates in an execution."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import asdict, dataclass, field
from functools import cached_property

import numpy as np

from localneuron import settings
from localneuron.device.executions import WEIGHT, Tag, Tags, view_of
from localneuron.observe.journal.entries import Entry, JournalWriter
from localneuron.observe.numerics import nonfinite, training
from localneuron.observe.numerics.nonfinite import Birth, Worst
from localneuron.observe.numerics.step_structure import Update, is_backward
from localneuron.observe.numerics.study import Arguments, Study
from localneuron.observe.numerics.training import Weight

_MOST_REMEMBERED_PASSES = 4  # Backward passes whose update is left to a later graph.
_FINGERPRINT_ELEMENTS = 32


@dataclass(eq=False)
class StudiedGraph:
    """What one journal knows of a graph."""

    name: str
    study: Study
    executions: int = 0
    has_failed: bool = False  # The host cannot run it again.
    admitted: dict["GraphQuota", bool] = field(default_factory=dict)


class GraphQuota:
    """Each graph that a study takes up is built again, so a process has only so many studied."""

    def __init__(self, most: int, most_alike: int) -> None:
        self._most, self._most_alike = most, most_alike
        self._taken: Counter[Hashable] = Counter()

    def admits(self, subject: StudiedGraph) -> bool:
        """Graphs are alike if they come from the same lines, and so differ only in their shapes."""
        if self not in subject.admitted:
            subject.admitted[self] = self._taken.total() < self._most and self._takes(subject.study)
        return subject.admitted[self]

    def _takes(self, study: Study) -> bool:
        kind = study.device, frozenset(node.source for node in study.graph.nodes)
        if has_room := self._taken[kind] < self._most_alike:
            self._taken[kind] += 1
        return has_room


@dataclass
class StudiedExecution:
    """One execution. Number 0 is a trace's example."""

    subject: StudiedGraph
    number: int
    inputs: Callable[[], Arguments]
    outputs: list[np.ndarray]
    tags_of: Callable[[], Tags] = lambda: Tags({}, {})
    exchanged: list[np.ndarray] = field(default_factory=list)
    is_stochastic: bool = False

    @property
    def study(self) -> Study:
        return self.subject.study

    @property
    def is_due(self) -> bool:
        """Values change as a job goes on, so executions 1, 2, 4, 8 and so on are measured."""
        return self.number.bit_count() == 1

    @cached_property
    def arguments(self) -> Arguments:
        return self.inputs()[: self.study.parameters] + self.study.replayed(self.exchanged)

    @cached_property
    def tags(self) -> Tags:
        return self.tags_of()

    def input(self, position: int) -> np.ndarray:
        return view_of(self.arguments[position])


class NonFiniteDetector:
    def __init__(self, book: Callable[[], JournalWriter]) -> None:
        self._book = book
        # Masks are common, and must not use up the studies that a NaN needs.
        self._for_masks, self._for_others = GraphQuota(16, 2), GraphQuota(64, 8)
        self._latest: Entry | None = None  # The birth of what later graphs are given.
        self._settled: dict[StudiedGraph, Entry] = {}  # The graphs that no later execution can make worse.
        self.scales_loss = False

    def hear(self, seen: StudiedExecution, worst: dict[int, Worst], weights: Collection[int]) -> Entry | None:
        """`worst` is for the outputs that are not finite, and `weights` are the outputs that are trained."""
        subject = seen.subject
        if subject in self._settled:
            return self._settled[subject]
        is_mask = max(worst.values()) == Worst.MINUS_INFINITY
        if not (self._for_masks if is_mask else self._for_others).admits(subject):
            skipped = {"kind": "skipped", "graph": subject.name, "what": "infinities" if is_mask else "NaNs"}
            self._book().add(("skipped", subject.name, is_mask), lambda: skipped)
            return None
        entry = self._by_rounding(seen, worst, weights) or self._in_program(seen, worst, weights)
        if entry is None:
            return None
        if entry["cause"] != "input":
            self._latest = entry
        elif self._latest:
            if not entry["spoils_weights"]:
                return None
            entry = self._latest | {key: entry[key] for key in ("graph", "tensor", "spoils_weights")}
        key = "nonfinite", subject.name, entry["cause"], entry["spoils_weights"], entry["is_backward"]
        self._book().add((*key, bool(seen.number), entry["has_nan"]), lambda: entry)
        if seen.number and (entry["spoils_weights"] or is_certain_overflow(entry)):
            self._settled[subject] = entry
        return entry

    def _by_rounding(
        self, seen: StudiedExecution, worst: dict[int, Worst], weights: Collection[int]
    ) -> Entry | None:
        study, arguments = seen.study, seen.arguments
        if not (indices := nonfinite.overflowed(study, arguments, seen.outputs, worst)):
            return None
        spoiled = [index for index in indices if index in weights]
        entry = _nonfinite_entry(
            seen, nonfinite.birth_by_rounding(study, arguments, indices), indices, spoiled, worst
        )
        is_expected = self.scales_loss and entry["is_backward"] and not spoiled
        if entry["cause"] == "rounding" and not is_expected:
            fix = nonfinite.fix_for(study, arguments, indices)
            entry["fix"] = fix and fix._asdict()
        return entry

    def _in_program(
        self, seen: StudiedExecution, worst: dict[int, Worst], weights: Collection[int]
    ) -> Entry | None:
        """An infinity that fp32 has too matters only as a gradient or a weight."""
        study = seen.study
        spoiled = [index for index in worst if index in weights and worst[index] > Worst.MINUS_INFINITY]
        indices = spoiled or [index for index in worst if worst[index] == Worst.NAN]
        indices = indices or [
            index for index in worst if study.graph.outputs[index] in study.anatomy.backward
        ]
        if not indices:
            return None
        # An infinite input is taken for a mask, unless an earlier graph is known to have made one.
        is_inherited = self._latest is not None and (bool(spoiled) or self._latest["cause"] == "rounding")
        birth = nonfinite.birth_in_program(study, seen.arguments, indices, is_inherited)
        return birth and _nonfinite_entry(seen, birth, indices, spoiled, worst)


def is_certain_overflow(entry: Entry) -> bool:
    """A gradient's is not, since a loss scaler expects some, and then skips the step."""
    return entry["cause"] == "rounding" and (entry["spoils_weights"] or not entry["is_backward"])


def _nonfinite_entry(
    seen: StudiedExecution, birth: Birth, indices: list[int], spoiled: list[int], worst: dict[int, Worst]
) -> Entry:
    tag = seen.tags.outputs.get((spoiled or indices)[0])
    given = None if birth.position is None else seen.tags.inputs.get(birth.position)
    return {
        "kind": "nonfinite",
        "graph": seen.subject.name,
        "execution": seen.number,
        "cause": birth.cause,
        "source": birth.node.source,
        "is_backward": is_backward(birth.node.source),
        "peak": birth.peak if birth.peak < float("inf") else None,
        "has_nan": any(worst[index] == Worst.NAN for index in indices),
        "tensor": str(tag) if tag else "a weight" if spoiled else "a result",
        "given_in": str(given) if given else "an input",
        "spoils_weights": bool(spoiled),
        "fix": None,
    }


def _fingerprint(array: np.ndarray) -> Hashable:
    return array.shape, array.dtype, array.reshape(-1)[:_FINGERPRINT_ELEMENTS].tobytes()


class TrainingDetector:
    def __init__(self, book: Callable[[], JournalWriter]) -> None:
        self._book = book
        self._for_updates, self._for_gradients = GraphQuota(16, 4), GraphQuota(8, 2)
        # Where no optimizer names the weights, they are known again by their values.
        self._differentiated: deque[set[Hashable]] = deque(maxlen=_MOST_REMEMBERED_PASSES)
        self._has_moved = False
        self._rates: dict[str, float] = {}  # The last that was measured, where no optimizer tells it.
        self._fixes: dict[Hashable, Entry] = {}
        self._order = itertools.count()

    def wants(self, seen: StudiedExecution) -> bool:
        """Whether to look for updates. Once a weight has moved, only some executions are measured."""
        return seen.is_due or not self._has_moved

    def weights_in(self, seen: StudiedExecution) -> list[Weight]:
        """Those that this execution updates."""
        anatomy, outputs = seen.study.anatomy, seen.study.graph.outputs
        sums = [update for update in anatomy.sums if update.new < len(seen.outputs)]
        tags = {u: seen.tags.outputs.get(u.new) or seen.tags.inputs.get(u.old) or Tag(WEIGHT) for u in sums}
        sums = [update for update in sums if tags[update].role == WEIGHT]

        def is_trained(update: Update) -> bool:
            if tags[update].optimizer is not None and update.new in seen.tags.outputs:
                return True
            if anatomy.backward:
                return outputs[update.new] in anatomy.from_backward and update.old in anatomy.differentiated
            return any(_fingerprint(seen.input(update.old)) in marks for marks in self._differentiated)

        # The gradient of a linear loss does not rest on the weights. But beside others, these are averages.
        named = [u for u in sums if tags[u].name and outputs[u.new] in anatomy.from_backward]
        found = list(filter(is_trained, sums)) or named
        return [Weight(u, tags[u], seen.input(u.old), seen.outputs[u.new]) for u in found]

    def hear(self, seen: StudiedExecution, weights: list[Weight], is_finite: bool) -> None:
        study = seen.study
        if study.anatomy.backward and not weights and not seen.is_stochastic:
            self._differentiated.append({_fingerprint(seen.input(i)) for i in study.anatomy.differentiated})
        if study.anatomy.backward and seen.is_due and is_finite and study.has_short_range:
            self._measure_gradients(seen)
        if not weights:
            return
        self._note_movement(seen, weights)
        if not seen.is_due or not is_finite or seen.is_stochastic:
            return
        groups: dict[str, list[Weight]] = {}
        for weight in weights:
            if not weight.tag.rate or weight.tag.rate.value:
                by_line = weight.tag.optimizer is None and weight.update.source
                groups.setdefault(str(by_line[:2] if by_line else weight.tag.optimizer), []).append(weight)
        for group, members in groups.items():
            if training.can_lose(study, members) and self._admits(self._for_updates, seen, "updates"):
                self._measure_updates(seen, group, members)

    def _admits(self, allowance: GraphQuota, seen: StudiedExecution, what: str) -> bool:
        if not (is_admitted := allowance.admits(seen.subject)):
            entry = {"kind": "skipped", "graph": seen.subject.name, "what": what}
            self._book().add(("skipped", seen.subject.name, what), lambda: entry)
        return is_admitted

    def _note_movement(self, seen: StudiedExecution, weights: list[Weight]) -> None:
        if self._has_moved:
            return
        rates = [weight.tag.rate for weight in weights]
        is_warming = any(rate and (rate.is_rising or rate.peak > rate.value > 0) for rate in rates)
        # These move a weight only now and then.
        is_gradual = seen.is_stochastic or any(seen.study.anatomy.is_compensated(w.update) for w in weights)
        self._has_moved = is_gradual or any(weight.has_moved for weight in weights)
        if self._has_moved:
            self._book().add("moved", lambda: {"kind": "moved"})
        elif not is_warming:
            is_idle = all(rate and not rate.value for rate in rates)
            entry = {"kind": "unmoved", "source": weights[0].update.source, "has_no_rate": is_idle}
            self._book().add(("unmoved", seen.subject.name, is_idle), lambda: entry)

    def _measure_gradients(self, seen: StudiedExecution) -> None:
        if not self._admits(self._for_gradients, seen, "gradients"):
            return
        if underflow := training.measure_underflow(seen.study, seen.arguments):
            entry = underflow._asdict() | {"fix": underflow.fix and underflow.fix._asdict()}
            entry |= {"kind": "underflow", "graph": seen.subject.name}
            self._book().add(("underflow", next(self._order)), lambda: entry)

    def _measure_updates(self, seen: StudiedExecution, group: str, weights: list[Weight]) -> None:
        loss = training.measure_updates(seen.study, seen.arguments, weights)
        is_rising = self._is_rising(seen, group, weights)
        if not loss.wanted:
            return
        entry = asdict(loss) | {
            "kind": "update",
            "graph": seen.subject.name,
            "group": group,
            "narrowed_by": next((s.name for s in (settings.USE_BF16, settings.DOWNCAST_BF16) if s.get()), ""),
            "source": weights[0].update.source,
            "is_rising": is_rising,
        }
        if loss.lost >= training.NOTABLE_SHARE * loss.wanted:
            entry |= self._fixes_for(seen, group, weights)
        self._book().add(("update", next(self._order)), lambda: entry)

    def _is_rising(self, seen: StudiedExecution, group: str, weights: list[Weight]) -> bool:
        """Whether this step is part of a warm-up whose end is not known."""
        if rates := [weight.tag.rate for weight in weights if weight.tag.rate]:
            return any(rate.is_rising for rate in rates)
        if (node := seen.study.anatomy.rate_of(weights[0].update)) is None:
            return False
        rate = abs(float(seen.study.run(seen.study.exact, [node], seen.arguments)[0].item()))
        before, self._rates[group] = self._rates.get(group, rate), rate
        return rate > before

    def _fixes_for(self, seen: StudiedExecution, group: str, weights: list[Weight]) -> Entry:
        study, arguments = seen.study, seen.arguments
        fixes = self._fixes.setdefault(group, {"stochastic": None, "fix": None})
        if fixes["stochastic"] is None:
            fixes["stochastic"] = training.kept_by_stochastic_rounding(study, arguments, weights)
        if fixes["fix"] is None and study.device.options.auto_cast == "all":
            fix = training.fix_for_cast(study, arguments, weights)
            fixes["fix"] = fix and fix._asdict()
        return fixes
