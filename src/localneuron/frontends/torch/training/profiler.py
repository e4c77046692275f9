"""`xp`: the marks that a script leaves for a profiler. Capturing a profile is not built."""

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, NamedTuple, Self

from localneuron.frontends.torch.training import steps


class Server(NamedTuple):
    """It listens on nothing."""

    port: int


def start_server(port: int, only_on_master: bool = True) -> Server:
    return Server(port)


class Trace(ContextDecorator):
    def __init__(self, name: str, **kwargs: Any) -> None:
        self.name = name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        pass


class StepTrace(Trace):
    """Marks a step as its block ends."""

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if kind is None:
            steps.mark_step()


def trace_me(scope: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return Trace(scope)
