"""A kernel as a node of a graph: a custom call whose `backend_config` is the stored kernel.

Any front end can emit it, from `ops.KERNEL`, `config_of` and `result_types`.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from localneuron.errors import HostError
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType
from localneuron.kernels import cpp_call, stored
from localneuron.kernels.formats import in_graph
from localneuron.kernels.ir import GPSIMD, Access, Kernel
from localneuron.kernels.schedule import Slot, Timeline, schedule
from localneuron.locks import fork_safe
from localneuron.targets.chips import Chip

_MOST_KEPT_INSTRUCTIONS = 400_000

_known: OrderedDict[str, Kernel] = OrderedDict()  # So that one process seldom decodes what it encoded.
_lock = fork_safe(threading.Lock())


def type_of(access: Access) -> TensorType:
    return TensorType(access.shape, in_graph(access.dtype))


def result_types(kernel: Kernel) -> list[TensorType]:
    return [type_of(output) for output in kernel.outputs]


def _remember(config: str, kernel: Kernel) -> Kernel:
    with _lock:
        _known[config] = kernel
        _known.move_to_end(config)
        while len(_known) > 1 and sum(map(len, _known.values())) > _MOST_KEPT_INSTRUCTIONS:
            _known.popitem(last=False)
    return kernel


def config_of(kernel: Kernel) -> str:
    if "config" not in kernel.memo:
        kernel.memo["config"] = stored.encode(kernel)
        _remember(kernel.memo["config"], kernel)
    return kernel.memo["config"]


def kernel_of(node: Node) -> Kernel:
    config = node.attrs["backend_config"]
    kernel = _known.get(config)
    return _remember(config, stored.decode(config)) if kernel is None else kernel


def kernel_runner(node: Node, **rules: Any) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """Return a function from the kernel's inputs to its outputs. `rules` are passed to `replay`."""
    from localneuron.kernels.replay import replay  # Compiling needs none of it.

    kernel = kernel_of(node)

    def compute(arrays: list[np.ndarray]) -> list[np.ndarray]:
        try:
            with stored.reporting_damage(kernel):
                outputs = zip(replay(kernel, arrays, **rules), node.result_types, strict=True)
                return [output.reshape(type.shape) for output, type in outputs]
        except MemoryError as error:
            raise HostError("A kernel needs more memory than this host has", cause=repr(error)) from None

    return compute


def timeline_of(node: Node, chip: Chip, lnc_size: int) -> Timeline:
    """Return the predicted timeline of a kernel's node or a custom operator's."""
    if node.attrs["call_target_name"] == ops.KERNEL:
        with stored.reporting_damage(kernel := kernel_of(node)):
            return schedule(kernel, chip, lnc_size)
    types = [node.type, *(x.type for x in node.operands)]
    seconds = cpp_call.decode(node.attrs["backend_config"]).seconds(sum(type.size for type in types))
    nbytes = sum(type.nbytes for type in types)
    timeline = Timeline(seconds, hbm_bytes=nbytes, instructions=1)
    timeline.busy[GPSIMD] = seconds
    timeline.slots.append(Slot("custom_op", GPSIMD, 0, 0, seconds, None, nbytes))
    return timeline


def call(kernel: Kernel, operands: Sequence[Node]) -> list[Node]:
    """Add the kernel to a graph, and return its outputs. Operands are converted to its input types."""
    operands = [ops.convert(x, type_of(y).dtype) for x, y in zip(operands, kernel.inputs, strict=True)]
    return ops.custom_call(ops.KERNEL, operands, result_types(kernel), config_of(kernel))
