"""What ranks must agree on about a tensor, and what is said when one keeps the others waiting."""

import time
from collections.abc import Iterable

from localneuron.libraries.byteps.compressors import Compressor
from localneuron.libraries.byteps.job import JobError
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.settings import byteps

_WARNING_SECONDS = 60.0


class TensorRegistry:
    """Numbers names in the order of their first mention, and holds each to its first size and type."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._numbers: dict[str, int] = {}
        self._forms: dict[str, tuple[str, str]] = {}

    def reserve(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = len(self.names)
            self.names.append(name)
        return self._numbers[name]

    def check(self, name: str, form: str, rank: str) -> None:
        first_form, first_rank = self._forms.setdefault(name, (form, rank))
        if form != first_form:
            raise JobError(
                f"Tensor {name!r} differs between ranks: {first_rank} has {first_form}, but {rank} has {form}"
            )


class StallDetector:
    def __init__(self) -> None:
        self._limit = byteps.PS_STALL_TIMEOUT.get()
        self._interval = min(_WARNING_SECONDS, self._limit / 2) if self._limit else _WARNING_SECONDS
        self._reported = 0.0

    def overdue(self, since: float) -> float | None:
        """How long a tensor has waited, if it is time to say so."""
        now = time.monotonic()
        if now - max(since, self._reported) < self._interval:
            return None
        self._reported = now
        return now - since

    def warning(self, name: str, absent: str, seconds: float) -> str:
        """Raises once the wait is past the limit."""
        text = f"Tensor {name!r} has waited {seconds:.0f} s for {absent}"
        if self._limit and seconds >= self._limit:
            raise JobError(
                f"{text}. Every rank must send the same names; {byteps.PS_STALL_TIMEOUT.name} sets the limit"
            )
        return text


def abandoned(name: str, by: str) -> JobError:
    return JobError(f"Tensor {name!r} can never be completed: {by} finished without sending it")


def find_mismatch(senders: Iterable[tuple[str, Kind, Compressor | None]], needs_source: bool) -> str | None:
    """What keeps these pushes from making one round, if anything does."""
    actions: dict[str, str] = {}
    sources = []
    for sender, kind, compressor in senders:
        action = {Kind.SUM: "adds it", Kind.SEED: "seeds it", Kind.ADD: "updates it"}.get(
            kind, "broadcasts it"
        )
        actions.setdefault(f"{action} with {compressor.text}" if compressor else action, sender)
        sources += [sender] if kind is Kind.OFFER else []
    if len(actions) > 1:
        return ", but ".join(f"{sender} {action}" for action, sender in actions.items())
    if "broadcasts it" in actions and (len(sources) > 1 or (needs_source and not sources)):
        return f"root_rank must name one rank, but it names {' and '.join(sources) or 'none'}"
    return None


def disputed(name: str, how: str) -> JobError:
    return JobError(f"Ranks disagree on what to do with tensor {name!r}: {how}")
