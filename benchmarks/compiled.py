"""Time a training step under `torch.compile` on the `neuron` device against the same on the `xla` device.

python benchmarks/compiled.py [training]

A process has one of the two devices, so each round starts one for each. The times are CPU seconds. Both
compute in float32, which is the native stack's default, and both compile the optimizer's step.
"""

import os
import statistics
import sys
import time
from pathlib import Path

from harness import THREADS, Targets, in_new_process, main, ratio

ROUNDS, STEPS = 3, 7
WARM_UP_STEPS = 6  # The xla device interprets five steps, and builds the sixth.


def steady_seconds(name: str, device: str) -> float:
    os.environ["NEURON_CC_FLAGS"] = "--auto-cast=none --log_level=ERROR"
    if device == "neuron":
        os.environ["LOCALNEURON_RELEASE"] = "2.33"
    else:
        import torch_xla  # noqa: F401
    import torch
    from trainees import trainee

    torch.set_num_threads(THREADS)
    step, times = trainee(name, device, is_compiled=device == "neuron"), []
    for _ in range(WARM_UP_STEPS + STEPS):
        started = time.process_time()
        step()
        times.append(time.process_time() - started)
    return statistics.median(times[-STEPS:])


def training(targets: Targets, folder: Path) -> None:
    os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"] = str(folder / "native")
    for name in ("bert", "cnn"):
        rounds = [
            [in_new_process("compiled.py", "steady", name, device)[0] for device in ("neuron", "xla")]
            for _ in range(ROUNDS)
        ]
        ours, peers = map(list, zip(*rounds, strict=True))
        print(f"  {name}, ms: compiled {min(ours) * 1e3:.0f}, xla {min(peers) * 1e3:.0f}")
        targets.at_most(f"{name}: a compiled step, against the xla device", ratio(ours, peers), 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["steady"]:
        print(steady_seconds(*sys.argv[2:]))
    else:
        sys.exit(main({"training": training}))
