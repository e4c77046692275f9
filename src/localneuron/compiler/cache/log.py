"""The cache's log, under the real loggers' names and in their line shape, which users filter and search."""

import logging
import sys
import time
from dataclasses import dataclass
from typing import TextIO

from localneuron import differences

differences.Harmless("A script logs the compile cache's lines to stderr, not stdout.")


@dataclass
class Console:
    level: int = logging.INFO
    is_stdout: bool = False  # A script's standard output is its own; a command's is its log.

    @property
    def stream(self) -> TextIO:
        return sys.stdout if self.is_stdout else sys.stderr


console = Console()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < console.level:
            return
        moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        origin = f"{moment}.{int(record.msecs):06}:  {record.process}  {record.levelname} ||{record.name}||"
        try:
            console.stream.write(f"{origin}: {record.getMessage()}\n")
            console.stream.flush()
        except (OSError, ValueError, AttributeError):
            pass  # A closed console must not fail a compile.


def tagged(tag: str) -> logging.Logger:
    logger = logging.getLogger(tag)
    logger.setLevel(logger.level or logging.INFO)  # A script may have quietened it before the import.
    logger.propagate = False
    logger.addHandler(_Handler())
    return logger


cache_log = tagged("NEURON_CACHE")
wrapper_log = tagged("NEURON_CC_WRAPPER")


def is_verbose() -> bool:
    return console.level <= logging.INFO and wrapper_log.isEnabledFor(logging.INFO)
