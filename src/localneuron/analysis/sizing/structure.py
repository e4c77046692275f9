"""What a language model is made of, as far as its memory and time depend on it."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int  # The mean of a key's and a value's, where they differ.
    window: int | None = None  # The most positions that it caches and attends to.
    has_rotary: bool = True
    norms_heads: bool = False
    has_cache: bool = True  # Else it reads another layer's.

    def weights(self, width: int) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_size * width


class LatentAttention(NamedTuple):
    """Attention that caches one compressed vector for all its heads, so every core holds the whole cache."""

    heads: int
    key_size: int
    value_size: int
    latent_size: int  # Cached for each token.
    query_rank: int  # 0 if the queries are not compressed.
    up_size: int  # What each head expands from the latent.
    kv_rank: int

    def weights(self, width: int) -> int:
        queries = self.query_rank * width + (self.query_rank or width) * self.heads * self.key_size
        return (
            queries
            + width * self.latent_size
            + self.heads * (self.kv_rank * self.up_size + self.value_size * width)
        )


class Recurrence(NamedTuple):
    """A state-space, linear-attention or short-convolution block, whose state does not grow."""

    projected: int  # The outputs of its input projections.
    inner: int
    state_bytes: int  # For each sequence.
    state_size: int  # Numbers in the recurrent state, for each inner channel.

    def weights(self, width: int) -> int:
        return (self.projected + self.inner) * width


class Mlp(NamedTuple):
    inner: int
    is_gated: bool

    def weights(self, width: int) -> int:
        return (2 + self.is_gated) * self.inner * width


class Experts(NamedTuple):
    total: int
    active: int
    inner: int  # That of a gated MLP with as many weights.

    def weights(self, width: int) -> int:
        return self.total * (3 * self.inner + 1) * width


Shape = Attention | LatentAttention | Recurrence | Mlp | Experts


class Block(NamedTuple):
    """One residual branch of a layer."""

    shape: Shape
    is_quantized: bool = True  # If the model is.


class Layer(NamedTuple):
    blocks: tuple[Block, ...]
    other_weights: int = (
        0  # Beyond what the blocks' shapes imply: gates, indexers and the like. May be negative.
    )


@dataclass(frozen=True)
class Structure:
    """A language model. Layers that are alike are listed once, with their number."""

    model_type: str
    width: int
    vocabulary: int
    layers: tuple[tuple[Layer, int], ...]
    parameters: int
    is_tied: bool = False
    has_layer_norm: bool = False
    learned_positions: int = 0
    other_weights: int = 0  # Outside the layers, the embedding and the head: a vision tower, for one.
    positions: int | None = None  # The longest sequence that it was trained for.
    text_model_type: str = ""
    quantization: str = ""  # The checkpoint's format: fp8, int8, int4 or mxfp4.
    vision: "Vision | None" = None
    notes: tuple[str, ...] = field(default=(), compare=False)

    @property
    def depth(self) -> int:
        return sum(count for _, count in self.layers)

    @property
    def shapes(self) -> list[Shape]:
        return [block.shape for layer, _ in self.layers for block in layer.blocks]

    @property
    def active_parameters(self) -> int:
        """The parameters less the experts that a token does not use."""
        experts = [
            (x, count) for layer, count in self.layers for x, _ in layer.blocks if isinstance(x, Experts)
        ]
        return self.parameters - sum(
            count * (x.total - x.active) * 3 * x.inner * self.width for x, count in experts
        )


class Vision(NamedTuple):
    """A vision encoder. Its weights are among the language model's `other_weights`."""

    layers: Structure
    patch_size: int
    image_size: int
