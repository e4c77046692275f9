"""BytePS against gloo's all-reduce and PyTorch's DistributedDataParallel.

    python benchmarks/parameter_server.py [targets] [shapes] [variants]

Both sides run in the same ranks of one job on loopback, with one thread for each rank and the same CPUs in
all, so the servers and the scheduler count against BytePS. Both average float32. Every name is warmed up,
buffers are reused, and the values are checked. The two take turns for several rounds; a turn starts at a
barrier and counts its slowest rank. A figure is the median of the rounds' ratios, with their range.

A server's memory is its peak resident size less what it had before any tensor came.
"""

import copy
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import harness
from harness import Targets

ROUNDS = 7
SIZES = {"4 KiB": (4096, 200), "4 MB": (4_000_000, 10), "64 MB": (64_000_000, 2)}  # Bytes, calls in a turn.
BUCKET_BYTES = 25_000_000
SLOW_SECONDS = 0.1


def job(
    folder: Path, cases: str, workers: int = 2, servers: int = 1, ranks: int = 1, **variables: str
) -> dict:
    """What rank 0 measured, and the bytes that each server moved."""
    shape = ["--workers", str(workers), "--servers", str(servers), "--local-size", str(ranks)]
    store = folder / f"store-{time.time_ns()}"
    command = [sys.executable, "-m", "localneuron.cli.main", "ps", *shape, "--"]
    variables |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "BYTEPS_LOG_LEVEL": "INFO"}
    result = subprocess.run(
        [*command, sys.executable, __file__, "--rank", str(store), *cases.split(",")],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(result.stderr)
    moved = re.findall(r"Received (\d+) bytes of values, and sent (\d+)", result.stderr)
    return json.loads(result.stdout.splitlines()[-1]) | {"moved": [int(a) + int(b) for a, b in moved]}


def show(name: str, times: Mapping[str, list[float]], peer: str = "gloo") -> float:
    ours, theirs = times["ours"], times[peer]
    ratios, ratio = [a / b for a, b in zip(ours, theirs, strict=True)], harness.ratio(ours, theirs)
    print(
        f"  {name}: {statistics.median(ours) * 1e3:.2f} ms, {peer} {statistics.median(theirs) * 1e3:.2f} ms; "
        f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )
    return ratio


def show_traffic(moved: list[int]) -> None:
    shares = ", ".join(f"{each / sum(moved):.0%}" for each in moved)
    print(f"    the servers moved {sum(moved) / 1e6:,.0f} MB, in shares of {shares}")


def against_targets(targets: Targets, folder: Path) -> None:
    measured = job(folder, "step,gradients,4 KiB,4 MB,64 MB")
    ratios = {size: show(size, measured[size]) for size in SIZES}
    show("a model's gradients", measured["gradients"])
    show("a model's gradients", measured["gradients"], "gloo in buckets")
    step = show("a training step", measured["step"], "DDP")
    targets.at_most("push_pull of 64 MB / gloo's all-reduce", ratios["64 MB"], 2.5)
    targets.at_most("push_pull of 4 KiB / gloo's all-reduce", ratios["4 KiB"], 1)
    targets.at_most("training step / DDP's", step, 1.4)
    targets.at_most("server's memory in training / the model's bytes", measured["step"]["held"], 3)
    targets.at_most("server's memory / the 64 MB tensor's bytes", measured["64 MB"]["held"], 3)
    targets.at_most("PyTorch's libraries in the server", measured["torch libraries"], 0, "")
    print(f"    an idle server takes {measured['idle'] / 1e6:.0f} MB")


def shapes(targets: Targets, folder: Path) -> None:
    for workers, servers, ranks in ((2, 2, 1), (4, 1, 1), (4, 4, 1), (2, 2, 2)):
        measured = job(folder, "16 MB", workers, servers, ranks)
        show(f"16 MB, {workers} workers x {ranks} ranks, {servers} servers", measured["16 MB"])
        show_traffic(measured["moved"])


def variants(targets: Targets, folder: Path) -> None:
    for name, case, variables in (
        ("as fp16", "fp16", {}),
        ("encrypted", "16 MB", {"LOCALNEURON_PS_ENCRYPT": "1"}),
    ):
        measured = job(folder, case, **variables)
        show(f"16 MB {name}", measured[case])
        show_traffic(measured["moved"])
    seconds = job(folder, "async", BYTEPS_ENABLE_ASYNC="1")["async"]
    print(f"  async, beside a worker that takes {SLOW_SECONDS * 1e3:.0f} ms a step: {seconds * 1e3:.2f} ms")


class Rank:
    """One process of a job."""

    def __init__(self, store: str) -> None:
        global bps, dist, torch  # Only the ranks need these.
        import torch
        import torch.distributed as dist

        import byteps.torch as bps

        bps.init(lazy=False)
        dist.init_process_group("gloo", f"file://{store}", rank=bps.rank(), world_size=bps.size())
        siblings = Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read_text().split()
        folders = (Path("/proc", pid) for pid in siblings)
        self.server = next(f for f in folders if b"DMLC_ROLE=server" in (f / "environ").read_bytes())
        self.idle = harness.status_bytes("VmRSS", self.server.name)

    def measure(self, cases: list[str]) -> dict:
        named = {"step": self.step, "gradients": self.gradients, "async": self.asynchronous}
        measured = {case: named[case]() if case in named else self.tensor(case) for case in cases}
        return measured | {
            "idle": self.idle,
            "torch libraries": (self.server / "maps").read_text().count("libtorch"),
        }

    def held(self, nbytes: int) -> dict:
        return {"held": (harness.status_bytes("VmHWM", self.server.name) - self.idle) / nbytes}

    def race(self, contenders: Mapping[str, Callable[[], object]], calls: int) -> dict:
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, call in contenders.items():
                call()
                dist.barrier()
                seconds = torch.tensor(statistics.median(harness.seconds(call) for _ in range(calls)))
                dist.all_reduce(seconds, dist.ReduceOp.MAX)
                times[name].append(seconds.item())
        return times

    def tensor(self, case: str) -> dict:
        nbytes, calls = SIZES.get(case, (16_000_000, 1))
        ours, theirs = (torch.full((nbytes // 4,), float(bps.rank())) for _ in range(2))

        def push_pull() -> None:
            if case == "fp16":
                ours.copy_(bps.push_pull(ours, name=case, compression=bps.Compression.fp16))
            else:
                bps.push_pull_inplace(ours, name=case)

        times = self.race({"ours": push_pull, "gloo": lambda: average([theirs])}, calls)
        assert torch.equal(ours, theirs) and ours[-1] == (bps.size() - 1) / 2
        return times | self.held(nbytes)

    def gradients(self) -> dict:
        ours, theirs = ([torch.full_like(p, bps.rank()) for p in encoder().parameters()] for _ in range(2))
        buckets = torch.cat([each.flatten() for each in theirs]).split(BUCKET_BYTES // 4)

        def push_pull() -> None:
            for handle in [bps.push_pull_async_inplace(x, name=f"list.{i}") for i, x in enumerate(ours)]:
                bps.synchronize(handle)

        peers = {"gloo": lambda: average(theirs), "gloo in buckets": lambda: average(buckets)}
        times = self.race({"ours": push_pull, **peers}, 2)
        assert all(map(torch.equal, ours, theirs))
        return times

    def step(self) -> dict:
        model = encoder()
        peer = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        tokens = torch.randint(4000, (8, 64), generator=torch.Generator().manual_seed(bps.rank()))
        optimizers = {
            model: bps.DistributedOptimizer(
                torch.optim.SGD(model.parameters(), 0.1), model.named_parameters()
            ),
            peer: torch.optim.SGD(peer.parameters(), 0.1),
        }
        losses = {}

        def train(module: "torch.nn.Module") -> None:
            optimizers[module].zero_grad()
            losses[module] = torch.nn.functional.cross_entropy(module(tokens).flatten(0, 1), tokens.flatten())
            losses[module].backward()
            optimizers[module].step()

        times = self.race({"ours": lambda: train(model), "DDP": lambda: train(peer)}, 2)
        torch.testing.assert_close(losses[model], losses[peer], rtol=1e-3, atol=0)
        return times | self.held(sum(parameter.nbytes for parameter in model.parameters()))

    def asynchronous(self) -> float:
        model = torch.nn.Linear(1000, 1000)
        optimizer = bps.DistributedOptimizer(
            torch.optim.SGD(model.parameters(), 0.1), model.named_parameters()
        )

        def train() -> None:
            time.sleep(SLOW_SECONDS * bps.rank())
            model(torch.ones(1000)).mean().backward()
            optimizer.step()

        dist.barrier()
        return statistics.median(harness.seconds(train) for _ in range(10 if bps.rank() else 50))


def encoder() -> "torch.nn.Module":
    """Four transformer layers between an embedding and a head: 51 tensors, 21 MB."""
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4)]
    return torch.nn.Sequential(torch.nn.Embedding(4000, 256), *layers, torch.nn.Linear(256, 4000))


def average(tensors: "list[torch.Tensor]") -> None:
    for tensor, work in [(tensor, dist.all_reduce(tensor, async_op=True)) for tensor in tensors]:
        work.wait()
        tensor /= dist.get_world_size()


if __name__ == "__main__":
    if sys.argv[1:2] != ["--rank"]:
        sys.exit(harness.main({"targets": against_targets, "shapes": shapes, "variants": variants}))
    results = Rank(sys.argv[2]).measure(sys.argv[3:])
    dist.destroy_process_group()
    if bps.rank() == 0:
        print(json.dumps(results))
