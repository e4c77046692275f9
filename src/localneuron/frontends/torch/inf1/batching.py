"""`dynamic_batch_size` on Inf1, where each sub-graph cuts its own inputs into chunks."""

from collections.abc import Collection

from torch import Tensor, nn

from localneuron import differences
from localneuron.frontends.torch.inference.operator_graph import OperatorGraph, Step, Value
from localneuron.frontends.torch.tracing.operators import bindings_in

FIXED_BATCH = differences.PossibleRefusal(
    "`dynamic_batch_size=True` for a sub-graph whose inputs and outputs differ in dimension 0. The real SDK "
    "may fail to load it. Here a call at the traced size works, and any other fails.",
    "public log",
)
differences.Matched(
    "An embedding of fixed indices, such as positions, runs on the CPU and is an input of its sub-graph. Its "
    "rows do not follow the batch, so dynamic batching fails with `Inconsistent batch sizes`.",
    "public log",
)

# The operators by which indices that no input changes can still get a row for each sample.
_SIZED_BY_BATCH = frozenset(
    f"aten::{name}"
    for name in "broadcast_to expand expand_as full full_like new_full new_ones new_zeros ones ones_like "
    "repeat tile zeros zeros_like".split()
)


def fixed_embeddings(graph: OperatorGraph, variables: set[Value], on_cpu: Collection[Step]) -> set[Value]:
    """The constants that come from an embedding on the CPU, and have the same rows whatever the batch."""
    examples = (graph.examples[x] for x in graph.inputs)
    batches = {x.shape[0] for x in examples if isinstance(x, Tensor) and x.dim()}
    stretched: set[Value] = set()
    fixed: set[Value] = set()
    for step in graph.steps:
        if not variables.isdisjoint(step.outputs):
            continue
        operands = graph.operands(step)
        follows = step.kind in _SIZED_BY_BATCH or not stretched.isdisjoint(operands)
        shapes = (graph.examples[x].shape for x in step.outputs if isinstance(graph.examples[x], Tensor))
        if follows and all(shape and shape[0] in batches for shape in shapes):
            stretched.update(step.outputs)
        elif (step.kind == "aten::embedding" and step in on_cpu) or not fixed.isdisjoint(operands):
            fixed.update(step.outputs)
    return fixed


def enable(traced: nn.Module) -> None:
    """As on the device, a sub-graph that cannot take another size fails only when it is given one."""
    for binding in bindings_in(traced):
        binding.settings.dynamic_batching = True
        if obstacle := binding.batching.obstacle():
            FIXED_BATCH.warn(
                "With dynamic_batch_size=True, this model takes no other batch size, and may fail to load",
                cause=obstacle.cause,
                fix=obstacle.fix,
            )
