"""Cut a traced model into stages, and run one of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from torch import Tensor, fx

from localneuron.errors import DeviceValueError
from localneuron.libraries.nxd.pipeline.tracing import evaluate

_EVERYWHERE = ("placeholder", "get_attr")  # Every stage has the inputs, and the weights that it reads.


def even_cuts(layers: Sequence[str], stages: int) -> list[str]:
    """Layers that are left over go to the later stages."""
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
        """Of the modules that it calls and the tensors that it reads."""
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
        """The model's output on the last stage, and on another the values to pass on, by name."""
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
    """A stage ends with the call of each module in `cuts`."""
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
