"""JAX's own refusals and known issues. Its refused operators are in `compiler.refusals.JAX_REFUSALS`."""

import os
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import ml_dtypes

from localneuron import differences, events, settings
from localneuron.compiler import codes, refusals
from localneuron.compiler.codes.rules import XLA_CALLS
from localneuron.compiler.flags import current_release
from localneuron.compiler.passes.expand import is_expanded
from localneuron.device.cores import Core
from localneuron.errors import Source
from localneuron.frontends.jax import private
from localneuron.graph import foreign, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import attribute_to, rewrite
from localneuron.graph.types import NUMPY_TYPES, itemsize
from localneuron.observe import journal
from localneuron.simulations import current_events
from localneuron.targets.instances import InstanceType

_ABSENT_TYPES = re.compile(r"tensor<(?:\d+x)*(f8\w+(?:FNUZ|FNU)|f[46]E\w+|u?i[24])>")

_UNSUPPORTED = differences.Refusal(
    "`cond`, dynamic loops, host callbacks, DLPack, complex numbers, integer dots, variadic reductions, "
    "`reduce_precision`, types of under 8 bits, and FP8 types but `e4m3` and `e5m2` are refused.",
    "manual",
)
_SPARSE = differences.Refusal(
    "`jax.experimental.sparse` is not supported. The manual does not say how it fails, so a plain run warns "
    "and gives the CPU's values.",
    "manual",
    fix="Use dense arrays, with a mask.",
)
_WIDE_BITS = differences.WrongResult(
    "The device holds a 64-bit number in 32 bits, so reinterpreting its bits is wrong, as are random numbers "
    "of type float64.",
    "manual",
    fix="Leave jax_enable_x64 off, or name a 32-bit dtype.",
)
_THREEFRY = differences.PossibleRefusal(
    "JAX's default generator, threefry, which is \"not completely supported\". It gives the CPU's numbers.",
    "manual",
    fix='Call jax.config.update("jax_default_prng_impl", "rbg").',
)
_RANDINT = differences.DeviceFault(
    "`jax.random.randint` does not give the expected distribution. Ours gives the CPU's numbers.",
    "manual",
    fix='Draw them on the CPU, under jax.default_device(jax.devices("cpu")[0]).',
    is_certain=True,
)
_STRAY_WRITE = differences.PossibleRefusal(
    "A write that is out of range. It is dropped, as JAX's own functions expect. Writes to an array that is "
    "divided among cores along the indexed axis are not checked, since XLA itself makes each core miss some.",
    "manual",
    fix="Clip the index and mask the value, or do this on the CPU.",
)
_UNCONNECTED = differences.PossibleRefusal(
    "A collective on a mesh whose devices are not connected to each other.",
    "manual",
    fix="Choose cores of neighbouring devices, which `neuron-ls --topology` shows.",
)
_APPROXIMATE = differences.PossibleRefusal(
    "`approx_max_k` and `approx_min_k`, in a release that refuses sorts. XLA makes a sort and a slice of "
    "them, which the compiler may take for a top-k. Their results are exact.",
    "public log",
    fix="Use jax.lax.top_k.",
)
_HOST_ONLY = differences.IgnoredOption(
    "`jax_compilation_cache_dir`; `--xla_dump_hlo_pass_re` in `XLA_FLAGS`",
    "NEFFs are kept in Neuron's own cache, and each graph is dumped once, before it is compiled.",
)
differences.Matched(
    "Cholesky, QR and triangular solves are refused, since the compiler's lists of operators and of custom "
    "calls lack them.",
    "manual",
)
differences.Matched("Eigenvalues, singular values and the like are refused. `lu` of up to 128 rows compiles.")
differences.Matched("`argmax`, `argmin`, a sort by one key, and `jax.checkpoint` compile.")
differences.Matched('A read that is out of range fails the execution, even under `mode="fill"`.', "manual")
differences.Matched(
    "The `precision` and `algorithm` of a dot have no effect. Its operands' types and the compiler's flags "
    "decide.",
    "manual",
)


