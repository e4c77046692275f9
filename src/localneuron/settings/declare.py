"""How an environment variable is declared and parsed.

A setting is read each time it is asked for, because scripts set variables after their imports.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, TypeVar

from localneuron.errors import SettingError

T = TypeVar("T")

ALL: list["Setting[Any]"] = []
_MOST_QUOTED = 600  # Characters of a bad value, in its error.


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
            is_too_long = "integer string conversion" in str(error)  # Python's limit on digits.
            raise SettingError(
                f"Invalid value for {self.name}: {_shortened(repr(text))}",
                cause="a number in it is far too long" if is_too_long else _shortened(str(error)),
                fix=f"Set {self.name} to {self.legal}, or unset it.",
            ) from None


def _shortened(text: str) -> str:
    return (
        text if len(text) <= _MOST_QUOTED else f"{text[: _MOST_QUOTED // 2]}...{text[-_MOST_QUOTED // 2 :]}"
    )


@contextmanager
def temporarily(name: str, value: str | None) -> Iterator[None]:
    """Set or unset a variable while a library reads it, and then give the user's own value back."""

    def assign(text: str | None) -> None:
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text

    previous = os.environ.get(name)
    assign(value)
    try:
        yield
    finally:
        assign(previous)


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("it is neither true nor false")


def switch(name: str, effect: str) -> Setting[bool]:
    return Setting(name, boolean, "0 or 1", False, effect)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("it is not a whole number above 0")
    return int(text)


def whole(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def duration(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        raise ValueError("it is not a number") from None
    if not 0 <= seconds < math.inf:
        raise ValueError("it is negative or not finite")
    return seconds or None


def port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise ValueError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def address(text: str) -> tuple[str, int]:
    host, _, number = text.rpartition(":")
    if not host:
        raise ValueError("it lacks a host or a port")
    return host.strip("[]"), port(number)


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if text.lower() == choice.lower():
                return choice
        raise ValueError(f"{text!r} is none of {', '.join(choices)}")

    return parse


def index_ranges(text: str) -> tuple[range, ...]:
    """Read a list such as `0-2,5`. Ranges stay ranges, since a mistyped one can be huge."""
    ranges = []
    for part in text.split(","):
        ends = part.split("-")
        if len(ends) > 2 or not all(end.strip().isdecimal() for end in ends):
            raise ValueError(f"{part!r} is neither an index of 0 or more nor a range of them")
        if int(ends[0]) > int(ends[-1]):
            raise ValueError(f"the range {part} runs backwards")
        ranges.append(range(int(ends[0]), int(ends[-1]) + 1))
    return tuple(ranges)


def consecutive(text: str) -> range:
    ranges = index_ranges(text)
    for before, after in pairwise(ranges):
        if after.start != before.stop:
            raise ValueError(
                f"the cores must ascend without gaps, but {after.start} follows {before.stop - 1}"
            )
    return range(ranges[0].start, ranges[-1].stop)


def ignored(name: str, reason: str) -> Setting[str | None]:
    return Setting(name, str, "anything", None, f"No effect: {reason}.")


def between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise ValueError(f"it is not a whole number from {low} to {high}")
        return int(text)

    return parse


def count(name: str, low: int, high: int, default: int, effect: str) -> Setting[int]:
    return Setting(name, between(low, high), f"{low} to {high}", default, f"{effect} Unset, {default}.")


def optional(name: str, low: int, high: int, effect: str) -> Setting[int | None]:
    return Setting(name, between(low, high), f"{low} to {high}", None, effect)


def free_text(name: str, legal: str, effect: str) -> Setting[str | None]:
    return Setting(name, str, legal, None, effect)


def limit(name: str, default: float, effect: str) -> Setting[float | None]:
    return Setting(name, duration, "seconds, or 0 for never", default, f"{effect} Unset, {default}.")
