"""Four ranks each save what every collective gives them, in the folder that the argument names."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from localneuron import errors

PAIRS, REVERSED = [[0, 2], [1, 3]], [[3, 2, 1, 0]]


def data(rank, *shape):
    return torch.randn(*shape or (4, 8), generator=torch.Generator().manual_seed(rank))


def batch_norm(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    y.sin().sum().backward()
    return y.detach(), x.grad, layer.running_mean


def of_xm(rank):
    x, large = data(rank).to("xla"), data(rank, 300_000).to("xla")
    whole = (x * 100).long()
    listed = [x.clone(), whole.clone(), x[1].clone(), x[:0].clone(), large.clone()]
    xm.all_reduce("sum", listed)
    copied, rows = [x.clone(), x > 0], x.clone()
    xm.collective_broadcast(copied, 2)
    xm.all_reduce("sum", [rows[1:3]])
    leaf = x.clone().requires_grad_()
    (xf.all_gather(leaf) * torch.arange(16).to("xla")[:, None]).sum().backward()
    return {
        **{name: xm.all_reduce(name, x) for name in ("sum", "mul", "min", "max")},
        "nan": [xm.all_reduce(name, x[0, 0] * (torch.nan if rank == 2 else 1)) for name in ("min", "max")],
        "scaled": xm.all_reduce("sum", x, scale=0.25),
        "and": xm.all_reduce("and", whole),
        "or": xm.all_reduce("or", x > 1),
        "bf16": xm.all_reduce("sum", x.bfloat16()),
        "constant": xm.all_reduce("sum", torch.ones((), device="xla")),
        "pairs": xm.all_reduce("sum", x, groups=PAIRS),
        "uneven": xm.all_reduce("sum", x, groups=[[0], [1, 2, 3]]),
        "chained": xm.all_reduce("max", xm.all_reduce("sum", x, groups=PAIRS) * x) + x,
        "listed": listed,
        "rows": rows,
        "gather": xm.all_gather(x, dim=-1),
        "gather list": xm.all_gather([x.bfloat16(), x[0, :1], x], groups=REVERSED, pin_layout=False),
        "scatter": xm.reduce_scatter("sum", x, 0.5, 1, 4),
        "scatter pairs": xm.reduce_scatter("max", [x], 1, 0, 2, PAIRS),
        "to all": xm.all_to_all(x, 0, 1, 4),
        "to all reversed": xm.all_to_all(x, 1, 0, 4, REVERSED),
        "permute": xm.collective_permute(x, [[0, 1], [1, 2], [2, 0]]),
        "broadcast": copied,
        "gather gradient": leaf.grad,
        "input": x,
        "product": xf.distributed_mm(
            data(9, 3, 16).chunk(4, 1)[rank].to("xla"), data(rank, 16, 4).to("xla"), 2
        ),
        "batch norm": batch_norm(xf.SyncBatchNorm(8).to("xla"), x),
    }


def of_torch_distributed(rank):
    x = data(rank).to("xla")
    # Every rank makes every group, or each makes only its own and names the mesh.
    halves = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    pair = dist.new_group(PAIRS[rank % 2], pg_options={"xla_pg_options": {"mesh": PAIRS}})
    summed, copied, parts = x.clone(), x.clone(), [torch.empty_like(x) for _ in range(2)]
    shard, swapped = torch.empty(1, 8, device="xla"), torch.empty_like(x)
    dist.all_reduce(summed, group=halves[rank // 2])
    dist.broadcast(copied, PAIRS[rank % 2][1], group=pair)
    dist.all_gather(parts, x, group=pair)
    dist.reduce_scatter_single(shard, x)
    dist.all_to_all_single(swapped, x)
    return {"summed": summed, "copied": copied, "parts": parts, "shard": shard, "swapped": swapped}


def buckets_under(**variables):
    """How many all-reduces carry five gradients of 0.4 MiB."""
    os.environ.update(variables)
    weights = [torch.zeros(2**20 // 10).to("xla").requires_grad_() for _ in range(5)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    met.clear_all()
    xm.optimizer_step(torch.optim.SGD(weights, lr=1), barrier=True)
    return met.metric_data("CollectiveTime")[0], weights[0].cpu().unique().tolist()


def weights_rounded_stochastically(rank):
    """Only rank 0 keeps a total, and reads it."""
    os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"] = "1"
    weight, total = data(9, 200).bfloat16().to("xla"), torch.zeros((), dtype=torch.bfloat16).to("xla")
    for _ in range(3):
        grad = data(rank, 200).bfloat16().to("xla")
        if rank == 0:
            (total.add_(grad.sum() * 0.3) / 3).item()
        weight -= 0.01 * xm.all_reduce("sum", grad, 0.3)
        xm.mark_step()
    del os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"]
    return weight


def warnings_of_a_graph_that_is_new_to_one_rank(rank):
    x, counts = data(rank, 7).to("xla"), []
    for factor in (x.sin, x.sin, x.cos if rank == 1 else x.sin):
        with errors.witnessing() as notices:
            xm.all_reduce("sum", factor()).cpu()
        counts.append([notice.cause for notice in notices if "MPMD" in notice.text])
    return counts


def listening_addresses():
    """Of this process's sockets, as the kernel writes them."""
    links = (Path("/proc/self/fd", fd) for fd in os.listdir("/proc/self/fd"))
    inodes = {os.readlink(link)[len("socket:[") : -1] for link in links if link.is_socket()}
    tables = (path for name in ("tcp", "tcp6") if (path := Path("/proc/self/net", name)).exists())
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return sorted({row[1].partition(":")[0] for row in rows if row[9] in inodes and row[3] == "0A"})


def take_turn(path):
    path.touch(exist_ok=False)
    xm.mark_step()
    path.unlink()
    return "alone"


def work(index, folder):
    dist.init_process_group("xla", init_method="xla://")
    rank = xr.global_ordinal()
    results = {"xm": of_xm(rank), "dist": of_torch_distributed(rank)}
    xm.mark_step()
    results["executions"] = met.metric_data("ExecuteTime")[0]

    # Only rank 0 keeps the first result.
    first = xm.all_reduce("sum", data(rank).to("xla"))
    first = first if rank == 0 else None
    results["after a dropped one"] = xm.all_reduce("max", data(rank).to("xla"))
    xm.mark_step()

    results |= {
        "alone with a new graph": warnings_of_a_graph_that_is_new_to_one_rank(rank),
        "payloads": xm.rendezvous(f"tag {rank}", b"x" * rank * 50_000),
        "mesh": xm.mesh_reduce("losses", torch.tensor(rank).to("xla"), sum),
        "buckets": [
            buckets_under(),
            buckets_under(BUCKET_CAP_MB="1"),
            buckets_under(ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB="2"),
        ],
        "stochastic": weights_rounded_stochastically(rank),
        "listening": listening_addresses(),
        "turn": xmp.MpSerialExecutor().run(lambda: take_turn(folder / "turn")),
    }
    xm.master_print("the master is", rank)
    xm.save(rank, folder / "master.pt")
    xm.save(results, folder / f"{rank}.pt", master_only=False)


if __name__ == "__main__":
    torch_xla.launch(work, (Path(sys.argv[1]),), start_method="fork")
