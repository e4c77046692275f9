"""`neuronperf.torch` and `neuronperf.cpu`."""

import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from localneuron.files import atomic_write
from localneuron.libraries.neuronperf import benchmarking, compiling


def _package() -> str:
    return "torch_neuron" if compiling.is_inf1() else "torch_neuronx"


def _compile(
    model: Any,
    example: Any,
    models_dir: str,
    name: str,
    pipeline_size: int,
    performance_level: int,
    compiler_args: Any,
    **kwargs: Any,
) -> str:
    words = compiling.flags_for(pipeline_size, performance_level, compiler_args, compiling.is_inf1())
    traced = import_module(_package()).trace(model, example, compiler_args=words, **kwargs)
    with atomic_write(path := os.path.join(models_dir, f"{name}.pt")) as file:
        file.write(traced.save_to_buffer())
    return path


def compile(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> str:
    return compiling.compile(_compile, model, inputs, *args, **kwargs)


def _load(filename: str) -> Any:
    import_module(_package())
    return import_module("torch").jit.load(filename)


def benchmark(model_filename: Any, inputs: Any, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Benchmark a saved model or a model index. A model's class is run on the CPU."""
    if isinstance(model_filename, type):
        return benchmark_on_cpu(model_filename, inputs, *args, **kwargs)
    compiling.check_exists(model_filename)
    return benchmarking.benchmark(_load, model_filename, inputs, *args, **kwargs)


def benchmark_on_cpu(model_class: Any, inputs: Any, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Benchmark copies of `model_class()` on the CPU."""
    kwargs.setdefault("device_type", "cpu")
    if not callable(model_class):
        return benchmark(model_class, inputs, *args, **kwargs)

    def build(_: str) -> Any:
        model = model_class()
        return model.eval() if hasattr(model, "eval") else model

    name = getattr(model_class, "__name__", "model")
    return benchmarking.benchmark(build, name, inputs, *args, **kwargs)


def evaluate(
    model_filename: Any,
    dataset: Any,
    metrics: str | Sequence[str] = "accuracy",
    eval_target_col: int = -1,
    **kwargs: Any,
) -> list[dict[str, Any]]:
    """Compute metrics in one pass over `dataset`, whose rows are the inputs and a target."""
    settings = {"duration": 0, "eval_metrics": metrics, "eval_target_col": eval_target_col}
    return benchmark(model_filename, dataset, **settings | kwargs)
