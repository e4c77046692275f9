"""Attention, forward and backward."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.frontends.nki.core import dtypes
from localneuron.frontends.nki.core.indices import mgrid
from localneuron.frontends.nki.core.loop_index import concrete
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import psum, shared_hbm
from localneuron.frontends.nki.isa import arithmetic, copies, matrices
from localneuron.frontends.nki.kernel import jit, traced
from localneuron.frontends.nki.language import creation, loops, maths, movement
from localneuron.frontends.nki.language.creation import tile_size
from localneuron.kernels.errors import KernelError, listed

_TILE_SIZE = differences.IgnoredOption(
    "`attn_core_tile_size` of `FlashConfig`", "The built-in kernels choose their own tiles."
)
_OTHER_KERNELS = differences.NotBuilt(
    "`attention_isa_kernel`, but for `[Causal]AttentionMMSoftmaxMMWithoutSwap`",
    "The kernel is private, so only the variants that optimum-neuron calls are written.",
)
differences.Matched(
    "The built-in kernels take the SDK's arguments, and have instructions and times of their own."
)

_ROWS, _COLUMNS = tile_size.pmax, tile_size.gemm_moving_fmax
_KEYS = 4 * _COLUMNS  # That one step of the running softmax takes.
_MASKED = -3e38  # Finite, so that two of them cancel.
_F32 = np.float32


@dataclass(frozen=True)
class FlashConfig:
    seq_tile_size: int = 2048
    attn_core_tile_size: int = 256
    training: bool = True
    should_transpose_v: bool = False
    lse_dtype: str = ""


def _require(holds: bool, rule: str, **tensors: Tensor) -> None:
    if not holds:
        shapes = ", ".join(f"{name}{listed(x.shape)}" for name, x in tensors.items())
        raise KernelError(f"Invalid arguments for an attention kernel: {rule}", cause=f"it has {shapes}")


def spans(length: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + step, length)) for first in range(start, length, step))


def _length(span: slice) -> int:
    return span.stop - span.start


def _rows_of(x: Tensor, is_transposed: bool, dtype: Any) -> list[Tensor]:
    """Load a matrix of positions by features, in tiles of `_ROWS` positions."""
    if is_transposed:
        return [movement.load_transpose2d(x[:, s], dtype=dtype) for s in spans(x.shape[1], _ROWS)]
    return [movement.load(x[s, :], dtype=dtype) for s in spans(x.shape[0], _ROWS)]


def _columns_of(x: Tensor, is_transposed: bool, dtype: Any) -> list[Tensor]:
    """Load a matrix of positions by features, in tiles of features by `_KEYS` positions.

    One instruction's tiles must fit SBUF together, which those of a whole long sequence would not.
    """
    if is_transposed:
        return [movement.load(x[:, s], dtype=dtype) for s in spans(x.shape[1], _KEYS)]
    return [movement.load_transpose2d(x[s, :], dtype=dtype) for s in spans(x.shape[0], _KEYS)]


@dataclass
class _Head:
    """What the forward and backward kernels need to compute one head's attention weights."""

    keys: list[Tensor]  # From `_columns_of`.
    scale: float
    is_causal: bool
    dtype: Any
    bias: Tensor | None = None
    dropout: float = 0.0
    seed: Any = None  # A tile.
    number: int = 0
    sums: Any = _F32  # The type of scores, and of the sums that the gradient keeps.

    def seen_by(self, queries: slice) -> Iterator[slice]:
        count = sum(tile.shape[1] for tile in self.keys)
        return spans(min(count, queries.stop) if self.is_causal else count, _KEYS)

    def scores(self, q: Tensor, queries: slice, keys: slice) -> Tensor:
        scores = creation.ndarray((_length(queries), _length(keys)), self.sums)
        for part in spans(keys.stop, _COLUMNS, keys.start):
            here = slice(part.start - keys.start, part.stop - keys.start)
            scores[:, here] = arithmetic.tensor_scalar(
                matrices.nc_matmul(q, self.keys[keys.start // _KEYS][:, here]), np.multiply, self.scale
            )
            if self.bias is not None:
                scores[:, here] += movement.load(self.bias[queries, part])
            if self.is_causal and part.stop > queries.start + 1:
                row, column = mgrid[queries, part]
                scores[:, here] = copies.affine_select(row >= column, scores[:, here], _MASKED)
        return scores

    def dropped(self, tile: Tensor, queries: slice, keys: slice) -> Tensor:
        """Apply dropout, which drops the same elements for the same seed, head and position."""
        if not self.dropout:
            return tile
        place = (self.number * 4099 + queries.start // _ROWS) * 257 + keys.start // _KEYS
        creation.random_seed(maths.add(self.seed, place % 2**30))
        return maths.multiply(maths.dropout(tile, self.dropout), 1 / (1 - self.dropout), dtype=tile.dtype)


def _accumulate(total: Tensor, weights: Tensor, values: list[Tensor], keys: slice) -> None:
    """Add `weights @ values` to a tile in PSUM."""
    for group in spans(weights.shape[1], _COLUMNS):
        parts, rows = list(spans(group.stop, _ROWS, group.start)), weights.shape[0]
        turned = creation.ndarray((_ROWS, len(parts), rows), weights.dtype)
        for number, part in enumerate(parts):
            turned[: _length(part), number] = matrices.nc_transpose(weights[:, part])
        for number, part in enumerate(parts):
            tile = values[(keys.start + part.start) // _ROWS]
            total += matrices.nc_matmul(turned[: _length(part), number], tile[: _length(part)])


def _attend(
    head: _Head,
    q: list[Tensor],
    values: list[Tensor],
    out: Tensor,
    lse: Tensor | None = None,
    is_transposed: bool = False,
) -> None:
    """Compute one head's attention with an online softmax. `q` comes from `_columns_of`."""
    length, features = out.shape[::-1] if is_transposed else out.shape
    for number, queries in enumerate(spans(length, _ROWS)):
        rows, (block, first) = _length(queries), divmod(queries.start, _KEYS)
        peak, total = creation.full((rows, 1), _MASKED, _F32), creation.zeros((rows, 1), _F32)
        result = creation.zeros((rows, features), _F32)
        for keys in head.seen_by(queries):
            scores = head.scores(q[block][:, first : first + rows], queries, keys)
            earlier, peak = peak, maths.maximum(peak, maths.max(scores, 1))
            lowered, added = peak * -1, creation.ndarray((rows, 1), _F32)
            weights = arithmetic.activation_reduce(
                np.exp, scores, bias=lowered, reduce_op=np.add, reduce_res=added, dtype=head.dtype
            )
            product = creation.zeros(result.shape, _F32, buffer=psum)
            _accumulate(product, head.dropped(weights, queries, keys), values, keys)
            fade = arithmetic.activation(np.exp, earlier, bias=lowered)
            total, result = total * fade + added, result * fade + product
        result = maths.divide(result, total, dtype=out.dtype)
        if is_transposed:
            movement.store(out[:, queries], maths.copy(matrices.nc_transpose(result), dtype=out.dtype))
        else:
            movement.store(out[queries, :], result)
        if lse is not None:
            movement.store(lse[:rows, number], maths.log(total) + peak)


def _instances(*sizes: int) -> Iterator[tuple[int, ...]]:
    """Yield the leading indices that this instance computes: its own along the grid, and all others."""
    rank = min(loops.program_ndim(), len(sizes))
    own = tuple(concrete(loops.program_id(axis)) for axis in range(rank))
    return (own + rest for rest in np.ndindex(*sizes[rank:]))


def own_share() -> slice:
    """The items of a list that this instance computes, where the grid's instances take them in turn."""
    if not loops.program_ndim():
        return slice(None)
    return slice(concrete(loops.program_id(0)), None, loops.num_programs(0))


def _seed_tile(seed: Any, dropout_p: float) -> Tensor | None:
    if not dropout_p:
        return None
    _require(seed is not None and dropout_p < 1, "dropout needs a seed, and a probability below 1")
    return movement.load(seed.reshape(-1)[0], dtype=np.int32)


@jit
def flash_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seed: Any = None,
    logit_bias: Any = None,
    softmax_scale: float | None = None,
    use_causal_mask: bool = True,
    mixed_precision: bool = True,
    dropout_p: float = 0.0,
    config: FlashConfig | None = None,
) -> Any:
    """Attention over a grid of [batch, key heads]. `q` and `k` are (b, h, d, s), and `v` is (b, h, s, d).

    Gives (b, h, s, d), and in training also the log-sum-exp, as (b, h, 128, s / 128).
    """
    config = config or FlashConfig()
    if config.attn_core_tile_size != FlashConfig.attn_core_tile_size:
        _TILE_SIZE.note("attn_core_tile_size")
    (batch, heads, features, length), key_heads = q.shape, k.shape[1]
    expected = k.shape if config.should_transpose_v else (*k.shape[:2], k.shape[3], features)
    has_heads = features <= _ROWS and k.shape[::2] == (batch, features)
    _require(has_heads, "q and k must be (b, h, d <= 128, s)", q=q, k=k)
    _require(v.shape == expected and heads % key_heads == 0, f"v must be {listed(expected)}", q=q, k=k, v=v)
    _require(
        k.shape[3] % config.seq_tile_size == 0, f"the keys must be a multiple of {config.seq_tile_size}", k=k
    )
    dtype = dtypes.bfloat16 if mixed_precision else q.dtype
    out, lse = creation.ndarray((batch, heads, length, features), q.dtype, buffer=shared_hbm), None
    if config.training:
        lse_dtype = config.lse_dtype or (_F32 if mixed_precision else q.dtype)
        lse = creation.ndarray((batch, heads, _ROWS, math.ceil(length / _ROWS)), lse_dtype, buffer=shared_hbm)
    bias, group = None if logit_bias is None else logit_bias[0, 0], heads // key_heads
    for b, key_head in _instances(batch, key_heads):
        keys = _columns_of(k[b, key_head], True, dtype)
        values = _rows_of(v[b, key_head], config.should_transpose_v, dtype)
        for h in range(key_head * group, (key_head + 1) * group):
            scale, seeded = softmax_scale or features**-0.5, _seed_tile(seed, dropout_p)
            head = _Head(keys, scale, use_causal_mask, dtype, bias, dropout_p, seeded, b * heads + h)
            queries = _columns_of(q[b, h], True, dtype)
            _attend(head, queries, values, out[b, h], None if lse is None else lse[b, h])
    return out if lse is None else (out, lse)


def _backward(
    head: _Head, q: Tensor, k: Tensor, v: Tensor, o: Tensor, dy: Tensor, lse: Tensor, outs: list
) -> None:
    """Compute one head's gradients. All tensors are in HBM, as features by positions."""
    dtype, (features, count) = head.dtype, k.shape
    key_rows, values = _rows_of(k, True, dtype), _columns_of(v, True, dtype)
    blocks = {
        part.start: creation.zeros((features, 2, _length(part)), _F32) for part in spans(count, _COLUMNS)
    }
    for number, queries in enumerate(spans(q.shape[1], _ROWS)):
        q_columns, dy_columns = (movement.load(x[:, queries], dtype=dtype) for x in (q, dy))
        q_rows, dy_rows, o_rows = (movement.load_transpose2d(x[:, queries], dtype=dtype) for x in (q, dy, o))
        expected = maths.sum(maths.multiply(dy_rows, o_rows, dtype=head.sums), 1)
        lowered = movement.load(lse[: _length(queries), number], dtype=_F32) * -1
        dq = creation.zeros((_length(queries), features), head.sums)
        for keys in head.seen_by(queries):
            weights = arithmetic.activation(
                np.exp, head.scores(q_columns, queries, keys), bias=lowered, dtype=dtype
            )
            pulled = creation.ndarray(weights.shape, _F32)
            for part in spans(_length(keys), _COLUMNS):
                pulled[:, part] = matrices.nc_matmul(dy_columns, values[keys.start // _KEYS][:, part])
            centred = arithmetic.tensor_scalar(
                head.dropped(pulled, queries, keys),
                np.subtract,
                expected,
                op1=np.multiply,
                operand1=head.scale,
            )
            slopes, kept = maths.multiply(centred, weights, dtype=dtype), head.dropped(weights, queries, keys)
            product = creation.zeros(dq.shape, _F32, buffer=psum)
            _accumulate(product, slopes, key_rows, keys)
            dq += product
            for part in spans(_length(keys), _COLUMNS):
                block = blocks[keys.start + part.start][:, :, : _length(part)]
                block[:, 0] += matrices.nc_matmul(q_rows, slopes[:, part])
                block[:, 1] += matrices.nc_matmul(dy_rows, kept[:, part])
        movement.store(outs[0][:, queries], matrices.nc_transpose(maths.copy(dq, dtype=outs[0].dtype)))
    for part in spans(count, _COLUMNS):
        movement.store(outs[1][:, part], blocks[part.start][:, 0])
        movement.store(outs[2][:, part], blocks[part.start][:, 1])


@jit
def flash_attn_bwd(
    q_ref: Tensor,
    k_ref: Tensor,
    v_ref: Tensor,
    o_ref: Tensor,
    dy_ref: Tensor,
    lse_ref: Tensor,
    seed_ref: Any = None,
    logit_bias_ref: Any = None,
    use_causal_mask: bool = False,
    mixed_precision: bool = False,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of `flash_fwd` for q, k and v, over a grid of [batch, heads]. All are (b, h, d, s)."""
    batch, heads, features, _ = q_ref.shape
    is_alike = q_ref.shape == o_ref.shape == dy_ref.shape and k_ref.shape == v_ref.shape
    has_same_heads = k_ref.shape[:3] == q_ref.shape[:3]
    _require(is_alike and has_same_heads, "all must be (b, h, d, s)", q=q_ref, k=k_ref, v=v_ref, o=o_ref)
    outs = tuple(creation.ndarray(x.shape, x.dtype, buffer=shared_hbm) for x in (q_ref, k_ref, v_ref))
    bias = None if logit_bias_ref is None else logit_bias_ref[0, 0]
    for b, h in _instances(batch, heads):
        scale, seeded = softmax_scale or features**-0.5, _seed_tile(seed_ref, dropout_p)
        keys, sums = _columns_of(k_ref[b, h], True, k_ref.dtype), _F32 if mixed_precision else q_ref.dtype
        head = _Head(keys, scale, use_causal_mask, q_ref.dtype, bias, dropout_p, seeded, b * heads + h, sums)
        q, k, v, o, dy, lse = (x[b, h] for x in (q_ref, k_ref, v_ref, o_ref, dy_ref, lse_ref))
        _backward(head, q, k, v, o, dy, lse, [out[b, h] for out in outs])
    return outs


def _small_heads(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, is_mixed: bool, is_k_transposed: bool
) -> Tensor:
    batch, features, length = q.shape
    expected = q.shape if is_k_transposed else v.shape
    _require(
        v.shape == (batch, length, features) and k.shape == expected, "their shapes disagree", q=q, k=k, v=v
    )
    dtype, out = dtypes.bfloat16 if is_mixed else _F32, creation.ndarray(v.shape, q.dtype, buffer=shared_hbm)
    for (b,) in _instances(batch):
        keys = _columns_of(k[b], is_k_transposed, dtype)
        # The scale is that of Stable Diffusion's heads of 64, whatever the size of these.
        head = _Head(keys, 0.125, is_causal, dtype)
        _attend(head, _columns_of(q[b], True, dtype), _rows_of(v[b], False, dtype), out[b])
    return out


@jit
def fused_self_attn_for_SD_small_head_size(
    q_ref: Tensor, k_ref: Tensor, v_ref: Tensor, use_causal_mask: bool = False, mixed_precision: bool = True
) -> Tensor:
    """Attention over a grid of [batch]. `q_ref` is (b, d, s). The others and the result are (b, s, d)."""
    return _small_heads(q_ref, k_ref, v_ref, use_causal_mask, mixed_precision, is_k_transposed=False)


@jit
def allocated_fused_self_attn_for_SD_small_head_size(
    q_ref: Tensor, k_ref: Tensor, v_ref: Tensor, use_causal_mask: bool = False, mixed_precision: bool = True
) -> Tensor:
    """Attention over a grid of [batch]. `q_ref` and `k_ref` are (b, d, s), and `v_ref` is (b, s, d)."""
    return _small_heads(q_ref, k_ref, v_ref, use_causal_mask, mixed_precision, k_ref.shape == q_ref.shape)


@traced
def attention_isa_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    out: Tensor,
    kernel_name: str = "AttentionMMSoftmaxMMWithoutSwap",
) -> None:
    """Attention that writes to `out`. `q` and `k` are (b, d, s), and `v` is (b, s, d).

    `out` is (b, s, d) or (b, d, s). If it is square, only the causal kernel takes it for the second.
    """
    if kernel_name not in ("AttentionMMSoftmaxMMWithoutSwap", "CausalAttentionMMSoftmaxMMWithoutSwap"):
        raise _OTHER_KERNELS.error(
            f"The kernel {kernel_name!r} is not built",
            cause="only [Causal]AttentionMMSoftmaxMMWithoutSwap is",
        )
    (batch, features, length), is_causal = q.shape, kernel_name.startswith("Causal")
    agree = k.shape[:2] == q.shape[:2] and v.shape == (batch, k.shape[2], features)
    _require(agree and features <= _ROWS, "q and k must be (b, d <= 128, s), and v (b, s, d)", q=q, k=k, v=v)
    _require(out.shape in (q.shape, (batch, length, features)), "out must have q's sizes", q=q, out=out)
    is_transposed = out.shape == q.shape and (is_causal or length != features)
    for b in range(batch)[own_share()]:
        head = _Head(_columns_of(k[b], True, k.dtype), scale, is_causal, q.dtype)
        queries, values = _columns_of(q[b], True, q.dtype), _rows_of(v[b], False, q.dtype)
        _attend(head, queries, values, out[b], is_transposed=is_transposed)
