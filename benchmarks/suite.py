"""The headline ratios: inference over ONNX Runtime, training over eager PyTorch, and the import.

python benchmarks/suite.py [inference] [training] [import]
To leave AVX-512 out, set LOCALNEURON_HOST_ROUTINES=avx2. The peers then do without it too.
"""

import instruction_set  # noqa: F401  # isort: skip

import statistics
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from harness import THREADS, Targets, main, race, ratio
from subjects import CASTS, export, onnx_runtime, openvino, subject
from trainees import trainee, under

import torch_neuronx
from localneuron.frontends.torch.tracing.operators import bindings_in

# Each model's batch, its rounds, and the calls in a round.
MODELS = [
    ("bert", 1, 5, 2),
    ("bert", 8, 3, 1),
    ("vit", 1, 5, 1),
    ("vit", 8, 3, 1),
    ("resnet", 1, 7, 5),
    ("mobilenet", 1, 9, 30),
    ("whisper", 1, 5, 1),
    ("smollm2", 1, 7, 9),
]
TRAINEES = {"bert": (4, 1, 0.6), "cnn": (9, 5, 0.9)}  # Rounds, steps in a round, and the limit.
ORT = "ONNX Runtime"


def matmul_peak() -> float:
    """Operations a second in fp32, of the faster of PyTorch's matmul and ours."""
    x, layer = torch.randn(2048, 2048), torch.nn.Linear(2048, 2048, bias=False)
    traced = torch_neuronx.trace(layer, x, compiler_args=CASTS["none"])
    times = race({"eager": partial(layer, x), "ours": partial(traced, x)}, 4, 1)
    return 2 * 2048**3 / min(min(each) for each in times.values())


@torch.no_grad()
def inference(targets: Targets, folder: Path) -> None:
    peak, ratios = matmul_peak(), {cast: list[float]() for cast in CASTS}
    print(f"  the host's fp32 matmul peak: {peak / 1e9:.0f} GFLOP/s")
    for name, batch, rounds, calls in MODELS:
        model, inputs = subject(name, batch)
        exported = export(model, inputs, folder / "model.onnx")
        traced = {cast: torch_neuronx.trace(model, inputs, compiler_args=f) for cast, f in CASTS.items()}
        torch.testing.assert_close(traced["none"](*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
        contenders = {cast: partial(module, *inputs) for cast, module in traced.items()}
        contenders |= {ORT: onnx_runtime(exported, inputs), "OpenVINO": openvino(exported, inputs)}
        times = race(contenders, rounds, calls)
        flops = bindings_in(traced["none"])[0].model.artifact.compiled.schedule.flops
        for cast in CASTS:
            seconds = statistics.median(times[cast])
            ratios[cast].append(ratio(times[cast], times[ORT]))
            beside = (
                f"{ratio(times[cast], times['OpenVINO']):.2f}x OpenVINO, {flops / seconds / peak:.0%} of peak"
            )
            targets.at_most(
                f"{name} x {batch}, {cast}: {seconds * 1e3:.1f} ms, {beside}", ratios[cast][-1], 1.25
            )
    for cast, found in ratios.items():
        targets.at_most(f"cast {cast}, geometric mean over {ORT}", statistics.geometric_mean(found), 0.9)


def training(targets: Targets, folder: Path) -> None:
    for name, (rounds, steps, limit) in TRAINEES.items():
        on_device = trainee(name, "xla")
        contenders = {
            cast: under(on_device, NEURON_CC_FLAGS=f"--log_level=ERROR {f}") for cast, f in CASTS.items()
        }
        times = race({"eager": under(trainee(name, "cpu")), **contenders}, rounds, steps)
        for cast in CASTS:
            title = f"{name} step, {cast}: {statistics.median(times[cast]) * 1e3:.0f} ms, over eager"
            targets.at_most(title, ratio(times[cast], times["eager"]), limit)


def importing(targets: Targets, folder: Path) -> None:
    code = "import time, torch; t = time.perf_counter(); import torch_neuronx; print(time.perf_counter() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    targets.at_most("import torch_neuronx, after torch", statistics.median(times), 0.4, " s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    sys.exit(main({"training": training, "inference": inference, "import": importing}))
