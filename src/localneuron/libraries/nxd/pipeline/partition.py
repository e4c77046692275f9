"""Partition a traced model into pipeline stages, and keep only this rank's tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx, nn

from localneuron.errors import DeviceValueError
from localneuron.libraries.nxd import placement
from localneuron.libraries.nxd.gradients import gradient_of
from localneuron.libraries.nxd.grid import Grid
from localneuron.libraries.nxd.groups import Group
from localneuron.libraries.nxd.pipeline.tracing import evaluate

_EVERYWHERE = ("placeholder", "get_attr")  # Every stage has the inputs, and the weights that it reads.


def even_cuts(layers: Sequence[str], stages: int) -> list[str]:
    """Choose cuts that spread the layers evenly. Later stages get any that are left over."""
    each, rest = divmod(len(layers), stages)
    if not each:
        raise DeviceValueError(
            f"The number of transformer layers ({len(layers)}) is less than the number of stages ({stages})",
            cause="each stage needs a layer of the class transformer_layer_cls",
        )
    ends = accumulate(each + (stage >= stages - rest) for stage in range(stages - 1))
    return [layers[end - 1] for end in ends]


@dataclass
class Stage:
    nodes: list[fx.Node] = field(default_factory=list)
    sent: list[fx.Node] = field(default_factory=list)  # What later stages need, from here or from before.

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(str(node.target) for node in self.nodes if node.op == "call_module"))

    @property
    def paths(self) -> set[str]:
        """The paths of the modules that this stage calls, and of the tensors that it reads."""
        read = (each for node in self.nodes for each in node.all_input_nodes if each.op == "get_attr")
        return {*self.modules, *(str(node.target) for node in read)}

    def run(
        self,
        received: Mapping[str, Any],
        inputs: Mapping[str, Any],
        fetch: Callable[[Any], Any],
        call_module: Callable[..., Any],
        place: Callable[[Tensor], Tensor],
    ) -> Any:
        """Run the stage. Return the model's output on the last stage, and else the values to send on."""
        values = dict(received)

        def read(value: Any) -> Any:
            if not isinstance(value, fx.Node):
                return place(value) if isinstance(value, Tensor) else value
            if value.op == "placeholder":
                return inputs[str(value.target)]
            return fetch(value.target) if value.op == "get_attr" else values[value.name]

        for node in self.nodes:
            if node.op == "output":
                return fx.node.map_aggregate(node.args[0], read)
            values[node.name] = evaluate(node, read, call_module)
        return {node.name: values[node.name] for node in self.sent}


def split(graph: fx.Graph, cuts: Sequence[str]) -> list[Stage]:
    """Split the graph into stages, each of which ends with a module in `cuts`."""
    stages, home, remaining = [Stage()], {}, set(cuts)
    for node in graph.nodes:
        if node.op not in _EVERYWHERE:
            stages[-1].nodes.append(node)
            home[node] = len(stages) - 1
            if node.op == "call_module" and node.target in remaining:
                remaining.remove(node.target)
                stages.append(Stage())
    if remaining:
        called = [str(node.target) for node in home if node.op == "call_module"]
        raise DeviceValueError(
            f"Invalid pipeline_cuts: the model never calls {', '.join(sorted(remaining))}",
            cause=f"it calls {', '.join(called)}",
        )
    for node, first in home.items():
        for stage in stages[first : max((home[user] for user in node.users), default=first)]:
            stage.sent.append(node)
    return stages


def _is_under(key: str, paths: set[str]) -> bool:
    parts = key.split(".")
    return any(".".join(parts[:end]) in paths for end in range(1, len(parts) + 1))


