"""Train in each way that is named, stopping half-way to resume from a checkpoint.

train.py FOLDER WAY...
"""

import logging
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from localneuron import events
from localneuron.simulations import current_events
from torch_xla.distributed import fsdp
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

BATCH, STEPS, MAX_NORM, ADAM = 32, 6, 0.5, {"lr": 0.02, "eps": 1e-4}


def new_model(seed=0):
    """No size divides by the number of ranks, and one weight is tied."""
    torch.manual_seed(seed)
    block = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7))
    block[2].weight = block[0].weight
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), block, nn.Linear(7, 3))


def examples():
    inputs = torch.randn(STEPS * BATCH, 5, generator=torch.Generator().manual_seed(1))
    return inputs, inputs[:, :3].argmax(1)


def prepare(way, seed):
    """The model to call, its optimizer, and the step."""
    model = new_model(seed)
    if way.startswith("fsdp"):
        model = fsdp.XlaFullyShardedDataParallel(
            model,
            flatten_parameters=way == "fsdp-flat",
            auto_wrap_policy=partial(
                fsdp.wrap.transformer_auto_wrap_policy, transformer_layer_cls={nn.Sequential}
            ),
            auto_wrapper_callable=lambda m, **k: fsdp.XlaFullyShardedDataParallel(
                fsdp.checkpoint_module(m), **k
            ),
        )
    else:
        model.to(xm.xla_device())
        model[2][2].weight = model[2][0].weight  # The move has parted them.
    if way == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if way == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, max_norm=MAX_NORM, **ADAM)
        return model, optimizer, optimizer.step
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)

    def step():
        if way == "plain":
            xm.reduce_gradients(optimizer)
        clip = getattr(model, "clip_grad_norm_", partial(nn.utils.clip_grad_norm_, model.parameters()))
        clip(MAX_NORM)
        optimizer.step()

    return model, optimizer, step


def train(way, folder):
    rank, size, losses = xr.global_ordinal(), xr.world_size(), []
    path = folder / f"{way}-rank-{rank}.pth"
    for half, part in enumerate(zip(*(each.chunk(2) for each in examples()), strict=True)):
        model, optimizer, step = prepare(way, seed=half)
        if half:
            saved = torch.load(path)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        dataset = TensorDataset(*part)
        loader = DataLoader(dataset, BATCH // size, sampler=DistributedSampler(dataset, shuffle=False))
        for inputs, labels in pl.MpDeviceLoader(loader, xm.xla_device()):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            step()
            mean = xm.all_reduce(xm.REDUCE_SUM, loss.detach(), 1 / size)
            xm.add_step_closure(lambda mean: losses.append(mean.item()), (mean,))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "losses": losses}
        assert not way.startswith("fsdp") or type(model.module.module) is nn.Sequential
        state["shard_metadata"] = model.get_shard_metadata() if way.startswith("fsdp") else None
        xm.save(state, path, master_only=False)
        xm.rendezvous("saved")


def work(index, folder, ways):
    builds = []
    logging.getLogger("localneuron.host").setLevel("DEBUG")
    logging.getLogger("localneuron.host").addFilter(builds.append)
    seen = []
    current_events().subscribe(seen.append)
    dist.init_process_group("xla")
    for way in ways:
        train(way, folder)
    compiles = sum(isinstance(event, events.CacheLookup) and not event.is_hit for event in seen)
    counts = xm.mesh_reduce("counts", torch.tensor([compiles, len(builds)]), sum).tolist()
    xm.master_print("graphs", met.counter_value("UncachedCompile"), "compiles {} builds {}".format(*counts))


if __name__ == "__main__":
    torch_xla.launch(work, (Path(sys.argv[1]), sys.argv[2:]), start_method="fork")
