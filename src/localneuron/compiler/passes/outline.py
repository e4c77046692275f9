"""Turn large constants into weights, which a NEFF stores raw and the runtime maps."""

from dataclasses import replace

from localneuron.compiler.flags import Options
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.graph import ops
from localneuron.graph.rewrite import substitute

_LARGEST_INLINE_BYTES = 16 * 1024


def outline(program: Program, options: Options) -> Program:
    graph = program.graph
    large = [n for n in graph.nodes if n.op == "constant" and n.type.nbytes > _LARGEST_INLINE_BYTES]
    if not large:
        return program
    inputs = {node: ops.parameter(node.type) for node in large}
    named = {f"constant{i}": node for i, node in enumerate(large)}
    return replace(
        program,
        graph=substitute(graph, [*graph.inputs, *inputs.values()], inputs),
        parameters=(
            *program.parameters,
            *(Parameter(name, n.type, Role.WEIGHT) for name, n in named.items()),
        ),
        weights={**program.weights, **{name: node.attrs["value"].array for name, node in named.items()}},
    )
