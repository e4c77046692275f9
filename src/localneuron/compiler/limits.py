"""The compiler's limits on size: of one tensor, of one core's memory, and of a graph's instructions."""

from collections.abc import Iterator
from typing import NamedTuple

from localneuron import differences, errors, events
from localneuron.compiler import memory
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.errors import GraphError
from localneuron.compiler.program import Program, Role
from localneuron.errors import Source, warn
from localneuron.graph.types import TensorType
from localneuron.targets.chips import GiB

TENSOR_LIMIT_BYTES = 4 * GiB
MOST_INSTRUCTIONS = 5_000_000  # By public logs of neuronx-cc.

OUT_OF_MEMORY = differences.Refusal(
    "A graph whose predicted working memory does not fit a core fails with `XCG815`.",
    "public log",
    fix="Use a smaller batch or a narrower type, or split the model over several cores.",
    raises=GraphError,
)
LARGE_TENSOR = differences.Refusal(
    "A graph's input, output, state or weight of 4 GiB or more is refused. The wording is ours.",
    "public log",
    fix="Split the tensor, use a smaller batch or a narrower type, or shard it over several cores.",
    raises=GraphError,
)
LARGE_INTERMEDIATE = differences.PossibleRefusal(
    "An intermediate tensor of 4 GiB or more, which compiles only if the compiler can tile it.",
    fix=LARGE_TENSOR.fix,
)
MANY_INSTRUCTIONS = differences.PossibleRefusal(
    "A graph that we estimate at over the compiler's 5,000,000 instructions.",
    "public log",
    fix="Use a smaller batch or sequence, or cut the graph into parts.",
)


class LargeTensor(NamedTuple):
    name: str
    type: TensorType
    source: Source | None = None

    def __str__(self) -> str:
        return f"{self.name} is a {self.type} of {self.type.nbytes / GiB:.2f} GiB"


def large_tensors(program: Program) -> Iterator[LargeTensor]:
    """Yield the inputs, outputs and weights that are too large for a NEFF to address."""
    graph, unused = program.graph, program.unused_inputs()
    for position, (parameter, node) in enumerate(zip(program.parameters, graph.inputs, strict=True)):
        if node.type.nbytes >= TENSOR_LIMIT_BYTES and position not in unused:
            type = memory.stored_type(node, graph) if parameter.role is Role.WEIGHT else node.type
            if type.nbytes >= TENSOR_LIMIT_BYTES:
                source = next((user.source for user in graph.users[node] if user.source), None)
                yield LargeTensor(parameter.label or parameter.name, type, source)
    for index, node in enumerate(graph.outputs):
        if node.type.nbytes >= TENSOR_LIMIT_BYTES:
            yield LargeTensor(f"output{index}", node.type, node.source)


def check(program: Program, plan: memory.MemoryPlan, capacity: int) -> None:
    """Raise or warn if the program exceeds a limit.

    Running out of memory is reported first, because splitting one tensor would not fix that.
    """
    if plan.total > capacity:
        _report_overflow(plan, capacity)
    elif large := list(large_tensors(program)):
        raise LARGE_TENSOR.error(
            "A NEFF only supports tensors of less than 4 GB",
            cause="; ".join(map(str, large[:5])),
            source=large[0].source,
        )


def _report_overflow(plan: memory.MemoryPlan, capacity: int) -> None:
    if errors.witness:
        errors.witness(events.Demand(plan.total))
    parts = {
        "weights and state": plan.constants + plan.resident,
        "inputs and outputs": plan.io,
        "intermediates": plan.scratchpad,
    }
    summary = ", ".join(f"{name} {nbytes / GiB:.2f} GiB" for name, nbytes in parts.items())
    largest = "".join(
        f"\n         {tensor.nbytes / GiB:.2f} GiB {tensor.type} at {tensor.source or 'an unknown line'}"
        for tensor in plan.largest[:5]
        if plan.scratchpad
    )
    cause = f"one core cannot hold the graph. Predicted: {summary}{largest}"
    # If only weights and state overflow, it is the runtime that fails, when it allocates them.
    if plan.total - plan.constants - plan.resident > capacity:
        raise OUT_OF_MEMORY.error(
            f"[XCG815]  Estimated peak HBM usage ({plan.total / GiB:f}) exceeds {capacity // GiB}GB. "
            "Neff won't be able to load on chip",
            cause=cause,
        )
    warn(
        f"This model will not load: it needs {plan.total / GiB:.2f} GiB on one core",
        cause=cause,
        fix=OUT_OF_MEMORY.fix,
        topic="memory",
    )


def warn_of_estimates(compiled: Compiled) -> None:
    """Warn of the limits that the graph exceeds only by our own estimate."""
    for tensor in compiled.memory.largest[:1]:
        if tensor.nbytes >= TENSOR_LIMIT_BYTES:
            LARGE_INTERMEDIATE.warn(
                "The compiler may refuse an intermediate tensor of 4 GB or more",
                cause=f"a {tensor.type} takes {tensor.nbytes / GiB:.2f} GiB, unless it is computed in tiles",
                source=tensor.source,
            )
    # `check` has a finding of its own, which also covers graphs that are near the limit.
    if (count := compiled.schedule.instructions) > MOST_INSTRUCTIONS and not differences.is_checking():
        MANY_INSTRUCTIONS.warn(
            f"[XTP002] Number of instructions may be over the threshold ({MOST_INSTRUCTIONS})",
            cause=f"the graph is predicted to have about {count:,}",
        )
