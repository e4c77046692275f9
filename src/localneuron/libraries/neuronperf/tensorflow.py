"""`neuronperf.tensorflow`."""

import os
import shlex
from collections.abc import Callable
from importlib import import_module
from typing import Any

from localneuron import settings
from localneuron.files import atomic_update
from localneuron.libraries.neuronperf import benchmarking, compiling
from localneuron.settings.declare import temporarily


def _package() -> Any:
    return import_module("tensorflow.neuron" if compiling.is_inf1() else "tensorflow_neuronx")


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
    with temporarily(settings.CC_FLAGS.name, shlex.join([*settings.CC_FLAGS.get(), *words])):
        traced = _package().trace(model, example, **kwargs)
    with atomic_update(models_dir) as new:
        traced.save(str(new / name))
    return os.path.join(models_dir, name)


def compile(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> str:
    return compiling.compile(_compile, model, inputs, *args, **kwargs)


def _load(folder: str) -> Callable[..., Any]:
    _package()
    return import_module("tensorflow").keras.models.load_model(folder, compile=False)


def benchmark(model_filename: Any, inputs: Any, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Benchmark a SavedModel or a model index."""
    compiling.check_exists(model_filename)
    return benchmarking.benchmark(_load, model_filename, inputs, *args, **kwargs)
