"""What training takes beyond a step's time, which `suite.py` has. Figures are ratios within one run.

python benchmarks/training.py [memory] [overlap] [rounding] [scaling]
"""

import os
import statistics
import sys
import warnings
from pathlib import Path

import torch
from harness import THREADS, Targets, in_new_process, main, race, ratio, seconds, status_bytes
from trainees import trainee, under

import torch_xla

ROUNDS = 6


def report(name: str, times: dict[str, list[float]]) -> None:
    print(f"  {name}, ms:", ", ".join(f"{who} {statistics.median(t) * 1e3:.0f}" for who, t in times.items()))


def peak_memory(device: str) -> list[float]:
    """Of the whole process, through its compiles and some steady steps."""
    step = trainee("bert", device)
    for _ in range(8):
        step()
    return [status_bytes("VmHWM")]


def memory(targets: Targets, folder: Path) -> None:
    ours, eager = (in_new_process("training.py", "peak_memory", device)[0] for device in ("xla", "cpu"))
    print(f"  MiB: eager {eager / 2**20:.0f}, device {ours / 2**20:.0f}")
    targets.at_most("bert, peak memory over eager", ours / eager, 1.2)


def overlap(targets: Targets, folder: Path) -> None:
    """Ten steps that read no loss, of a model that takes about as long to record as to execute."""
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())

    def steps() -> float:
        for _ in range(10):
            model(torch.ones(8, 64, 128).to("xla")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        torch_xla.sync(wait=True)
        return 0.0

    times = race(
        {k: under(steps, XLA_SYNC_WAIT=on) for k, on in {"overlapped": "0", "waiting": "1"}.items()}, 9, 1
    )
    report("ten steps", times)
    targets.at_most(
        "overlapped steps, time over waiting ones", ratio(times["overlapped"], times["waiting"]), 1
    )


def rounding(targets: Targets, folder: Path) -> None:
    os.environ["XLA_USE_BF16"] = "1"
    step = trainee("bert", "xla")
    modes = {"nearest": "0", "stochastic": "1"}
    times = race({k: under(step, NEURON_RT_STOCHASTIC_ROUNDING_EN=on) for k, on in modes.items()}, ROUNDS, 1)
    del os.environ["XLA_USE_BF16"]
    report("bert in bf16", times)
    targets.at_most(
        "stochastic rounding, time over nearest", ratio(times["stochastic"], times["nearest"]), 1.3
    )


def deep_steps(layers: int) -> tuple[float, float]:
    """The seconds of a first step and a steady one. There is so little to compute that the graph counts."""
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> None:
        model(torch.ones(2, 8, 32).to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)

    return seconds(step), statistics.median(seconds(step) for _ in range(9))


def scaling(targets: Targets, folder: Path) -> None:
    os.environ["LOCALNEURON_INTERPRETED_STEPS"] = "0"
    deep_steps(1)  # Takes the imports.
    for name, small, large in zip(("first", "steady"), deep_steps(8), deep_steps(80), strict=True):
        print(f"  {name} step, ms: 8 layers {small * 1e3:.0f}, 80 layers {large * 1e3:.0f}")
        targets.at_most(f"ten times the graph, time of a {name} step", large / small, 11)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    if sys.argv[1:2] == ["peak_memory"]:
        print(*peak_memory(sys.argv[2]))
    else:
        sys.exit(main({part.__name__: part for part in (memory, overlap, rounding, scaling)}))
