"""`neuronperf.mxnet`. A model's file name is its checkpoint's prefix, and an example is a dict by name."""

import os
from collections.abc import Callable
from typing import Any

from localneuron.frontends.mxnet.compiling import compile as compile_symbol
from localneuron.frontends.mxnet.executor import Context, load_checkpoint, save_checkpoint
from localneuron.libraries.neuronperf import benchmarking, compiling, model_index


def _compile(
    model: tuple,
    example: dict[str, Any],
    models_dir: str,
    name: str,
    pipeline_size: int,
    performance_level: int,
    compiler_args: Any,
    **kwargs: Any,
) -> str:
    words = compiling.flags_for(pipeline_size, performance_level, compiler_args, for_inf1=True)
    symbol, args, aux = model
    compiled = compile_symbol(symbol, args, aux, example, flags=words, **kwargs)
    save_checkpoint(prefix := os.path.join(models_dir, name), 0, *compiled)
    return prefix


def compile(model: tuple, inputs: Any, *args: Any, **kwargs: Any) -> str:
    """Compile `model`, which is a symbol with its arguments and auxiliary states."""
    return compiling.compile(_compile, model, inputs, *args, **kwargs)


def _load(prefix: str) -> Callable[..., Any]:
    symbol, args, aux = load_checkpoint(prefix, 0)
    executor = symbol.bind(Context(), args, aux_states=aux)
    return lambda example: executor.forward(**example)


def benchmark(model_filename: Any, inputs: Any, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Benchmark a checkpoint's epoch 0, or a model index."""
    compiling.check_exists(model_filename, model_index.CHECKPOINT_SUFFIXES[0])
    return benchmarking.benchmark(_load, model_filename, inputs, *args, **kwargs)
