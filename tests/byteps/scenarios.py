"""What the ranks of a PyTorch job do. Each saves its results for the tests to judge."""

import os
import random
import sys
import time
import warnings

import torch
from recipes import STEPS, Model, adam, lbfgs, loss_of, nesterov, sgd, train

import byteps.torch as bps
from byteps.torch import ops
from byteps.torch.cross_barrier import CrossBarrier
from byteps.torch.parallel import DistributedDataParallel
from localneuron.simulations import current_simulation

warnings.filterwarnings("error", message=".*lr_scheduler.*")
warnings.filterwarnings("error", message=".*being averaged.*")
bps.init()
rank, size = bps.rank(), bps.size()


def jitter():
    """So that no two runs see the pushes in the same order."""
    time.sleep(random.random() / 50)


def wrapped(make=sgd, device="cpu", **options):
    model = Model(seed=rank).to(device)
    optimizer = bps.DistributedOptimizer(make(model), model.named_parameters(), **options)
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    if make is not lbfgs:
        bps.broadcast_optimizer_state(optimizer, root_rank=0)
    return model, optimizer, rank, size, device


def plain():
    return train(*wrapped(), end_step=jitter)


def accumulated():
    return train(*wrapped(adam, backward_passes_per_step=2), passes=2)


def clipped():
    return train(*wrapped(), clips=True)


def closure():
    return train(*wrapped(lbfgs), closure=True)


def fp16():
    return train(*wrapped(compression=bps.Compression.fp16))


def momentum_first():
    """Top-k that keeps everything leaves only the momentum to check."""
    params = {"compressor": "topk", "k": 10**6, "ef": "vanilla", "momentum": "nesterov"}
    return train(*wrapped(nesterov, compression_params=params), closure=True)


def unnamed():
    model = Model()
    return train(model, bps.DistributedOptimizer(sgd(model)), rank, size)


def data_parallel():
    model = DistributedDataParallel(Model(seed=rank, checkpoints=True), device_ids=[bps.local_rank()])
    return train(model, adam(model), rank, size, passes=2)


def cross_barrier():
    model = Model()
    return train(model, CrossBarrier(model, adam(model), model.named_parameters()), rank, size)


