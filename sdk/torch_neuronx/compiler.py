# ruff: noqa: E402
from localneuron.frontends import names as _names

_names.require_native_build(__name__)

from localneuron.frontends.torch.native.compile.api import (
    CompilationArtifact,
    InputOutputAlias,
    IOSpec,
    TensorSpec,
    fx_to_neff,
    fx_to_stablehlo,
    get_neuron_decompositions,
    stablehlo_to_neff,
)
from localneuron.frontends.torch.native.compile.neffs import CompileOptions, compile_only

__all__ = [
    "CompilationArtifact",
    "CompileOptions",
    "IOSpec",
    "InputOutputAlias",
    "TensorSpec",
    "compile_only",
    "fx_to_neff",
    "fx_to_stablehlo",
    "get_neuron_decompositions",
    "stablehlo_to_neff",
]
