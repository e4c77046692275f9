# ruff: noqa: E402
from localneuron.frontends import names as _names

_names.require_native_build(__name__)

from localneuron.frontends.torch.native.compile.dynamo import create_neuron_backend, neuron_backend
from localneuron.frontends.torch.native.compile.errors import NEFFCompilationError, NEFFExecutionError
from localneuron.frontends.torch.native.compile.metrics import (
    NeuronCompilationMetrics,
    get_dynamo_metrics,
    get_model_name,
    get_rank,
    reset_dynamo_metrics,
    set_model_name,
)

__all__ = [
    "NEFFCompilationError",
    "NEFFExecutionError",
    "NeuronCompilationMetrics",
    "create_neuron_backend",
    "get_dynamo_metrics",
    "get_model_name",
    "get_rank",
    "neuron_backend",
    "reset_dynamo_metrics",
    "set_model_name",
]
