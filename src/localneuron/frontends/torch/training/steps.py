"""The ways in which a script cuts its graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy import step as lazy_step
from localneuron.frontends.torch.training import closures
from localneuron.runtime import overlap

_mode = lazy_step.mode


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    """Execute everything pending as one graph, and then run the step closures."""
    if live.state.is_watching:
        lazy_step.mark_step(wait)
        if wait:
            overlap.wait()
        closures.run_waiting()


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    """Until the last step has ended."""
    overlap.wait()


def unlazy(tensors: Iterable[Tensor]) -> None:
    """Compute these tensors, in one graph."""
    if live.state.is_watching:
        lazy_step.compute(tensors)


def eager_mode(enable: bool) -> None:
    _mode.is_eager = bool(enable)


def is_eager_mode() -> bool:
    return _mode.is_eager


@contextmanager
def eager_mode_context(enable: bool) -> Iterator[None]:
    outer, _mode.is_eager = _mode.is_eager, bool(enable)
    try:
        yield
    finally:
        _mode.is_eager = outer


def set_allow_execution(allowed: bool) -> None:
    _mode.allows_execution = bool(allowed)


def get_allow_execution() -> bool:
    return _mode.allows_execution


@contextmanager
def _own_graph(full_graph: bool) -> Iterator[None]:
    mark_step()
    allowed = get_allow_execution()
    set_allow_execution(allowed and not full_graph)
    try:
        with eager_mode_context(False):
            yield
    finally:
        set_allow_execution(allowed)
    mark_step()


def compile(f: Callable[..., Any] | None = None, full_graph: bool = False, name: str | None = None) -> Any:
    """Mark a step before and after each call of `f`, or around a `with` block.

    With `full_graph`, anything that would cut the graph in between raises.
    """
    block = _own_graph(full_graph)
    return block if f is None else block(f)


def step() -> Any:
    return compile()
