"""Start a job for each mistake as `mp.spawn` does, with no variables set. Print how each rank ended."""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import localneuron.frontends.torch.native.distributed.groups  # noqa: F401  # Spares each fork the import.

torch.neuron._lazy_init()  # And the kernels' registration. It takes no core.


def ones(count=4):
    return torch.ones(count, device="neuron")


def none(rank):
    dist.all_reduce(x := ones(1) * torch.neuron.current_device() + 1)
    dist.destroy_process_group()
    dist.init_process_group("neuron", f"file://{os.environ['FOLDER']}/again", rank=rank, world_size=2)
    dist.all_reduce(x)
    return x.item()


def other_shapes(rank):
    dist.all_reduce(ones(4 + rank))


def other_calls(rank):
    dist.broadcast(ones(), 0) if rank else dist.all_reduce(ones())


def other_roots(rank):
    dist.broadcast(ones(), rank)


def other_splits(rank):
    dist.all_to_all_single(ones(), ones(), [2, 2], [1, 3] if rank else [2, 2])


def other_sizes_sent(rank):
    dist.recv(ones(3), 0) if rank else dist.send(ones(), 1)


def one_leaves(rank):
    if rank == 0:
        dist.barrier()


def both_send_first(rank):
    dist.send(ones(), 1 - rank)
    dist.recv(ones(), 1 - rank)


def unbatched(rank):
    for work in (dist.isend(ones(), 1 - rank), dist.irecv(ones(), 1 - rank)):
        work.wait()


def receive_and_collective(rank):
    dist.recv(ones(), 0) if rank else dist.all_reduce(ones())


def too_late(rank):
    """The device is used first, below."""


def worker(rank, mistake, folder):
    os.environ["FOLDER"] = folder
    try:
        if mistake is too_late:
            os.environ["NEURON_RT_VISIBLE_CORES"] = str(rank)
            ones()
        dist.init_process_group("neuron", f"file://{folder}/store", rank=rank, world_size=2)
        outcome = mistake(rank)
    except RuntimeError as error:
        outcome = str(error)
    Path(folder, str(rank)).write_text(json.dumps(outcome))


outcomes = {}
for name in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(worker, (globals()[name], folder), nprocs=2, start_method="fork")
        outcomes[name] = [json.loads(Path(folder, str(rank)).read_text()) for rank in range(2)]
print(json.dumps(outcomes))
