"""NxD Training's models: the decoder with fused layers, and its DPO and ORPO losses."""

import itertools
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
from localneuron.libraries.nxd import grid, mappings
from localneuron.libraries.nxd.layers import (
    ALSO_IN_TRAINING,
    ColumnParallelLinear,
    ParallelEmbedding,
    ParallelLayer,
    RowParallelLinear,
)
from localneuron.libraries.nxd.mappings import untraced
from localneuron.libraries.nxd.moe import ACTIVATIONS, StackedLinear
from localneuron.libraries.nxd.qkv import GQAQKVColumnParallelLinear
from localneuron.libraries.nxd.random import ParallelDropout
from localneuron.libraries.nxd.routing import load_balancing_loss_func
from localneuron.libraries.nxd_training.mixture import MixtureLayer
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


def _positions(ids: Tensor) -> Tensor:
    first = grid.current().context.rank() * ids.shape[1]
    return torch.arange(first, first + ids.shape[1], device=ids.device).expand(ids.shape)


@untraced
def _learned_positions(ids: Tensor, given: Tensor | None, is_split: bool) -> Tensor:
    places = _positions(ids) if given is None else given
    return grid.current().tensor.local_shard(places, SEQUENCE) if is_split else places


class Block(Layer):
    """A layer that makes its own mask and positions, so that only hidden states pass between stages."""

    def __init__(self, plan: Plan, layout: Layout, index: int) -> None:
        config, model = plan.decoder, plan.config.model
        copies = plan.config.distributed_strategy.kv_replicator
        attention = _GroupedAttention(copies, model.fuse_qkv) if model.qkv_linear else Attention()
        super().__init__(config, layout, attention.configure(config, layout))
        self.has_experts = bool(plan.mixture and plan.mixture.is_in_layer(index))
        if plan.mixture and self.has_experts:
            self.mlp = MixtureLayer(plan.mixture, config, layout)
        elif config.family.is_gated:
            self.mlp = _FusedMlp(config, layout)

    def forward(self, hidden_states: Tensor, ids: Tensor, routed: Tensor | None = None) -> Any:  # type: ignore[override]
        """With experts, also return the earlier routers' logits, `routed`, followed by this router's."""
        inputs = hidden_states, causal_mask(ids), _positions(ids)
        if not self.has_experts:
            return super().forward(*inputs)[0]
        logits = [] if routed is None else [routed]
        with self.mlp.register_forward_hook(lambda _, __, outputs: logits.append(outputs[1])):
            return super().forward(*inputs)[0], torch.cat(logits)


class _Blocks(Decoder):
    def __init__(self, plan: Plan, layout: Layout) -> None:
        nn.Module.__init__(self)
        self.config = plan.decoder
        indices = itertools.count()
        self.make_parts(plan.decoder, layout, lambda: Block(plan, layout, next(indices)))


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
        self.model, self.mixture = _Blocks(plan, layout), plan.mixture
        self.lm_head = self.model.lm_head
        del self.model.lm_head
        self.dropout = ParallelDropout(plan.decoder.hidden_dropout, layout.sequence_parallel)
        for path, module in self.named_modules():
            vars(module)["seed"] = zlib.crc32(f"{config.seed} {path}".encode())

    def logits(self, input_ids: Tensor, position_ids: Tensor | None = None) -> tuple[Tensor, Any]:
        """Return the logits, and those of all the routers if the loss needs them."""
        model, routed = self.model, None
        x = model.embed_tokens(input_ids)
        if hasattr(model, "embed_positions"):
            is_split = model.layout.sequence_parallel
            x = x + model.embed_positions(_learned_positions(input_ids, position_ids, is_split))
        x = self.dropout(x)
        for index, layer in enumerate(model.layers):
            x = (
                layer(x, input_ids, routed)
                if self.mixture and self.mixture.is_in_layer(index)
                else (layer(x, input_ids), routed)
            )
            x, routed = x[0], x[1] if self._balances() else None
        return self.lm_head(model.norm(x)), routed

    def _balances(self) -> bool:
        return bool(self.mixture and self.mixture.balancing_weight)

    def forward(self, input_ids: Tensor, labels: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """Return the loss. `labels` are already shifted."""
        logits, routed = self.logits(input_ids, position_ids)
        loss = untraced(self.model.cross_entropy)(logits, labels)
        if not self.mixture or routed is None:
            return loss
        sizes = self.mixture.settings.num_experts, self.mixture.settings.top_k
        return loss + self.mixture.balancing_weight * load_balancing_loss_func(routed, *sizes)


def initialise(plan: Plan, module: Any) -> None:
    """Initialise a module from its own seed, so that the model is the same at any degree and stage."""
    config, deviation = plan.config, plan.config.model.init_method_std
    is_scaled = config.model_source == "megatron" and config.model.use_scaled_init_method
    is_down = isinstance(module, StackedLinear) and module.splits["weight"].dim == 1
    if is_scaled and (is_down or isinstance(module, RowParallelLinear)):  # Each adds to the residual stream.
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

    def _balances(self) -> bool:
        return False

    def _loss(self, logits: Tensor, labels: Tensor, reference: Tensor) -> Tensor:
        context = grid.current().context
        totals = mappings.summed(-self.model.token_losses(logits, labels).sum(1), context)
        # The gradient is summed as well, since the optimizer averages it over these ranks.
        totals = mappings.copy_to_tensor_model_parallel_region(totals, context)
        if self.dpo:
            if (found := _log_probs.get()) is not None:
                found.append(totals.detach())
            return -functional.logsigmoid(self.dpo.kl_beta * _margins(totals - reference)).mean()
        means = totals / context.all_reduce((labels != IGNORED).sum(1).float()).clamp(min=1)
        log_odds = means - torch.log1p(-means.clamp(max=-1e-6).exp())  # A probability of 1 has infinite odds.
        return -(means[0::2] + self.orpo.beta * functional.logsigmoid(_margins(log_odds))).mean()

    def forward(self, input_ids: Tensor, labels: Tensor, reference: Tensor) -> Tensor:  # type: ignore[override]
        """Return the loss. `reference` has each answer's log-probability under the reference model."""
        return untraced(self._loss)(self.logits(input_ids)[0], labels, reference)
