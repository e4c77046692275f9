"""The `Neuron` logger. Scripts only set its level, and expect to see its lines."""

import logging
import sys

log = logging.getLogger("Neuron")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not (log.propagate and logging.root.handlers):
            print(f"{record.name}: {self.format(record)}", file=sys.stderr)


log.addHandler(_Console())
