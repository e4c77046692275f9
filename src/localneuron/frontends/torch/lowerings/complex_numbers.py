"""Complex numbers. The compiler takes some operators on complex64 from release 2.32, and none before."""

from localneuron.frontends.torch.lowerings.registry import aten, lowers
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

# The operators whose lowerings are right for complex operands. Any other is recorded by name, and refused.
LOWERED = frozenset(
    f"aten::{name}"
    for name in """
    _conj_physical abs add addcdiv addcmul addmm baddbmm bmm cat complex constant_pad_nd cos div dot eq exp
    expm1 fill flip full full_like log log1p masked_fill mm mul mv ne neg new_full new_ones new_zeros ones
    ones_like polar pow reciprocal repeat roll rsqrt rsub scalar_tensor select_backward select_scatter sgn
    sigmoid sin slice_backward slice_scatter sqrt stack sub tan tanh where zero zeros zeros_like
    """.split()
)


@lowers(aten.complex.default)
def from_parts(out: TensorType, real: Node, imaginary: Node) -> Node:
    return ops.complex_of(real, imaginary)


@lowers(aten.polar.default)
def polar(out: TensorType, length: Node, angle: Node) -> Node:
    return ops.complex_of(length * ops.unary("cosine", angle), length * ops.unary("sine", angle))


@lowers(aten._conj_physical.default)
def conjugate(out: TensorType, x: Node) -> Node:
    return ops.complex_of(ops.real_valued("real", x), -ops.real_valued("imag", x))
