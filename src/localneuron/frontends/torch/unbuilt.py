"""The SDK's names for the parts that are not built. Importing one works, and using it says so."""

from collections.abc import Callable
from typing import Any, NoReturn

from localneuron.errors import NotBuiltError


def _unbuilt(name: str, cause: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotBuiltError(f"torch_neuronx.{name} is not built", cause=cause)

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse


_CUSTOM = "custom C++ operators are not built"

profile = _unbuilt("experimental.profiler.profile", "profiling is not built")
nki_jit = _unbuilt("nki_jit", "NKI kernels are not built")
load = _unbuilt("xla_impl.custom_op.load", _CUSTOM)
load_library = _unbuilt("xla_impl.custom_op.load_library", _CUSTOM)
logit_validation = _unbuilt("testing.validation.logit_validation", "checking generated logits is not built")
set_unload_prior_neuron_models_mode = _unbuilt(
    "xla_impl.ops.set_unload_prior_neuron_models_mode", "it belongs to training, which is not built"
)
