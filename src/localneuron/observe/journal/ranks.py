"""Journal what a rank exchanges with the others. `analysis/check` compares the ranks afterwards.

It must work in a dry run too, where the ranks' graphs never meet. So a graph's collectives are read from the
graph, and nobody's clock or weights travel between the processes.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable

from localneuron.device.collectives.observed import RECEIVE, SEND, Joined, Posted, SharedBatch, Trained
from localneuron.device.eager import Operated
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.types import is_float
from localneuron.observe.journal.entries import Entry, JournalWriter
from localneuron.observe.numerics.step_structure import is_backward

_MOST_SHAPES = 2048  # Of eager exchanges and of uploads. Uneven all-to-alls may have a new one each time.
_SUMS = "all_reduce", "reduce_scatter"


def _flops(node: Node) -> int:
    """Count a matmul's operations, and a convolution's roughly. Only their proportions matter."""
    if node.op not in ops.MATRIX or not node.size:
        return 0
    return math.isqrt(node.size * math.prod(x.size for x in node.operands))


def _splits_one_batch(node: Node) -> bool:
    """Whether a collective of activations joins parts of the same samples. A contrastive loss's does not."""
    return node.op in (*_SUMS, "collective_permute") or bool(node.attrs.get("all_gather_dim"))


def collectives_of(graph: Graph) -> Entry:
    """Describe a graph's collectives, in order. `at` is the share of the graph's matmuls before each."""
    if not any(node.op in ops.COLLECTIVES for node in graph.nodes):
        return {}
    backward = [node for node in graph.nodes if is_backward(node.source)]
    from_backward, up_to_backward = graph.dependents(backward), set(reachable(backward))
    activations: set[Node] = set()  # A statistic, such as a loss or a batch norm's mean, is none.
    meshes: dict[Hashable, int] = {}
    found, done = [], list(itertools.accumulate(map(_flops, graph.nodes)))
    for node, flops in zip(graph.nodes, done, strict=True):
        is_derived = node.op != "reduce" and not activations.isdisjoint(node.operands)
        if (node.op in ops.MATRIX or is_derived) and node not in from_backward:
            activations.add(node)
        if node.op in ops.COLLECTIVES:
            mesh = node.attrs.get("replica_groups") or node.attrs.get("source_target_pairs") or ()
            first = node.operands[0]
            found.append(
                {
                    "operator": node.op,
                    "mesh": meshes.setdefault(mesh, len(meshes)),
                    "at": flops / (done[-1] or 1),
                    "shapes": [x.shape for x in node.operands],
                    "is_float": is_float(first.dtype),
                    "is_early": node in up_to_backward and node not in from_backward,
                    "shares_batch": node in activations and first.rank > 1 and _splits_one_batch(node),
                }
            )
    return {"collectives": found, "meshes": list(meshes)}


class Ranks:
    def __init__(self, journal: Callable[[], JournalWriter]) -> None:
        self._journal = journal
        self.is_in_job = self.has_differentiated = False
        self._is_in_model = False  # The latest eager operator is in a forward pass.
        self._peers: set[tuple[int, ...]] = set()  # Of this step's sends and receives.
        self._shapes: set[Hashable] = set()
        self._steps: Counter[int] = Counter()

    def _note(self, kind: str, **fields: Hashable) -> None:
        self._journal().add((kind, *fields.values()), lambda: {"kind": kind, **fields})

    def _has_room_for(self, shapes: Hashable) -> bool:
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shapes)
        return shapes in self._shapes

    def joined(self, event: Joined) -> None:
        self.is_in_job = True
        self._journal().add(event, lambda: {"kind": "rank", "time": time.time(), **event._asdict()})

    def operated(self, event: Operated) -> None:
        self._is_in_model = event.call is not None
        if self._peers and event.work.cost.flops:  # They are a pipeline's, and no sum of gradients by hand.
            for pair in self._peers:
                self.shared(SharedBatch(pair))
            self._peers.clear()

    def step_ended(self) -> None:
        self._peers.clear()

    def shared(self, event: SharedBatch) -> None:
        self._note("shared batch", ranks=tuple(sorted(event.ranks)))

    def posted(self, call: Posted) -> None:
        is_activation = self._is_in_model and call.is_float and any(len(shape) > 1 for shape in call.shapes)
        if call.is_context_parallel or (is_activation and call.operator in _SUMS):
            self.shared(SharedBatch(call.ranks))
        elif call.operator in (SEND, RECEIVE) and call.is_float:
            self._peers.add(call.ranks)
        if self._has_room_for(call.shapes):
            fields = {"operator": call.operator, "ranks": call.ranks, "shapes": call.shapes}
            self._note("exchange", **fields, is_float=call.is_float, is_early=not self.has_differentiated)

    def uploaded(self, shape: tuple[int, ...]) -> None:
        """Note what comes from the host during training, since ranks may sum their gradients there."""
        if self.is_in_job and (self.has_differentiated or self._steps) and self._has_room_for(shape):
            self._note("upload", shape=shape)

    def trained(self, event: Trained) -> None:
        number, journal = event.optimizer, self._journal()
        self._steps[number] += 1
        entry = {"kind": "optimizer", "number": number, "source": event.source}
        journal.add(("optimizer", number), lambda: entry | (event.description or {}))
        if event.fingerprints is not None:
            step, marks = self._steps[number], tuple(event.fingerprints)
            self._note("weights", optimizer=number, step=step, fingerprints=marks)
