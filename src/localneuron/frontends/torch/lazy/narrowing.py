"""`XLA_USE_BF16` and `XLA_DOWNCAST_BF16`: tensors keep their dtype, but the device stores a narrower one."""

import warnings
from collections.abc import Mapping
from functools import cache

from localneuron import settings
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.graph import collectives, ops, rewrite
from localneuron.graph.ir import Graph, Node


def held_types() -> dict[str, str]:
    """Map each dtype that the device stores as a narrower one to that dtype."""
    for setting, double in ((settings.USE_BF16, "bf16"), (settings.DOWNCAST_BF16, "f32")):
        if setting.get():
            _warn_of_deprecation(setting.name)
            return {"f32": "bf16", "f64": double}
    return {}


@cache
def _warn_of_deprecation(name: str) -> None:
    text = f"{name} will be deprecated after the 2.5 release, please convert your model to bf16 directly"
    warnings.warn(text, stacklevel=1)


def _rounded(x: Node, held: Mapping[str, str]) -> Node:
    return ops.convert(ops.convert(x, held.get(x.dtype, x.dtype)), x.dtype)


def inline_narrowed(recorded: Graph, held: Mapping[str, str]) -> Graph:
    """Inline a recorded graph, and round its inputs and each operator's results to the `held` dtypes."""
    if not held:
        return rewrite.inline(recorded)

    def build(node: Node, operands: list[Node]) -> list[Node]:
        if node.op != "call":
            results = node.clone(operands).results()
            return results if node.op in ops.MOVEMENT else [_rounded(x, held) for x in results]
        return [_rounded(x, held) for x in rewrite.apply(node.regions[0], operands, node.source)]

    def on_narrow_operands(node: Node) -> Node | list[Node] | None:
        if node.op in ops.COLLECTIVES and (dtype := node.operands[0].dtype) in held:
            narrow = collectives.in_types(
                node, held[dtype], [ops.convert(x, held[dtype]) for x in node.operands]
            )
            return [ops.convert(x, dtype) for x in narrow.results()]
        if node.op not in ops.MATRIX or node.dtype not in held:
            return None
        return node.clone([ops.convert(x, held.get(x.dtype, x.dtype)) for x in node.operands])

    # Python's numbers stay fp32 immediates, as they do beside a real bf16 tensor.
    inputs = [x if isinstance(x, Number) else _rounded(x, held) for x in recorded.inputs]
    graph = Graph(recorded.inputs, rewrite.rebuild(recorded, inputs, build))
    return rewrite.rewrite(graph, on_narrow_operands)
