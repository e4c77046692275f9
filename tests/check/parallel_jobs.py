"""Jobs of two ranks, for either stack. Each is forked in turn, and journals into a folder of its name."""

import itertools
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch._dynamo  # An optimizer imports it, so the forked ranks need not.
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from localneuron import settings
from localneuron.simulations import follow_journal_setting

IS_NATIVE = hasattr(torch, "neuron")
if IS_NATIVE:
    from torch.distributed import fsdp, pipelining
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import experimental, parallel
else:
    import neuronx_distributed as nxd
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.xla_backend
    from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

DEVICE = "neuron" if IS_NATIVE else "xla"
BATCH, WIDTH, WIDE = 12, 16, 4096


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.ReLU(), nn.Linear(24, WIDTH)).to(DEVICE)


def batches(seed, count=4):
    return torch.randn(count, BATCH, WIDTH, generator=torch.Generator().manual_seed(seed))


def mark_step():
    if not IS_NATIVE:
        xm.mark_step()


def average(tensors):
    for x in tensors:
        dist.all_reduce(x.data)
        x.data.div_(2)


def train(model, data, before=lambda loss: None, after=lambda number: None, lr=0.1):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for number, x in enumerate(data):
        optimizer.zero_grad()
        (loss := model(x.to(DEVICE)).square().mean()).backward()
        before(loss)
        optimizer.step()  # the update
        after(number)
        mark_step()


def sampled():
    rows = batches(0, 8).flatten(0, 1)
    return DataLoader(rows, BATCH, sampler=DistributedSampler(rows))


def summed(rank):
    train(model := new_model(), sampled(), lambda _: average(x.grad for x in model.parameters()))


def unsummed_with_a_sampler(rank):
    train(model := new_model(), sampled())
    model.cpu()


def only_the_loss_is_summed(rank):
    train(new_model(), batches(rank), lambda loss: average([loss.detach()]))


def folds(rank):
    train(new_model(), batches(rank))


def sweep(rank):
    train(new_model(), batches(0), lr=0.1 / (1 + rank))


def ensemble(rank):
    train(new_model(rank), batches(rank))


def local_sgd(rank):
    train(model := new_model(), sampled(), after=lambda n: average(model.parameters() if n == 2 else ()))


def summed_on_the_host(rank):
    model, group = new_model(), dist.new_group(backend="gloo") if IS_NATIVE else None

    def add(_):
        for x in model.parameters():
            total = x.grad.cpu()
            if group:
                dist.all_reduce(total, group=group)
            x.grad.copy_(total if group else xm.mesh_reduce("gradient", total, sum))

    train(model, sampled(), add)


def last_layer_unsummed(rank):
    train(model := new_model(), sampled(), lambda _: average(x.grad for x in model[0].parameters()))


def one_of_two_optimizers_unsummed(rank):
    model = new_model()
    other = torch.optim.SGD(model[2].parameters(), lr=0.1)
    model[0].register_forward_hook(lambda module, given, result: model[2](result))

    def update_other(_):
        average(x.grad for x in model[2].parameters())
        other.step()

    train(model[0], sampled(), update_other)


