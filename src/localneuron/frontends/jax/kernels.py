"""NKI kernels on JAX arrays: each call is one custom call, which JAX already knows how to batch and shard."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from localneuron.frontends.nki import frameworks
from localneuron.graph import ops
from localneuron.graph.types import NUMPY_TYPES

_STATUS_RETURNING = 2  # The version of XLA's custom calls whose configuration is a plain string.


class _Jax:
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


def install() -> None:
    frameworks.register(_Jax())