def refuse_callback(context: Any, *args: Any, **kwargs: Any) -> Any:
    """The lowering rule of host callbacks. Under `check` it leaves the callback out, and gives zeros."""
    text, source = "Host callbacks are not supported on the neuron backend", private.source_being_lowered()
    cause = "jax.debug.print, jax.debug.callback, pure_callback and io_callback all call back to Python"
    fix = "Return the value from the jitted function, and use it outside."
    if len(context.tokens_in):  # An ordered callback makes its function take a token, which no graph can.
        raise _UNSUPPORTED.error(text, cause=cause, fix=fix, source=source)
    _UNSUPPORTED.refuse(text, cause=cause, fix=fix, source=source)
    return private.zero_results(context)


def has_decomposition(graph: Graph) -> bool:
    """Whether `graph` holds a call that stands for a decomposition, which not even the CPU can run."""
    return any(refusals.refusal_of(node, [refusals.JAX_DECOMPOSITIONS]) for node in graph.walk())


def refuse_dlpack() -> None:
    _UNSUPPORTED.refuse(
        "DLPack is not supported on the neuron backend",
        cause="no other library can read a NeuronCore's memory",
        fix="Copy the array to the host, with numpy.asarray.",
    )


def check_types(request: private.Request) -> None:
    """Refuse the element types that our graphs cannot represent. The device lacks them too."""
    if found := _ABSENT_TYPES.search(request.module.operation.get_asm(large_elements_limit=1)):
        if current_release().has_error_codes:
            if all(name == "f8E8M0FNU" for name in _ABSENT_TYPES.findall(found.string)):
                return  # The scales of MX, which depend on the chip.
            raise codes.of_absent_type(found[1]).error(None, f"the type {found[1]}", type=found[1].upper())
        raise _UNSUPPORTED.error(
            f"The data type {found[1]} is not supported on the neuron backend",
            cause="its narrowest types are 8-bit integers, and of FP8 only float8_e4m3 and float8_e5m2",
            fix="Use one of those.",
        )


def warn_of_random_numbers(functions: list[str]) -> None:
    """Warn of threefry and `randint`, which are recognised by the names of a module's `functions`."""
    # The rbg generator splits its keys with threefry too, and is the manual's own advice.
    if (
        any("threefry" in name for name in functions)
        and "threefry" in jax.config.values["jax_default_prng_impl"]
    ):
        _warn_of_threefry()
    if any("_randint" in name for name in functions):
        text = "jax.random.randint does not give the expected distribution"
        _RANDINT.report(text, cause="the manual lists it as a known issue. Here it gives the CPU's numbers")


@cache
def _warn_of_threefry() -> None:
    """Warn once only, since one setting fixes every line."""
    _THREEFRY.warn(
        "The threefry generator is not completely supported",
        cause="it is JAX's default, and a known issue of the device. Here it gives the CPU's numbers",
    )


def warn_of_approximate_top_k() -> None:
    if current_release().has_error_codes:
        cause = "XLA makes a sort and a slice of it, and the compiler refuses a sort that it does not rewrite"
        _APPROXIMATE.warn("approx_top_k may not compile", cause=cause, source=private.source_being_lowered())


def warn_of_stray_write(source: Source | None) -> None:
    cause = "here the write is dropped, as on the CPU. On the device the execution can fail"
    _STRAY_WRITE.warn("A scatter writes out of range", cause=cause, source=source)


def check_mesh(instance: InstanceType, cores: Sequence[Core], graph: Graph) -> None:
    collective = next((node for node in graph.nodes if node.op in ops.COLLECTIVES), None)
    devices, reached = {core.device for core in cores}, [cores[0].device]
    for device in reached:
        reached += devices.intersection(instance.connected_devices(device)).difference(reached)
    if collective is not None and (apart := devices.difference(reached)):
        _UNCONNECTED.warn(
            "A mesh uses NeuronCores that are not connected",
            cause=f"no link between its devices leads from {sorted(reached)} to {sorted(apart)}, so "
            "compiling or running it may fail",
            source=collective.source,
        )


