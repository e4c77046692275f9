"""Under `check`, find what changes between a model's calls and not between its trace's: buffers and noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from localneuron import differences, errors
from localneuron.compiler.flags import Options
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.cells import Leaf
from localneuron.frontends.torch.lazy.materialize import graph_of
from localneuron.frontends.torch.lazy.recording import Recording
from localneuron.frontends.torch.lazy.tensor import is_lazy, read
from localneuron.frontends.torch.tracing.frozen_reads import is_same, results_of
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.simulations import current_events

_LOST_STATE = differences.WrongResult(
    "A traced model forgets what a call writes to a buffer that `input_output_aliases` does not name. "
    "`check` "
    "fails if that changes a result of the first 4 calls.",
    "manual",
    fix="Hold the state in an nn.Parameter, return its new value, and name both in input_output_aliases. Or "
    "pass the state in and out as a tensor.",
)
_CALLS_CHECKED = 4  # Each costs as much as two calls of the model.

Modules = Sequence[tuple[str, nn.Module]]


class Update(NamedTuple):
    name: str
    old: Leaf
    new: Node


def updates_of(modules: Modules, labels: Mapping[Leaf, str]) -> list[Update]:
    """List the tensors that the modules have overwritten or replaced, while those are still on the device."""
    if not current_events().journal:
        return []
    first = {label: leaf for leaf, label in labels.items()}
    held = (
        (f"{prefix}.{name}".removeprefix("."), tensor)
        for prefix, module in modules
        for table in private.module_tables(module)
        for name, tensor in table.items()
    )
    found = (
        Update(name, first[name], read(x))
        for name, x in held
        if name in first and x is not None and is_lazy(x)
    )
    return [update for update in found if update.new is not update.old and update.new.type == update.old.type]


@dataclass
class LostState:
    """Runs the first calls as the model itself would, and compares that with the trace."""

    graph: Graph  # It gives the new state, and then the results.
    first: list[int | Tensor]  # For each input of the graph, a position in the call or a fixed tensor.
    places: list[int]  # Of the state among those.
    update: Update
    options: Options
    carried: list[int | Tensor] | None = None
    calls_left: int = _CALLS_CHECKED

    def check(self, inputs: Sequence[Tensor]) -> None:
        if not self.calls_left or not (traced := results_of(self.graph, self.first, inputs, self.options)):
            return
        self.calls_left -= 1
        true = (self.carried and results_of(self.graph, self.carried, inputs, self.options)) or traced
        state = dict(zip(self.places, true, strict=False))
        self.carried = [state.get(place, x) for place, x in enumerate(self.first)]
        if not all(map(is_same, traced[len(state) :], true[len(state) :])):
            self.calls_left = 0
            _LOST_STATE.report(
                f"The traced model forgets what the last call wrote to {self.update.name!r}",
                cause="every call begins with the value that it had at trace time, so this one's result "
                "differs from the model's",
                source=self.update.new.source,
            )


def lost_state(
    active: Recording, inputs: Sequence[Leaf], results: Sequence[Node], updates: Sequence[Update]
) -> list[LostState]:
    needed = set(reachable(results)) if updates else set()
    lost = [update for update in updates if update.old in needed and update.old not in active.variables]
    if not lost:
        return []
    graph, leaves = graph_of([*(update.new for update in lost), *results])
    positions = {leaf: position for position, leaf in enumerate(inputs)}
    is_known = active.variables.intersection(leaves) <= positions.keys()
    if not is_known or any(leaf.data.is_meta for leaf in leaves) or any(x.old not in leaves for x in lost):
        return []
    first: list[int | Tensor] = [positions.get(x, x.data) for x in leaves]
    return [LostState(graph, first, [leaves.index(update.old) for update in lost], lost[0], active.options)]


def _takes_seed(node: Node) -> bool:
    seed = node.operands[-1] if node.op == "call" and node.operands else None
    return seed is not None and seed.op == "constant" and (seed.shape, seed.dtype) == ((), "ui32")


def repeated_noise(results: Sequence[Node], modules: Modules) -> errors.Notice | None:
    """Describe the first random operator for `check`. It may well be meant, so a plain run is silent."""
    node = next(filter(_takes_seed, reachable(results)), None) if current_events().journal else None
    if node is None:
        return None
    is_dropout = node.source is not None and node.source.operator.endswith(("bernoulli_", "dropout"))
    fix = "Draw the numbers on the CPU, and pass them in as an input."
    if is_dropout and any(module.training for _, module in modules):
        fix = "Call model.eval() before tracing."
    text = "A random operator gives the same numbers in every call of the traced model"
    cause = "its seed is drawn at trace time, and is a constant of the graph"
    return errors.Notice(text, cause, fix, node.source, kind="wrong-result", severity="warning")
