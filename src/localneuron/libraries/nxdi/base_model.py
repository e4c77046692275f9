"""`NeuronBaseModel`: a decoder with its KV cache and its sampler, as one core's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.decoder import projection
from localneuron.libraries.decoder.attention import Attention
from localneuron.libraries.decoder.heads import heads_per_core
from localneuron.libraries.decoder.kv_cache import Step
from localneuron.libraries.decoder.model import Stack
from localneuron.libraries.nxdi import lora, quantized_layers
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.sampling import Sampler


class KVCacheManager(nn.Module):
    """Holds the KV cache: the keys and then the values of each layer."""

    def __init__(self, config: InferenceConfig, shapes: Sequence[tuple[int, int]], length: int = 0) -> None:
        """`shapes` has each layer's number of key-value heads on this core, and their size.

        `length` is the number of positions, if it is not that of a sequence.
        """
        super().__init__()
        settings = config.neuron_config
        rows, length = settings.kv_cache_batch_size, length or settings.max_length
        if settings.is_block_kv_layout:
            rows, length = settings.pa_num_blocks + 1, settings.pa_block_size
        dtype = torch.float8_e4m3fn if settings.kv_cache_quant else settings.torch_dtype
        self.past_key_values = nn.ParameterList(
            nn.Parameter(torch.empty(rows, heads, length, size, dtype=dtype, device="meta"), False)
            for heads, size in shapes
            for _ in "kv"
        )


class NeuronBaseModel(Stack):
    """A subclass defines `setup_attr_for_model`, and creates the parts of `Stack` in `init_model`."""

    sequence_dimension = 1

    def __init__(self, config: InferenceConfig, optimize_inference: bool = True) -> None:
        super().__init__()
        self.config, self.neuron_config = config, config.neuron_config
        self.padding_side = self.neuron_config.padding_side
        self.vocab_size = getattr(config, "vocab_size", None)
        self.sampler: Any = None
        self.kv_mgr: Any = None
        self.setup_attr_for_model(config)
        self.init_model(config)
        settings = self.neuron_config
        if settings.has_quantized_weights:
            quantized_layers.quantize(self, settings, self.unquantized_modules())
        if settings.lora_config:
            lora.add_adapters(self, settings.lora_config)
        if optimize_inference:
            self.init_inference_optimization(config)

    def setup_attr_for_model(self, config: InferenceConfig) -> None:
        raise NotImplementedError("A model must define setup_attr_for_model")

    def init_model(self, config: InferenceConfig) -> None:
        raise NotImplementedError("A model must define init_model")

    def unquantized_modules(self) -> list[str]:
        return list(self.neuron_config.modules_to_not_convert or ())

    def init_inference_optimization(self, config: InferenceConfig) -> None:
        if self.neuron_config.on_device_sampling_config is not None:
            self.sampler = Sampler(self.neuron_config)
        self.kv_mgr = KVCacheManager(config, [self._cache_shape(layer) for layer in self.layers])

    def _cache_shape(self, layer: nn.Module) -> tuple[int, int]:
        for part in layer.modules():
            if isinstance(part, Attention):
                return part.num_key_value_heads, part.head_dim
        sizes: Any = self
        _, heads = heads_per_core(
            sizes.num_attention_heads, sizes.num_key_value_heads, self.neuron_config.tp_degree
        )
        return heads, getattr(self.config, "head_dim", None) or sizes.hidden_size // sizes.num_attention_heads

    @property
    def caches(self) -> list[Tensor]:
        return list(self.kv_mgr.past_key_values) if self.kv_mgr else []

    def aliases(self) -> dict[Tensor, int]:
        gives_both = self.sampler is not None and self.neuron_config.output_logits
        return {cache: index for index, cache in enumerate(self.caches, 1 + gives_both)}

    def step_of(
        self, mask: Tensor, positions: Tensor, rows: Tensor, blocks: Tensor | None
    ) -> tuple[Step, bool, Tensor | None]:
        """Return the step, whether it reads no cache, and for prefill each prompt's last token's index."""
        ends, is_prefill = mask.sum(1, keepdim=True, dtype=torch.int32), self.neuron_config.is_prefill_stage
        # Padding after a lone prompt is overwritten before it is ever read.
        is_real = None if is_prefill and len(positions) == 1 and blocks is None else positions < ends
        step = Step(positions, is_real, mask.shape[1], rows, blocks)
        last = (ends - 1 - positions[:, :1])[:, 0].clamp(min=0) if is_prefill else None
        return step, is_prefill and mask.shape[1] == positions.shape[1], last

    def advance(
        self,
        ids: Tensor,
        mask: Tensor,
        positions: Tensor,
        rows: Tensor,
        blocks: Tensor | None,
        caches: Sequence[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the logits and new KV caches. `mask` has a 1 for each cached or new position."""
        step, is_prefill, last = self.step_of(mask, positions, rows, blocks)
        logits, caches = self.serve(ids, step, caches, is_prefill, last)
        return logits[..., : self.vocab_size], caches

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        seq_ids: Tensor,
        sampling_params: Tensor,
        adapter_ids: Tensor | None = None,
        block_table: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the sampled tokens, the logits or both, and then the KV caches."""
        with projection.using_adapters(adapter_ids):
            logits, caches = self.advance(
                input_ids, attention_mask, position_ids, seq_ids, block_table, self.caches
            )
        return [*self.results(logits, sampling_params), *caches]

    def results(self, logits: Tensor, sampling_params: Tensor) -> list[Tensor]:
        """Return the sampled tokens, the logits or both."""
        if self.sampler is None:
            return [logits]
        return [self.sampler(logits, sampling_params), *[logits][: self.neuron_config.output_logits]]
