"""The cache's loggers. They have the real names and line format, because users filter and search by them."""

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
    is_stdout: bool = False  # Commands log to stdout. Scripts keep theirs, and log to stderr.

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
