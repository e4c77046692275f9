"""One tensor-parallel rank's part of a model, built from the layers of our NxD Inference and NxD Training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron.analysis.sizing import structure
from localneuron.analysis.sizing.flash import FlashAttention
from localneuron.analysis.sizing.quantization import Precision
from localneuron.analysis.sizing.structure import Structure
from localneuron.libraries.decoder.attention import causal_mask
from localneuron.libraries.decoder.config import DecoderConfig, Family
from localneuron.libraries.decoder.heads import share
from localneuron.libraries.decoder.kv_cache import LayerKVCache, Step
from localneuron.libraries.decoder.layout import SEQUENCE, Layout
from localneuron.libraries.decoder.mlp import EXPERT_BLOCK, Mlp, MoeMlp
from localneuron.libraries.decoder.model import Decoder, select_token
from localneuron.libraries.decoder.projection import columns, quantize
from localneuron.libraries.nxd import grid, mappings
from localneuron.libraries.nxd.layers import ColumnParallelLinear, RowParallelLinear
from localneuron.libraries.nxd.recomputation import checkpoint

_SCAN_CHUNK = 64  # Tokens that a recurrence handles as one matrix, as its published kernels do.
_SCAN_HEAD = 128


def _config(model: Structure, family: Family, **sizes: Any) -> DecoderConfig:
    usual: dict[str, Any] = {
        "heads": 1,
        "kv_heads": 1,
        "head_size": 1,
        "mlp_width": 1,
        "positions": model.learned_positions,
    }
    family = replace(family, has_layer_norm=model.has_layer_norm)
    return DecoderConfig(
        family, 0, model.width, vocabulary=model.vocabulary, is_tied=model.is_tied, **usual | sizes
    )


def _degree() -> int:
    return grid.current().tensor.size()


class _Pass:
    """The inputs that all the layers of one graph share, and the new state that they leave."""

    def __init__(self, positions: Tensor, is_prefill: bool, keeps_scores: bool = False) -> None:
        self.positions, self.is_prefill = positions, is_prefill
        self.mask = causal_mask(positions)
        if keeps_scores:  # Attention recomputes its scores only under a mask that it knows to be causal.
            self.mask = self.mask.view_as(self.mask)
        self.states: list[Tensor] = []
        self._steps: dict[int, Step] = {}

    def cache(self, caches: Sequence[Tensor]) -> LayerKVCache:
        length, rows = caches[0].shape[2], torch.arange(len(self.positions), device=self.positions.device)
        step = self._steps.setdefault(length, Step(self.positions[:, :length], None, length, rows))
        return LayerKVCache(step, caches, caches[0].dtype)


class _Branch(nn.Module):
    """A residual branch. `states` are its tensors that last from one call to the next."""

    def __init__(self) -> None:
        super().__init__()
        self.states = nn.ParameterList()

    def hold(self, batch: int, length: int, dtype: torch.dtype) -> int:
        """Make the state of `batch` sequences, and return its bytes."""
        self.states.extend(
            nn.Parameter(torch.empty(batch, *x, dtype=dtype), False) for x in self.state_shapes(length)
        )
        return sum(x.nbytes for x in self.states)

    def state_shapes(self, length: int) -> list[tuple[int, ...]]:
        return []


class _Attention(_Branch):
    def __init__(self, shape: structure.Attention, model: Structure, layout: Layout) -> None:
        super().__init__()
        family = Family(learns_positions=not shape.has_rotary, norms_queries=shape.norms_heads)
        config = _config(
            model,
            family,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size + shape.head_size % 2,
        )
        self.shape, self.attention = shape, FlashAttention(shape.window).configure(config, layout)

    def state_shapes(self, length: int) -> list[tuple[int, ...]]:
        return [
            (
                self.attention.num_key_value_heads,
                min(length, self.shape.window or length),
                self.attention.head_dim,
            )
        ] * 2

    def hold(self, batch: int, length: int, dtype: torch.dtype) -> int:
        return super().hold(batch, length, dtype) * self.shape.has_cache

    def forward(self, x: Tensor, run: _Pass) -> Tensor:
        if not self.states:
            return self.attention(x, run.mask, run.positions)[0]
        past = run.cache(list(self.states))
        if run.is_prefill:
            y, new = self.attention(x, run.mask, run.positions)
            past.write(*(each[:, :, -past.step.length :] for each in new))
        else:
            y = self.attention(x, None, run.positions, past)[0]
        run.states += past.caches
        return y


class _LatentAttention(_Branch):
    """Prefill expands the latents to keys and values. Decode folds that matrix into queries and outputs."""

    def __init__(self, shape: structure.LatentAttention, model: Structure, layout: Layout) -> None:
        super().__init__()
        self.shape, self.heads, self.core = shape, share(shape.heads, _degree()), FlashAttention()
        heads, self.is_sequence_parallel = self.heads * _degree(), layout.sequence_parallel
        self.down = nn.Linear(model.width, shape.query_rank + shape.latent_size, False, dtype=layout.dtype)
        self.queries = layout.column(shape.query_rank or model.width, heads * shape.key_size, False)
        self.up = nn.Parameter(torch.empty(self.heads, shape.kv_rank, shape.up_size, dtype=layout.dtype))
        self.out = layout.row(heads * shape.value_size, model.width, False)

    def state_shapes(self, length: int) -> list[tuple[int, ...]]:
        return [(1, length, self.shape.latent_size)]

    def forward(self, x: Tensor, run: _Pass) -> Tensor:
        shape, down = self.shape, self.down(x)
        q = (
            self.queries(down[..., : shape.query_rank] if shape.query_rank else x)
            .unflatten(-1, (self.heads, -1))
            .transpose(1, 2)
        )
        latent = down[..., shape.query_rank :]
        if self.is_sequence_parallel:
            latent = mappings.gather_from_sequence_parallel_region(
                latent, SEQUENCE, process_group=grid.current().tensor
            )
        latent, keys = latent[:, None], shape.up_size - shape.value_size
        if self.states:
            past = run.cache(list(self.states))
            past.write(latent)
            run.states += past.caches
        if run.is_prefill:
            expanded, size = latent[..., : shape.kv_rank] @ self.up, (shape.key_size + shape.value_size) // 2
            k, v = (_resized(each, size) for each in expanded.split([keys, shape.value_size], -1))
            mixed = self.core._prefill_attention(_resized(q, size)[:, :, None], k, v, run.mask)[:, :, 0]
            mixed = _resized(mixed, shape.value_size)
        else:
            q = _resized(
                torch.einsum("bhtd,hrd->bhtr", q[..., :keys], self.up[..., :keys]), shape.latent_size
            )
            mixed = self.core._attend(q[:, None], past[0], past[0], past.step.earlier, run.positions)[:, 0]
            mixed = torch.einsum("bhtr,hrd->bhtd", mixed[..., : shape.kv_rank], self.up[..., keys:])
        return self.out(mixed.transpose(1, 2).flatten(2))


def _resized(x: Tensor, size: int) -> Tensor:
    return x[..., :size] if size <= x.shape[-1] else functional.pad(x, (0, size - x.shape[-1]))


class _Recurrence(_Branch):
    """Decode updates the state once. Prefill attends within chunks, and passes a state between them."""

    def __init__(self, shape: structure.Recurrence, model: Structure, layout: Layout) -> None:
        super().__init__()
        self.shape, self.inner = shape, share(shape.inner, _degree())
        self.projection = layout.column(model.width, shape.projected, False)
        self.out = layout.row(shape.inner, model.width, False)

    def hold(self, batch: int, length: int, dtype: torch.dtype) -> int:
        super().hold(batch, length, torch.float32)
        return batch * share(self.shape.state_bytes, _degree())

    def state_shapes(self, length: int) -> list[tuple[int, ...]]:
        return [(self.inner, self.shape.state_size)]

    def forward(self, x: Tensor, run: _Pass) -> Tensor:
        projected, size = functional.silu(self.projection(x)), self.shape.state_size
        values, gate, keys = (
            _resized(projected, self.inner),
            _resized(projected.flip(-1), self.inner),
            _resized(projected, size),
        )
        if run.is_prefill:
            tokens, heads = projected.shape[1], share(self.inner, _SCAN_HEAD)
            v, k = (
                functional.pad(each, (0, 0, 0, -tokens % _SCAN_CHUNK)).unflatten(1, (-1, _SCAN_CHUNK))
                for each in (values, keys)
            )
            v = _resized(v, heads * share(self.inner, heads)).unflatten(-1, (heads, -1)).transpose(2, 3)
            k = k[:, :, None] * v[..., :1]  # Each head has its own decay.
            states = (v.mT @ k).float().cumsum(1)
            mixed = (k @ k.mT).exp() @ v + k @ states.to(k.dtype).mT
            y = mixed.transpose(2, 3).flatten(3).flatten(1, 2)[:, :tokens, : self.inner]
            state = states[:, -1].flatten(1, 2)[:, : self.inner]
        else:
            state = self.states[0] * gate.mT + values.mT * keys
            y = (state * keys).sum(-1)[:, None].to(x.dtype)
        run.states += [state] * len(self.states)
        return self.out(y * gate)


class _Mlp(_Branch):
    def __init__(self, shape: structure.Mlp, model: Structure, layout: Layout) -> None:
        super().__init__()
        self.mlp = Mlp(_config(model, Family(is_gated=shape.is_gated), mlp_width=shape.inner), layout)

    def forward(self, x: Tensor, run: _Pass) -> Tensor:
        return self.mlp(x)


class _Experts(_Branch):
    def __init__(self, shape: structure.Experts, model: Structure, layout: Layout) -> None:
        super().__init__()
        self.mlp = MoeMlp(
            _config(model, Family(), mlp_width=shape.inner, experts=shape.total, active_experts=shape.active),
            layout,
        )

    def forward(self, x: Tensor, run: _Pass) -> Tensor:
        # Shapes are static, so the libraries' kernel has room for one partly filled block for each expert.
        padding = self.mlp.count * EXPERT_BLOCK / (run.positions.numel() * self.mlp.active)
        self.mlp.layout = replace(self.mlp.layout, capacity_factor=1 + padding, is_blockwise=True)
        return self.mlp(x)


_BRANCHES: dict[type, Any] = {
    structure.Attention: _Attention,
    structure.LatentAttention: _LatentAttention,
    structure.Recurrence: _Recurrence,
    structure.Mlp: _Mlp,
    structure.Experts: _Experts,
}


class _Adapted(nn.Module):
    """A frozen parallel layer with a LoRA adapter."""

    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        self.base, (outputs, inputs) = base, base.weight.shape
        self.down, self.up = (
            nn.Linear(i, o, False, dtype=base.weight.dtype) for i, o in ((inputs, rank), (rank, outputs))
        )

    def forward(self, x: Tensor) -> Tensor:
        low, group = self.down(x), grid.current().tensor
        if self.base.sequence_parallel_enabled and isinstance(self.base, RowParallelLinear):
            low = mappings.reduce_scatter_to_sequence_parallel_region(low, SEQUENCE, group)
        elif self.base.sequence_parallel_enabled:
            low = mappings.gather_from_sequence_parallel_region(low, SEQUENCE, process_group=group)
        return self.base(x) + self.up(low)


class _Layer(nn.Module):
    def __init__(
        self, layer: structure.Layer, model: Structure, layout: Layout, precision: Precision
    ) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleList(
            _BRANCHES[type(x.shape)](x.shape, model, layout) for x in layer.blocks
        )
        self.norms = nn.ModuleList(layout.norm(_config(model, Family())) for _ in layer.blocks)
        # Weights that no block accounts for are read like one more projection.
        outputs = layer.other_weights // model.width
        self.other = nn.ModuleList(
            [layout.column(model.width, outputs, False)] if outputs >= _degree() else []
        )
        self.uncounted = (layer.other_weights - outputs * model.width * len(self.other)) / _degree()
        if precision.is_quantized:
            chosen = [
                branch
                for block, branch in zip(layer.blocks, self.branches, strict=True)
                if block.is_quantized
            ]
            for module in [*chosen, *[self.other] * (len(chosen) == len(self.branches))]:
                quantize(module, precision.stored, per_channel=True, exempt=None)

    def forward(self, x: Tensor, run: _Pass) -> Tensor:
        for other in self.other:
            x = x * columns(x, other)[0][:, : x.shape[1]].sum(-1, keepdim=True)
        for norm, branch in zip(self.norms, self.branches, strict=True):
            x = x + branch(norm(x), run)
        return x


class Rank(nn.Module):
    """The embedding, the given layers and the head. Make it on the meta device, under `recording_as`."""

    def __init__(
        self, model: Structure, layers: Sequence[structure.Layer], precision: Precision, layout: Layout
    ) -> None:
        super().__init__()
        self.precision = precision
        self.ends = Decoder(_config(model, Family(learns_positions=bool(model.learned_positions))), layout)
        self.layers: Any = nn.ModuleList(_Layer(layer, model, layout, precision) for layer in layers)
        uncounted: list[Any] = [layer.uncounted for layer in self.layers]
        self.uncounted = model.other_weights / _degree() + sum(uncounted)

    def weight_bytes(self) -> int:
        states = set(self.states())
        packing = self.precision.bits / 8
        held = sum(
            x.nbytes * (packing if x.itemsize == 1 else 1) for x in self.parameters() if x not in states
        )
        return round(held + self.uncounted * self.precision.dtype.itemsize)

    def hold(self, batch: int, length: int) -> int:
        """Make the KV caches and recurrent states, and return their bytes."""
        return sum(
            x.hold(batch, length, self.precision.dtype) for layer in self.layers for x in layer.branches
        )

    def states(self) -> list[Tensor]:
        return [x for layer in self.layers for branch in layer.branches for x in branch.states]

    def add_adapters(self, rank: int) -> None:
        """Freeze the weights, and adapt every projection of the layers except the experts'."""
        self.requires_grad_(False)
        for name, module in list(self.layers.named_modules()):
            if isinstance(module, ColumnParallelLinear | RowParallelLinear):
                self.layers.set_submodule(name, _Adapted(module, rank))

    def forward(self, ids: Tensor, positions: Tensor) -> list[Tensor]:
        """Serve one step, and return the tokens, which are sampled on the device, and the new states."""
        run = _Pass(positions, is_prefill=ids.shape[1] > 1)
        x = self.ends.embed(ids, positions)
        for layer in self.layers:
            x = layer(x, run)
        x = select_token(x, positions[:, -1]) if run.is_prefill else x
        return [self.ends.gathered_logits(self.ends.norm(x)).argmax(-1), *run.states]

    def loss(self, recompute: str, ids: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        run = _Pass(positions, is_prefill=True, keeps_scores=recompute == "none")
        x = self.ends.embed(ids, positions)
        for layer in self.layers:
            x = checkpoint(layer, x, run) if recompute == "full" else layer(x, run)
        return self.ends.cross_entropy(self.ends.lm_head(self.ends.norm(x)), labels)
