from localneuron.frontends import names as _names
from localneuron.libraries.sharded.builder import ModelBuilder
from localneuron.libraries.sharded.parallel_trace import (
    TensorParallelNeuronModel,
    parallel_model_load,
    parallel_model_save,
    parallel_model_trace,
)

__all__ = [
    "ModelBuilder",
    "TensorParallelNeuronModel",
    "parallel_model_load",
    "parallel_model_save",
    "parallel_model_trace",
]

_names.follow_release(globals())
