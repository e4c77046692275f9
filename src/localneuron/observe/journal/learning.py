"""Journal whether training can learn: whether weights move, what rounding loses, and what underflows."""

import itertools
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import asdict

import numpy as np

from localneuron import settings
from localneuron.device.executions import WEIGHT, Tag
from localneuron.observe.journal.book import Book, Entry
from localneuron.observe.journal.observed import Allowance, Observed
from localneuron.observe.numerics import gradients, updates
from localneuron.observe.numerics.anatomy import Update
from localneuron.observe.numerics.updates import Weight

_MOST_REMEMBERED_PASSES = 4  # Backward passes whose update is left to a later graph.
_FINGERPRINT_ELEMENTS = 32


def _fingerprint(array: np.ndarray) -> Hashable:
    return array.shape, array.dtype, array.reshape(-1)[:_FINGERPRINT_ELEMENTS].tobytes()


class Learning:
    def __init__(self, book: Callable[[], Book]) -> None:
        self._book = book
        self._for_updates, self._for_gradients = Allowance(16, 4), Allowance(8, 2)
        # Where no optimizer names the weights, they are known again by their values.
        self._differentiated: deque[set[Hashable]] = deque(maxlen=_MOST_REMEMBERED_PASSES)
        self._has_moved = False
        self._rates: dict[str, float] = {}  # The last that was measured, where no optimizer tells it.
        self._fixes: dict[Hashable, Entry] = {}
        self._order = itertools.count()

    def wants(self, seen: Observed) -> bool:
        """Whether to look for updates. Once a weight has moved, only some executions are measured."""
        return seen.is_due or not self._has_moved

    def weights_in(self, seen: Observed) -> list[Weight]:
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

    def hear(self, seen: Observed, weights: list[Weight], is_finite: bool) -> None:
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
            if updates.can_lose(study, members) and self._admits(self._for_updates, seen, "updates"):
                self._measure_updates(seen, group, members)

    def _admits(self, allowance: Allowance, seen: Observed, what: str) -> bool:
        if not (is_admitted := allowance.admits(seen.subject)):
            entry = {"kind": "skipped", "graph": seen.subject.name, "what": what}
            self._book().add(("skipped", seen.subject.name, what), lambda: entry)
        return is_admitted

    def _note_movement(self, seen: Observed, weights: list[Weight]) -> None:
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

    def _measure_gradients(self, seen: Observed) -> None:
        if not self._admits(self._for_gradients, seen, "gradients"):
            return
        if underflow := gradients.measure(seen.study, seen.arguments):
            entry = underflow._asdict() | {"fix": underflow.fix and underflow.fix._asdict()}
            entry |= {"kind": "underflow", "graph": seen.subject.name}
            self._book().add(("underflow", next(self._order)), lambda: entry)

    def _measure_updates(self, seen: Observed, group: str, weights: list[Weight]) -> None:
        loss = updates.measure(seen.study, seen.arguments, weights)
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
        if loss.lost >= updates.NOTABLE_SHARE * loss.wanted:
            entry |= self._fixes_for(seen, group, weights)
        self._book().add(("update", next(self._order)), lambda: entry)

    def _is_rising(self, seen: Observed, group: str, weights: list[Weight]) -> bool:
        """Whether this step is part of a warm-up whose end is not known."""
        if rates := [weight.tag.rate for weight in weights if weight.tag.rate]:
            return any(rate.is_rising for rate in rates)
        if (node := seen.study.anatomy.rate_of(weights[0].update)) is None:
            return False
        rate = abs(float(seen.study.run(seen.study.exact, [node], seen.arguments)[0].item()))
        before, self._rates[group] = self._rates.get(group, rate), rate
        return rate > before

    def _fixes_for(self, seen: Observed, group: str, weights: list[Weight]) -> Entry:
        study, arguments = seen.study, seen.arguments
        fixes = self._fixes.setdefault(group, {"stochastic": None, "fix": None})
        if fixes["stochastic"] is None:
            fixes["stochastic"] = updates.kept_by_stochastic_rounding(study, arguments, weights)
        if fixes["fix"] is None and study.device.options.auto_cast == "all":
            fix = updates.fix_for_cast(study, arguments, weights)
            fixes["fix"] = fix and fix._asdict()
        return fixes
