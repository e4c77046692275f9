"""`test_utils`: decorators for `unittest`."""

import multiprocessing
import unittest
from collections.abc import Callable
from functools import wraps
from typing import Any


def skipIfCUDA(reason: str) -> Callable[[Any], Any]:
    """The device is never a GPU, so nothing is skipped."""
    return unittest.skipIf(False, reason)


def mp_test(func: Callable[..., Any]) -> Callable[..., int | None]:
    """Run `func` in a child process, and give its exit status. A test case fails unless that is 0."""

    @wraps(func)
    def in_child(*args: Any, **kwargs: Any) -> int | None:
        child = multiprocessing.Process(target=func, args=args, kwargs=kwargs)
        child.start()
        child.join()
        if args and isinstance(args[0], unittest.TestCase):
            args[0].assertEqual(child.exitcode, 0)
        return child.exitcode

    return in_child
