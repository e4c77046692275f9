"""Compute the kernels and custom operators of a graph, which XLA cannot."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import NUMPY_TYPES
from localneuron.status import NrtError, Status

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]


def _out_of_bounds(text: str, **note: Any) -> NrtError:
    what = "failed to run scatter/gather (indirect memory copy), due to out-of-bound access"
    return NrtError(Status.OOB, f"Failed to execute the model status={Status.OOB}: {what}: {text}", **note)


def runner(node: Node, infinities_become_nan: bool) -> Runner:
    """It only reads its arguments. Passes may have changed the node's types, so it converts both ways."""
    compute: Runner
    if node.attrs["call_target_name"] == ops.KERNEL:
        from localneuron.kernels.node import computer

        compute = computer(node, transposes_spread_nan=infinities_become_nan, out_of_bounds=_out_of_bounds)
    else:
        from localneuron.host.cpp.library import run_node

        compute = partial(run_node, node)

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = zip(compute(arrays), node.result_types, strict=True)
        return [np.asarray(x, NUMPY_TYPES[type.dtype], order="C") for x, type in results]

    return run
