"""`nki.nccl`: collectives between ranks, as the last step of a kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from localneuron import differences
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import Storage, Trace, current
from localneuron.frontends.nki.isa import copies
from localneuron.kernels.errors import KernelError
from localneuron.kernels.ir import HBM

UNBUILT = differences.NotBuilt(
    "`nki.nccl`, but for an `all_reduce` into a whole result that ends a kernel which PyTorch calls",
    "A kernel is replayed on one rank, so only a last `all_reduce` can be handed to the graph around it.",
)
_COMBINERS = "add", "multiply", "maximum", "minimum"
_KEY = "nccl"


class Reduction(NamedTuple):
    """An all-reduce of one of a kernel's outputs, which the graph does after the kernel."""

    combiner: str
    groups: tuple[tuple[int, ...], ...]


def _unbuilt(cause: str) -> Exception:
    return UNBUILT.error("This nccl.all_reduce is not built", cause=cause)


def all_reduce(
    op: Any,
    srcs: Sequence[Tensor],
    dsts: Sequence[Tensor],
    replica_groups: Sequence[Sequence[int]],
    dtype: Any = None,
) -> None:
    """Reduce each of `srcs` over the ranks of its group, into the same one of `dsts`."""
    trace, name = current(), getattr(op, "__name__", "")
    if name not in _COMBINERS or len(srcs) != len(dsts):
        cause = f"op must be one of {', '.join(_COMBINERS)}, and each source needs one destination"
        raise KernelError("Invalid arguments for nccl.all_reduce", cause=cause)
    check_ended(trace)
    reduction = Reduction(name, tuple(map(tuple, replica_groups)))
    for src, dst in zip(srcs, dsts, strict=True):
        if dst.storage.space != HBM or dst.size != dst.storage.row:
            raise _unbuilt("its destination is not a whole tensor in HBM")
        # Once all instances have done their parts.
        if trace.program == tuple(size - 1 for size in trace.grid):
            copies.dma_copy(dst=dst, src=src.reshape(dst.shape))
        trace.shared.setdefault(_KEY, {})[dst.storage] = reduction
    trace.flush()
    trace.private[_KEY] = trace.count


def check_ended(trace: Trace) -> None:
    if trace.private.get(_KEY, trace.count) != trace.count:
        raise _unbuilt("the kernel goes on after it")


def reductions(trace: Trace, outputs: Sequence[Tensor]) -> dict[int, Reduction]:
    """The reduction of each output that has one. A group of one rank needs none."""
    noted: dict[Storage, Reduction] = trace.shared.get(_KEY, {})
    found = {i: noted[x.storage] for i, x in enumerate(outputs) if x.storage in noted}
    return {i: each for i, each in found.items() if any(len(group) > 1 for group in each.groups)}
