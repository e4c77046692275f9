"""Compile a program for Inf1."""

from localneuron.compiler.compiled import Compiled
from localneuron.compiler.errors import BAD_GRAPH, CompileError
from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import compile_program
from localneuron.compiler.program import Program
from localneuron.graph import ops


def compile_for_inf1(program: Program, options: Options) -> Compiled:
    try:
        for node in program.graph.walk():
            if node.op in ops.COLLECTIVES:
                raise CompileError(
                    BAD_GRAPH,
                    f"Unsupported operator: {node.op}",
                    cause="Inf1 has no collective communication",
                    fix="Spread the model over cores with --neuroncore-pipeline-cores.",
                    source=node.source,
                )
        return compile_program(program, options)
    except CompileError as error:
        raise error.of_inf1() from None
