"""How a kernel is refused."""

import re
from collections.abc import Sequence

from localneuron.errors import DeviceError, Source, code_at


class KernelError(DeviceError, SyntaxError):  # type: ignore[misc]
    """The device's front end would refuse this kernel, as it does, with a SyntaxError."""

    def __init__(self, text: str, *, cause: str = "", fix: str = "", source: Source | None = None) -> None:
        super().__init__(text, cause=cause, fix=fix, source=source)
        self.msg = self.args[0]  # What a traceback shows of a SyntaxError.


class KernelTypeError(KernelError, TypeError):  # type: ignore[misc]
    """One that Python itself would raise as a TypeError."""


class KernelValueError(KernelError, ValueError):  # type: ignore[misc]
    """One that NumPy would raise as a ValueError."""


def listed(shape: Sequence[int]) -> str:
    return f"[{', '.join(str(int(size)) for size in shape)}]"


def assigned_at(source: Source | None) -> str | None:
    """The variable that a line assigns to."""
    match = re.match(r"(\w+)\s*(?::[^=]+)?=[^=]", code_at(source)) if source else None
    return match[1] if match else None
