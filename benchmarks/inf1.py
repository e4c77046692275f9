"""An Inf1 trace's speed, as a ratio to the same model under torch_neuronx. Each has its default casts.

python benchmarks/inf1.py [bert] [resnet] [mlp]
"""

import logging
import os
import statistics
import sys
from functools import partial
from pathlib import Path

from harness import Targets, main, race, ratio
from subjects import subject

import torch_neuron
import torch_neuronx
from localneuron.simulations import current_simulation

CALLS = {"bert": 3, "resnet": 5, "mlp": 500}
ROUNDS = 8


def compare(name: str, targets: Targets, folder: Path) -> None:
    """A process is on one instance at a time, so each turn moves to its own and loads there."""
    logging.getLogger("Neuron").setLevel(logging.WARNING)
    model, inputs = subject(name)
    tracers = {"inf1.xlarge": torch_neuron.trace, "inf2.xlarge": torch_neuronx.trace}
    traced, times = {}, {instance: [] for instance in tracers}
    for _ in range(ROUNDS):
        for instance, trace in tracers.items():
            current_simulation().cores.release()
            os.environ["LOCALNEURON_INSTANCE"] = instance
            if instance not in traced:
                traced[instance] = partial(trace(model, inputs), *inputs)
                for _ in range(3):  # TorchScript optimises a graph during its first calls.
                    traced[instance]()
            times[instance] += race({instance: traced[instance]}, 1, CALLS[name])[instance]
    print("  ms:", ", ".join(f"{who} {statistics.median(t) * 1e3:.3g}" for who, t in times.items()))
    targets.at_most(f"{name}, time on Inf1 over torch_neuronx", ratio(*times.values()), 1.3)


if __name__ == "__main__":
    sys.exit(main({name: partial(compare, name) for name in CALLS}))
