"""`CustomCall` in hand-written HLO."""

from collections.abc import Sequence
from typing import Any

from localneuron import differences
from localneuron.compiler.passes import expand
from localneuron.frontends.torch.xla.builder.computations import Value
from localneuron.frontends.torch.xla.scribe import targets
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

_UNBUILT = differences.NotBuilt(
    "In `xla_hlo_call`, the custom calls for kernels, C++ operators, gradients, dropout, printing, resizing, "
    "and integer and collective matmuls",
    "The compiler has no expansion of these calls into plain operators.",
)


def build(
    types: Sequence[TensorType],
    operands: Sequence[Node],
    is_tuple: bool,
    custom_call_target: str,
    backend_config: bytes | str = "",
    custom_call_has_side_effect: bool = False,
    custom_call_api_version: Any = None,
) -> Value:
    """Expand a target that we know. Any other is left for the compiler to refuse."""
    if custom_call_target in targets.UNBUILT:
        cause = f"the built targets are {', '.join(expand.EXPANSIONS)} and the markers"
        raise _UNBUILT.error(f"The custom call {custom_call_target} is not built", cause=cause)
    config = backend_config.decode(errors="replace") if isinstance(backend_config, bytes) else backend_config
    results = ops.custom_call(custom_call_target, operands, types, config)
    built = expand.expanded(results[0].producer)
    if built is None and custom_call_target in vars(targets).values():
        raise ValueError(f"{custom_call_target} does not take these operands, or give this type")
    results = built or results
    return tuple(results) if is_tuple else results[0]
