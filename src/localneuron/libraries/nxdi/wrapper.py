"""`ModelWrapper`: one of an application's models, with the inputs that its graphs are recorded on."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.errors import DeviceError
from localneuron.libraries import options
from localneuron.libraries.decoder.heads import share
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.sampling import PARAMETERS
from localneuron.libraries.sharded.builder import BaseModelInstance

CONTEXT_ENCODING_MODEL_TAG = "context_encoding_model"
TOKEN_GENERATION_MODEL_TAG = "token_generation_model"
SPECULATION_MODEL_TAG = "speculation_model"
FUSED_SPECULATION_MODEL_TAG = "fused_speculation_model"

_EXECUTION = differences.IgnoredOption(
    "`pipeline_execution` and `return_ranked_to_cpu` of `ModelWrapper`",
    "Every call's results go to the host.",
)


def generate_buckets(min_length: int, max_length: int) -> list[int]:
    """Powers of two, but not one that lies close below the last."""
    return [2**power for power in range(int(math.log2(min_length)), round(math.log2(max_length)))] + [
        max_length
    ]


def _cast(module: nn.Module, dtype: torch.dtype) -> None:
    for name, weight in module.named_parameters():
        if weight.is_floating_point() and weight.itemsize > 1 and not name.endswith("scale"):
            weight.data = weight.data.to(dtype)


class DecoderModelInstance(BaseModelInstance):
    def __init__(self, model_cls: Any, config: InferenceConfig, **kwargs: Any) -> None:
        super().__init__(None, {})
        self.model_cls, self.config, self.neuron_config, self.kwargs = (
            model_cls,
            config,
            config.neuron_config,
            kwargs,
        )

    def load_module(self) -> None:
        self.module = self.model_cls(self.config, **self.kwargs)
        if self.neuron_config.cast_type == "config":
            for part in self.module.modules():  # A draft comes after its target, and has its own type.
                if settings := getattr(part, "neuron_config", None) or (
                    part is self.module and self.neuron_config
                ):
                    _cast(part, settings.torch_dtype)

    def get(self, bucket_rank: int, **kwargs: Any) -> tuple[nn.Module, Mapping[Tensor, int]]:
        return self.module, self.module.aliases() if hasattr(self.module, "aliases") else {}


class ModelWrapper(nn.Module):
    """`model` is what runs its graphs, once the application is loaded."""

    def __init__(
        self,
        config: InferenceConfig,
        model_cls: Any,
        tag: str = "",
        compiler_args: str | None = None,
        priority_model_idx: int | None = None,
        model_init_kwargs: Mapping[str, Any] | None = None,
        pipeline_execution: bool = False,
        return_ranked_to_cpu: bool = False,
    ) -> None:
        super().__init__()
        options.note_set(
            _EXECUTION, pipeline_execution=pipeline_execution, return_ranked_to_cpu=return_ranked_to_cpu
        )
        self.config, self.neuron_config, self.model_cls = config, config.neuron_config, model_cls
        self.tag, self.compiler_args, self.priority_model_idx = tag, compiler_args, priority_model_idx
        self.model_init_kwargs = dict(model_init_kwargs or {})
        self.model: Any = None

    def extents(self) -> list[tuple[int, int]]:
        """For each graph, its tokens and the positions that they attend to."""
        settings = self.neuron_config
        if not settings.is_prefill_stage:
            return [(settings.n_active_tokens, bucket) for bucket in settings.buckets]
        prefixes = sorted({0, *(settings.prefix_buckets or ())}) if settings.is_prefix_caching else [0]
        return [(bucket, bucket + prefix) for bucket in settings.buckets for prefix in prefixes]

    def blank_inputs(self, tokens: int, length: int) -> list[Tensor]:
        """The ids, the mask, the positions, the cache's rows, the sampling, the adapters, and any blocks."""
        settings = self.neuron_config
        batch, draws = settings.batch_size, max(settings.speculation_length, 1)
        shapes = [(batch, tokens), (batch, length), (batch, tokens), (batch,), (batch,)]
        shapes += [(batch, share(length, settings.pa_block_size))] if settings.is_block_kv_layout else []
        inputs = [torch.zeros(shape, dtype=torch.int32) for shape in shapes]
        inputs.insert(4, torch.ones(batch, PARAMETERS + draws, dtype=torch.float32))
        return inputs

    def input_generator(self) -> list[tuple[Tensor, ...]]:
        return [tuple(self.blank_inputs(*extent)) for extent in self.extents()]

    def get_model_instance(self) -> BaseModelInstance:
        return DecoderModelInstance(self.model_cls, self.config, **self.model_init_kwargs)

    def is_neuron(self) -> bool:
        return self.model is not None and not self.neuron_config.on_cpu

    def _forward(self, *args: Tensor) -> Any:
        if self.model is None:
            raise DeviceError(
                "Forward called before load. Run load() or load_state_dict() making calling forward",
                cause="the model is not on the device",
                fix="Call load(compiled_model_path) first.",
            )
        return self.model(*args)

    def forward(self, *args: Tensor) -> Any:
        return self._forward(*args)
