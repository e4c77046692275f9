"""The cost model's held-out accuracy, what sizing costs, and what `check` adds to a run.

python benchmarks/prediction.py [accuracy] [sizing] [overhead]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import Targets, main, ratio

sys.path.insert(0, str(Path(__file__).parent.parent))

_LOCALNEURON = str(Path(sys.executable).with_name("localneuron"))
_KEYS = "num_hidden_layers hidden_size num_attention_heads intermediate_size".split()
_LLAMAS = {"70B": (80, 8192, 64, 28672), "405B": (126, 16384, 128, 53248)}
_ROUNDS = 3
_TRAINING = """
import torch, torch_xla.core.xla_model as xm

layers = (torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4))
model = torch.nn.Sequential(*layers).to("xla")
optimizer = torch.optim.AdamW(model.parameters())
for step in range(20):
    optimizer.zero_grad()
    model(torch.randn(8, 64, 128).to("xla")).square().mean().backward()
    optimizer.step()
    xm.mark_step()
"""


def _cost_of(*command: str) -> tuple[float, float]:
    """Seconds, and peak GB."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def accuracy(targets: Targets, folder: Path) -> None:
    from calibration import fit

    scores = fit.calibrate(fit.every_case())[1]
    print(fit.table(scores))
    medians = {group: 100 * fit.median_error(scores[group]) for group in fit.HELD_OUT}
    targets.at_most(
        "median of the held-out groups' median errors", statistics.median(medians.values()), 15, "%"
    )
    for group, error in medians.items():
        targets.at_most(f"{group}, held out", error, 35, "%")
    covered = fit.coverage([score for group in fit.HELD_OUT for score in scores[group]])
    targets.at_most("figures outside their stated range", 100 * (1 - covered), 20, "%")


def sizing(targets: Targets, folder: Path) -> None:
    for name, sizes in _LLAMAS.items():
        config = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
        (folder / "config.json").write_text(json.dumps(config | dict(zip(_KEYS, sizes, strict=True))))
        seconds, gigabytes = _cost_of(_LOCALNEURON, "size", str(folder), "--seq-len", "8192")
        targets.at_most(f"sizing Llama {name} on every instance", seconds, 10, " s")
        targets.at_most(f"sizing Llama {name}, peak memory", gigabytes, 1.5, " GB")


def overhead(targets: Targets, folder: Path) -> None:
    """With warm caches, where there is least to hide behind."""
    (folder / "train.py").write_text(_TRAINING)
    job = "--", sys.executable, str(folder / "train.py")
    plain, checked = (_LOCALNEURON, "run", *job), (_LOCALNEURON, "check", "--no-numerics", *job)
    _cost_of(*plain)
    rounds = [(_cost_of(*checked)[0], _cost_of(*plain)[0]) for _ in range(_ROUNDS)]
    targets.at_most(
        "a training run under check, to the run alone", ratio(*map(list, zip(*rounds, strict=True))), 1.15
    )


if __name__ == "__main__":
    sys.exit(main({"accuracy": accuracy, "sizing": sizing, "overhead": overhead}))
