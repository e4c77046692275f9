"""Two ranks on the device, as ratios to eager PyTorch on gloo in the same processes.

python benchmarks/distributed.py [step] [all_reduce] [memory]
"""

import os
import socket
import statistics
import subprocess
import sys
import warnings
from pathlib import Path

from harness import THREADS, Targets, main, race, ratio, status_bytes

RANKS = 2


def in_job(name: str) -> list[float]:
    """The numbers that rank 0 gives for one of `IN_RANKS`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    threads = str(max(THREADS // RANKS, 1))
    variables = {"LOCALNEURON_THREADS": threads, "OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"}
    command = [
        Path(sys.executable).with_name("torchrun"),
        f"--nproc_per_node={RANKS}",
        *address,
        __file__,
        name,
    ]
    output = subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True
    )
    return [float(word) for word in output.stdout.splitlines()[-1].split()]


def summary(times: dict[str, list[float]]) -> list[float]:
    ours, peer = times["ours"], times["peer"]
    return [statistics.median(ours) * 1e3, statistics.median(peer) * 1e3, ratio(ours, peer)]


def race_steps() -> list[float]:
    from trainees import trainee, under

    contenders = {
        "ours": trainee("bert", "xla", is_parallel=True),
        "peer": trainee("bert", "cpu", is_parallel=True),
    }
    contenders = {name: under(step) for name, step in contenders.items()}
    return summary(race(contenders, 5, 1))


def race_all_reduces() -> list[float]:
    import torch

    import torch_xla.core.xla_model as xm

    on_cpu = torch.zeros(16 * 2**20 // 4)
    on_device = on_cpu.to("xla")

    def ours() -> None:
        xm.all_reduce("sum", [on_device])
        xm.mark_step()

    return summary(race({"ours": ours, "peer": lambda: torch.distributed.all_reduce(on_cpu)}, 15, 9))


def small_job() -> list[float]:
    import torch

    import torch_xla.core.xla_model as xm

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.ones(4, 8).to("xla")).sum().backward()
        xm.optimizer_step(optimizer, barrier=True)
    return xm.mesh_reduce("memory", [status_bytes("VmHWM"), status_bytes("RssAnon")], max)


def step(targets: Targets, folder: Path) -> None:
    ours, peer, times = in_job("race_steps")
    print(f"  ms: device {ours:.0f}, DDP {peer:.0f}")
    targets.at_most("bert, data-parallel step, time over eager DDP", times, 1)


def all_reduce(targets: Targets, folder: Path) -> None:
    ours, peer, times = in_job("race_all_reduces")
    print(f"  ms: device {ours:.1f}, gloo {peer:.1f}")
    targets.at_most("all-reduce of 16 MiB with its step, time over gloo's", times, 1.3)


def memory(targets: Targets, folder: Path) -> None:
    resident, own = in_job("small_job")
    print(f"  MB resident at the peak, with the libraries that all ranks share: {resident / 1e6:.0f}")
    targets.at_most("a rank's own memory", own / 1e6, 450, " MB")


IN_RANKS = {each.__name__: each for each in (race_steps, race_all_reduces, small_job)}

if __name__ == "__main__":
    if job := IN_RANKS.get(sys.argv[-1]):
        import torch

        import torch_xla.core.xla_model as xm

        warnings.simplefilter("ignore")
        torch.distributed.init_process_group("gloo")
        xm.master_print(*job())
        torch.distributed.destroy_process_group()
    else:
        sys.exit(main({part.__name__: part for part in (step, all_reduce, memory)}))