def crossing():
    """Rank 0's step returns although the last rank has not even begun its own."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = CrossBarrier(model, torch.optim.SGD(model.parameters(), 1))
    while rank == size - 1 and not os.path.exists("stepped"):
        time.sleep(0.02)
    model(torch.tensor([float(rank)])).backward()
    optimizer.step()
    if rank == 0:
        open("stepped", "w").close()
    return model(torch.ones(1)).item()


def lossy():
    """How far each compressor gets on a problem whose solution is known."""
    target, errors = torch.randn(20_000, generator=torch.Generator().manual_seed(0)), {}
    for compression in (
        bps.Compression.onebit(scaling=True, ef="vanilla"),
        bps.Compression.topk(0.25, ef="vanilla"),
        bps.Compression.randomk(0.5, seed=3, ef="vanilla"),
        bps.Compression.dithering(4),
    ):
        weights = torch.nn.Parameter(torch.zeros_like(target))
        optimizer = bps.DistributedOptimizer(torch.optim.SGD([weights], 0.1), compression=compression)
        history = []
        for _ in range(30):
            optimizer.zero_grad()
            ((weights - target).square().sum() / 2).backward()
            optimizer.step()
            history.append(((weights - target).norm() / target.norm()).item())
        errors[compression.compressor.compressor] = history
    return errors


def on_xla():
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met

    results = {}
    for name in ("optimizer", "data_parallel"):
        model, optimizer, *share = wrapped(device=xm.xla_device())
        if name == "data_parallel":
            model = DistributedDataParallel(Model(seed=rank).to(xm.xla_device()))
            optimizer = sgd(model)
        counts = []

        def end_step(counts=counts):
            xm.mark_step()
            jitter()
            counts.append([met.metric_data(metric)[0] for metric in ("CompileTime", "ExecuteTime")])

        results[name] = train(model, optimizer, *share, end_step=end_step)
        results[f"{name} counts"] = counts
    x = torch.full((2,), float(rank), device=xm.xla_device())
    handles = [ops.push_pull_async(x * factor, average=False) for factor in (1, 2)]
    x += 100  # After the call, so of no account.
    sums = [bps.synchronize(handle) for handle in handles]
    return results | {
        "sums": [(s.device.type, s.tolist()) for s in sums],
        "core": current_simulation().worker_core().id,
    }


def types():
    dtypes = "uint8 int32 int64 float16 bfloat16 float32 float64 bool".split()
    values = torch.tensor([rank, rank == 1, 0])
    return {
        (dtype, average): bps.push_pull(values.to(getattr(torch, dtype)), average, f"{dtype}")
        for dtype in dtypes
        for average in (False, True)
    }


def calls():
    x, leaf = torch.full((2, 3), float(rank)), torch.ones(2, requires_grad=True)
    handles = [ops.push_pull_async(x), ops.push_pull_async(x + 1), ops.push_pull_async(torch.ones(1), False)]
    while not bps.poll(handles[0]):
        time.sleep(0.01)
    results = {"async": [bps.synchronize(handle) for handle in handles], "input": x.clone()}
    results["same"] = bps.synchronize(bps.byteps_push_pull(x, name="x")) is x
    results["in place"] = ops.push_pull_inplace(x, False, "x")
    (bps.push_pull(leaf, name="leaf") * rank).sum().backward()
    return results | {
        "gradient": leaf.grad,
        "empty": bps.push_pull(torch.ones(0, 3), name="empty"),
        "scalar": bps.push_pull(torch.tensor(-rank), name="scalar"),
        "place": (bps.local_rank(), bps.local_size(), size),
    }


def broadcasts():
    objects = [bps.broadcast_object(None if rank != 2 else "x" * n, root_rank=2) for n in (1, 70_000, 3)]
    objects.append(bps.broadcast_object(lambda r=rank: r, root_rank=1)())
    convolution = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    odd = [("int8", torch.tensor([rank], dtype=torch.int8)), ("complex", torch.tensor([rank * 1j]))]
    bps.broadcast_parameters([*convolution.named_parameters(), *odd], root_rank=3)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rank + 1e-3, betas=(0.1 * rank, 0.5))
    if rank in (1, 2):  # The others have no state at all.
        loss_of(model, 0, rank, size).backward()
        optimizer.step()
    bps.broadcast_optimizer_state(optimizer, root_rank=1)
    norm = DistributedDataParallel(torch.nn.BatchNorm1d(1, momentum=0))
    norm.module.running_mean.fill_(rank + 5)
    norm(torch.randn(2, 1))
    tensors = [convolution.weight.detach(), *(tensor for _, tensor in odd), norm.module.running_mean]
    return {"objects": objects, "tensors": tensors, "optimizer": optimizer.state_dict()}


def one_pass_too_many():
    model, optimizer, *_ = wrapped()
    loss_of(model, 0).backward()
    optimizer.synchronize()
    loss_of(model, 0).backward()
    optimizer.zero_grad()  # Gradients that are thrown away do not count.
    loss_of(model, 0).backward()
    try:
        loss_of(model, 0).backward()
    except AssertionError as error:
        with warnings.catch_warnings(action="ignore"):  # That pass has changed a gradient on its way.
            optimizer.synchronize()
        return str(error)


def shared_gradient():
    """The offset's gradient is a view of one that the pass reads after the average may have landed."""
    weight, offset = torch.nn.Parameter(torch.ones(1, 2)), torch.nn.Parameter(torch.ones(2))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([weight, offset], 1))
    hidden = weight * rank
    hidden.register_hook(lambda _: [bps.push_pull(torch.ones(1), name="pause") for _ in range(9)] and None)
    ((hidden + offset.view(1, 2)) * rank).sum().backward()
    optimizer.synchronize()
    return weight.grad.tolist(), offset.grad.tolist()


def clipped_too_early():
    model, optimizer, *_ = wrapped()
    loss_of(model, 0).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.step()
    return [str(warning.message) for warning in caught]


def discarded_pass():
    model, optimizer, *share = wrapped(adam, backward_passes_per_step=2)
    loss_of(model, 0).backward()
    return train(model, optimizer, *share, passes=2)


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def asynchronous():
    """Worker 1 does not start until worker 0 has done half its steps, and then they overlap."""
    model = Model()
    initial = weights_of(model)
    inner, change = sgd(model), torch.zeros_like(initial, dtype=torch.float64)

    def count(sign):
        change.add_(weights_of(model), alpha=sign)

    inner.register_step_pre_hook(lambda *_: count(-1))
    inner.register_step_post_hook(lambda *_: count(1))
    optimizer = bps.DistributedOptimizer(inner, model.named_parameters())
    while rank == 1 and not os.path.exists("fast"):
        time.sleep(0.02)
    for step in range(2 * STEPS):
        optimizer.zero_grad()
        loss_of(model, step, rank, size).backward()
        optimizer.step()
        if rank == 0 and step == STEPS:
            open("fast", "w").close()
        time.sleep(0.05 if rank or step >= STEPS else 0)
    changes = bps.push_pull(change.clone(), average=False, name="changes")  # This one is still synchronous.
    optimizer.zero_grad()
    optimizer.step()  # No change, so it only pulls.
    return initial, change, changes, weights_of(model)


torch.save({name: globals()[name]() for name in sys.argv[1:]}, f"rank{rank}.pt")
