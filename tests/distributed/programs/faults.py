"""Jobs that go wrong. As a rank it runs the one that is named; else each in turn, as a job of its own."""

import gc
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr


def summed(size=4, **keywords):
    return xm.all_reduce("sum", torch.ones(size).to("xla"), **keywords)  # summed


def well(rank):
    assert summed().tolist() == [xr.world_size()] * 4


def killed(rank):
    well(rank)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    summed().cpu()


def exits_early(rank):
    well(rank)
    if rank != 5:
        summed().cpu()


def never_joins(rank):
    if rank == 0:
        xm.rendezvous("only the master")  # never_joins


def late_closure(rank):
    xm.add_step_closure(lambda: (time.sleep(0.3), Path("no/such/folder").touch()), run_async=True)
    xm.mark_step()


def raises(rank):
    """A thread keeps rank 1 alive until rank 0 has ended."""
    first = xm.mesh_reduce("pids", os.getpid(), list)[0]

    def outlive():
        while Path(f"/proc/{first}").exists():
            time.sleep(0.1)

    if rank == 1:
        threading.Thread(target=outlive).start()
    summed(4 // (rank - 1) ** 2).cpu()  # raises


def other_shape(rank):
    summed(5 if rank == 3 else 4).cpu()


def other_count(rank):
    results = [summed() for _ in range(3 if rank else 6)]
    xm.unlazy(results)


def saves_alone(rank):
    total = summed()
    if rank == 0:
        xm.save(total, "alone.pt")  # saves_alone
    del total
    xm.rendezvous("saved")  # saved


def circular(rank):
    """Each waits in another group for a rank that is waiting itself."""
    size = xr.world_size()
    summed(groups=[[r, (r + 1) % size] for r in range(rank % 2, size, 2)]).cpu()


def slow(rank):
    """One rank sleeps, and the ranks that wait for it are waited for in turn."""
    time.sleep(float(os.environ.get("SLEEP", "3")) * (rank == 1))
    pairs = [[r, r + 1] for r in range(0, xr.world_size(), 2)]
    assert summed(groups=pairs).tolist() == [2] * 4
    well(rank)


def sleeps(rank):
    well(rank)
    os.write(1, b"%d\n" % os.getpid())
    time.sleep(600 * rank)
    well(rank)


if __name__ == "__main__":
    if torch.distributed.is_torchelastic_launched() or "RANK" in os.environ:
        globals()[sys.argv[1]](xr.global_ordinal())
        sys.exit()
    import jax  # noqa: F401  (which each worker would otherwise import for itself)

    gc.freeze()  # The workers then go on sharing these pages.
    outcomes = {}
    for case in sys.argv[1:]:
        name, *assignments = case.split()
        outer = dict(os.environ)
        os.environ.update(each.split("=") for each in assignments)
        try:
            xmp.spawn(globals()[name], start_method="fork")
            outcomes[case] = "ran"
        except Exception as error:
            outcomes[case] = f"{type(error).__name__}: {error}"
        os.environ.clear()
        os.environ.update(outer)
    print(json.dumps(outcomes))