def analyze_shared_weights_across_stages(
    top_module: nn.Module, partitions: Sequence[Stage]
) -> list[list[tuple[str, int]]]:
    """For each parameter that several stages use, return each stage's name for it and the stage's index."""
    uses: dict[int, dict[int, str]] = {}
    for index, paths in enumerate(stage.paths for stage in partitions):
        for name, parameter in top_module.named_parameters(remove_duplicate=False):
            if _is_under(name, paths):
                uses.setdefault(id(parameter), {}).setdefault(index, name)
    return [[(name, index) for index, name in names.items()] for names in uses.values() if len(names) > 1]


class LocalTensors:
    """The parameters and buffers that this rank holds. The others move to the meta device."""

    def __init__(self, model: nn.Module, stages: Sequence[Stage], grid: Grid) -> None:
        rank, ranks, slots = grid.pipeline.rank(), grid.pipeline.size(), placement.slots_of(model)
        paths = [{path for stage in stages[each::ranks] for path in stage.paths} for each in range(ranks)]
        holders: dict[int, set[int]] = {id(slot.tensor): set() for slot in slots}
        for slot in slots:
            holders[id(slot.tensor)].update(each for each in range(ranks) if _is_under(slot.key, paths[each]))
        # What no stage uses still belongs in a checkpoint.
        holders = {tensor: found or {0} for tensor, found in holders.items()}
        self.slots = [slot for slot in slots if rank in holders[id(slot.tensor)]]
        self._paths = paths[rank] | {slot.key for slot in self.slots}
        self._elsewhere = [slot for slot in slots if rank not in holders[id(slot.tensor)]]
        self._tied: list[tuple[placement.Slot, Group]] = []
        for slot in {id(slot.tensor): slot for slot in slots}.values():
            if len(found := holders[id(slot.tensor)]) > 1 and isinstance(slot.tensor, nn.Parameter):
                group = grid.among_stages(sorted(found))
                if rank in found:
                    vars(slot.tensor)["shared"] = rank != min(found)
                    self._tied.append((slot, group))
        placement.replace(self._elsewhere, lambda x: x.to("meta"))
        self._has_moved = False

    def has(self, key: str) -> bool:
        return _is_under(key, self._paths)

    def check(self, stages: Sequence[Stage]) -> None:
        used = {path for stage in stages for path in stage.paths} - self._paths
        if absent := [slot.key for slot in self._elsewhere if used and _is_under(slot.key, used)]:
            raise DeviceValueError(
                "These inputs take another path through the model than the traced ones",
                cause=f"this stage would need {absent[0]}, which another holds",
                fix="Name the inputs that you pass in input_names.",
            )

    def named(self, prefix: str, is_unique: bool, are_parameters: bool) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for slot in self.slots:
            if isinstance(slot.tensor, nn.Parameter) == are_parameters and id(slot.tensor) not in seen:
                seen.update([id(slot.tensor)] * is_unique)
                yield f"{prefix}.{slot.key}".lstrip("."), slot.tensor

    @torch.no_grad()
    def move(self, device: torch.device) -> None:
        """Move the tensors to the device. A tied weight's copies all take the first stage's values."""
        if self._has_moved:
            return
        placement.move(self.slots, device)
        placement.mark_step()
        for slot, group in self._tied:
            if group.rank():
                slot.tensor.zero_()
            group.sum_in_place([slot.tensor])
            placement.mark_part("tied weight", slot.key)
        self._has_moved = True

    @contextmanager
    def summing_tied_gradients(self) -> Iterator[None]:
        """Sum tied weights' gradients across stages: only the block's own, since they may accumulate."""
        trained = [(slot.tensor, group) for slot, group in self._tied if slot.tensor.requires_grad]
        earlier = [None if (old := gradient_of(weight)) is None else old.clone() for weight, _ in trained]
        yield
        for index, ((weight, group), old) in enumerate(zip(trained, earlier, strict=True)):
            if (gradient := gradient_of(weight)) is None:
                gradient = weight.grad = torch.zeros_like(weight)
            gradient.copy_(
                group.all_reduce(gradient) if old is None else old + group.all_reduce(gradient - old)
            )
            placement.mark_part("tied gradient", index, old is None)