def attack(rank):
    """Each rank perturbs its own part of the data."""
    model = new_model().requires_grad_(False)
    for x in itertools.islice(sampled(), 2):
        noise = torch.zeros(BATCH, WIDTH).to(DEVICE).requires_grad_()
        optimizer = torch.optim.SGD([noise], lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(x.to(DEVICE) + noise).square().mean().backward()
            optimizer.step()  # the update
            mark_step()


def adapted_to_each_batch(rank):
    for x in itertools.islice(sampled(), 2):
        train(new_model(), [x, x])


def summed_on_the_host_in_buckets(rank):
    model = new_model()

    def add(_):
        for layer in model[::2]:
            flat = torch.cat([x.grad.flatten() for x in layer.parameters()]).cpu()
            total = xm.mesh_reduce("gradient", flat, sum).to(DEVICE).split(layer.weight.numel())
            for x, part in zip(layer.parameters(), total, strict=True):
                x.grad.copy_(part.view_as(x))

    train(model, sampled(), add)


def everything_at_once(rank):
    """Adapters, frozen and unused weights, batch norm, accumulation, a skipped step and a moving average."""
    model = nn.Sequential(new_model().requires_grad_(False), nn.BatchNorm1d(WIDTH), new_model(1)).to(DEVICE)
    model.register_parameter("unused", nn.Parameter(torch.ones(3).to(DEVICE)))
    optimizer, means = torch.optim.AdamW(model.parameters()), [x.detach().clone() for x in model.parameters()]
    for number, x in enumerate(sampled()):
        for half in x.chunk(2):
            model(half.to(DEVICE)).square().mean().backward()
        average(x.grad for x in model.parameters() if x.grad is not None)
        if number != 1:
            optimizer.step()
        optimizer.zero_grad()
        for mean, weight in zip(means, model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.1)
        mark_step()
        if rank == 0 and number == 2:
            with torch.no_grad():
                model.eval()(x.to(DEVICE)).sum().item()
            model.train()


def zero_with_changing_shapes(rank):
    model, loader = new_model(), sampled()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for length, x in enumerate(loader, 1):
        optimizer.zero_grad()
        model(x[:, None].repeat(1, length, 1).to(DEVICE)).square().mean().backward()
        optimizer.step()
        mark_step()


def unseeded(rank):
    train(model := new_model(rank), sampled(), lambda _: average(x.grad for x in model.parameters()))


def uneven_batches(rank):
    model = new_model()
    with pytest.raises(RuntimeError, match="rank 1 never arrived") if rank == 0 else nullcontext():
        train(model, batches(rank, 3 - rank), lambda _: average(x.grad for x in model.parameters()))


def only_one_rank_logs(rank):
    model = new_model()
    with pytest.raises(RuntimeError, match="mismatch"):
        train(
            model,
            batches(rank),
            lambda loss: average([model[0].bias.grad, *[loss][rank:], model[2].bias.grad]),
        )


def update_in_its_own_graph(rank):
    model = new_model()
    train(model, sampled(), lambda _: (mark_step(), average(x.grad for x in model.parameters())))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def tensor_parallel_by_hand(rank):
    model = new_model()
    model.register_forward_hook(lambda module, given, result: _Sum.apply(result))
    train(model, batches(0))


def tensor_parallel(rank, splits_tokens=False):
    layers = nxd.parallel_layers
    layers.parallel_state.initialize_model_parallel(2)
    torch.manual_seed(0)
    model = nn.Sequential(
        layers.ColumnParallelLinear(WIDTH, 24, gather_output=False, sequence_parallel_enabled=splits_tokens),
        layers.RowParallelLinear(24, WIDTH, input_is_parallel=True, sequence_parallel_enabled=splits_tokens),
    )
    model.register_forward_pre_hook(lambda module, given: given[0].chunk(2)[rank] if splits_tokens else None)
    train(model.to(DEVICE), batches(0))


def sequence_parallel_bias_unsummed(rank):
    """The last bias begins as zeros, and each rank has the gradient of its own tokens."""
    tensor_parallel(rank, splits_tokens=True)


def context_parallel(rank):
    """Each rank has half the tokens of the same samples."""
    model, data = new_model(), batches(0)[:, :, None, None].repeat(1, 1, 1, 8, 1).chunk(2, 3)[rank]
    if IS_NATIVE:
        tokens = {"buffers": [torch.arange(8).to(DEVICE)], "buffer_seq_dims": [0]}
        split = experimental.context_parallel(init_device_mesh(DEVICE, (2,)), **tokens)
        model.register_forward_hook(
            lambda module, given, y: nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        )
    else:
        split = nullcontext()
        nxd.parallel_layers.parallel_state.initialize_model_parallel(context_parallel_size=2)
    with split:
        train(model, data, lambda _: average(x.grad for x in model.parameters()))


def without_sync(rank):
    wrapped = nn.parallel.DistributedDataParallel(new_model())
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for x in sampled():
        with wrapped.no_sync():
            wrapped(x[: BATCH // 2].to(DEVICE)).square().mean().backward()
        wrapped(x[BATCH // 2 :].to(DEVICE)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        mark_step()


def accumulated(rank):
    wrapped = nn.parallel.DistributedDataParallel(new_model())
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for three in batches(rank, 12).split(3):
        for x in three:
            wrapped(x.to(DEVICE)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fully_sharded(rank):
    train(fsdp.fully_shard(new_model()), batches(0))


def dtensors(rank):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    train(parallel.parallelize_module(new_model(), init_device_mesh(DEVICE, (2,)), plan), batches(0))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDE, WIDE, bias=False, device="meta")

    def forward(self, x):
        return self.linear(x)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(8)))

    def forward(self, x):
        return self.layers(x).sum()


def pipeline(rank, microbatches):
    """Two equal stages, so wide that matmuls take all the time. It is meant for a dry run."""
    if IS_NATIVE:
        model = Layers().layers[:4].to_empty(device=DEVICE)
        stage = pipelining.PipelineStage(model, rank, 2, torch.device(DEVICE))
        schedule = pipelining.ScheduleGPipe(stage, microbatches, loss_fn=lambda y, _: y.sum())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def run(x):
            schedule.step(target=x) if rank else schedule.step(x)
    else:
        stages = {"transformer_layer_cls": Layer, "num_microbatches": microbatches, "auto_partition": True}
        meta = {"meta_device_init": True, "param_init_fn": lambda module: None}
        config = nxd.neuronx_distributed_config(1, 2, stages, model_init_config=meta)
        model = nxd.initialize_parallel_model(config, Layers)
        optimizer = nxd.initialize_parallel_optimizer(config, torch.optim.SGD, model.parameters(), lr=0.1)

        def run(x):
            model.run_train(x=x)

    for _ in range(4):
        run(torch.empty(microbatches, 1, 1).to(DEVICE).expand(-1, 4 * WIDE, WIDE).contiguous())
        optimizer.step()
        optimizer.zero_grad()
        mark_step()


def one_microbatch(rank):
    pipeline(rank, 1)


def two_microbatches(rank):
    pipeline(rank, 2)


def work(rank, folder):
    os.environ[settings.JOURNAL.name] = str(folder)
    follow_journal_setting()
    if IS_NATIVE:
        dist.init_process_group(DEVICE, f"file://{folder}/store", rank=rank, world_size=2)
    else:
        dist.init_process_group(DEVICE, "xla://")
    globals()[folder.name](rank)


for folder in map(Path, sys.argv[1:]):
    if IS_NATIVE:
        mp.start_processes(work, (folder,), nprocs=2, start_method="fork")
    else:
        torch_xla.launch(work, (folder,), start_method="fork")
