"""`nki.collectives`: collectives between ranks, inside a kernel."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from localneuron.frontends.nki.toplevel import versions
from localneuron.frontends.nki.toplevel.isa.operands import Call
from localneuron.frontends.nki.toplevel.objects import NKIObject
from localneuron.frontends.nki.toplevel.scalars import LoopIndex
from localneuron.frontends.nki.toplevel.tracing import NkiInstruction, fail, require_name
from localneuron.kernels.ir import COLLECTIVE, DMA, FREE, HBM, PSUM, Access

Tensors = Sequence[Any]
_OPERATORS = "add", "maximum", "minimum"
_MOST_CHANNELS = 4


class rg_partition_op(Enum):
    """How a rank is mapped to its list of ranks."""

    div = "floordiv"
    mod = "mod"
    bitwise_and = "and_"


@dataclass(unsafe_hash=True, init=False)
class ReplicaGroup(NKIObject):
    """Lists of ranks. A collective runs within each list."""

    value: tuple[tuple[int, ...], ...]

    def __init__(self, value: Sequence[Sequence[int]]) -> None:
        self.value = tuple(tuple(map(operator.index, ranks)) for ranks in value)
        every = [rank for ranks in self.value for rank in ranks]
        if len(set(every)) != len(every) or len(set(map(len, self.value))) != 1 or min(every, default=-1) < 0:
            cause = "its lists must have one length, and no rank may be in two of them"
            fail(f"Invalid ReplicaGroup {value}", cause, "List each rank once, as in [[0, 1], [2, 3]].")

    @staticmethod
    def from_partition_op(world_size: int, op: rg_partition_op, operand: int) -> "ReplicaGroup":
        """Put the ranks for which `op(rank, operand)` is the same in one list."""
        require_name("from_partition_op", versions.selected())
        lists: dict[int, list[int]] = {}
        for rank in range(world_size):
            lists.setdefault(getattr(operator, op.value)(rank, operand), []).append(rank)
        return ReplicaGroup(list(lists.values()))


def _begin(api: str, priority: int | None = None) -> Call:
    call = Call(api)
    call.trace.require(api)
    call.priority(priority)
    return call


def _groups(call: Call, group: Any) -> tuple[tuple[int, ...], ...]:
    if not isinstance(group, ReplicaGroup):
        call.fail("replica_group must be a ReplicaGroup", "Pass ReplicaGroup([[0, 1]]).", replica_group=group)
    call.trace.uses_ranks |= len(group.value[0]) > 1
    return group.value


def _pairs(
    call: Call, srcs: Tensors, dsts: Tensors, on_chip: bool, several: bool
) -> list[tuple[Access, Access]]:
    if (
        not isinstance(srcs, list | tuple)
        or not isinstance(dsts, list | tuple)
        or not 0 < len(srcs) == len(dsts)
    ):
        call.fail(
            "srcs and dsts must be lists of one length", "Pass srcs=[x], dsts=[y].", srcs=srcs, dsts=dsts
        )
    pairs = [(call.tensor("src", x), call.tensor("dst", y)) for x, y in zip(srcs, dsts, strict=True)]
    spaces = {x.buffer.space for pair in pairs for x in pair}
    if spaces != {HBM} and (not on_chip or len(spaces) > 1 or PSUM in spaces):
        rule = "the tensors must all be in HBM" + ", or all in SBUF" * on_chip
        call.fail(rule, "Move them with nisa.dma_copy.", src=pairs[0][0], dst=pairs[0][1])
    if len(pairs) > 1 and (not several or spaces != {HBM}):
        call.fail("it takes one tensor here", "Make one call for each.", count=len(pairs))
    for x, y in pairs:
        call.same_type("src", x, y)
    return pairs


def _emit(
    call: Call, pairs: list[tuple[Access, Access]], params: tuple, grows: int = 1, shrinks: int = 1
) -> NkiInstruction:
    for x, y in pairs:
        if x.size * grows != y.size * shrinks:
            rule = f"dst must have {x.size * grows / shrinks:g} elements"
            call.fail(rule, "Size it for the ranks in a list of the group.", src=x, dst=y)
        handle = call.trace.emit(COLLECTIVE, DMA, (y,), (x,), params)
    return handle


def _check_dim(
    call: Call, pairs: list[tuple[Access, Access]], dim: int, most: int = 0, parts: int = 1
) -> None:
    if dim not in range(most + 1):
        call.fail("collective_dim must be 0, or 1 for an all_gather in SBUF", "Reshape the tensor.", dim=dim)
    for x, _ in pairs:
        if x.shape[0] % parts:
            call.fail(
                f"dimension 0 of src must be a multiple of {parts}, the ranks in a list", "Pad it.", src=x
            )


def all_reduce(
    srcs: Tensors, dsts: Tensors, replica_group: Any, op: Any, priority: Any = None, name: Any = None
) -> NkiInstruction:
    call = _begin("all_reduce", priority)
    params = call.api, _groups(call, replica_group), call.operator("op", op, _OPERATORS)
    return _emit(call, _pairs(call, srcs, dsts, True, True), params)


def all_gather(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: Any,
    collective_dim: int,
    priority: Any = None,
    name: Any = None,
) -> NkiInstruction:
    call = _begin("all_gather", priority)
    groups, pairs = _groups(call, replica_group), _pairs(call, srcs, dsts, True, True)
    _check_dim(call, pairs, collective_dim, pairs[0][0].buffer.space != HBM)
    return _emit(call, pairs, (call.api, groups, collective_dim), grows=len(groups[0]))


def reduce_scatter(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: Any,
    collective_dim: int,
    op: Any,
    priority: Any = None,
    name: Any = None,
) -> NkiInstruction:
    call = _begin("reduce_scatter", priority)
    groups, pairs = _groups(call, replica_group), _pairs(call, srcs, dsts, True, True)
    _check_dim(call, pairs, collective_dim, parts=len(groups[0]))
    return _emit(call, pairs, (call.api, groups, call.operator("op", op, _OPERATORS)), shrinks=len(groups[0]))


def all_to_all(
    srcs: Tensors,
    dsts: Tensors,
    replica_group: Any,
    collective_dim: int,
    priority: Any = None,
    name: Any = None,
) -> NkiInstruction:
    call = _begin("all_to_all", priority)
    groups, pairs = _groups(call, replica_group), _pairs(call, srcs, dsts, False, True)
    _check_dim(call, pairs, collective_dim, parts=len(groups[0]))
    return _emit(call, pairs, (call.api, groups, None))


def _variable(kind: str, is_split: bool) -> Any:
    def collective(
        srcs: Tensors,
        dsts: Tensors,
        replica_group: Any,
        metadata_tensor: Any,
        recv_counts_known: bool = False,
        has_rdispls: bool = False,
        priority: Any = None,
        name: Any = None,
    ) -> NkiInstruction:
        """Exchange flat runs of elements, whose counts and offsets the metadata gives at run time."""
        call = _begin(collective.__name__, priority)
        groups, [(x, y)] = _groups(call, replica_group), _pairs(call, srcs, dsts, False, False)
        metadata = call.typed("metadata_tensor", call.tensor("metadata_tensor", metadata_tensor), ("ui32",))
        rows, members = 3 + bool(has_rdispls), len(groups[0])
        if metadata.shape[-1] != members or metadata.size not in (rows * members, 4 * members):
            rule = f"metadata_tensor must have {rows} rows of {members}"
            call.fail(rule, "Give it a column for each rank of a list.", metadata_tensor=metadata)
        if kind == "all_gather_v" and (has_rdispls or members != 4 or call.trace.cores != 2):
            rule = "it needs LNC 2, lists of exactly 4 ranks, and has_rdispls=False"
            call.fail(rule, "Use all_gather on padded tensors.", lnc=call.trace.cores, ranks=members)
        params = kind, groups, (bool(recv_counts_known), bool(has_rdispls))
        recorded = COLLECTIVE, DMA, (y, metadata), (x, metadata, y), params
        if not is_split:
            return call.trace.emit(*recorded)
        if call.trace.prepared:
            call.fail(
                "another collective is prepared", "Trigger that one first.", kind=call.trace.prepared[1]
            )
        call.trace.prepared = NkiInstruction(call.trace.scope), kind, recorded
        return call.trace.prepared[0]

    collective.__name__ = collective.__qualname__ = kind + "_prepare" * is_split
    return collective


def _trigger(kind: str) -> Any:
    def trigger(prepare_instr: NkiInstruction, name: Any = None) -> NkiInstruction:
        """Run the collective that was prepared."""
        call = Call(trigger.__name__)
        prepared, call.trace.prepared = call.trace.prepared, None
        if prepared is None or prepared[:2] != (prepare_instr, kind):
            call.fail(f"it takes what the last {kind}_prepare returned, once", "Pair each with one trigger.")
        return call.trace.emit(*prepared[2])

    trigger.__name__ = trigger.__qualname__ = f"{kind}_trigger"
    return trigger


all_gather_v, all_gather_v_prepare = _variable("all_gather_v", False), _variable("all_gather_v", True)
all_to_all_v, all_to_all_v_prepare = _variable("all_to_all_v", False), _variable("all_to_all_v", True)
all_gather_v_trigger, all_to_all_v_trigger = _trigger("all_gather_v"), _trigger("all_to_all_v")


def collective_permute(
    srcs: Tensors, dsts: Tensors, source_target_pairs: Any, priority: Any = None, name: Any = None
) -> NkiInstruction:
    call = _begin("collective_permute", priority)
    routes = tuple((int(source), int(target)) for source, target in source_target_pairs)
    if any(len(set(ends)) != len(routes) for ends in zip(*routes, strict=True)):
        call.fail("a rank may send once, and receive once", "Remove the repeat.", source_target_pairs=routes)
    call.trace.uses_ranks = True
    return _emit(call, _pairs(call, srcs, dsts, False, False), (call.api, routes, None))


def _ring(
    call: Call, sources: list[Any], dsts: Any, group: Any, channels: Sequence[int], op: str | None
) -> Any:
    count = len(channels)
    if (
        list(channels) != list(range(count))
        or count > _MOST_CHANNELS
        or {*map(len, (*sources, dsts))} != {count}
    ):
        rule = f"channel_ids must count from 0 to at most {_MOST_CHANNELS - 1}, with a list for each"
        call.fail(rule, "Pass [[x]], [[y]] and [0] for one channel.", channel_ids=channels)
    for channel in channels:
        pairs = [_pairs(call, each[channel], dsts[channel], True, False)[0] for each in sources]
        if any(x.size != y.size for x, y in pairs):
            call.fail(
                "src and dst must have the same size", "Slice them alike.", src=pairs[0][0], dst=pairs[0][1]
            )
        srcs = tuple(x for x, _ in pairs)
        handle = call.trace.emit(COLLECTIVE, DMA, (pairs[0][1],), srcs, ("ring", _groups(call, group), op))
    return handle


def collective_permute_implicit(
    srcs_by_channel: Any,
    dsts_by_channel: Any,
    replica_group: Any,
    channel_ids: Sequence[int] = (0,),
    priority: Any = None,
    name: Any = None,
) -> NkiInstruction:
    """Send to the next rank of a ring, and receive from the one before."""
    call = _begin("collective_permute_implicit", priority)
    return _ring(call, [srcs_by_channel], dsts_by_channel, replica_group, channel_ids, None)


def collective_permute_implicit_reduce(
    srcs0_by_channel: Any,
    srcs1_by_channel: Any,
    dsts_by_channel: Any,
    replica_group: Any,
    op: Any,
    channel_ids: Sequence[int] = (0,),
    priority: Any = None,
    name: Any = None,
) -> NkiInstruction:
    """Send `op` of two tensors to the next rank of a ring, and receive from the one before."""
    call = _begin("collective_permute_implicit_reduce", priority)
    sources, op = [srcs0_by_channel, srcs1_by_channel], call.operator("op", op, _OPERATORS)
    return _ring(call, sources, dsts_by_channel, replica_group, channel_ids, op)


def _by_rank(call: Call, answers: dict[int, int]) -> LoopIndex:
    """Return a scalar that holds each rank's answer, or else the rank itself."""
    call.trace.uses_ranks, value = True, LoopIndex()
    call.trace.emit("rank", FREE, (value.place,), (), (tuple(answers.items()),))
    return value


def rank_id(name: Any = None) -> LoopIndex:
    return _by_rank(_begin("rank_id"), {})


def self_index_in_replica_group(replica_group: Any, name: Any = None) -> LoopIndex:
    """This rank's position in its list of the group."""
    groups = _groups(call := _begin("self_index_in_replica_group"), replica_group)
    return _by_rank(call, {rank: place for ranks in groups for place, rank in enumerate(ranks)})


def collective_permute_implicit_current_processing_rank_id(
    iteration_id: int, replica_group: Any, channel_id: int = 0, name: Any = None
) -> LoopIndex:
    """The rank whose data this one holds after `iteration_id` steps around the ring."""
    groups = _groups(call := _begin("collective_permute_implicit_current_processing_rank_id"), replica_group)
    return _by_rank(
        call, {rank: x[(at - iteration_id) % len(x)] for x in groups for at, rank in enumerate(x)}
    )
