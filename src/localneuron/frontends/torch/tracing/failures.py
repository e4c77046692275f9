"""Carry an error through TorchScript, which would keep only its text and add our own frames to that."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from localneuron.errors import LocalNeuronError
from localneuron.frontends.torch import private

FIRST_LINE = "The following operation failed in the TorchScript interpreter."

# Not kept by thread, because `torch.jit.fork` raises on one thread what it reports on another.
_in_flight: deque[BaseException] = deque(maxlen=256)


def remember(error: BaseException) -> None:
    """Call this from an operator that is about to fail."""
    if isinstance(error, LocalNeuronError | KeyboardInterrupt | SystemExit | Warning):
        _in_flight.append(error)


def _original(reported: Exception) -> BaseException | None:
    text = str(reported)
    for error in list(_in_flight):
        if f"{type(error).__name__}: {error}" in text:
            with suppress(ValueError):  # Another thread that failed alike has taken it.
                _in_flight.remove(error)
                if isinstance(error, LocalNeuronError):
                    error.args = (f"{FIRST_LINE}\n{error}",)
                return error
    return None


def _restoring(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def restoring(*args: Any, **kwargs: Any) -> Any:
        try:
            try:
                return run(*args, **kwargs)
            except RuntimeError as reported:
                if (original := _original(reported)) is None:
                    raise
            try:
                raise original from None
            finally:
                del original
        except BaseException as error:
            # A bare `raise` adds no frame, so the traceback ends at the caller and keeps no model alive.
            if error.__suppress_context__ or not (error.__traceback__ and error.__traceback__.tb_next):
                error.__traceback__ = error.__context__ = None
            raise

    return restoring


@cache
def install() -> None:
    private.wrap_script_calls(_restoring)
    private.wrap_archive_readers(_restoring)
