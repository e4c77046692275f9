"""Start the `neuron` platform: take the cores, and send JAX's compiles to our compiler."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.mlir import lower_fun, register_lowering

from localneuron.compiler import refusals
from localneuron.frontends.jax import PLATFORM, executable, patches, private, processes, rules
from localneuron.frontends.jax.executable import ArrayLedger
from localneuron.frontends.nki.frameworks import register as register_kernel_framework
from localneuron.graph import ops
from localneuron.graph.types import NUMPY_TYPES
from localneuron.observe.profiles.profiler import Profiler
from localneuron.settings import observing
from localneuron.simulations import current_events, current_simulation


def start() -> Any:
    patches.check()
    private.list_groups_of_devices()
    simulation = current_simulation()
    count = processes.device_count(simulation.cores.visible_count)
    held = simulation.acquire_cores()[:count]
    arrays = ArrayLedger()
    kind = f"NC_v{simulation.instance.chip.core_version}" + "d" * (simulation.instance.lnc_size > 1)
    client = patches.make_client(count, kind, lambda index: arrays.statistics(held[index]))
    patches.compile_with(client, lambda request: executable.compile_request(request, held, arrays))
    for primitive in private.HOST_CALLBACKS:
        register_lowering(primitive, rules.refuse_callback, platform=PLATFORM)
    for name in refusals.JAX_DECOMPOSITIONS.operators:
        register_lowering(getattr(jax.lax.linalg, f"{name}_p"), partial(_as_call, name), platform=PLATFORM)
    register_lowering(jax.lax.approx_top_k_p, _lower_approx_top_k, platform=PLATFORM)
    patches.watch_transfers(client, lambda x, nbytes, on: arrays.note(x, nbytes, [held[i] for i in on]))
    patches.refuse_export(rules.refuse_dlpack)
    register_kernel_framework(_KernelFramework())
    patches.follow_profiler(_profile)
    return client


def _as_call(name: str, context: Any, *operands: Any, **options: Any) -> Any:
    """Lower a primitive to a custom call of its name, which is refused once its line is known."""
    return jax.ffi.ffi_lowering(name)(context, *operands)


def _lower_approx_top_k(context: Any, x: Any, *, reduction_dimension: int, is_max_k: bool, **_: Any) -> Any:
    """Give the exact result, which JAX asks of every device but a TPU."""
    rules.warn_of_approximate_top_k()
    axis = reduction_dimension % context.avals_in[0].ndim
    count = context.avals_out[0].shape[axis]

    def first(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        sign = 1 if is_max_k else -1
        values, order = jax.lax.top_k(sign * jnp.moveaxis(x, axis, -1), count)
        return jnp.moveaxis(sign * values, -1, axis), jnp.moveaxis(order, -1, axis)

    return lower_fun(first)(context, x)


def _profile(folder: str) -> Callable[[], None]:
    """Start a device profile in `folder`, and return the function that stops it."""
    profiler = current_events().observer(Profiler)
    if profiler.session:  # Environment variables have started one, and JAX's own trace does not disturb it.
        return lambda: None
    joins = observing.RT_INSPECT_DEVICE.get() == "session"
    session = profiler.start(current_simulation().instance, folder, joins_executions=joins)
    return partial(profiler.stop, session)


_STATUS_RETURNING = 2  # The version of XLA's custom calls whose configuration is a plain string.


class _KernelFramework:
    """Lets NKI kernels take JAX arrays. A call is one custom call, which JAX can batch and shard."""

    mode = "jax"

    def describe(self, value: Any) -> tuple[tuple[int, ...], Any] | None:
        return (value.shape, value.dtype) if isinstance(value, jax.Array) else None

    def call(self, found: Any, tensors: Sequence[jax.Array]) -> Sequence[jax.Array]:
        from localneuron.kernels import node

        kernel = found.kernel
        types = (NUMPY_TYPES[node.type_of(access).dtype] for access in kernel.inputs)
        operands = [jnp.asarray(x, dtype) for x, dtype in zip(tensors, types, strict=True)]
        # Under shard_map, the results vary along every axis that an operand does.
        varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in operands))
        results = [jax.ShapeDtypeStruct(x.shape, NUMPY_TYPES[x.dtype]) for x in node.result_types(kernel)]
        outputs = jax.ffi.ffi_call(
            ops.KERNEL,
            results,
            vmap_method="sequential",
            custom_call_api_version=_STATUS_RETURNING,
            legacy_backend_config=node.config_of(kernel),
        )(*(_varied(x, varying) for x in operands))
        return [_varied(x, varying) for x in outputs]


def _varied(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = axes - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x
