"""The compiler's limits on size: of one tensor, of one core's memory, and of a graph's instructions."""

from collections.abc import Iterator
from typing import NamedTuple

from localneuron import differences, errors, events
from localneuron.compiler import memory
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.errors import GraphError
from localneuron.compiler.flags import Options, current_release
from localneuron.compiler.program import Program, Role
from localneuron.errors import Source, warn
from localneuron.graph.types import TensorType
from localneuron.targets.chips import GiB
from localneuron.targets.releases import Release

TENSOR_LIMIT_BYTES = 4 * GiB
MOST_INSTRUCTIONS = 5_000_000  # By public logs of neuronx-cc.

OUT_OF_MEMORY = differences.Refusal(
    "A graph whose predicted working memory is well over a core's fails with `XCG815`, and from 2.27 with "
    "`NCC_EOOM001`. From 2.27, inputs and outputs that alone do not fit fail with `NCC_EVRF009`.",
    "public log",
    fix="Use a smaller batch or a narrower type, or split the model over several cores.",
    raises=GraphError,
)
LARGE_TENSOR = differences.Refusal(
    "A graph's input, output, state or weight of 4 GiB or more is refused, in our own words. From 2.28 "
    "only a larger output is, with `NCC_EVRF024`, and from 2.29 none.",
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


def large_tensors(program: Program, release: Release | None = None) -> Iterator[LargeTensor]:
    """Yield the inputs, outputs and weights that are too large for a NEFF to address."""
    graph, unused = program.graph, program.unused_inputs()
    release = release or current_release()
    is_bounded = not release.loads_tensors_over_4_gib
    for position, (parameter, node) in enumerate(zip(program.parameters, graph.inputs, strict=True)):
        if is_bounded and node.type.nbytes >= TENSOR_LIMIT_BYTES and position not in unused:
            type = memory.stored_type(node, graph) if parameter.role is Role.WEIGHT else node.type
            if type.nbytes >= TENSOR_LIMIT_BYTES:
                source = next((user.source for user in graph.users[node] if user.source), None)
                yield LargeTensor(parameter.label or parameter.name, type, source)
    for index, node in enumerate(graph.outputs):
        is_over = release.refuses_outputs_over_4_gib and node.type.nbytes > TENSOR_LIMIT_BYTES
        if is_over or (is_bounded and node.type.nbytes >= TENSOR_LIMIT_BYTES):
            yield LargeTensor(f"output{index}", node.type, node.source)


def check(program: Program, plan: memory.MemoryPlan, capacity: int, options: Options) -> None:
    """Raise or warn if the program exceeds a limit.

    Running out of memory is reported first, because splitting one tensor would not fix that.
    """
    has_codes = options.release.has_error_codes and not options.uses_neuron_cc
    if plan.least > capacity:
        _report_overflow(plan, capacity, options.chip.name if has_codes else None)
    elif large := list(large_tensors(program, options.release)):
        is_output = any(x.type.nbytes > TENSOR_LIMIT_BYTES for x in program.graph.outputs)
        raise LARGE_TENSOR.error(
            "[NCC_EVRF024] The output tensor size limit of 4GB was exceeded."
            if has_codes and is_output
            else "A NEFF only supports tensors of less than 4 GB",
            cause="; ".join(map(str, large[:5])),
            source=large[0].source,
        )


def _report_overflow(plan: memory.MemoryPlan, capacity: int, chip: str | None) -> None:
    """`chip` is its name, if the release's errors have codes."""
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
    if chip and (needed := plan.io + plan.resident) > capacity:
        raise OUT_OF_MEMORY.error(
            f"[NCC_EVRF009] Size of total input and output tensors exceeds HBM limit of {chip}. Needed "
            f"{needed:,} bytes ({needed // GiB} GB) vs. available {capacity:,} bytes ({capacity // GiB} GB).",
            cause=f"{cause}\n         It may also be reported as NCC_EOOM001, NCC_EOOM002 or NCC_EXSP001",
        )
    # If only weights and state overflow, it is the runtime that fails, when it allocates them.
    if plan.least - plan.constants - plan.resident > capacity:
        raise OUT_OF_MEMORY.error(
            f"[NCC_EOOM001] Maximum peak HBM usage of {plan.total / GiB:.2f}GB exceeds HBM limit of "
            f"{capacity / GiB:.2f}GB for {chip}."
            if chip
            else f"[XCG815]  Estimated peak HBM usage ({plan.total / GiB:f}) exceeds {capacity // GiB}GB. "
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
        if tensor.nbytes >= TENSOR_LIMIT_BYTES and compiled.release.refuses_outputs_over_4_gib:
            LARGE_INTERMEDIATE.warn(
                "The compiler may refuse an intermediate tensor of 4 GB or more",
                cause=f"a {tensor.type} takes {tensor.nbytes / GiB:.2f} GiB, unless it is computed in tiles",
                source=tensor.source,
            )
    # `check` has a finding of its own, which also covers graphs that are near the limit.
    if (count := compiled.schedule.instructions) > MOST_INSTRUCTIONS and not differences.is_checking():
        code = "NCC_EBVF030" if compiled.release.has_error_codes else "XTP002"
        MANY_INSTRUCTIONS.warn(
            f"[{code}] Number of instructions may be over the threshold ({MOST_INSTRUCTIONS})",
            cause=f"the graph is predicted to have about {count:,}",
        )
