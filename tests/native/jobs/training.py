"""Each kind of parallelism on two ranks, against one CPU process that trains on the whole batch."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from harness import N, run, same
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from localneuron.device import ledger
from localneuron.errors import DeviceWarning
from localneuron.frontends.torch.native import runtime

MESH = init_device_mesh(N, (2,))  # This starts the default group, without naming a backend.
RANK, MiB = dist.get_rank(), 2**20
BATCHES = torch.randint(0, 32, (3, 4, 8), generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q, self.kv, self.out = (
            nn.LayerNorm(16),
            nn.Linear(16, 16),
            nn.Linear(16, 16),
            nn.Linear(16, 16),
        )

    def forward(self, x):
        h = self.norm(x)
        q, kv = (layer(h).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (self.q, self.kv))
        return x + self.out(
            F.scaled_dot_product_attention(q, kv, kv, is_causal=True).transpose(1, 2).flatten(2)
        )


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(32, 16), Block(), Block(), nn.Linear(16, 32))


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def train(model, optimizer=None, device=N, is_split=True):
    optimizer, losses = optimizer or sgd(model.parameters()), []
    for batch in BATCHES:
        tokens = (batch.chunk(2)[RANK] if is_split else batch).to(device)
        optimizer.zero_grad()
        (loss := loss_of(model(tokens), tokens)).backward()
        optimizer.step()
        losses.append(loss.detach())
    losses = torch.stack(losses)
    if is_split:
        dist.all_reduce(losses, dist.ReduceOp.AVG)
    return losses


ORACLE = new_model()
LOSSES = train(ORACLE, device="cpu", is_split=False)


def follows_the_cpu(model, losses, tolerance=1e-5):
    same(losses, LOSSES, atol=tolerance, rtol=tolerance)
    for ours, theirs in zip(model.parameters(), ORACLE.parameters(), strict=True):
        same(ours, theirs, atol=tolerance, rtol=tolerance)


def sharded(model, **options):
    for module in (model[1], model[2], model):
        fsdp.fully_shard(module, mesh=MESH, **options)
    return model


def check_ddp():
    with pytest.warns(DeviceWarning, match="names no backend"):
        DistributedDataParallel(new_model().to(N))
    model = new_model().to(N)
    nn.init.constant_(model[3].bias, 9) if RANK else None  # Rank 0's weights win.
    follows_the_cpu(model, train(DistributedDataParallel(model, device_ids=[RANK])))
    for option, value in (("find_unused_parameters", True), ("static_graph", True), ("bucket_cap_mb", 0.001)):
        with pytest.warns(DeviceWarning, match=option):
            model = DistributedDataParallel(new_model().to(N), **{option: value})
        follows_the_cpu(model, train(model))


def check_compiled_ddp():
    model = DistributedDataParallel(new_model().to(N))
    follows_the_cpu(model, train(torch.compile(model, backend=N)))


def check_zero():
    model = DistributedDataParallel(new_model().to(N), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    follows_the_cpu(model, train(model, optimizer))
    optimizer.consolidate_state_dict()
    assert RANK or len(optimizer.state_dict()["state"]) == len(list(ORACLE.parameters()))


def check_fsdp1():
    for keeps_parameters in (False, True):
        policy = fsdp.wrap.ModuleWrapPolicy([Block])
        model = fsdp.FullyShardedDataParallel(
            new_model(), auto_wrap_policy=policy, device_id=RANK, use_orig_params=keeps_parameters
        )
        same(train(model), LOSSES)
        for name, weight in model.state_dict().items():
            same(weight, ORACLE.state_dict()[name])


def check_fully_shard():
    follows_the_cpu(model := sharded(new_model().to(N)), train(model))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    follows_the_cpu(model := sharded(new_model(), mp_policy=policy), train(model), 0.03)
    follows_the_cpu(model := sharded(new_model()), train(torch.compile(model, backend=N)))


def check_meta_init_and_activation_checkpointing():
    with torch.device("meta"):
        model = new_model()
    model[1] = checkpoint_wrapper(model[1])
    sharded(model).to_empty(device=N)
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, {} if RANK else new_model().state_dict(), options=options)
    follows_the_cpu(model, train(model))


def check_resharding_frees_device_memory():
    def used():
        torch.neuron.empty_cache()
        return torch.neuron.memory_allocated(), -ledger.free_bytes(runtime.current().core(RANK))

    layer = fsdp.fully_shard(nn.Linear(2048, 4096, bias=False), mesh=MESH)
    layer.unshard(), layer.reshard()
    before = used()
    layer.unshard()
    assert [now - then for now, then in zip(used(), before, strict=True)] == [32 * MiB] * 2
    layer.reshard()
    assert used() == before


def tensor_parallel(**last):
    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "[12].norm": parallel.SequenceParallel(),
        "[12].q": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "[12].kv": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "[12].out": parallel.RowwiseParallel(output_layouts=Shard(1)),
        "3": parallel.ColwiseParallel(input_layouts=Shard(1), **last),
    }
    return parallel.parallelize_module(new_model().to(N), MESH, plan)


def check_tensor_parallelism():
    model = tensor_parallel(output_layouts=Replicate())
    follows_the_cpu(model, train(model, is_split=False))
    model = tensor_parallel(output_layouts=Replicate())
    follows_the_cpu(model, train(torch.compile(model, backend=N, fullgraph=True), is_split=False))
    model = tensor_parallel(use_local_output=False)
    with parallel.loss_parallel():
        follows_the_cpu(model, train(model, is_split=False))


def check_dtensor():
    x = torch.randn(5, 6)
    rows = distribute_tensor(x.to(N), MESH, [Shard(0)])
    same(rows.redistribute(placements=[Shard(1)]).to_local(), x.chunk(2, 1)[RANK])
    same(rows.t() @ rows, x.t() @ x)
    drawn = torch.distributed.tensor.randn(4, 6, device_mesh=MESH, placements=[Shard(0)]).full_tensor()
    assert not torch.equal(*drawn.chunk(2))
    dist.all_gather(
        both := [empty := torch.empty(6, device=N), empty.clone()],
        torch.distributed.tensor.randn(6, device_mesh=MESH).to_local(),
    )
    assert torch.equal(*both)


def check_collectives_in_compiled_code():
    def program(x):
        gathered = functional.all_gather_tensor(x * 2, 0, MESH)
        dist.all_gather_object(ranks := [None, None], RANK)  # This breaks the graph.
        dist.all_reduce(total := gathered + sum(ranks))
        swapped = functional.all_to_all_single(total * (RANK + 1), None, None, MESH)
        return functional.reduce_scatter_tensor(swapped, "avg", 0, MESH) + 1

    x = torch.arange(4.0, device=N) + RANK
    same(torch.compile(program, backend=N)(x), program(x).cpu())


def check_a_compiled_recomputation_of_dtensors():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x).sin()

    whole = torch.randn(1, 2, 8, 4, requires_grad=True)
    heads = distribute_tensor(whole.detach().to(N), MESH, [Shard(1)]).requires_grad_()
    compiled = torch.compile(lambda x: checkpoint(attend, x, use_reentrant=False), backend=N, fullgraph=True)
    compiled(heads).sum().backward()
    attend(whole).sum().backward()
    same(heads.grad, whole.grad)


def check_context_parallelism():
    whole = [torch.randn(2, 2, 16, 4, requires_grad=True) for _ in range(3)]
    (expected := F.scaled_dot_product_attention(*whole, is_causal=True)).square().sum().backward()
    parts, order = [x.detach().to(N) for x in whole], torch.arange(16, device=N)
    with context_parallel(
        MESH, buffers=[*parts, order], buffer_seq_dims=[2, 2, 2, 0], no_restore_buffers={*parts, order}
    ):
        out = F.scaled_dot_product_attention(*(x.requires_grad_() for x in parts), is_causal=True)
        out.square().sum().backward()
    same(out, expected[:, :, order.cpu()])
    for ours, theirs in zip(parts, whole, strict=True):
        same(ours.grad, theirs.grad[:, :, order.cpu()])


def check_pipelines():
    for schedule, count in (
        (pipelining.ScheduleGPipe, 2),
        (pipelining.Schedule1F1B, 2),
        (pipelining.ScheduleInterleaved1F1B, 4),
    ):
        model, width = new_model().to(N), 4 // count
        numbers = range(RANK, count, 2)
        stages = [
            pipelining.PipelineStage(model[n * width : (n + 1) * width], n, count, torch.device(N))
            for n in numbers
        ]
        steps, optimizer = (
            schedule(stages[0] if count == 2 else stages, 4, loss_fn=loss_of),
            sgd(model.parameters()),
        )
        for tokens, expected in zip(BATCHES.to(N), LOSSES, strict=True):
            optimizer.zero_grad()
            steps.step(target=tokens, losses=(losses := [])) if RANK else steps.step(tokens)
            optimizer.step()
            if RANK:
                same(torch.stack(losses).mean(), expected)
        for stage in stages:
            for name, weight in stage.submod.named_parameters():
                same(weight, ORACLE.get_parameter(name))


def check_checkpoints_reshard():
    model, folder = sharded(new_model()), os.environ["CHECKPOINT"]
    train(model, optimizer := sgd(model.parameters()))
    state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder)
    dcp.load({"model": (other := tensor_parallel()).state_dict()}, checkpoint_id=folder)
    follows_the_cpu(other, LOSSES)
    dcp.load({"model": (plain := new_model()).state_dict()}, checkpoint_id=folder, no_dist=True)
    follows_the_cpu(plain, LOSSES)
    loaded = copy.deepcopy(state["optimizer"])
    loaded["state"]["3.weight"]["momentum_buffer"].zero_()
    dcp.load({"optimizer": loaded}, checkpoint_id=folder)
    same(
        loaded["state"]["3.weight"]["momentum_buffer"],
        optimizer.state[model[3].weight]["momentum_buffer"].full_tensor().cpu(),
    )
    with pytest.raises(AssertionError, match="CPU backend"):
        dcp.async_save(state, checkpoint_id=f"{folder}/later")
    both = dist.new_group(backend="cpu:gloo,neuron:neuron")
    dcp.async_save(state, checkpoint_id=f"{folder}/later", process_group=both).result()
    dcp.load({"model": (plain := new_model().to(N)).state_dict()}, checkpoint_id=f"{folder}/later")
    follows_the_cpu(plain, LOSSES)


run(globals())
