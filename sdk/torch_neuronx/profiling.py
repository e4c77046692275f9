# ruff: noqa: E402
from localneuron.frontends import names as _names

_names.require_native_build(__name__)

from localneuron.frontends.torch.native.profiling import NeuronConfig, NeuronProfiler, ProfileMode

__all__ = ["NeuronConfig", "NeuronProfiler", "ProfileMode"]
