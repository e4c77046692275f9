"""Record collectives, and keep them in order.

A graph that holds a collective also runs all those recorded before it in the step, as torch-xla's token makes
it do. The ranks therefore stay in step even if one of them drops a result that another keeps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from localneuron import differences
from localneuron.frontends.torch.lazy import sources
from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Node, reachable
from localneuron.host.segments import Exchange

differences.Matched("A graph with a collective also runs the step's earlier ones.", "real library")


@dataclass
class _Collectives:
    pending: list[Node] = field(default_factory=list)  # Recorded in this step, and not yet executed.
    exchange_for: Callable[[Sequence[Node]], Exchange] | None = None  # Set once the process has joined a job.


_collectives = _Collectives()


def serve_with(exchange_for: Callable[[Sequence[Node]], Exchange]) -> None:
    """Register the function that connects a graph's collectives to the other ranks."""
    _collectives.exchange_for = exchange_for


def exchange_for(nodes: Sequence[Node]) -> Exchange | None:
    return _collectives.exchange_for(nodes) if nodes and _collectives.exchange_for else None


def record(node: Node) -> list[Node]:
    """Add a collective to the current step, and return its results."""
    rewrite.attribute_to(sources.source_of(f"xla::{node.op}"), [node])
    _collectives.pending.append(node)
    return node.results()


def take_earlier(included: Sequence[Node]) -> list[Node]:
    """Return the pending collectives that must run before a graph's own, and that it does not include."""
    if not included:
        return []
    earlier = [node for node in _collectives.pending if node.serial <= included[-1].serial]
    del _collectives.pending[: len(earlier)]
    known = set(included)
    return [node for node in earlier if node not in known]


def keep_alive(outputs: Sequence[Node], others: Sequence[Node]) -> list[Node]:
    """Return tiny extra outputs, which keep the compiler from removing earlier collectives as dead code."""
    needed = {node for node in reachable(outputs) if node.op in ops.COLLECTIVES}
    last = max((node.serial for node in needed), default=0)
    earlier = (node for node in reachable(others) if node.op in ops.COLLECTIVES and node.serial < last)
    unneeded = [node.results()[0] for node in earlier if node not in needed]
    return [ops.slice_(x, [0] * x.rank, [min(size, 1) for size in x.shape]) for x in unneeded]


def end_step() -> None:
    _collectives.pending.clear()
