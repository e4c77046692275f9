"""On Inf1 the `Neuron` logger speaks at INFO, unless the script has given it a level."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from localneuron.frontends.torch.inference.logger import log

__all__ = ["log", "shown"]


@contextmanager
def shown() -> Iterator[None]:
    level = log.level
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.setLevel(level)
