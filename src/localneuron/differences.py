"""Differences from the real Neuron stack, each declared once, where it happens.

A declaration raises or warns in a plain run, gives `check` its finding, and is a row of the compatibility
page. The page reads declarations from the source, so write each as `differences.Kind(...)` with literal
`summary`, `evidence` and `reason` arguments.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from localneuron import errors, handlers
from localneuron.errors import DeviceError, NotBuiltError, Notice, Source

# Strongest first. "real library" is the release's own torch-xla, NxD or BytePS, run or read on a CPU.
Evidence = Literal["public log", "manual", "real library", "public client", "inferred"]

is_checking: Callable[[], bool] = bool  # The journal sets this: `check` goes on past refusals.


@dataclass(frozen=True)
class Difference:
    summary: str  # One or two sentences of Markdown: the row of the page.
    evidence: Evidence = "inferred"
    _: KW_ONLY
    fix: str = ""

    kind: ClassVar[str] = ""  # Of the finding.

    def _notice(self, severity: str, text: str, cause: str, fix: str, source: Source | None) -> Notice:
        source = source or errors.user_source()
        return Notice(text, cause, fix or self.fix, source, kind=self.kind, severity=severity)


@dataclass(frozen=True)
class Refusal(Difference):
    """The real stack raises, and so do we. `text` is its own message."""

    _: KW_ONLY
    raises: type[DeviceError] = DeviceError

    kind = "refused"

    def error(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> DeviceError:
        """The error to raise where nothing can stand in for the result."""
        return self.raises(text, cause=cause, fix=fix or self.fix, source=source)

    def refuse(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        """Raise. Under `check`, record an error and return, so that the caller goes on with a stand-in.

        A program that would catch the error gets it under `check` too, since it runs on the device.
        """
        if not is_checking() or handlers.would_catch(self.raises):
            raise self.error(text, cause=cause, fix=fix, source=source)
        errors.tell(self._notice("error", text, cause, fix, source))

    def tolerate(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        """Warn and go on, for what the manual's own examples do. `check` reports an error."""
        errors.warn_of(self._notice("error", text, cause, fix, source))


@dataclass(frozen=True)
class WrongResult(Difference):
    """The real stack silently computes something other than eager PyTorch, and so do we."""

    kind = "wrong-result"

    def report(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        """Warn. `check` reports an error."""
        errors.warn_of(self._notice("error", text, cause, fix, source))


@dataclass(frozen=True)
class DeviceFault(Difference):
    """The real stack hangs, garbles values or loses data through a fault of its own. We do not."""

    _: KW_ONLY
    is_certain: bool = False  # It happens whenever it is reported, and so fails the check.

    kind = "device-fault"

    def report(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        """Warn of what the device does here."""
        errors.warn_of(self._notice("error" if self.is_certain else "warning", text, cause, fix, source))


@dataclass(frozen=True)
class PossibleRefusal(Difference):
    """The real stack may refuse: the evidence is weak, or our count is an estimate."""

    kind = "may-refuse"

    def warn(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        errors.warn_of(self._notice("warning", text, cause, fix, source))


@dataclass(frozen=True)
class Removed(Refusal):
    """The release lacks a name or an argument that another release has."""

    kind = "removed"


@dataclass(frozen=True)
class Ended(Difference):
    """AWS has ended its support of a stack or a call, which may or may not still work. Here it does."""

    kind = "ended"

    def report(self, text: str, *, cause: str, fix: str = "", is_certain: bool = True) -> None:
        """Warn. `check` reports an error if it is certain."""
        errors.warn_of(self._notice("error" if is_certain else "warning", text, cause, fix, None))


@dataclass(frozen=True)
class Deprecated(Difference):
    """It works in this release, and AWS or the library has said that it is on its way out."""

    kind = "deprecated"

    def note(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        """`check` gives a note."""
        errors.tell(self._notice("note", text, cause, fix, source))


@dataclass(frozen=True)
class IgnoredOption:
    """An option that changes only the device's speed or memory, and that we do not emulate."""

    summary: str  # The option's names.
    reason: str

    def note(self, option: str, source: Source | None = None) -> None:
        """Call when the program sets `option`. A plain run is silent, and `check` gives a note."""
        text, source = f"The predictions leave out {option}", source or errors.user_source()
        errors.tell(Notice(text, self.reason, "", source, kind="ignored-option", severity="note"))


@dataclass(frozen=True)
class NotBuilt:
    """A feature, or an option that would change values, that we do not have."""

    summary: str  # The part's names.
    reason: str = "`NotImplementedError`."  # Why, and what happens if that is not the error below.

    def error(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> NotBuiltError:
        return NotBuiltError(text, cause=cause, fix=fix, source=source)


class Harmless(Difference):
    """We differ in a way that cannot change whether a program runs, or what it computes."""


class Matched(Difference):
    """We do what the evidence says the real stack does, where a reader might expect otherwise."""
