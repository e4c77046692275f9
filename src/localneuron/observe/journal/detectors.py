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
from localneuron.observe.numerics.nonfinite import NonFinite, Origin
from localneuron.observe.numerics.step_structure import Update, is_backward
from localneuron.observe.numerics.study import Arguments, Study
from localneuron.observe.numerics.training import Weight

_MOST_REMEMBERED_PASSES = 4  # Backward passes whose update is left to a later graph.
_FINGERPRINT_ELEMENTS = 32


@dataclass(eq=False)
class StudiedGraph:
    """A graph whose numerics are studied, with its progress in one journal."""

    name: str
    study: Study
    flops: int = 0
    executions: int = 0
    has_failed: bool = False  # The host cannot run it again.
    allowed: dict["GraphQuota", bool] = field(default_factory=dict)

    @cached_property
    def training_lines(self) -> frozenset[Hashable]:
        """The lines that it differentiates, which a first step shares with the steady ones."""
        return frozenset(node.source[:2] for node in self.study.structure.backward if node.source)


class GraphQuota:
    """Limits how many graphs a process studies, since each study compiles its graph again."""

    def __init__(self, most: int, most_alike: int) -> None:
        self._most, self._most_alike = most, most_alike
        self._taken: Counter[Hashable] = Counter()

    def allows(self, studied: StudiedGraph) -> bool:
        """Return whether to study a graph. Graphs from the same lines share a smaller quota."""
        if self not in studied.allowed:
            studied.allowed[self] = self._taken.total() < self._most and self._takes(studied.study)
        return studied.allowed[self]

    def _takes(self, study: Study) -> bool:
        kind = study.device, frozenset(node.source for node in study.graph.nodes)
        if has_room := self._taken[kind] < self._most_alike:
            self._taken[kind] += 1
        return has_room


@dataclass
class StudiedExecution:
    """One execution of a studied graph. Number 0 is a trace's example."""

    studied: StudiedGraph
    number: int
    inputs: Callable[[], Arguments]
    outputs: list[np.ndarray]
    tags_of: Callable[[], Tags] = lambda: Tags({}, {})
    exchanged: list[np.ndarray] = field(default_factory=list)
    is_stochastic: bool = False

    @property
    def study(self) -> Study:
        return self.studied.study

    @property
    def is_due(self) -> bool:
        """Whether to measure this execution. Values change over a job, so 1, 2, 4, 8 and so on are."""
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
    def __init__(self, journal: Callable[[], JournalWriter]) -> None:
        self._journal = journal
        # Masks are common, and must not use up the studies that a NaN needs.
        self._mask_quota, self._nan_quota = GraphQuota(16, 2), GraphQuota(64, 8)
        self._latest: Entry | None = None  # The origin of the non-finite values that later graphs receive.
        self._settled: dict[StudiedGraph, Entry] = {}  # The graphs that no later execution can make worse.
        self.scales_loss = False

    def on_event(
        self, run: StudiedExecution, worst: dict[int, NonFinite], weights: Collection[int]
    ) -> Entry | None:
        """Journal the non-finite outputs in `worst`. `weights` are the positions of trained outputs."""
        studied = run.studied
        if studied in self._settled:
            return self._settled[studied]
        is_mask = max(worst.values()) == NonFinite.MINUS_INFINITY
        if not (self._mask_quota if is_mask else self._nan_quota).allows(studied):
            skipped = {"kind": "skipped", "graph": studied.name, "what": "infinities" if is_mask else "NaNs"}
            self._journal().add(("skipped", studied.name, is_mask), lambda: skipped)
            return None
        entry = self._by_rounding(run, worst, weights) or self._in_program(run, worst, weights)
        if entry is None:
            return None
        if entry["cause"] != "input":
            self._latest = entry
        elif self._latest:
            if not entry["corrupts_weights"]:
                return None
            entry = self._latest | {key: entry[key] for key in ("graph", "tensor", "corrupts_weights")}
        key = "nonfinite", studied.name, entry["cause"], entry["corrupts_weights"], entry["is_backward"]
        self._journal().add((*key, bool(run.number), entry["has_nan"]), lambda: entry)
        if run.number and (entry["corrupts_weights"] or is_certain_overflow(entry)):
            self._settled[studied] = entry
        return entry

    def _by_rounding(
        self, run: StudiedExecution, worst: dict[int, NonFinite], weights: Collection[int]
    ) -> Entry | None:
        study, arguments = run.study, run.arguments
        if not (indices := nonfinite.overflowed(study, arguments, run.outputs, worst)):
            return None
        corrupted = [index for index in indices if index in weights]
        entry = _nonfinite_entry(
            run, nonfinite.rounding_origin(study, arguments, indices), indices, corrupted, worst
        )
        is_expected = self.scales_loss and entry["is_backward"] and not corrupted
        if entry["cause"] == "rounding" and not is_expected:
            fix = nonfinite.fix_for(study, arguments, indices)
            entry["fix"] = fix and fix._asdict()
        return entry

    def _in_program(
        self, run: StudiedExecution, worst: dict[int, NonFinite], weights: Collection[int]
    ) -> Entry | None:
        """Explain values that fp32 has too. Such an infinity matters only as a gradient or a weight."""
        study = run.study
        corrupted = [index for index in worst if index in weights and worst[index] > NonFinite.MINUS_INFINITY]
        indices = corrupted or [index for index in worst if worst[index] == NonFinite.NAN]
        indices = indices or [
            index for index in worst if study.graph.outputs[index] in study.structure.backward
        ]
        if not indices:
            return None
        # An infinite input is taken for a mask, unless an earlier graph is known to have made one.
        is_inherited = self._latest is not None and (bool(corrupted) or self._latest["cause"] == "rounding")
        origin = nonfinite.program_origin(study, run.arguments, indices, is_inherited)
        return origin and _nonfinite_entry(run, origin, indices, corrupted, worst)


