"""How `wide.py` measures one model through each interface. Each function gives seconds, by contender.

`cold` is the wait for a first result, or for the first two steps of training. The other entries are lists,
with one steady call's time for each round.

As a script: INTERFACE RESULTS_FILE MODEL... Each model is measured in a fork, with empty caches of its own.
"""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

# The real torch-xla's Python borrows the model libraries, once it has imported its own PyTorch.
sys.path += json.loads(os.environ.get("WIDE_LIBRARIES", "[]"))

import wide_models

Times = dict[str, Any]

IS_CPU_TIME = os.environ.get("WIDE_CPU_TIME") == "1"
PEERS = os.environ.get("WIDE_PEERS", "").split()
ROUNDS = int(os.environ.get("WIDE_ROUNDS", "3"))
# The first five steps of training are interpreted, and the sixth builds code. A steady step comes after that.
WARM_UP_STEPS = 5
DECODERS = {"llama": "Llama", "qwen3": "Qwen3"}
JAX_MODELS = {"jax-small": (4096, 256, 4), "jax-large": (16384, 512, 8)}


def _now() -> float:
    if not IS_CPU_TIME:
        return time.perf_counter()
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _seconds(call: Callable[[], object], calls: int = 1) -> float:
    start = _now()
    for _ in range(calls):
        call()
    return _now() - start


def _race(contenders: Mapping[str, Callable[[], object]]) -> Times:
    """Contenders take turns. A turn is as many calls as take a tenth of a second."""
    calls = {name: max(1, round(0.1 / _seconds(call))) for name, call in contenders.items()}
    times: Times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            time.sleep(0.03)  # Lets the last contender's threads stop spinning.
            times[name].append(_seconds(call, calls[name]) / calls[name])
    return times


@torch.no_grad()
def trace(name: str, folder: Path, flags: str = "--auto-cast=none") -> Times:
    import subjects

    import torch_neuronx

    model, inputs = wide_models.build(name)
    start = _now()
    traced = torch_neuronx.trace(model.eval(), inputs, compiler_args=flags)
    found = traced(*inputs)
    cold, expected = _now() - start, model(*inputs)
    assert (found - expected).norm() <= (1e-3 if flags else 0.1) * expected.norm(), "It differs from eager."
    contenders = {"ours": partial(traced, *inputs), "eager": partial(model, *inputs)}
    try:
        exported = subjects.export(model, inputs, folder / "model.onnx") if PEERS else None
        contenders |= {peer: getattr(subjects, peer)(exported, inputs) for peer in PEERS}
    except Exception as error:
        print(f"  The peers cannot run {name}: {str(error)[:100]}", file=sys.stderr)
    return {"cold": cold, **_race(contenders)}


def training(name: str, folder: Path, device: str = "xla", compiler: str | None = None) -> Times:
    step = wide_models.trainer(name, device, compiler)
    cold, eager = _seconds(step, 2), wide_models.trainer(name, "cpu")
    warm_up, _ = _seconds(step, WARM_UP_STEPS), eager()
    return {"cold": cold, "warm-up": warm_up, **_race({"ours": step, "eager": eager})}


def nxdi(name: str, folder: Path) -> Times:
    """Greedy decoding of 32 tokens, beside transformers' `generate`."""
    from importlib import import_module

    from neuronx_distributed_inference.models.config import NeuronConfig
    from neuronx_distributed_inference.utils import hf_adapter

    module = import_module(f"neuronx_distributed_inference.models.{name}.modeling_{name}")
    kind = getattr(module, f"Neuron{DECODERS[name]}ForCausalLM")
    peer = wide_models.build(name)[0].model.eval()
    peer.save_pretrained(folder / "model")
    prompt = torch.randint(5, 1000, (1, 8))
    greedy = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
    start = _now()
    config = kind.get_config_cls()(
        NeuronConfig(torch_dtype=torch.float32, seq_len=64, max_context_length=8),
        load_config=hf_adapter.load_pretrained_config(str(folder / "model")),
    )
    model = kind(str(folder / "model"), config)
    model.compile(str(folder / "compiled"))
    model.load(str(folder / "compiled"))
    ours = partial(hf_adapter.HuggingFaceGenerationAdapter(model).generate, prompt, **greedy)
    ours()
    cold = _now() - start
    return {
        "cold": cold,
        **_race({"ours": ours, "eager": partial(peer.generate, prompt, use_cache=True, **greedy)}),
    }


def jax_training(name: str, folder: Path) -> Times:
    """Here `eager` is plain JAX on its own CPU back end."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    os.environ["JAX_PLATFORMS"] = "neuron,cpu"
    import jax
    import numpy as np

    from models import jax_transformer

    weights = jax_transformer.parameters(*JAX_MODELS[name])
    tokens = np.random.default_rng(0).integers(0, 4096, (4, 65), np.int32)

    def trainer(platform: str) -> Callable[[], None]:
        step = jax.jit(jax_transformer.step, donate_argnums=0)
        state = [jax.device_put(weights, jax.devices(platform)[0])]

        def train() -> None:
            state[0], _ = jax.block_until_ready(step(state[0], tokens))

        return train

    ours, plain = trainer("neuron"), trainer("cpu")
    cold, _ = _seconds(ours, 2), plain()
    return {"cold": cold, **_race({"ours": ours, "eager": plain})}


def check(name: str, folder: Path) -> Times:
    """Five steps of training as whole processes: on the CPU, under `check`, and under `check --dry`."""
    script = [sys.executable, wide_models.__file__, name]
    checked = [str(Path(sys.executable).with_name("localneuron")), "check"]
    commands = {
        "eager": [*script, "cpu", "5"],
        "ours": [*checked, "--", *script, "xla", "5"],
        "dry": [*checked, "--dry", "--", *script, "xla", "5"],
    }
    times = {}
    for who, command in commands.items():
        _use_empty_caches(folder / who)
        times[who] = [_seconds(partial(subprocess.run, command, check=True, capture_output=True))]
    return times


INTERFACES: dict[str, Callable[[str, Path], Times]] = {
    "trace": trace,
    "trace-bf16": partial(trace, flags=""),
    "xla": training,
    "torch-xla": training,
    "native": partial(training, device="neuron"),
    "native-compiled": partial(training, device="neuron", compiler="neuron"),
    "nxdi": nxdi,
    "jax": jax_training,
    "check": check,
}


def _use_empty_caches(folder: Path) -> None:
    names = "LOCALNEURON_HOME", "NEURON_COMPILE_CACHE_URL", "LOCALNEURON_HOST_CACHE"
    os.environ.update({name: str(folder / name.lower()) for name in names})


def _measure(interface: str, name: str, results: str) -> None:
    with tempfile.TemporaryDirectory(prefix="localneuron-benchmark-") as folder:
        _use_empty_caches(Path(folder))
        try:
            times = INTERFACES[interface](name, Path(folder))
        except Exception as error:
            traceback.print_exc()
            times = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:100]}
    with open(results, "a") as file:
        print(json.dumps({"model": name, **times}), file=file)


def main(interface: str, results: str, *names: str) -> None:
    warnings.simplefilter("ignore")
    if interface in ("xla", "torch-xla"):
        import torch_xla  # noqa: F401
    for name in names:
        if name in wide_models.SUBJECTS and interface != "check":
            wide_models.library(wide_models.SUBJECTS[name].library)
            if wide_models.SUBJECTS[name].library == "transformers":
                wide_models.library("transformers.modeling_utils")
        child = multiprocessing.get_context("fork").Process(target=_measure, args=(interface, name, results))
        child.start()
        child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
