"""Journal the NaNs and infinities in outputs: where each is born, and whether rounding is to blame."""

from collections.abc import Callable, Collection

from localneuron.observe.journal.book import Book, Entry
from localneuron.observe.journal.observed import Allowance, Observed, Subject
from localneuron.observe.numerics import nonfinite
from localneuron.observe.numerics.anatomy import is_backward
from localneuron.observe.numerics.nonfinite import Birth, Worst


class Overflows:
    def __init__(self, book: Callable[[], Book]) -> None:
        self._book = book
        # Masks are common, and must not use up the studies that a NaN needs.
        self._for_masks, self._for_others = Allowance(16, 2), Allowance(64, 8)
        self._latest: Entry | None = None  # The birth of what later graphs are given.
        self._settled: dict[Subject, Entry] = {}  # The graphs that no later execution can make worse.
        self.scales_loss = False

    def hear(self, seen: Observed, worst: dict[int, Worst], weights: Collection[int]) -> Entry | None:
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

    def _by_rounding(self, seen: Observed, worst: dict[int, Worst], weights: Collection[int]) -> Entry | None:
        study, arguments = seen.study, seen.arguments
        if not (indices := nonfinite.overflowed(study, arguments, seen.outputs, worst)):
            return None
        spoiled = [index for index in indices if index in weights]
        entry = _describe(
            seen, nonfinite.birth_by_rounding(study, arguments, indices), indices, spoiled, worst
        )
        is_expected = self.scales_loss and entry["is_backward"] and not spoiled
        if entry["cause"] == "rounding" and not is_expected:
            fix = nonfinite.fix_for(study, arguments, indices)
            entry["fix"] = fix and fix._asdict()
        return entry

    def _in_program(self, seen: Observed, worst: dict[int, Worst], weights: Collection[int]) -> Entry | None:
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
        return birth and _describe(seen, birth, indices, spoiled, worst)


def is_certain_overflow(entry: Entry) -> bool:
    """A gradient's is not, since a loss scaler expects some, and then skips the step."""
    return entry["cause"] == "rounding" and (entry["spoils_weights"] or not entry["is_backward"])


def _describe(
    seen: Observed, birth: Birth, indices: list[int], spoiled: list[int], worst: dict[int, Worst]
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
