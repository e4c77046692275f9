"""What inference takes beyond a model's time, which `suite.py` has. Figures are ratios within one run.

python benchmarks/inference.py [overhead] [compile] [memory] [wrappers] [tools]
"""

import statistics
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from harness import THREADS, Targets, in_new_process, main, race, ratio
from subjects import CASTS, subject

import torch_neuronx

ROUNDS = 12


def overhead(targets: Targets, folder: Path) -> None:
    """The whole time of a call that has next to nothing to compute."""
    x, tiny = torch.ones(1, 8), torch.nn.Linear(8, 8)
    for name, function in {"x + 1": lambda a: a + 1, "Linear(8, 8)": tiny}.items():
        traced = torch_neuronx.trace(function, x)
        times = race({"traced": lambda traced=traced: traced(x)}, ROUNDS, 2000)
        targets.at_most(f"a call of {name}", statistics.median(times["traced"]) * 1e6, 60, " us")


def compile_time(targets: Targets, folder: Path) -> None:
    routes = ["onnx", *CASTS]
    rounds = [
        [in_new_process("cold.py", "first_result", route, folder)[0] for route in routes] for _ in range(3)
    ]
    times = dict(zip(routes, map(list, zip(*rounds, strict=True)), strict=True))
    print(
        "  seconds to a first result:", ", ".join(f"{r} {statistics.median(t):.1f}" for r, t in times.items())
    )
    for cast in CASTS:
        targets.at_most(f"bert, cast {cast}, over ONNX export and load", ratio(times[cast], times["onnx"]), 1)


def memory(targets: Targets, folder: Path) -> None:
    model, inputs = subject("bert")
    weights, path = sum(parameter.nbytes for parameter in model.parameters()), folder / "bert.pt"
    torch.save(inputs, f"{path}.inputs")
    for cast, flags in CASTS.items():
        torch_neuronx.trace(model, inputs, compiler_args=flags).save(path)
        steady, peak = in_new_process("cold.py", "memory", path, 1)
        targets.at_most(f"bert, cast {cast}, memory over its weights", steady / weights, 1.5)
        targets.at_most(f"bert, cast {cast}, peak while loading over its weights", peak / weights, 1.5)
    targets.at_most(
        "32 replicas, memory over one", in_new_process("cold.py", "memory", path, 32)[0] / steady, 1.5
    )


@torch.jit.script
def _by_length(inputs: list[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
    return inputs, torch.tensor([int(inputs[0].shape[1] > 64)])


def wrappers(targets: Targets, folder: Path) -> None:
    model, inputs = subject("bert")
    plain = torch_neuronx.trace(model, inputs)
    parallel = torch_neuronx.DataParallel(torch_neuronx.trace(model, inputs), device_ids=[0, 1])
    dynamic = torch_neuronx.dynamic_batch(torch_neuronx.trace(model, inputs))
    shorter, four = tuple(x[:, :64] for x in inputs), tuple(x.repeat(4, 1) for x in inputs)
    config = torch_neuronx.BucketModelConfig(lambda *_: _by_length)
    bucketed = torch_neuronx.bucket_model_trace(lambda *_: (model, {}), [shorter, inputs], config)
    contenders = {
        "plain": lambda: [plain(*inputs) for _ in range(4)],
        "DataParallel on two cores": lambda: parallel(*four),
        "dynamic batching": lambda: dynamic(*four),
        "bucketing": lambda: [bucketed(*inputs) for _ in range(4)],
    }
    times = race(contenders, ROUNDS, 1)
    for name, limit in zip(list(contenders)[1:], (1, 1.1, 1.1), strict=True):
        targets.at_most(f"bert, {name}, time over plain calls", ratio(times[name], times["plain"]), limit)


def tools(targets: Targets, folder: Path) -> None:
    commands = {
        "ls": [Path(sys.executable).with_name("neuron-ls")],
        "numpy": [sys.executable, "-c", "import numpy"],
    }
    runs = {
        name: lambda c=c: subprocess.run(c, check=True, capture_output=True) for name, c in commands.items()
    }
    times = race(runs, ROUNDS, 1)
    targets.at_most("neuron-ls, time over importing NumPy", ratio(times["ls"], times["numpy"]), 2)


PARTS = {
    "overhead": overhead,
    "compile": compile_time,
    "memory": memory,
    "wrappers": wrappers,
    "tools": tools,
}


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_grad_enabled(False)
    torch.set_num_threads(THREADS)
    sys.exit(main(PARTS))