def is_certain_overflow(entry: Entry) -> bool:
    """Return whether an overflow surely does harm. A gradient's may not, if a loss scaler skips the step."""
    return entry["cause"] == "rounding" and (entry["corrupts_weights"] or not entry["is_backward"])


def _nonfinite_entry(
    run: StudiedExecution,
    origin: Origin,
    indices: list[int],
    corrupted: list[int],
    worst: dict[int, NonFinite],
) -> Entry:
    tag = run.tags.outputs.get((corrupted or indices)[0])
    given = None if origin.position is None else run.tags.inputs.get(origin.position)
    return {
        "kind": "nonfinite",
        "graph": run.studied.name,
        "execution": run.number,
        "cause": origin.cause,
        "source": origin.node.source,
        "is_backward": is_backward(origin.node.source),
        "peak": origin.peak if origin.peak < float("inf") else None,
        "has_nan": any(worst[index] == NonFinite.NAN for index in indices),
        "tensor": str(tag) if tag else "a weight" if corrupted else "a result",
        "given_in": str(given) if given else "an input",
        "corrupts_weights": bool(corrupted),
        "fix": None,
    }


def _fingerprint(array: np.ndarray) -> Hashable:
    return array.shape, array.dtype, array.reshape(-1)[:_FINGERPRINT_ELEMENTS].tobytes()


