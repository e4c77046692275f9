"""Two replicas round stochastically. Only rank 0 keeps an average of the weight, and reads values."""

import sys
from pathlib import Path

import torch

import torch_xla
import torch_xla.core.xla_model as xm


def work(rank):
    weight = torch.ones(500, dtype=torch.bfloat16).to("xla")
    average = weight.clone()
    for has_graph_break in (False, False, True):
        if rank == 0:
            average -= 0.25 * (average - weight)
        gradient = xm.all_reduce("sum", torch.full((500,), 0.5 + rank, dtype=torch.bfloat16).to("xla"))
        if has_graph_break:
            xm.mark_step()
            if rank == 0:
                average.sum().item()
        weight -= 2**-11 * gradient
        xm.mark_step()
    torch.save(weight.cpu(), Path(sys.argv[1], f"{rank}.pt"))


if __name__ == "__main__":
    torch_xla.launch(work, start_method="fork")
