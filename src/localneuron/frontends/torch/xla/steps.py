"""Step markers (`mark_step`, `sync`, `compile`), eager mode, and callbacks on finished tensors."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from localneuron import differences
from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy import step as lazy_step
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.tensor import cell
from localneuron.frontends.torch.xla import closures, debug_log, graph_dumps, metrics, moves, world
from localneuron.simulations import current_simulation

_GRAPH_LIMIT = differences.Refusal(
    "`torch_xla.compile` fails with `num_different_graphs_allowed`, as it does in torch-xla 2.7.0.",
    "real library",
    fix="Leave it out. localneuron check reports each recompile.",
)
_GRAPH_COUNT = differences.Refusal(
    "A function under `torch_xla.compile` fails once it has more graphs than `max_different_graphs`.",
    "real library",
    fix="Pad the inputs to a few shapes, or raise the limit.",
)
_graphs_of = WeakIdKeyDictionary()  # By function, however often it is wrapped.
_OPEN_SCOPE = differences.Refusal(
    "`xm.mark_step` inside an `xp.Trace` block, unless `reset_scope=False`.",
    "real library",
    fix="Call xm.mark_step() after the block, or use xp.StepTrace.",
)
scopes: ContextVar[tuple[str, ...]] = ContextVar("scopes", default=())  # The open `xp.Trace` blocks.

_has_marked_step = threading.Event()  # By an `xp.StepTrace`, so that the loader need not.
_mode = lazy_step.mode


def step_for(cause: str, name: str = "", wait: bool = False) -> None:
    """Execute everything pending as one graph, and then run the step closures."""
    if live.state.is_tracking:
        with debug_log.triggered_by(cause, name):
            lazy_step.mark_step(wait)
        if wait:
            current_simulation().background.wait()
        if world.is_master_ordinal():
            metrics.save_metrics()
        closures.run_waiting()


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    """Execute all pending operators as one graph. Without `wait`, it may return before they finish."""
    if reset_scope and (names := scopes.get()):
        text = f"Expecting scope to be empty but it is {'/'.join(f'{name}.1' for name in names)}"
        _OPEN_SCOPE.refuse(text, cause=f"the step ends inside xp.Trace({names[-1]!r})")
    moves.check_step()
    step_for("user mark_step", wait=wait)


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    mark_step(wait, reset_scope)


def set_tracer_marked_step(value: bool) -> None:
    (_has_marked_step.set if value else _has_marked_step.clear)()


def get_tracer_marked_step() -> bool:
    return _has_marked_step.is_set()


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    """Wait until the last step has finished."""
    current_simulation().background.wait()


def unlazy(tensors: Iterable[Tensor]) -> None:
    """Compute these tensors in one graph."""
    if live.state.is_tracking:
        lazy_step.compute(tensors)


def eager_mode(enable: bool) -> None:
    _mode.is_eager = bool(enable)


def is_eager_mode() -> bool:
    return _mode.is_eager


@contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    outer, _mode.is_eager = _mode.is_eager, bool(enable)
    try:
        yield outer
    finally:
        _mode.is_eager = outer


def set_allow_execution(allowed: bool) -> None:
    _mode.allows_execution = bool(allowed)


def get_allow_execution() -> bool:
    return _mode.allows_execution


@contextmanager
def _own_graph(
    full_graph: bool, name: str, has_limit: bool, count: Callable[[Hashable], None]
) -> Iterator[None]:
    if has_limit:
        text = (
            "module '_XLAC' has no attribute '_dynamic_shape_detector_set_max_num_different_graphs_allowed'"
        )
        _GRAPH_LIMIT.refuse(text, cause="torch-xla 2.7.0 lacks the function that this option calls")
    with eager_mode_context(False):
        cause = "torch_xla.compile clear the pending graph prior calling the target function"
        step_for(cause, name and f"{name}_clear_pending")
        allowed = get_allow_execution()
        set_allow_execution(not full_graph)
        try:
            before = live.operator_counts.copy()
            yield
            count(frozenset((live.operator_counts - before).items()))
        finally:
            set_allow_execution(allowed)
            step_for("torch_xla.compile", name)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    num_different_graphs_allowed: int | None = None,
    max_different_graphs: int | None = None,
) -> Any:
    """Mark a step before and after each call of `f`, or around a `with` block.

    With `full_graph`, a graph break in between raises.
    """
    name = name or getattr(f, "__name__", "")

    def count(operators: Hashable) -> None:
        if max_different_graphs is None or f is None:  # Each `with` block has a count of its own.
            return
        seen = _graphs_of.setdefault(f, set())
        if (graph := (operators, graph_dumps.pending_signature())) in seen:
            return
        if len(seen) >= max_different_graphs:
            _GRAPH_COUNT.refuse(
                f"Maximum number of different graphs allowed per function exceeded: {max_different_graphs}",
                cause="this call has other shapes or other operators than the earlier ones",
            )
        seen.add(graph)

    block = _own_graph(full_graph, str(name), num_different_graphs_allowed is not None, count)
    return block if f is None else block(f)


def step() -> Any:
    return compile()


_PENDING = differences.Refusal(
    "`on_ready_callback` and `on_ready_event` refuse a tensor that no step has taken yet.",
    "real library",
    fix="Call torch_xla.sync() first.",
)


def on_ready_callback(tensor: Tensor, callback: Callable[[Tensor], object]) -> None:
    """Call `callback(tensor)` once the tensor is computed: now if it is, and else on another thread."""
    data = cell(tensor).base.value
    if not isinstance(data, DeviceData):
        text = "Could not get the buffer pointer for XLATensor with IR that's not DeviceData"
        raise _PENDING.error(text, cause="its graph has not been started")
    if background := data.buffer.awaited_from:
        background.when_done(lambda: threading.Thread(target=callback, args=(tensor,)).start())
    else:
        callback(tensor)


def on_ready_event(tensor: Tensor) -> threading.Event:
    event = threading.Event()
    on_ready_callback(tensor, lambda _: event.set())
    return event