def note_ignored_options() -> None:
    if private.has_cache_folder():
        _HOST_ONLY.note("jax_compilation_cache_dir")
    if "--xla_dump_hlo_pass_re" in os.getenv(settings.XLA_FLAGS.name, ""):
        _HOST_ONLY.note("--xla_dump_hlo_pass_re")


def _keeps_precision(node: Node) -> bool:
    """Whether a `reduce_precision` changes nothing, like those that `jax.checkpoint` inserts."""
    format = ml_dtypes.finfo(NUMPY_TYPES[node.dtype])
    return node.attrs["exponent_bits"] >= format.nexp and node.attrs["mantissa_bits"] >= format.nmant


def _needs_64_bits(node: Node, has_generator: bool) -> bool:
    """Whether a bitcast reads 64 bits. The rbg generator's ui64 state is exempt: the device handles it."""
    types = {node.dtype, node.operands[0].dtype}
    return 8 in map(itemsize, types) and not (has_generator and types == {"ui32", "ui64"})


def _is_for_compiler(call: Node) -> bool:
    """Whether the compiler expands this custom call, or has an error code for it."""
    target = call.attrs["call_target_name"]
    return is_expanded(target) or (current_release().has_error_codes and not target.startswith(XLA_CALLS))


def apply(graph: Graph) -> Graph:
    """Apply JAX's rules to `graph`, and return it with simple sorts rewritten as `top_k`."""
    has_generator = any(node.op == "rng_bit_generator" for node in graph.walk())

    def rule(node: Node) -> Node | list[Node] | None:
        if node.op == "reduce_precision" and _keeps_precision(node):
            return node.operands[0]
        if node.op == "sort" and (results := foreign.sort_as_top_k(node)):
            # By this name the compiler tells it from a `top_k` that the program asked for.
            attribute_to((node.source or Source("", 0))._replace(operator="sort"), results)
            return results
        if node.source and ("bcoo_" in node.source.operator or "bcsr_" in node.source.operator):
            cause = "the manual lists it as a known issue. Here it gives the CPU's results"
            _SPARSE.tolerate("jax.experimental.sparse is not supported", cause=cause, source=node.source)
        if node.op == "bitcast_convert" and _needs_64_bits(node, has_generator):
            cause = "the device holds it in 32 bits, so the result is wrong, as are float64 random numbers"
            _WIDE_BITS.report(
                "The bits of a 64-bit number are reinterpreted", cause=cause, source=node.source
            )
        refusal = refusals.refusal_of(node, refusals.JAX_REFUSALS)
        if node.op == "custom_call" and not (refusal or ops.is_kernel(node) or _is_for_compiler(node)):
            raise refusals.UNBUILT_OPERATOR.error(
                f"The operator {node.attrs['call_target_name']} is not built",
                cause="JAX lowers it to a custom call, and localneuron has no way to compute that",
                fix='Compute it under jax.default_device(jax.devices("cpu")[0]).',
                source=node.source,
            )
        if refusal:
            # The compiler's message spells it with a hyphen.
            name = node.attrs.get("call_target_name", node.op).replace("triangular_", "triangular-")
            if not journal.carries_on():
                raise refusals.refuse(name, refusal, node.source)
            if node.op != "sort":  # The compiler's own check notes that one, and stands in for it.
                current_events().record(
                    events.Refused(name, refusals.lack_of(refusal), refusal.fix, node.source)
                )
            if refusal in refusals.JAX_FACTORISATIONS:
                zeros = [ops.full(x.shape, 0, x.dtype) for x in node.result_types]
                return zeros if node.is_tuple else zeros[0]
        return None

    return rewrite(graph, rule)
