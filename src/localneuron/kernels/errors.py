"""The errors that refuse a kernel, and a reporter that gives each problem once for each source line."""

import re
from collections.abc import Callable, Sequence
from types import CodeType

from localneuron import differences
from localneuron.errors import DeviceError, NotBuiltError, Source, code_at, user_frame
from localneuron.settings.kernels import NKI_STRICT


class KernelError(DeviceError, SyntaxError):  # type: ignore[misc]
    """The device would refuse this kernel. It is a SyntaxError, as the SDK's own error is."""

    def __init__(self, text: str, *, cause: str = "", fix: str = "", source: Source | None = None) -> None:
        super().__init__(text, cause=cause, fix=fix, source=source)
        self.msg = self.args[0]  # What a traceback shows of a SyntaxError.


class KernelTypeError(KernelError, TypeError):  # type: ignore[misc]
    """A refusal that Python itself would raise as a TypeError."""


class KernelValueError(KernelError, ValueError):  # type: ignore[misc]
    """A refusal that NumPy would raise as a ValueError."""


class NkiValidationError(KernelError, AssertionError):  # type: ignore[misc]
    """A kernel of the top-level `nki` breaks a constraint. The SDK's simulator raises an AssertionError."""


class KernelHazard(NkiValidationError):
    """The device would run this kernel, but its results would be undefined."""

    verdict = "The device would give undefined results."


_HAZARD = differences.Refusal(
    "A kernel of `nki` whose results the device leaves undefined raises, where the device runs on: an output "
    "that depends on unwritten memory or on an activation out of range, a matmul that adds to PSUM which no "
    "matmul wrote, and a race between two cores.",
    "manual",
    raises=KernelHazard,
)


def report_hazard(text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
    """Raise for undefined behaviour, or only warn if the user has asked for that."""
    (_HAZARD.refuse if NKI_STRICT.get() else _HAZARD.tolerate)(text, cause=cause, fix=fix, source=source)


def listed(shape: Sequence[int]) -> str:
    """Format a shape as the device's messages do."""
    return f"[{', '.join(str(int(size)) for size in shape)}]"


def assigned_at(source: Source | None) -> str | None:
    """Return the name of the variable that a source line assigns to, if any."""
    match = re.match(r"(\w+)\s*(?::[^=]+)?=[^=]", code_at(source)) if source else None
    return match[1] if match else None


differences.Matched(
    "In simulation, a limit of the device's compiler is a warning, since the SDK's simulator does not run "
    "that compiler. `check` still reports an error.",
    "manual",
)

_NUMBERS = re.compile(r"\d+")


class Reporter:
    """Reports a kernel's problems once for each line, however many loop iterations reach it."""

    def __init__(self, is_simulated: bool) -> None:
        self.is_simulated = is_simulated
        self.masked_starts: set[Source | None] = set()  # Lines whose mask removes a tile's first elements.
        self._sources: dict[tuple[int, int], tuple[Source, CodeType]] = {}
        self._told: set[tuple[str, Source | None]] = set()

    def source(self) -> Source | None:
        """Return the user's line that is running. It is cached, since every instruction asks for it."""
        if (frame := user_frame()) is None:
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
        """Call `tell` the first time that a line has this problem. Numbers in `text` may differ."""
        source = source or self.source()
        if (key := (tell.__name__ + _NUMBERS.sub("", text), source)) not in self._told:
            tell(text, cause=cause, fix=fix, source=source)
            self._told.add(key)

    def refuse_in_compiler(
        self, rule: differences.Refusal, text: str, *, cause: str, source: Source | None
    ) -> None:
        """Refuse for the device's compiler. Simulation does not run it, and so only warns."""
        if self.is_simulated:
            cause = f"{cause}. The simulator runs this kernel, but the device's compiler would refuse it"
        self.once(rule.tolerate if self.is_simulated else rule.refuse, text, cause=cause, source=source)


def stored_body(text: str, prefix: str, version: int, what: str) -> str:
    """Return what follows the prefix and the version in a `backend_config`. Refuse any other version."""
    found, _, body = text.removeprefix(prefix).partition(":")
    if found != str(version):
        raise NotBuiltError(
            f"{what} in format {found[:20]} cannot be read",
            cause=f"this localneuron reads format {version}",
            fix="Upgrade localneuron, or compile the model again.",
        )
    return body
