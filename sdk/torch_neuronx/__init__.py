from localneuron.frontends import names as _names
from localneuron.frontends.garbage import without_collections as _without_collections
from localneuron.interfaces import importing_from as _importing_from
from localneuron.targets import releases as _releases
from localneuron.targets import stacks as _stacks

if _stacks.uses_native_torch():
    with _without_collections(), _importing_from("torch"):
        from localneuron.frontends.torch.native.install import install as _install_native
        from localneuron.frontends.torch.native.package import *  # noqa: F403
        from torch_neuronx import compiler as compiler
        from torch_neuronx import memory as memory
        from torch_neuronx import neuron_dynamo_backend as neuron_dynamo_backend
        from torch_neuronx import profiling as profiling

        _install_native()

    __version__ = _releases.selected().native_torch_neuronx
    __getattr__ = _names.missing_from_native_build
else:
    with _without_collections(), _importing_from("torch"):
        from localneuron.frontends.torch.inference.buckets import BucketModelConfig, bucket_model_trace
        from localneuron.frontends.torch.inference.data_parallel import DataParallel
        from localneuron.frontends.torch.inference.partitioner import PartitionerConfig
        from localneuron.frontends.torch.inference.placement import (
            async_load,
            dynamic_batch,
            lazy_load,
            move_trace_to_device,
            multicore_context,
            neuron_cores_context,
            set_multicore,
            set_neuron_cores,
        )
        from localneuron.frontends.torch.inference.support import analyze
        from localneuron.frontends.torch.inference.weights import replace_weights
        from localneuron.frontends.torch.install import install as _install
        from localneuron.frontends.torch.kernels import nki_jit
        from localneuron.frontends.torch.trace import trace
        from torch_neuronx import experimental, testing, utils, xla_impl

        _install()

    __all__ = [
        "BucketModelConfig",
        "DataParallel",
        "PartitionerConfig",
        "__version__",
        "analyze",
        "async_load",
        "bucket_model_trace",
        "dynamic_batch",
        "experimental",
        "lazy_load",
        "move_trace_to_device",
        "multicore_context",
        "neuron_cores_context",
        "nki_jit",
        "replace_weights",
        "set_multicore",
        "set_neuron_cores",
        "testing",
        "trace",
        "utils",
        "xla_impl",
    ]

    __version__ = _releases.selected().torch_neuronx
    _names.follow_release(globals())
