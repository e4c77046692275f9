"""What the compile cache and precompiling save.

python benchmarks/caching.py [warm] [workers]
"""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from harness import Targets, in_new_process, main, ratio, seconds

ROUNDS = 3
SEQUENCE_LENGTHS = (16, 32, 48, 64)  # Each is a graph of its own, as a job with length buckets has.


def use_cache(folder: Path) -> None:
    """A new compile cache starts without host executables too."""
    os.environ.update(NEURON_COMPILE_CACHE_URL=str(folder), NEURON_CC_FLAGS="--log_level=ERROR")


def first_step() -> list[float]:
    """Seconds from a model on the device to its first loss."""
    from trainees import trainee

    import torch_xla  # noqa: F401

    os.environ["LOCALNEURON_INTERPRETED_STEPS"] = "0"  # The host's cache holds what is built.
    return [seconds(trainee("bert", "xla"))]


def bucketed_steps() -> list[float]:
    import torch

    import torch_xla

    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to("xla")
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for length in SEQUENCE_LENGTHS:
        loss = model(torch.randn(8, length, 256).to("xla")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        losses.append(loss.item())
    return losses


def warm(targets: Targets, folder: Path) -> None:
    times: dict[str, list[float]] = {"cold": [], "warm": []}
    for number in range(ROUNDS):
        use_cache(folder / str(number))
        for each in times.values():
            each += in_new_process("caching.py", "first_step")
    print(
        "  seconds to the first step:", ", ".join(f"{k} {statistics.median(t):.1f}" for k, t in times.items())
    )
    targets.at_most("bert, first step, warm over cold", ratio(times["warm"], times["cold"]), 0.5)


def precompile(*arguments: object) -> None:
    tool = Path(sys.executable).with_name("neuron_parallel_compile")
    subprocess.run([tool, "--log_level=ERROR", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def workers(targets: Targets, folder: Path) -> None:
    """The whole of `--command compile`, start-up included."""
    use_cache(folder / "collected")
    precompile("--command=collect", sys.executable, __file__, "bucketed_steps")
    times: dict[int, list[float]] = {1: [], 2: []}
    for number in range(ROUNDS):
        for count, each in times.items():
            use_cache(shutil.copytree(folder / "collected", folder / f"{number}-{count}"))
            each.append(seconds(lambda n=count: precompile("--command=compile", f"--num_parallel={n}")))
    print("  seconds:", ", ".join(f"{n} at a time {statistics.median(t):.1f}" for n, t in times.items()))
    name = f"{len(SEQUENCE_LENGTHS)} graphs, two workers' time over one's"
    targets.at_most(name, ratio(times[2], times[1]), 1 / 1.6)


PARTS = {"warm": warm, "workers": workers}
IN_NEW_PROCESS = {"first_step": first_step, "bucketed_steps": bucketed_steps}


if __name__ == "__main__":
    if job := IN_NEW_PROCESS.get(sys.argv[-1]):
        print(*job())
    else:
        sys.exit(main(PARTS))
