"""Every call of the process group on four ranks, against values that each rank works out by itself."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import N, run, same
from torch.distributed import P2POp, ReduceOp, batch_isend_irecv

import torch_neuronx
from localneuron.errors import DeviceError, DeviceWarning
from localneuron.frontends.torch.native import runtime

dist.init_process_group(N)
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS, NEXT, LAST = range(SIZE), (RANK + 1) % SIZE, (RANK - 1) % SIZE


def of(rank, *shape, dtype=torch.float32):
    values = torch.randint(1, 6, shape or (4, 3), generator=torch.Generator().manual_seed(rank))
    return values.to(dtype)


def own(*shape, dtype=torch.float32):
    return of(RANK, *shape, dtype=dtype).to(N)


def everyones(*shape, dtype=torch.float32):
    return torch.stack([of(rank, *shape, dtype=dtype) for rank in RANKS])


def empty(*shape):
    return torch.empty(shape or (4, 3), device=N)


def check_each_rank_has_its_core():
    assert (dist.get_backend(), dist.get_backend_config()) == (N, "neuron:neuron")
    assert (torch.neuron.device_count(), torch.neuron.current_device(), own().device.index) == (
        SIZE,
        RANK,
        RANK,
    )
    assert runtime.current().core(RANK).id == int(os.environ["NEURON_RT_VISIBLE_CORES"][0]) + RANK


def check_reductions():
    floats = {
        ReduceOp.SUM: torch.sum,
        ReduceOp.PRODUCT: torch.prod,
        ReduceOp.MIN: torch.amin,
        ReduceOp.MAX: torch.amax,
    }
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.int16):
        for op, oracle in floats.items():
            dist.all_reduce(x := own(dtype=dtype), op)
            same(x, oracle(everyones(), 0).to(dtype))
    dist.all_reduce(x := own().t(), ReduceOp.AVG)
    same(x, everyones().mean(0).t())
    dist.all_reduce(x := own(), dist._make_nccl_premul_sum(0.5))
    same(x, everyones().sum(0) / 2)
    dist.all_reduce(x := torch.tensor(3 << RANK + 40, device=N), ReduceOp.BXOR)
    assert x.item() == 0b10001 << 40
    dist.all_reduce(x := torch.tensor([RANK == 1, False], device=N))
    assert x.tolist() == [True, False]
    dist.all_reduce(x := torch.tensor([float("nan") if RANK == 2 else 1.0], device=N), ReduceOp.MAX)
    assert x.isnan().item()
    dist.all_reduce(x := own(dtype=torch.complex64))
    same(x, everyones(dtype=torch.complex64).sum(0))
    dist.reduce(x := own(), 2)
    same(x, everyones().sum(0) if RANK == 2 else of(RANK))
    dist.all_reduce_coalesced(both := [own(), own(5)])
    same(both[1], everyones(5).sum(0))
    work = dist.all_reduce(x := own(), async_op=True)
    assert work.wait() and work.is_completed()
    same(work.get_future().wait()[0], everyones().sum(0))


def check_large_integers_are_rounded_with_a_warning():
    with pytest.warns(DeviceWarning, match="16,777,216 where the exact result is 16,777,217"):
        dist.all_reduce(x := torch.tensor([2**24 + 1 if RANK == 0 else 0], device=N))
    assert x.item() == 2**24
    dist.broadcast(x := torch.tensor([2**60 + RANK], device=N), 3)
    assert x.item() == 2**60 + 3


def check_gathers_and_scatters():
    dist.all_gather(parts := [empty() for _ in RANKS], own())
    same(torch.stack(parts), everyones())
    with pytest.warns(DeviceWarning, match="may refuse this all_gather"):
        dist.all_gather(parts := [empty(rank) for rank in RANKS], own(RANK))
    same(torch.cat(parts), torch.cat([of(rank, rank) for rank in RANKS]))
    dist.all_gather_into_tensor(whole := empty(16, 3), own())
    same(whole, everyones().flatten(0, 1))
    dist.all_gather_coalesced(
        rows := [[empty(*shape) for _ in RANKS] for shape in ((), (5,))], [own(), own(5)]
    )
    same(rows[1][2], of(2, 5))
    dist.reduce_scatter(x := empty(3), list(own()))
    same(x, everyones().sum(0)[RANK])
    dist.reduce_scatter_tensor(x := empty(1, 3), own(), ReduceOp.AVG)
    same(x[0], everyones().mean(0)[RANK])
    dist.gather(own(), parts := [empty() for _ in RANKS] if RANK == 1 else None, 1)
    if RANK == 1:
        same(torch.stack(parts), everyones())
    dist.scatter(x := empty(3), list(own()) if RANK == 3 else None, 3)
    same(x, of(3)[RANK])
    dist.all_to_all(parts := [empty(3) for _ in RANKS], list(own()))
    same(torch.stack(parts), everyones()[:, RANK])
    dist.all_to_all_single(x := empty(), own())
    same(x, everyones()[:, RANK])
    dist.all_to_all_single(x := empty(SIZE * RANK), own(6), [RANK] * SIZE, list(RANKS))
    same(x, everyones(6).split(list(RANKS), 1)[RANK].flatten())
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(whole := empty(8), own(2))
        dist.all_gather_into_tensor(empty(16, 3), own())
    same(whole, everyones(2).flatten())


def check_objects():
    dist.all_gather_object(objects := [None] * SIZE, "x" * RANK)
    assert objects == ["x" * rank for rank in RANKS]
    dist.broadcast_object_list(objects := [{"rank": RANK}], 2)
    assert objects == [{"rank": 2}]
    dist.gather_object(RANK, objects := [None] * SIZE if RANK == 0 else None)
    assert objects == (None if RANK else list(RANKS))
    dist.scatter_object_list(objects := [None], list("abcd") if RANK == 0 else None)
    assert objects == ["abcd"[RANK]]
    (dist.recv_object_list if RANK % 2 else dist.send_object_list)(objects := [RANK], RANK ^ 1)
    assert objects == [RANK & 2]


def check_subgroups():
    group = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    dist.all_reduce(x := own(), group=group)
    same(x, of(RANK) + of(RANK ^ 2))
    dist.broadcast(x := own(), RANK | 2, group=group)
    same(x, of(RANK | 2))
    with pytest.raises(DeviceError, match="only for default group"):
        dist.barrier(group)
    dist.all_gather_into_tensor(x := empty(4), own(1), dist.new_group([3, 2, 1, 0], sort_ranks=False))
    same(x, everyones(1).flatten().flip(0))
    mixed = dist.new_group(backend="cpu:gloo,neuron:neuron")
    for x in (of(RANK), own()):
        dist.all_reduce(x, group=mixed)
        same(x, everyones().sum(0))


def check_functional_collectives():
    def program(x):
        world = dist.group.WORLD
        total = functional.all_reduce(x * 2, "sum", world) + 1
        gathered = functional.all_gather_tensor(x, 0, world)
        swapped = functional.all_to_all_single(x, None, None, world)
        return total, gathered + 0, functional.reduce_scatter_tensor(x, "sum", 0, world) + 0, swapped + 0

    expected = (
        everyones().sum(0) * 2 + 1,
        everyones().flatten(0, 1),
        everyones().sum(0)[RANK, None],
        everyones()[:, RANK],
    )
    for ours, theirs in zip(program(own()), expected, strict=True):
        same(ours, theirs)


def check_sends_and_receives():
    if RANK % 2:
        x = empty(2**19)
        assert dist.recv(x, RANK - 1) == RANK - 1
        same(x, of(RANK - 1, 2**19))
    else:
        dist.send(own(2**19), RANK + 1)
    for sent, received in ((NEXT, LAST), (RANK ^ 1, RANK ^ 1), (RANK, RANK)):
        for work in batch_isend_irecv(
            [P2POp(dist.isend, own(), sent), P2POp(dist.irecv, x := empty(), received)]
        ):
            work.wait()
        same(x, of(received))
    # What is posted before a barrier has ended after it, and a send keeps the values of its time.
    works = dist.isend(sent := own(), NEXT), dist.irecv(x := empty(), LAST)
    sent.zero_()
    dist.barrier()
    same(x, of(LAST))
    assert all(work.is_completed() for work in works)


def check_refusals():
    with pytest.raises(DeviceError, match="contiguous"):
        dist.send(own().t(), NEXT)
    with pytest.raises(DeviceError, match="any source"):
        dist.recv(empty())
    with pytest.raises(DeviceError, match="itself"):
        dist.isend(own(), RANK)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(of(RANK))
    with pytest.raises(ValueError, match="GLOO"):
        dist.monitored_barrier()
    with pytest.raises(RuntimeError, match="split"):
        dist.split_group(split_ranks=[[0, 1], [2, 3]])
    with pytest.raises(ValueError, match="the group's size"):
        dist.reduce_scatter_tensor(empty(1), own(5))
    with pytest.MonkeyPatch.context() as patch, torch.neuron.stream(torch.neuron.Stream()):
        patch.setenv("TORCH_NEURONX_ENABLE_HOST_CC", "1")
        dist.all_reduce(own())
        with pytest.raises(DeviceError, match="equal splits"):
            dist.all_to_all_single(empty(), own())
    assert not any("c10d" in name for name in torch_neuronx.get_fallback_ops())


def check_time_follows_the_bytes():
    def seconds(call, *tensors):
        before = runtime.current().clock()
        call(*tensors)
        return runtime.current().clock() - before

    small, large = (seconds(dist.all_reduce, torch.zeros(count, device=N)) for count in (1, 2**23))
    half = seconds(dist.reduce_scatter_tensor, empty(2**21), torch.zeros(2**23, device=N))
    assert 0 < small < half < large and large == pytest.approx(2 * half, rel=0.2)


run(globals())
