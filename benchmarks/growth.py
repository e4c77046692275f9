"""How the CPU time of a first result grows with ten times the operators, tensors, graphs or ranks.

python benchmarks/growth.py [xla] [trace] [native] [jax] [nxdi]
"""

import gc
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import Targets, in_new_process, main
from torch import Tensor


def _finish(device: str, *tensors: Tensor) -> None:
    if device == "xla":
        import torch_xla

        torch_xla.sync()
    tensors[-1].cpu()


def _chain(x: Tensor, count: int) -> Tensor:
    for _ in range(count):
        x = torch.tanh(x @ x) + x
    return x


def operators(device: str, count: int) -> None:
    _finish(device, _chain(torch.ones(4, 4).to(device), count))


def tensors(device: str, count: int) -> None:
    _finish(device, *(torch.ones(4).to(device).mul_(3) for _ in range(count)))


def rows(device: str, count: int) -> None:
    buffer, state = torch.zeros(count, 4, device=device), torch.ones(4).to(device)
    for row in range(count):
        buffer[row] = state = state * 1.01
    _finish(device, buffer)


def aliases(device: str, count: int) -> None:
    x = torch.ones(4, 4).to(device)
    kept = [alias for _ in range(count) for alias in (x.clone(), x.detach(), x.view(16))]
    _finish(device, *kept)
    _finish(device, x.add_(1))


def graphs(device: str, count: int) -> None:
    """Each is a cache entry too."""
    for size in range(count, 2 * count):
        _finish(device, torch.ones(size).to(device) * 3)


def traced(function: Callable[..., object], *inputs: Tensor) -> None:
    import torch_neuronx

    torch_neuronx.trace(function, inputs)(*inputs)


def jax_operators(count: int) -> None:
    import jax

    def chain(x: jax.Array) -> jax.Array:
        for _ in range(count):
            x = jax.numpy.tanh(x @ x) + x
        return x

    jax.jit(chain)(jax.numpy.ones((4, 4))).block_until_ready()


def ranks(degree: int) -> None:
    import transformers

    from neuronx_distributed_inference.models.config import NeuronConfig
    from neuronx_distributed_inference.models.llama import modeling_llama as llama
    from neuronx_distributed_inference.utils import hf_adapter

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 256}
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, pad_token_id=0)).save_pretrained(
            folder
        )
        options = NeuronConfig(tp_degree=degree, seq_len=16, max_context_length=8)
        config = llama.LlamaInferenceConfig(options, load_config=hf_adapter.load_pretrained_config(folder))
        model = llama.NeuronLlamaForCausalLM(folder, config)
        model.compile(f"{folder}/compiled")
        model.load(f"{folder}/compiled")
        hf_adapter.HuggingFaceGenerationAdapter(model).generate(torch.ones(1, 4).long(), max_new_tokens=2)


_ON_A_DEVICE = {operators: 100, tensors: 200, rows: 100, aliases: 200, graphs: 10}
# Each job, by interface and name, with its usual size and the larger one.
JOBS: dict[str, dict[str, tuple[Callable[[int], None], int, int]]] = {
    **{
        interface: {job.__name__: (partial(job, device), n, 10 * n) for job, n in _ON_A_DEVICE.items()}
        for interface, device in {"xla": "xla", "native": "neuron"}.items()
    },
    "trace": {
        "operators": (lambda n: traced(partial(_chain, count=n), torch.ones(4, 4)), 100, 1000),
        "tensors": (lambda n: traced(lambda *xs: tuple(x * 3 for x in xs), *torch.ones(n, 4)), 50, 500),
    },
    "jax": {"operators": (jax_operators, 100, 1000)},
    "nxdi": {"ranks": (ranks, 2, 16)},
}


def cpu_seconds(interface: str) -> list[float]:
    """Of each job at both sizes."""
    if interface == "xla":
        import torch_xla  # noqa: F401
    times = []
    for job, *sizes in JOBS[interface].values():
        job(1)  # Takes the imports.
        for size in sizes:
            gc.collect()  # Else a full collection of the imported modules may fall into either run.
            start = time.process_time()
            job(size)
            times.append(time.process_time() - start)
    return times


def part(interface: str, targets: Targets, folder: Path) -> None:
    os.environ["LOCALNEURON_RELEASE"] = "2.33" if interface == "native" else "2.24"
    times = iter(in_new_process("growth.py", "--measure", interface))
    for (name, (_, usual, larger)), small, large in zip(JOBS[interface].items(), times, times, strict=True):
        title = f"{name}: {usual} in {small:.2f} s, {larger} in {large:.2f} s; time for each"
        targets.at_most(title, large / larger / (small / usual), 1.5)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--measure"]:
        print(*cpu_seconds(sys.argv[2]))
    else:
        sys.exit(main({interface: partial(part, interface) for interface in JOBS}))
