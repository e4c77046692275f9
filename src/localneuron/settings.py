"""Every environment variable that localneuron reads, declared once.

A setting is read each time it is asked for, because scripts set variables after their imports.
"""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from localneuron.errors import SettingError

T = TypeVar("T")

ALL: list["Setting[Any]"] = []


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    parse: Callable[[str], T]
    legal: str
    default: T
    effect: str

    def __post_init__(self) -> None:
        ALL.append(self)

    def get(self) -> T:
        text = os.environ.get(self.name, "").strip()
        if not text:
            return self.default
        try:
            return self.parse(text)
        except ValueError as error:
            raise SettingError(
                f"Invalid value for {self.name}: {text!r}",
                cause=str(error),
                fix=f"Set {self.name} to {self.legal}, or unset it.",
            ) from None


def _boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("it is neither true nor false")


def _switch(name: str, effect: str) -> Setting[bool]:
    return Setting(name, _boolean, "0 or 1", False, effect)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("it is not a whole number above 0")
    return int(text)


# localneuron's own
INSTANCE = Setting("LOCALNEURON_INSTANCE", str, "an instance type", "trn1.32xlarge", "The simulated instance.")
DUMP_PASSES = Setting[str | None](
    "LOCALNEURON_DUMP_PASSES", str, "a folder", None, "Write the graph there after each compiler pass."
)
THREADS = Setting[int | None](
    "LOCALNEURON_THREADS",
    _positive,
    "a number of threads",
    None,
    "Host threads that compute a graph. Unset, it follows `OMP_NUM_THREADS`, else uses every CPU.",
)
HOST_BF16 = Setting[bool | None](
    "LOCALNEURON_HOST_BF16",
    _boolean,
    "0 or 1",
    None,
    "Hand bf16 matrices to the host as they are. Unset, it is on where the CPU has bf16 instructions.",
)

# The compiler's
CC_FLAGS = Setting[list[str]](
    "NEURON_CC_FLAGS",
    shlex.split,
    "compiler flags, quoted as in a shell",
    [],
    "Compiler flags. `compiler_args` come after them, and so win.",
)
FUSE_SOFTMAX = _switch("NEURON_FUSE_SOFTMAX", "No effect: softmax is always computed in fp32.")
CUSTOM_SILU = _switch("NEURON_CUSTOM_SILU", "No effect: SiLU is always computed in fp32.")
