"""Tell the user of a kernel's faults, once for each line however many trips meet them."""

import re
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from localneuron import differences
from localneuron.errors import Source, is_internal

_DOUBTFUL = differences.PossibleRefusal(
    "What the manual advises against in a kernel, or leaves open: an assignment to or "
    "from HBM, a reshape across partitions, a `!=` mask, a matmul of integers, a number as an activation's "
    "bias, `tensor_reduce` along axes that are not the last."
)
_TRACED_ONCE = differences.DeviceFault(
    "The device traces a loop's body once, so `break`, `enumerate`, `zip` and a tile kept from an earlier "
    "trip do not work as in Python. Here they do.",
    "manual",
    is_certain=True,
)
differences.Matched(
    "In simulation, a limit of the device's compiler is a warning, since the SDK's simulator does not run "
    "that compiler. `check` still reports an error.",
    "manual",
)

_NUMBERS = re.compile(r"\d+")


class Reporter:
    def __init__(self, is_simulated: bool) -> None:
        self.is_simulated = is_simulated
        self.masked_starts: set[Source | None] = set()  # Lines whose mask removes a tile's first elements.
        self._sources: dict[tuple[int, int], tuple[Source, CodeType]] = {}
        self._told: set[tuple[str, Source | None]] = set()

    def source(self) -> Source | None:
        frame: Any = sys._getframe(2)
        while frame is not None and is_internal(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None:
            return None
        key = id(frame.f_code), frame.f_lasti
        if key not in self._sources:
            self._sources[key] = Source(frame.f_code.co_filename, frame.f_lineno), frame.f_code
        return self._sources[key][0]

    def is_first(self, text: str, source: Source | None) -> bool:
        count = len(self._told)
        self._told.add((text, source))
        return len(self._told) > count

    def once(
        self, tell: Callable[..., None], text: str, *, cause: str, fix: str = "", source: Source | None = None
    ) -> None:
        """Refuse or warn, for the first trip of a line alone. Numbers in `text` may differ between trips."""
        source = source or self.source()
        if (key := (tell.__name__ + _NUMBERS.sub("", text), source)) not in self._told:
            tell(text, cause=cause, fix=fix, source=source)
            self._told.add(key)

    def doubt(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        """Warn that the device may refuse this."""
        self.once(_DOUBTFUL.warn, text, cause=cause, fix=fix, source=source)

    def needs_every_trip(self, text: str, *, cause: str, fix: str, source: Source | None = None) -> None:
        """Report Python that would work only if the device ran it for each trip of a loop."""
        self.once(_TRACED_ONCE.report, text, cause=cause, fix=fix, source=source)

    def refuse_compiling(
        self, rule: differences.Refusal, text: str, *, cause: str, source: Source | None
    ) -> None:
        if self.is_simulated:
            cause = f"{cause}. The simulator runs this kernel, but the device's compiler would refuse it"
        self.once(rule.tolerate if self.is_simulated else rule.refuse, text, cause=cause, source=source)
