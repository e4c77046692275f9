"""Execute pending operators: all of them at `mark_step`, or only those that some tensors need."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from torch import Tensor

from localneuron import differences, events, settings
from localneuron.errors import DeviceError, NotBuiltError, user_source, warn
from localneuron.frontends import jit
from localneuron.frontends.garbage import Postponement, without_collections
from localneuron.frontends.products import Products
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import collectives, donors, live, roles, stats, warm_up
from localneuron.frontends.torch.lazy.cells import Cell, Leaf, ViewCell
from localneuron.frontends.torch.lazy.data import DeviceData, download
from localneuron.frontends.torch.lazy.step_graph import StepGraph
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy, on_host
from localneuron.graph.ir import Node, reachable
from localneuron.simulations import current_events, current_simulation


@dataclass
class Mode:
    is_eager: bool = False  # Execute after each operator.
    allows_execution: bool = True


differences.Matched(
    "A step is one graph of all live pending tensors, views too. Reading a tensor or a view runs its graph "
    "alone.",
    "real library",
)
differences.Harmless("Once a graph has failed, later steps leave its tensors out, and so can succeed.")

mode = Mode()
_MAX_PENDING = 75_000  # Operators. A step of a model with a hundred layers has half as many.
_collections = Postponement()


def count_operators(count: int = 1) -> None:
    """Count recorded operators, and warn if the program seems to have no `mark_step`."""
    before = live.pending.operators
    live.pending.operators = before + count
    if not warm_up.run.has_backward and private.is_in_backward():
        warm_up.run.has_backward = True
    if not before:
        _collections.begin()
    if before < _MAX_PENDING <= before + count:
        warn(
            f"{_MAX_PENDING:,} operators have been recorded since the device last executed anything",
            cause="they all go into one graph, which on the device can take hours to compile",
            fix="Call xm.mark_step() at the end of each step.",
            source=user_source(),
        )


def mark_step(wait: bool = False) -> None:
    """Execute one graph that computes every pending live tensor. It does nothing inside a trace."""
    if not live.state.is_tracking:
        return
    current_events().emit(events.Step())
    try:
        _take_step(wait)
    finally:
        _collections.end()


def _take_step(wait: bool) -> None:
    with live.lock:
        cells: list[Cell | ViewCell] = []
        reshapes: list[Cell | ViewCell] = []
        for each in live.take():
            if type(each) is not ViewCell:
                cells.append(each)
            elif not each.is_stale:
                # A reshape of what this step computes needs no output of its own.
                is_free = not isinstance(each.base.value, Leaf) and each.is_reshape
                (reshapes if is_free else cells).append(each)
        try:
            _hold(cells)
            _execute(cells, settings.PARAM_ALIASING.get(), may_overlap=not (wait or settings.SYNC_WAIT.get()))
        except (DeviceError, NotBuiltError):
            _pin_inputs(cells)
            raise
        except BaseException:
            # Ctrl-C or a full disk says nothing about the graph, so the next step tries again.
            for each in cells:
                live.touch(each)
            raise
        finally:
            collectives.end_step()
            warm_up.end_step()
            current_simulation().cache(Products).end_step()
        for each in reshapes:
            if isinstance(each.base.value, Leaf):
                each.value = each.base.value


def compute(tensors: Iterable[Tensor]) -> None:
    """Execute one graph for these tensors. Other tensors that share operators will compute those again."""
    try:
        _compute([cell(tensor) for tensor in tensors if is_lazy(tensor)])
    finally:
        _collections.end()


def _compute(cells: Sequence[Cell | ViewCell]) -> None:
    with live.lock:
        try:
            _execute(cells, in_place=False)
        except (DeviceError, NotBuiltError):
            failed = set(cells)
            for each in live.take():
                if each not in failed:
                    live.touch(each)
            _hold(cells)
            _pin_inputs(cells)
            raise


def compute_for_cpu(tensors: Sequence[Tensor]) -> None:
    """Like `compute`, for a CPU fallback. In training, later graphs of the step repeat most of this one."""
    is_training = private.is_in_backward() or any(x.requires_grad for x in tensors)
    with live.lock, current_simulation().cache(Products).keeping() if is_training else nullcontext():
        compute(tensors)


def fetch(tensor: Tensor) -> Tensor:
    """Compute a tensor, and return it on the CPU. The caller must neither write to the result nor keep it."""
    with live.lock, private.plain_dispatch():
        compute([tensor])
        return on_host(tensor, download(cell(tensor).value))


def _hold(cells: Sequence[Cell | ViewCell]) -> None:
    for each in cells:
        if isinstance(value := each.value, DeviceData):
            value.hold(each)


def _pin_inputs(cells: Sequence[Cell | ViewCell]) -> None:
    """Keep the inputs of a failed graph. Later steps skip its tensors, but each can still be read."""
    for node in reachable(each.value for each in cells if not isinstance(each.value, Leaf)):
        if isinstance(node, DeviceData):
            node.is_pinned = True


def _execute(cells: Sequence[Cell | ViewCell], in_place: bool, may_overlap: bool = False) -> None:
    live.pending.operators = 0
    pending: dict[Node, list[Cell | ViewCell]] = {}
    versions = {}
    for each in dict.fromkeys(cells):
        if not isinstance(value := each.value, Leaf):
            pending.setdefault(value, []).append(each)
            versions[each] = each.base.version
    if not pending:
        return
    if not mode.allows_execution:
        raise RuntimeError("Unexpected execution happens inside the compiled function, exiting")
    outputs = sorted(pending, key=attrgetter("serial"))
    graph = StepGraph(outputs)
    if earlier := collectives.take_earlier(graph.collectives):
        graph = StepGraph(outputs, earlier)
    aliases = donors.with_donors(_aliases(graph, pending) if in_place else {}, graph, in_place)
    exchange = collectives.exchange_for(graph.collectives)
    build = partial(graph.program, aliases)
    signature, started = graph.signature(aliases), stats.now()
    inputs, started = graph.inputs(), stats.lap("UnwrapXlaData", started)
    current_simulation().background.wait()
    stats.lap("DeviceLockWait", started)
    tags = partial(roles.tags_of, graph.leaves, outputs, pending)
    graphs = current_simulation().cache(jit.GraphCache)
    with without_collections():  # A compile makes many nodes, and no cycles.
        results = graphs.run(signature, build, inputs, exchange, may_overlap, tags, warm_up.library_for)
    started, is_observed = stats.now(), current_events().journal
    for node, buffer in zip(outputs, results, strict=False):
        data = DeviceData(node.type, buffer)
        if is_observed:
            roles.note_computed(data)
        for each in pending[node]:
            if each.base.version == versions[each]:  # Else another thread has written to it meanwhile.
                each.value = data
                data.hold(each)
    stats.counters["CreateDataHandles"] += len(results)
    stats.lap("WrapXlaData", started)


def _aliases(graph: StepGraph, pending: dict[Node, list[Cell | ViewCell]]) -> dict[int, int]:
    """Map each output that updates a tensor in place to its old buffer, if no other tensor needs that."""
    positions, aliases = {leaf: i for i, leaf in enumerate(graph.leaves)}, {}
    for index, node in enumerate(graph.outputs):
        for each in pending.get(node, ()):
            old = each.previous() if each.previous else None
            if not isinstance(old, DeviceData) or old not in positions or old.is_wanted:
                continue
            if 0 not in old.type.shape and old.buffer.type == graph.stored_type(node):
                aliases[index] = positions.pop(old)
                break
    return aliases
