"""Made `kernel_1.neff` and `custom_operator_1.neff`, from this folder. Do not overwrite those."""

from pathlib import Path

import numpy as np

import neuronxcc.nki.language as nl
from localneuron.compiler.flags import Options
from localneuron.compiler.neff import write
from localneuron.compiler.pipeline import compile_program
from localneuron.compiler.program import Program
from localneuron.graph import ops
from localneuron.graph.ir import Graph
from localneuron.graph.types import TensorType
from localneuron.kernels import cpp_call
from neuronxcc import nki


@nki.baremetal(save_neff_name="kernel_1.neff")
def kernel(x, rows):
    out, (row, column) = nl.ndarray((4, 6), x.dtype, buffer=nl.shared_hbm), nl.mgrid[0:4, 0:6]
    powers = nl.exp(nl.load(x[nl.load(rows), column]))
    product = nl.zeros((4, 6), np.float32, buffer=nl.psum)
    product += nl.matmul(powers, nl.load(nl.shared_constant(np.eye(6, dtype=np.float32)[::-1])))
    nl.store(out, 0)
    nl.store(out, product, mask=row >= column)
    return out


kernel(np.zeros((8, 6), np.float32), np.zeros((4, 1), np.int32))

x = ops.parameter(TensorType((5, 7), "f32"))
call = cpp_call.Call("golden", "0" * 64, "golden::negate", ("f32", 2.5), "f32", "tcm", False)
graph = Graph([x], ops.custom_call(ops.CUSTOM_OPERATOR, [x], [x.type], cpp_call.encode(call)))
with Path("custom_operator_1.neff").open("wb") as file:
    write.write(compile_program(Program.of(graph), Options(target="trn1")), file, "negate")