class TrainingDetector:
    def __init__(self, journal: Callable[[], JournalWriter]) -> None:
        self._journal = journal
        self._update_quota, self._gradient_quota = GraphQuota(16, 4), GraphQuota(8, 2)
        # Where no optimizer names the weights, they are known again by their values.
        self._differentiated: deque[set[Hashable]] = deque(maxlen=_MOST_REMEMBERED_PASSES)
        self._has_moved = False
        self._rates: dict[str, float] = {}  # The last that was measured, where no optimizer tells it.
        self._fixes: dict[Hashable, Entry] = {}
        self._order = itertools.count()

    def wants(self, run: StudiedExecution) -> bool:
        """Return whether to look for updates. Once a weight has moved, only some executions are measured."""
        return run.is_due or not self._has_moved

    def weights_in(self, run: StudiedExecution) -> list[Weight]:
        """Find the weights that this execution updates."""
        structure, outputs = run.study.structure, run.study.graph.outputs
        sums = [update for update in structure.sums if update.new < len(run.outputs)]
        tags = {u: run.tags.outputs.get(u.new) or run.tags.inputs.get(u.old) or Tag(WEIGHT) for u in sums}
        sums = [update for update in sums if tags[update].role == WEIGHT]

        def is_trained(update: Update) -> bool:
            if tags[update].optimizer is not None and update.new in run.tags.outputs:
                return True
            if structure.backward:
                return (
                    outputs[update.new] in structure.from_backward and update.old in structure.differentiated
                )
            return any(_fingerprint(run.input(update.old)) in marks for marks in self._differentiated)

        # The gradient of a linear loss does not rest on the weights. But beside others, these are averages.
        named = [u for u in sums if tags[u].name and outputs[u.new] in structure.from_backward]
        found = list(filter(is_trained, sums)) or named
        return [Weight(u, tags[u], run.input(u.old), run.outputs[u.new]) for u in found]

    def on_event(self, run: StudiedExecution, weights: list[Weight], is_finite: bool) -> None:
        study = run.study
        if study.structure.backward and not weights and not run.is_stochastic:
            self._differentiated.append({_fingerprint(run.input(i)) for i in study.structure.differentiated})
        if study.structure.backward and run.is_due and is_finite and study.has_short_range:
            self._measure_gradients(run)
        if not weights:
            return
        self._note_movement(run, weights)
        if not run.is_due or not is_finite or run.is_stochastic:
            return
        groups: dict[str, list[Weight]] = {}
        for weight in weights:
            if not weight.tag.rate or weight.tag.rate.value:
                by_line = weight.tag.optimizer is None and weight.update.source
                groups.setdefault(str(by_line[:2] if by_line else weight.tag.optimizer), []).append(weight)
        for group, members in groups.items():
            if training.can_lose(study, members) and self._allows(self._update_quota, run, "updates"):
                self._measure_updates(run, group, members)

    def _allows(self, quota: GraphQuota, run: StudiedExecution, what: str) -> bool:
        if not (is_allowed := quota.allows(run.studied)):
            entry = {"kind": "skipped", "graph": run.studied.name, "what": what}
            self._journal().add(("skipped", run.studied.name, what), lambda: entry)
        return is_allowed

    def _note_movement(self, run: StudiedExecution, weights: list[Weight]) -> None:
        if self._has_moved:
            return
        rates = [weight.tag.rate for weight in weights]
        is_warming = any(rate and (rate.is_rising or rate.peak > rate.value > 0) for rate in rates)
        # These move a weight only now and then.
        is_gradual = run.is_stochastic or any(run.study.structure.is_compensated(w.update) for w in weights)
        self._has_moved = is_gradual or any(weight.has_moved for weight in weights)
        if self._has_moved:
            self._journal().add("moved", lambda: {"kind": "moved"})
        elif not is_warming:
            is_idle = all(rate and not rate.value for rate in rates)
            entry = {"kind": "unmoved", "source": weights[0].update.source, "has_no_rate": is_idle}
            self._journal().add(("unmoved", run.studied.name, is_idle), lambda: entry)

    def _measure_gradients(self, run: StudiedExecution) -> None:
        if not self._allows(self._gradient_quota, run, "gradients"):
            return
        if underflow := training.measure_underflow(run.study, run.arguments):
            entry = underflow._asdict() | {"fix": underflow.fix and underflow.fix._asdict()}
            entry |= {"kind": "underflow", "graph": run.studied.name}
            self._journal().add(("underflow", next(self._order)), lambda: entry)

    def _measure_updates(self, run: StudiedExecution, group: str, weights: list[Weight]) -> None:
        loss = training.measure_updates(run.study, run.arguments, weights)
        is_rising = self._is_rising(run, group, weights)
        if not loss.wanted:
            return
        entry = asdict(loss) | {
            "kind": "update",
            "graph": run.studied.name,
            "group": group,
            "narrowed_by": next((s.name for s in (settings.USE_BF16, settings.DOWNCAST_BF16) if s.get()), ""),
            "source": weights[0].update.source,
            "is_rising": is_rising,
        }
        if loss.lost >= training.NOTABLE_SHARE * loss.wanted:
            entry |= self._fixes_for(run, group, weights)
        self._journal().add(("update", next(self._order)), lambda: entry)

    def _is_rising(self, run: StudiedExecution, group: str, weights: list[Weight]) -> bool:
        """Return whether this step is part of a learning-rate warm-up whose end is not known."""
        if rates := [weight.tag.rate for weight in weights if weight.tag.rate]:
            return any(rate.is_rising for rate in rates)
        if (node := run.study.structure.rate_of(weights[0].update)) is None:
            return False
        rate = abs(float(run.study.run(run.study.exact, [node], run.arguments)[0].item()))
        before, self._rates[group] = self._rates.get(group, rate), rate
        return rate > before

    def _fixes_for(self, run: StudiedExecution, group: str, weights: list[Weight]) -> Entry:
        study, arguments = run.study, run.arguments
        fixes = self._fixes.setdefault(group, {"stochastic": None, "fix": None})
        if fixes["stochastic"] is None:
            fixes["stochastic"] = training.kept_by_stochastic_rounding(study, arguments, weights)
        if fixes["fix"] is None and study.device.options.auto_cast == "all":
            fix = training.fix_for_cast(study, arguments, weights)
            fixes["fix"] = fix and fix._asdict()
        return fixes
