"""What the manual lists as not supported under JAX, beyond what the compiler refuses of any graph."""

from functools import cache
from typing import Any, NoReturn

import ml_dtypes

from localneuron import events
from localneuron.compiler import operators
from localneuron.compiler.operators import Refusal
from localneuron.compiler.passes import legality
from localneuron.errors import DeviceError, NotBuiltError, warn
from localneuron.frontends.jax import private
from localneuron.graph import foreign, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import rewrite
from localneuron.graph.types import NUMPY_TYPES, is_complex, is_float, itemsize
from localneuron.runtime import journal

_INTEGER_DOT = Refusal("matrix products of integers", "Convert the operands to float32 first.", "manual")
_VARIADIC_REDUCE = Refusal("reductions of several operands at once", "Reduce each by itself.", "manual")
_REDUCE_PRECISION = Refusal("reduce_precision", "Convert to the narrow type and back.", "manual")
_OTHER_FP8 = Refusal("FP8 types but float8_e4m3 and float8_e5m2", "Use one of those two.", "manual")
_COMPARATOR = Refusal("sorting by several keys", "Sort by each key in turn, the last one first.", "manual")

# The text, the cause and the fix. The manual does not say that these fail, or how.
_WARNINGS = {
    "sparse": (
        "jax.experimental.sparse is not supported",
        "the manual lists it as a known issue. Here it gives the CPU's results",
        "Use dense arrays, with a mask.",
    ),
    "64 bits": (
        "The bits of a 64-bit number are reinterpreted",
        "the device holds it in 32 bits, so the result is wrong, as are random numbers of type float64",
        "Leave jax_enable_x64 off, or name a 32-bit dtype.",
    ),
    "threefry": (
        "The threefry generator is not completely supported",
        "it is JAX's default, and the manual lists it as a known issue. Here it gives the CPU's numbers",
        'Call jax.config.update("jax_default_prng_impl", "rbg").',
    ),
    "_randint": (
        "jax.random.randint does not give the expected distribution",
        "the manual lists it as a known issue. Here it gives the CPU's numbers",
        'Draw them on the CPU, under jax.default_device(jax.devices("cpu")[0]).',
    ),
}


def refuse_callback(*args: Any, **kwargs: Any) -> NoReturn:
    raise DeviceError(
        "Host callbacks are not supported on the neuron backend",
        cause="jax.debug.print, jax.debug.callback, pure_callback and io_callback all call back to Python",
        fix="Return the value from the jitted function, and use it outside.",
        source=private.source_being_lowered(),
    )


def refuse_dlpack() -> NoReturn:
    raise DeviceError(
        "DLPack is not supported on the neuron backend",
        cause="no other library can read a NeuronCore's memory",
        fix="Copy the array to the host, with numpy.asarray.",
    )


def warn_of_random_numbers(functions: list[str]) -> None:
    for part in ("threefry", "_randint"):  # Of the names of JAX's own functions.
        if any(part in name for name in functions):
            _warn_once(part)


@cache
def _warn_once(part: str) -> None:
    text, cause, fix = _WARNINGS[part]
    warn(text, cause=cause, fix=fix)


def _is_arg_reduction(node: Node) -> bool:
    """The compiler recognises argmax and argmin, which pair each value with its index."""
    return len(node.result_types) == 2 and node.result_types[1].dtype in ("i32", "i64", "ui32")


def _keeps_precision(node: Node) -> bool:
    """As the ones do that jax.checkpoint puts around what it saves."""
    format = ml_dtypes.finfo(NUMPY_TYPES[node.dtype])
    return node.attrs["exponent_bits"] >= format.nexp and node.attrs["mantissa_bits"] >= format.nmant


def _refusal_of(node: Node) -> Refusal | None:
    if node.op == "dot_general" and not any(is_float(x.dtype) or is_complex(x.dtype) for x in node.operands):
        return _INTEGER_DOT
    if node.op == "reduce" and node.is_tuple and not _is_arg_reduction(node):
        return _VARIADIC_REDUCE
    if node.op == "reduce_precision":
        return _REDUCE_PRECISION
    if node.op == "sort":
        return operators.COMPLEX if is_complex(node.operands[0].dtype) else _COMPARATOR
    types = (type.dtype for value in (node, *node.operands) for type in value.result_types)
    return _OTHER_FP8 if not {"f8E3M4", "f8E4M3FN"}.isdisjoint(types) else None


def apply(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | list[Node] | None:
        if node.op == "reduce_precision" and _keeps_precision(node):
            return node.operands[0]
        if node.op == "sort" and (results := foreign.sort_as_top_k(node)):
            return results
        if node.source and ("bcoo_" in node.source.operator or "bcsr_" in node.source.operator):
            _warn_once("sparse")
        if node.op == "bitcast_convert" and 8 in (itemsize(node.dtype), itemsize(node.operands[0].dtype)):
            _warn_once("64 bits")
        if node.op == "custom_call" and not ops.is_kernel(node):
            raise NotBuiltError(
                f"The operator {node.attrs['call_target_name']} is not built",
                cause="JAX lowers it to a custom call, and localneuron has no way to compute that",
                fix='Compute it under jax.default_device(jax.devices("cpu")[0]).',
                source=node.source,
            )
        if refusal := _refusal_of(node):
            if not journal.carries_on():
                raise legality.refuse(node.op, refusal, node.source)
            if node.op != "sort":  # The compiler's own check notes that one, and stands in for it.
                events.observe(events.Refused(node.op, refusal.what, refusal.fix, node.source))
        return None

    return rewrite(graph, rule)
