"""Run a file's checks on every rank, in order. Rank 0 prints the name of each that passed."""

import sys
import warnings

import torch
import torch.distributed as dist

from localneuron.errors import DeviceWarning

N = "neuron"


def same(ours, theirs, **tolerances):
    ours = ours.full_tensor() if hasattr(ours, "full_tensor") else ours
    torch.testing.assert_close(ours.detach().cpu(), theirs.detach(), **tolerances)


def run(checks):
    warnings.simplefilter("error", DeviceWarning)
    for name, check in list(checks.items()):
        if name.startswith("check_") and (name in sys.argv or not sys.argv[1:]):
            torch.manual_seed(0)
            check()
            if dist.get_rank() == 0:
                print(name, flush=True)
    dist.destroy_process_group()
