"""Stochastic rounding. It is a setting of the runtime, so it is applied at load, to the same NEFF."""

import hashlib
import math
from collections.abc import Collection
from functools import cache

from localneuron import differences
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.ops import GOLDEN_RATIO
from localneuron.graph.rewrite import rebuild
from localneuron.graph.types import Shape, TensorType

differences.Matched(
    "Stochastic rounding covers every narrow float, but not a trace's weights, uploads or loops.", "inferred"
)
differences.Matched(
    "A traced model's random operator draws once, at trace time, so every call repeats the numbers.",
    "public log",
)

_FP32_MANTISSA = 23
_MANTISSAS = {"bf16": 7, "f16": 10, "f8E4M3": 3, "f8E4M3FN": 3, "f8E5M2": 2}
_INEXACT = ops.TRANSCENDENTAL | {"add", "convert", "divide", "multiply", "subtract"}
_QUIET_NAN = 0x7FC00000
_SIGN = 2**31
_SPREAD = 0x7FEB352D

differences.Matched(
    "Every core starts from one `NEURON_RT_STOCHASTIC_ROUNDING_SEED`, so data-parallel replicas round their "
    "weights alike, and stay equal."
)


def _spaced(shape: Shape) -> Node:
    """Return each element's flat position, multiplied so that neighbours get very different keys."""
    return ops.reshape(ops.iota((math.prod(shape),), 0, "ui32"), shape) * GOLDEN_RATIO


def _noise(keys: Node, bits: int) -> Node:
    """Hash `keys` to `bits` random bits. The keys are uniform already, so one round is enough."""
    hashed = (keys ^ ops.binary("shift_right_logical", keys, 15)) * 0x846CA68B
    return ops.binary("shift_right_logical", hashed, 32 - bits)


def _rounded(x: Node, mantissa: int, dtype: str, keys: Node) -> Node:
    """Add noise below the last kept bit and truncate, so that the result is unbiased."""
    dropped = _FP32_MANTISSA - mantissa
    # A NaN with all its bits set would carry into the sign.
    bits = ops.bitcast(ops.minimum(ops.bitcast(x, "i32"), _QUIET_NAN), "ui32")
    bits = ops.minimum(bits, _SIGN + _QUIET_NAN)
    # Roundings with one salt differ by the bits that they keep.
    bits = bits + _noise(keys + ops.binary("shift_right_logical", bits, dropped) * _SPREAD, dropped)
    if dtype == "bf16":
        return ops.bitcast(ops.convert(ops.binary("shift_right_logical", bits, dropped), "ui16"), dtype)
    return ops.convert(ops.bitcast(bits & (2**32 - 2**dropped), "f32"), dtype)


def _is_shared(node: Node) -> bool:
    """Whether this rounds a collective's result, which must be the same on every rank."""
    return node.op == "convert" and node.operands[0].producer.op in ops.COLLECTIVES


def _mantissa_kept(node: Node) -> int | None:
    """Return the mantissa bits of the operator's result, or None if it never rounds."""
    if node.op == "reduce_precision":
        return (
            node.attrs["mantissa_bits"] if (node.dtype, node.attrs["exponent_bits"]) == ("f32", 8) else None
        )
    if node.op not in _INEXACT or _is_shared(node):
        return None
    origin = node
    while origin.op in ("broadcast_in_dim", "convert", "reshape", "slice", "transpose"):
        origin = origin.operands[0]
        if origin.dtype in (node.dtype, "i1"):
            return None
    return _MANTISSAS.get(node.dtype)


def round_stochastically(graph: Graph, fixed: Collection[int]) -> tuple[Graph, list[int]]:
    """Return the graph with stochastic rounding, and a salt for each rounding point.

    The graph gains ui32 parameters: a seed, and then the salts. As constants, the salts would make every
    fusion different, and XLA builds equal fusions only once. Weights and loop bodies still round to nearest.
    """
    seed, salts = ops.parameter(TensorType((), "ui32")), list[Node]()
    spaced, values = cache(_spaced), list[int]()
    # A salt is a hash of the operators since the inputs or the last collective. So replicas round their
    # weights alike, whatever else only some of them compute.
    lineage: dict[Node, int] = {}
    variable = {node for position, node in enumerate(graph.inputs) if position not in fixed}

    def build(node: Node, operands: list[Node]) -> Node:
        earlier = [] if node.op in ops.COLLECTIVES else [lineage.get(x, 0) for x in node.operands]
        lineage[node] = scrambled((node.op, earlier))
        if not variable.isdisjoint(node.operands):
            variable.add(node)
        if node not in variable or (mantissa := _mantissa_kept(node)) is None:
            return node.clone(operands)
        wide = [ops.convert(x, "f32") for x in operands]
        exact = wide[0] if node.op in ("convert", "reduce_precision") else node.clone(wide, wide[0].type)
        salts.append(ops.parameter(seed.type))
        values.append(scrambled((lineage[node], node.shape)))
        return _rounded(exact, mantissa, node.dtype, spaced(node.shape) + (seed + salts[-1]))

    outputs = rebuild(graph, graph.inputs, build)
    return Graph([*graph.inputs, seed, *salts], outputs), values


def scrambled(key: object) -> int:
    """Hash `key` to 32 bits, for a seed or a salt."""
    return int.from_bytes(hashlib.blake2s(str(key).encode(), digest_size=4).digest())
