"""What the frameworks' wrappers share."""

import os
from typing import Any

from localneuron import differences
from localneuron.compiler import flags
from localneuron.errors import DeviceValueError, InputError
from localneuron.libraries.neuronperf import model_index
from localneuron.simulations import current_simulation

differences.Matched(
    "Performance level 0 is `--auto-cast=none`, and the others are the compiler's default.",
    "inferred",
)


def is_inf1() -> bool:
    return not current_simulation().instance.type.target


def flags_for(pipeline_size: int, performance_level: int, compiler_args: Any, for_inf1: bool) -> list[str]:
    """The levels were made for Inf1's --fast-math. All but the first let the matmuls be cast."""
    if pipeline_size > 1 and not for_inf1:
        raise DeviceValueError("Only Inf1 has NeuronCore Pipeline", cause="the instance is of a later kind")
    words = ["--fast-math=none" if for_inf1 else "--auto-cast=none"] * (performance_level == 0)
    return words + [f"{flags.PIPELINE_CORES}={pipeline_size}"] * for_inf1 + flags.split(compiler_args)


def check_exists(name: Any, suffix: str = "") -> None:
    """`suffix` leads from a model's name to its file."""
    if not isinstance(name, str | os.PathLike) or not any(
        os.path.exists(os.fspath(name) + end) for end in ("", suffix)
    ):
        fix = f"Give the file of a saved model, or a model index ending in {model_index.MODEL_INDEX_SUFFIX}."
        raise InputError("Invalid model_filename", cause=f"there is no file {name!s:.200}", fix=fix)
