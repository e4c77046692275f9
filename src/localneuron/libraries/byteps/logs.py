"""A role's log, on standard error."""

import logging
from collections.abc import Sequence

import numpy as np

from localneuron.settings import byteps

TRACE = 5
_LEVEL_NAMES = {TRACE: "TRACE", logging.FATAL: "FATAL"}
_MOST_LISTED = 8

log = logging.getLogger("byteps")
requested = log.getChild("requested")  # For output that its own variable turns on, at any log level.


class _Format(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role, self._shows_time = role, not byteps.BYTEPS_LOG_HIDE_TIME.get()

    def format(self, record: logging.LogRecord) -> str:
        time = f"{self.formatTime(record)} " if self._shows_time else ""
        level = _LEVEL_NAMES.get(record.levelno, record.levelname)
        return f"[{time}BytePS {level} {self._role}] {record.getMessage()}"


def configure(role: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Format(role))
    log.handlers, log.propagate = [handler], False
    level = byteps.BYTEPS_LOG_LEVEL.get()
    log.setLevel(TRACE if level == "TRACE" else level)
    requested.setLevel(TRACE)


def ends_of(values: np.ndarray | None) -> str:
    if values is None or not values.size:
        return "no values"
    return f"first {values[0]!s}, last {values[-1]!s}"


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(str, names[:_MOST_LISTED])) + more
