"""Mark the graphs into which a library splits one training step, such as a pipeline's passes.

They come from one line of the user's, yet are neither steps of their own nor recompiles of each other.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current: ContextVar[Hashable] = ContextVar("part", default=None)


@contextmanager
def named(part: Hashable) -> Iterator[None]:
    token = current.set(part)
    try:
        yield
    finally:
        current.reset(token)
