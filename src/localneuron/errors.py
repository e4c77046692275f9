"""The three kinds of error: the device refuses, not built here, and the host ran short.

Each message ends in a note marked `[localneuron]`. The note is part of the text, not an exception note,
because TorchScript keeps only the text of an error that passes through it.
"""

import importlib.util
import itertools
import linecache
import os
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import NamedTuple

from localneuron.masking import mask_code

_MOST_LISTED, _LONGEST_LISTED = 20, 500


class Source(NamedTuple):
    """Where an operator came from: the user's line, the enclosing module and the framework's operator."""

    file: str
    line: int
    module: str = ""
    operator: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "an unknown line"
        return f"{place}, in module {self.module}" if self.module else place


BACKWARD = "(backward)"  # The module of what autograd records, while a journal is kept.
_BESIDE_THE_PACKAGE = "_localneuron_", "localneuron_submodules.py"


@cache
def is_internal(file: str) -> bool:
    if file.startswith(("<frozen", "<localneuron")):
        return True
    if file.startswith(_framework_folders()) or os.path.basename(file).startswith(_BESIDE_THE_PACKAGE):
        return True
    if os.path.dirname(file) == sysconfig.get_path("scripts"):  # A command's launcher.
        return True
    # Site-packages may sit inside the standard library's folder.
    return file.startswith(sysconfig.get_path("stdlib") + os.sep) and "-packages" not in file


@cache
def _framework_folders() -> tuple[str, ...]:
    names = "jax keras libneuronxla localneuron tensorflow tf_keras torch torch_neuronx torch_xla".split()
    names += "jaxlib llvmlite ml_dtypes numpy".split()  # A busy rank may be asked for its line in these.
    specs = (importlib.util.find_spec(name) for name in names)
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)


def user_frame(innermost: FrameType | None = None) -> FrameType | None:
    """The innermost frame that is not ours, the framework's or the standard library's."""
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None and is_internal(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_source(innermost: FrameType | None = None) -> Source | None:
    frame = user_frame(innermost)
    return Source(frame.f_code.co_filename, frame.f_lineno) if frame else None


@cache
def is_library(file: str) -> bool:
    """Whether the file belongs to an installed package or to a model's downloaded code."""
    return not {"site-packages", "dist-packages", "transformers_modules"}.isdisjoint(file.split(os.sep))


def own_source(frame: FrameType | None) -> Source | None:
    """Return the innermost line, from this frame outwards, that is the user's own and not a library's."""
    generated = None  # Code with no file, as a dataclass's `__init__`, counts only if there is no other.
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_internal(file) and not is_library(file):
            generated = Source(file, frame.f_lineno)
            if not file.startswith("<"):
                break
        frame = frame.f_back
    return generated


def code_at(source: Source) -> str:
    """Return a source line's text, with its secrets masked."""
    # Artifacts name source files too, so read only what looks like source and cannot block.
    readable = source.file.endswith(".py") and os.path.isfile(source.file)
    if not readable and source.file not in linecache.cache:
        return ""
    return mask_code(linecache.getline(source.file, source.line).strip())


class Notice(NamedTuple):
    """An error or a warning, as its text, cause, fix and source line."""

    text: str
    cause: str
    fix: str
    source: Source | None
    error: type | None = None  # None for a warning.
    topic: str = ""  # Set where a report has a finding of its own that says the same.
    kind: str = ""  # Of a declared difference, as is `severity`.
    severity: str = ""


class _Thread(threading.local):
    notices: list[Notice] | None = None


_thread = _Thread()
# It hears of each warning and error, whether or not that is then shown or caught.
witness: Callable[[object], None] | None = None
# It is given each error that Python is about to free, whose traceback then shows what caught it.
on_release: Callable[["LocalNeuronError"], None] | None = None


@contextmanager
def witnessing() -> Iterator[list[Notice]]:
    """Collect this thread's notices in a list, and keep them from the journal."""
    outer, _thread.notices = _thread.notices, []
    try:
        yield _thread.notices
    finally:
        _thread.notices = outer


def tell(notice: Notice) -> None:
    if _thread.notices is not None:
        _thread.notices.append(notice)
    elif witness:
        witness(notice)


def note(verdict: str, cause: str, fix: str = "", source: Source | None = None) -> str:
    """Format the `[localneuron]` note that follows the first line of an error or a warning."""
    lines = [f"[localneuron] {verdict}"]
    if source is not None and source.file:
        lines.append(f"  at:    {source}")
        lines += [f"         {code}"] if (code := code_at(source)) else []
        if is_library(source.file) and (frame := user_frame()) and frame.f_code.co_filename == source.file:
            lines += [f"  from:  {own}"] if (own := own_source(frame)) else []
    lines.append(f"  cause: {cause}")
    if fix:
        lines.append(f"  fix:   {fix}")
    return "\n".join(lines)


def listing(lines: Collection[str]) -> str:
    """Format the first few lines as a list under a note's cause."""
    shown = [line[:_LONGEST_LISTED] for line in itertools.islice(lines, _MOST_LISTED)]
    shown += [f"and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
    return "".join(f"\n         {line}" for line in shown)


class LocalNeuronError(Exception):
    """Base of every error that localneuron raises on purpose."""

    verdict = ""

    def __init__(self, text: str, *, cause: str = "", fix: str = "", source: Source | None = None) -> None:
        self.text, self.cause, self.fix = text, cause, fix
        self.source = source or user_source()
        # Unpickling passes the finished message alone.
        super().__init__(f"{text}\n{note(self.verdict, cause, fix, self.source)}" if cause else text)
        if _thread.notices is None and witness:
            witness(self)
        elif cause:
            tell(Notice(text, cause, fix, self.source, type(self)))

    def __del__(self) -> None:
        if on_release:
            on_release(self)


class DeviceError(LocalNeuronError, RuntimeError):
    """A Neuron device, or its compiler or runtime, would refuse this. `text` is the device's own."""

    verdict = "The device would refuse this."


class DeviceValueError(DeviceError, ValueError):
    """A refusal that the real SDK raises as a ValueError."""


class SettingError(LocalNeuronError, ValueError, RuntimeError):
    """An environment variable holds a value that it cannot take."""

    verdict = "A setting is not valid."


class InputError(LocalNeuronError, ValueError):
    """A file or an argument that was given to one of localneuron's own tools cannot be used."""

    verdict = "An input is not valid."
    exit_status = 2


class NotBuiltError(LocalNeuronError, NotImplementedError):
    """The device may well do this, but localneuron cannot yet."""

    verdict = "localneuron cannot do this yet; that says nothing about the device."


class HostError(LocalNeuronError, RuntimeError):
    """This machine ran short of something, or cannot do what was asked. Never a device limit."""

    verdict = "This is a limit of the host, not of the device."


class DeviceWarning(UserWarning):
    """The program runs, but the device may not give what its author expects."""


def warn(text: str, *, cause: str, fix: str = "", source: Source | None = None, topic: str = "") -> None:
    """Warn at `source`, or else at the user's line."""
    warn_of(Notice(text, cause, fix, source or user_source(), topic=topic))


def warn_of(notice: Notice) -> None:
    tell(notice)
    source = notice.source
    message = f"{notice.text}\n{note('Take care on the device.', notice.cause, notice.fix, source)}"
    file, line = (source.file, source.line) if source and source.file else ("<localneuron>", 0)
    warnings.warn_explicit(message, DeviceWarning, file, line, registry=_warned)


_warned: dict = {}
