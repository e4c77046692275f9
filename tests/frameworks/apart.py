"""Run a file's tests in one process of their own.

A framework's platform lasts as long as its process, and neither JAX's nor TensorFlow's may reach other tests.
"""

import functools
import importlib
import os
import runpy
import traceback


class Lazy:
    """A module that only the other process imports."""

    def __init__(self, name):
        self._lazy_name = name

    def __getattr__(self, name):
        if name.startswith("_") or "APART" not in os.environ:  # pytest looks at every global of a file.
            raise AttributeError(name)
        return getattr(importlib.import_module(self._lazy_name), name)


def start(variables):
    os.environ.update(variables, APART="1")


@functools.cache
def _globals(file):
    return runpy.run_path(file)


def run(file, name, arguments):
    """The test's traceback, if it fails. Its changes to the environment are undone."""
    before = dict(os.environ)
    try:
        _globals(file)[name](**arguments)
    except BaseException:
        return traceback.format_exc()
    finally:
        os.environ.clear()
        os.environ.update(before)
