"""NxD Training's models: the decoder with fused layers, and its DPO and ORPO losses."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences
from localneuron.libraries.decoder.attention import Attention, causal_mask
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.layout import SEQUENCE, Layout
from localneuron.libraries.decoder.model import IGNORED, Decoder, Layer
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.layers import (
    ALSO_IN_TRAINING,
    ColumnParallelLinear,
    ParallelEmbedding,
    ParallelLayer,
    RowParallelLinear,
)
from localneuron.libraries.nxd.mappings import untraced
from localneuron.libraries.nxd.moe import ACTIVATIONS
from localneuron.libraries.nxd.qkv import GQAQKVColumnParallelLinear
from localneuron.libraries.nxd.random import ParallelDropout
from localneuron.libraries.nxd_training.plan import Plan


def _keywords(layout: Layout) -> dict[str, Any]:
    return {
        "gather_output": False,
        "dtype": layout.dtype,
        "reduce_dtype": layout.reduce_dtype,
        "sequence_parallel_enabled": layout.sequence_parallel,
        "sequence_dimension": SEQUENCE,
    }


class _GroupedAttention(Attention):
    def __init__(self, copies: int, is_fused: bool) -> None:
        super().__init__()
        self._options: dict[str, Any] = {"kv_size_multiplier": copies, "fuse_qkv": is_fused}

    def make_projections(self, layout: Layout) -> None:
        sizes = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        self.qkv_proj = GQAQKVColumnParallelLinear(
            self.hidden_size, sizes, self.qkv_bias, **self._options, **_keywords(layout)
        )
        self.o_proj = layout.row(sizes[0], self.hidden_size, self.o_bias)
        self.num_heads = self.qkv_proj.q_output_size_per_partition // self.head_dim
        self.num_key_value_heads = self.qkv_proj.kv_output_size_per_partition // self.head_dim

    def project(self, x: Tensor) -> Any:
        return self.qkv_proj(x)


class _FusedMlp(nn.Module):
    def __init__(self, config: DecoderConfig, layout: Layout) -> None:
        super().__init__()
        width, bias = config.mlp_width, config.has_mlp_biases
        self.gate_up_proj = ColumnParallelLinear(
            config.width, 2 * width, bias, stride=2, pad=ALSO_IN_TRAINING, **_keywords(layout)
        )
        self.down_proj, self.act_fn = layout.row(width, config.width, bias), ACTIVATIONS[config.activation]
        self.dropout = ParallelDropout(config.mlp_dropout, is_split=True)

    def forward(self, x: Tensor) -> Any:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(self.dropout(self.act_fn(gate) * up))


@untraced
def _positions(ids: Tensor, is_split: bool = False) -> Tensor:
    first = grid.current().context.rank() * ids.shape[1]
    places = torch.arange(first, first + ids.shape[1], device=ids.device).expand(ids.shape)
    return grid.current().tensor.local_shard(places, SEQUENCE) if is_split else places


class Block(Layer):
    """A layer that makes its own mask and positions, so that only hidden states pass between stages."""

    def __init__(self, plan: Plan, layout: Layout) -> None:
        config, model = plan.decoder, plan.config.model
        copies = plan.config.distributed_strategy.kv_replicator
        attention = _GroupedAttention(copies, model.fuse_qkv) if model.qkv_linear else Attention()
        super().__init__(config, layout, attention.configure(config, layout))
        if config.family.is_gated:
            self.mlp = _FusedMlp(config, layout)

    def forward(self, hidden_states: Tensor, ids: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(hidden_states, causal_mask(ids), _positions(ids))[0]


class _Blocks(Decoder):
    def __init__(self, plan: Plan, layout: Layout) -> None:
        nn.Module.__init__(self)
        self.config = plan.decoder
        self.make_parts(plan.decoder, layout, lambda: Block(plan, layout))


class CausalLM(nn.Module):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        config = plan.config
        reduced = torch.float32 if config.precision.parallel_layers_reduce_dtype == "fp32" else plan.dtype
        strategy = config.distributed_strategy
        layout = Layout(
            plan.dtype,
            reduced,
            sequence_parallel=strategy.sequence_parallel,
            context_parallel=strategy.context_parallel_size > 1,
            loss_dtype=plan.loss_dtype,
        )
        self.model = _Blocks(plan, layout)
        self.lm_head = self.model.lm_head
        del self.model.lm_head
        self.dropout = ParallelDropout(plan.decoder.hidden_dropout, layout.sequence_parallel)
        for path, module in self.named_modules():
            vars(module)["seed"] = zlib.crc32(f"{config.seed} {path}".encode())

    def logits(self, input_ids: Tensor) -> Tensor:
        model = self.model
        x = model.embed_tokens(input_ids)
        if hasattr(model, "embed_positions"):
            x = x + model.embed_positions(_positions(input_ids, model.layout.sequence_parallel))
        x = self.dropout(x)
        for layer in model.layers:
            x = layer(x, input_ids)
        return self.lm_head(model.norm(x))

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        """Return the loss. `labels` are already shifted."""
        return untraced(self.model.cross_entropy)(self.logits(input_ids), labels)


def initialise(plan: Plan, module: Any) -> None:
    """Initialise a module from its own seed, so that the model is the same at any degree and stage."""
    config, deviation = plan.config, plan.config.model.init_method_std
    is_scaled = config.model_source == "megatron" and config.model.use_scaled_init_method
    if is_scaled and isinstance(module, RowParallelLinear):  # Each adds to the residual stream.
        deviation /= math.sqrt(2 * plan.decoder.layers)

    def normal(weight: Tensor) -> None:
        nn.init.normal_(weight, std=deviation)

    torch.manual_seed(vars(module).get("seed", 0))
    if isinstance(module, ParallelLayer):
        setattr(module, "init_method" if isinstance(module, ParallelEmbedding) else "arg_init_method", normal)
        module.init_weight_cpu()
    elif isinstance(module, nn.Embedding):
        normal(module.weight)
    else:
        module.reset_parameters()


_log_probs = ContextVar[list[Tensor] | None]("log_probs", default=None)

differences.Matched(
    "DPO's reference is `resume_from_checkpoint`, also in a run that resumes from a later one."
)
differences.Matched("ORPO's likelihood term is the mean over each chosen answer's tokens.")


@contextmanager
def collecting_log_probs() -> Iterator[list[Tensor]]:
    """Collects each microbatch's log-probabilities under DPO. Of a pipeline, only the last stage has them."""
    found: list[Tensor] = []
    token = _log_probs.set(found)
    try:
        yield found
    finally:
        _log_probs.reset(token)


def _margins(scores: Tensor) -> Tensor:
    return scores[0::2] - scores[1::2]


class PreferenceLM(CausalLM):
    """The model for DPO and ORPO. In a batch, each chosen answer is followed by the rejected one."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.dpo, self.orpo = plan.dpo, plan.orpo

    def _loss(self, logits: Tensor, labels: Tensor, reference: Tensor) -> Tensor:
        totals = -self.model.token_losses(logits, labels).sum(1)
        if self.dpo:
            if (found := _log_probs.get()) is not None:
                found.append(totals.detach())
            return -functional.logsigmoid(self.dpo.kl_beta * _margins(totals - reference)).mean()
        means = totals / (labels != IGNORED).sum(1).clamp(min=1)
        log_odds = means - torch.log1p(-means.clamp(max=-1e-6).exp())  # A probability of 1 has infinite odds.
        return -(means[0::2] + self.orpo.beta * functional.logsigmoid(_margins(log_odds))).mean()

    def forward(self, input_ids: Tensor, labels: Tensor, reference: Tensor) -> Tensor:  # type: ignore[override]
        """Return the loss. `reference` has each answer's log-probability under the reference model."""
        return untraced(self._loss)(self.logits(input_ids), labels, reference)
