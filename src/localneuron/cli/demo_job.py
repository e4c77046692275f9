"""What `localneuron demo` runs. It is apart from the command because it imports PyTorch."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from localneuron.analysis.prediction import predict
from localneuron.frontends.torch.install import install
from localneuron.frontends.torch.trace import trace
from localneuron.simulations import current_simulation

_VOCABULARY, _WIDTH, _HEADS, _LAYERS, _LENGTH = 8192, 512, 8, 4, 128
_CASTS = {"bf16 matmuls": "--auto-cast=matmult", "--auto-cast=none": "--auto-cast=none"}
_TIMED_ROUNDS = 5


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Parameter(torch.randn(_LENGTH, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, _HEADS, 4 * _WIDTH, activation="gelu", batch_first=True)
            for _ in range(_LAYERS)
        )

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.tokens(ids) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=ids == 0)
        return hidden


def _sentence(words: int) -> Tensor:
    return nn.functional.pad(torch.randint(1, _VOCABULARY, (1, words)), (0, _LENGTH - words))


def _milliseconds(contenders: dict[str, Callable[[Tensor], Tensor]], ids: Tensor) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_TIMED_ROUNDS):
        for name, call in contenders.items():
            call(ids)  # Lets the last contender's threads go to sleep.
            start = time.perf_counter()
            call(ids)
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def _through_a_file(model: nn.Module, flags: str, path: Path) -> torch.jit.ScriptModule:
    start = time.perf_counter()
    torch.jit.save(trace(model, _sentence(_LENGTH), compiler_args=flags), path)
    loaded = torch.jit.load(path)
    print(f"  {flags}: traced, saved and loaded again in {time.perf_counter() - start:.1f} s", flush=True)
    return loaded


@torch.no_grad()
def show(folder: Path) -> None:
    install()
    torch.manual_seed(0)
    model = Encoder().eval()
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"A {_LAYERS}-layer transformer of {size / 1e6:.0f}M weights, on a simulated", end=" ")
    simulation = current_simulation()
    print(f"{simulation.instance.type.name} under Neuron {simulation.release.full_name}", flush=True)
    traced = {name: _through_a_file(model, flags, folder / "model.pt") for name, flags in _CASTS.items()}

    ids = _sentence(90)
    expected = model(ids)
    times = _milliseconds({"eager PyTorch": model, **traced}, ids)
    print(f"\nOn a fresh, padded input:\n  {'':<24}{'error against the CPU':>22}{'time on this host':>20}")
    for name, milliseconds in times.items():
        error = f"{(traced[name](ids) - expected).norm() / expected.norm():.1e}" if name in traced else ""
        print(f"  {name:<24}{error:>22}{milliseconds:>17.1f} ms")
    print(f"\n{predict(model, ids)}")
