"""What a collective inside a kernel gives each rank."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences
from localneuron.errors import Source
from localneuron.kernels.errors import KernelHazard, NkiValidationError
from localneuron.kernels.functions import fp32

OTHER_RANKS = differences.NotBuilt(
    "`nki.collectives` between ranks in a graph of PyTorch or JAX",
    "A graph replays its kernel on one rank. `nki.multi_rank_simulate`, `nki.multi_rank_execute`, and "
    "`nki.simulate` under `torch.distributed` run all the ranks.",
)
differences.Matched("A kernel's ring of ranks runs in the order of its replica group, on every channel.")


class Offer(NamedTuple):
    """What one rank brings to a collective."""

    # The kind, the groups or pairs of ranks, and an operator, a dimension or the flags of a `_v` call.
    params: tuple[Any, ...]
    source: Source | None
    values: list[list[np.ndarray]]  # For each core, the sources.
    flags: list[list[np.ndarray]]  # Likewise, which of their elements are undefined.


def _operands(
    offers: Sequence[Offer | None], own: Offer, ranks: Sequence[int], core: int, of_flags: bool
) -> list[Any]:
    kind, found = own.params[0], []
    for rank in ranks:
        if rank >= len(offers):
            raise OTHER_RANKS.error(
                f"The {kind} needs rank {rank}, and this call runs {len(offers)}",
                cause="only the multi-rank entry points start a kernel's other ranks",
                fix="Call nki.multi_rank_simulate, with a world_size that covers the replica group.",
                source=own.source,
            )
        other = offers[rank]
        is_alike = other and (other.params, len(other.values)) == (own.params, len(own.values))
        if not other or not is_alike or other.values[core][0].shape != own.values[core][0].shape:
            raise KernelHazard(
                f"The ranks of a kernel deadlock in {kind}",
                cause=f"rank {rank} "
                + (f"is in another collective, at {other.source}" if other else "has ended"),
                fix="Make all ranks of a group call the same collectives, on the same shapes, in one order.",
                source=own.source,
            )
        found.append(other.flags[core] if of_flags else other.values[core])
    return found


def _reduced(op: str, parts: list[np.ndarray]) -> np.ndarray:
    op = "logical_or" if parts[0].dtype == bool else op
    return reduce(getattr(np, op), [x if x.dtype.kind in "iub" else fp32(x) for x in parts])


def _variable(own: Offer, operands: list[Any], values: list[Any], place: int) -> list[np.ndarray]:
    """Move the `operands`, which are values or flags, as the metadata among the `values` says."""
    kind, _, (knows_counts, has_offsets) = own.params
    tables = [theirs.reshape(-1, len(values)) for _, theirs, _ in values]
    _, metadata, received = (x.copy() for x in operands[place])
    metadata, received = metadata.reshape(-1, len(operands)), received.reshape(-1)
    for sender, (data, _, _) in enumerate(operands):
        count, start = map(int, tables[sender][:2, place * (kind == "all_to_all_v")])
        room = received.size // len(operands)
        at = int(tables[place][3, sender]) if has_offsets else room * sender
        if start + count > data.size or count > (received.size - at if has_offsets else room):
            raise NkiValidationError(
                f"The metadata of {kind} runs past a tensor",
                cause=f"member {sender} sends {count} elements from {start} of {data.size}, to {at} of "
                f"{received.size}",
                fix="Lower the count, or enlarge the tensors.",
                source=own.source,
            )
        received[at : at + count] = data.reshape(-1)[start : start + count]
        if not knows_counts:
            metadata[2, sender] = count * (metadata.dtype != bool)
    return [received, metadata]


def results(offers: Sequence[Offer | None], rank: int, core: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each destination's values and flags on one core of `rank`, paired with that of the others."""
    return list(zip(_results(offers, rank, core, False), _results(offers, rank, core, True), strict=True))


def _results(offers: Sequence[Offer | None], rank: int, core: int, of_flags: bool) -> list[np.ndarray]:
    own = offers[rank]
    assert own
    kind, groups, detail = own.params
    if kind == "collective_permute":
        senders = [source for source, target in groups if target == rank]
        return [x[0] for x in _operands(offers, own, senders, core, of_flags)]
    group = next((group for group in groups if rank in group), None)
    if group is None:
        raise NkiValidationError(
            f"Rank {rank} calls {kind} but is not in its replica group",
            cause=f"the group is {[list(x) for x in groups]}",
            fix="List every rank that runs the kernel.",
            source=own.source,
        )
    operands, place = _operands(offers, own, group, core, of_flags), group.index(rank)
    parts = [x[0] for x in operands]
    if kind.endswith("_v"):
        return _variable(own, operands, _operands(offers, own, group, core, False), place)
    if kind == "all_gather":
        return [np.concatenate(parts, detail)]
    if kind == "all_reduce":
        return [_reduced(detail, parts)]
    if kind == "ring":
        return [_reduced(detail, operands[place - 1]) if detail else parts[place - 1]]
    shares = [x.reshape(len(group), -1)[place] for x in parts]
    return [_reduced(detail, shares) if kind == "reduce_scatter" else np.concatenate(shares)]
