"""`compile`: build a model for every combination of batch size and performance level, and index them."""

import itertools
import os
import re
import time
from collections.abc import Callable
from typing import Any

from localneuron import differences
from localneuron.compiler import flags
from localneuron.errors import DeviceValueError, InputError
from localneuron.files import make_folder
from localneuron.libraries.neuronperf import model_index
from localneuron.libraries.neuronperf.benchmarking import Counts, counts, examples, log, set_verbosity
from localneuron.simulations import current_simulation

differences.Matched(
    "Performance level 0 is `--auto-cast=none`, and the others are the compiler's default.", "inferred"
)


def is_inf1() -> bool:
    return not current_simulation().instance.type.target


def flags_for(pipeline_size: int, performance_level: int, compiler_args: Any, for_inf1: bool) -> list[str]:
    """Return the compiler flags. Every performance level but 0 lets the compiler cast matmuls."""
    if pipeline_size > 1 and not for_inf1:
        raise DeviceValueError("Only Inf1 has NeuronCore Pipeline", cause="the instance is of a later kind")
    words = ["--fast-math=none" if for_inf1 else "--auto-cast=none"] * (performance_level == 0)
    return words + [f"{flags.PIPELINE_CORES}={pipeline_size}"] * for_inf1 + flags.split(compiler_args)


def check_exists(name: Any, suffix: str = "") -> None:
    """Refuse a model that is not there. `suffix` is what its file's name adds to the model's."""
    if not isinstance(name, str | os.PathLike) or not any(
        os.path.exists(os.fspath(name) + end) for end in ("", suffix)
    ):
        fix = f"Give the file of a saved model, or a model index ending in {model_index.MODEL_INDEX_SUFFIX}."
        raise InputError("Invalid model_filename", cause=f"there is no file {name!s:.200}", fix=fix)


def compile(
    compile_fn: Callable[..., str],
    model: Any,
    inputs: Any,
    batch_sizes: Counts = None,
    pipeline_sizes: Counts = None,
    performance_levels: Counts = None,
    models_dir: str = "models",
    model_name: str | None = None,
    filename: str | None = None,
    compiler_args: Any = None,
    verbosity: int = 1,
    **kwargs: Any,
) -> str:
    """Compile each variant, and return the index's path. Failures are logged, and raise if all fail.

    `compile_fn` takes the model, an example, the folder and a name, and returns the file that it wrote.
    """
    set_verbosity(verbosity)
    name = model_name or getattr(model, "__name__", type(model).__name__)
    stem, by_size = re.sub(r"[^\w.-]", "_", name)[:100], examples(inputs, batch_sizes)
    pipelines = counts("pipeline_sizes", pipeline_sizes, [1])
    levels = counts("performance_levels", performance_levels, [3], 0, 3)
    make_folder(models_dir)
    indexes, failure, had_cores = [], Exception(), bool(current_simulation().cores.held)
    for batch, pipeline, level in itertools.product(by_size, pipelines, levels):
        variant, start = f"{stem}_b{batch}_p{pipeline}_{model_index.generate_id()}", time.monotonic()
        options = {"pipeline_size": pipeline, "performance_level": level, "compiler_args": compiler_args}
        log.info("Compiling %s at performance level %d", variant, level)
        try:
            path = compile_fn(model, by_size[batch], models_dir, variant, **options, **kwargs)
        except Exception as error:
            log.error("Compiling %s failed: %s", variant, failure := error)
        else:
            seconds = round(time.monotonic() - start, 2)
            indexes.append(model_index.create(path, name, batch, pipeline, level, seconds))
    if not had_cores:  # Tracing takes them, and the benchmark's processes will need them.
        current_simulation().cores.release()
    if not indexes:
        raise failure
    return model_index.save(model_index.append(*indexes), filename or f"{stem}_{model_index.generate_id()}")
