"""What each instruction computes, and how undefined elements spread through it.

An operation gets the `EngineState`, the values of its sources and then its parameters. It returns a value
for each destination, before rounding. Integer results of a bit-exact operation are `Bits`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from localneuron.kernels import functions, microscaling
from localneuron.kernels.functions import BITVEC, IDENTITIES, fp32
from localneuron.kernels.ir import SCALAR, Affine, Condition, Instruction
from localneuron.kernels.memory import evaluate, holds
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.scratchpads import GPSIMD_CORES, QUADRANT

Array = np.ndarray
RESET, REDUCE = 1, 2  # The bits of a command to an engine's accumulators.
UNCHANGED = 255  # In a shuffle's mask.
_GROUP = PARTITIONS // GPSIMD_CORES
_WIDEST_GATHER = 32  # Elements for one index.
_FUNCTIONS = functions.ACTIVATIONS | functions.DERIVED | functions.LATER_ACTIVATIONS
_IDENTITIES = IDENTITIES | {"abs_max": 0, "abs_min": np.inf}


class Bits(NamedTuple):
    """Integers that are truncated to the destination's width, and not converted through fp32."""

    values: Array


@dataclass
class EngineState:
    """The engines' state, and what an operation may ask about the instruction that is running."""

    random: np.random.Generator
    accumulators: dict[str, Array] = field(default_factory=dict)
    instruction: Instruction = field(init=False)
    keep: Array | None = None
    rank: int = 0
    seeds: Array | None = None  # What the generator was last started from, until it is used.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.instruction.dsts[0].shape  # type: ignore[union-attr]


def _rows(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _free_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(1, x.ndim))


def _accumulated(state: EngineState, result: Array, op: str | None, command: int) -> Array | None:
    """Reduce each partition of `result` into the engine's accumulators, and return those."""
    if op is None:
        return None
    engine, rows = state.instruction.engine, len(result)
    if command & RESET or engine not in state.accumulators:
        state.accumulators[engine] = np.full(PARTITIONS, _IDENTITIES[op], np.float32)
    registers = state.accumulators[engine]
    if command & REDUCE:
        reduced = functions.reduce(op, result, _free_axes(result), state.keep).reshape(rows)
        is_first = command & RESET
        registers[:rows] = reduced if is_first else functions.apply(op, registers[:rows], reduced)
    return registers[:rows, None].copy()


def _copy(state: EngineState, x: Array, is_exact: bool = False, *_: Any) -> Array:
    return fp32(x) if state.instruction.engine == SCALAR and not is_exact else x


def _fill(state: EngineState, value: Any) -> Array | Bits:
    return fp32(value) if isinstance(value, float) else Bits(np.asarray(value, np.int64))


def _step(op: str, x: Any, y: Any, reverse: bool, is_exact: bool) -> Array:
    x, y = (y, x) if reverse and op not in functions.UNARY else (x, y)
    if is_exact:
        return functions.EVERY_ARITHMETIC[op](np.asarray(x, np.int64), np.asarray(y, np.int64))
    return functions.apply(op, x, y)


def _arithmetic(
    state: EngineState,
    x: Any,
    a: Any,
    b: Any,
    op0: str,
    swap0: bool,
    op1: str | None,
    swap1: bool,
    is_exact: bool,
) -> Array | Bits:
    result = _step(op0, x, a, swap0, is_exact)
    if op1:
        result = _step(op1, result, b, swap1, is_exact)
    return Bits(result) if is_exact or op0 in BITVEC else result


def _arithmetic_reduce(
    state: EngineState, x: Array, a: Any, op: str, swap: bool, reduction: str, command: int = RESET | REDUCE
) -> tuple:
    result = _step(op, x, a, swap, False)
    return result, _accumulated(state, result, reduction, command)


def _load_accumulators(state: EngineState, x: Any) -> tuple:
    x = fp32(x).reshape(-1)
    state.accumulators[state.instruction.engine] = np.resize(x, PARTITIONS)
    return ()


def _cumulative(state: EngineState, x: Array, a: Any, op0: str, op1: str, command: int) -> Array:
    _accumulated(state, x, op1, command & RESET)
    registers, terms = state.accumulators[state.instruction.engine], fp32(functions.apply(op0, x, a))
    if op1 == "subtract":  # Each element less the result before it, so the signs alternate.
        signs = fp32(-1) ** np.arange(1, x.shape[1] + 1, dtype=np.float32)
        result = np.cumsum(np.hstack([registers[: len(x), None], terms * signs]), 1)[:, 1:] * signs
    else:
        result = getattr(np, op1).accumulate(np.hstack([registers[: len(x), None], terms]), 1)[:, 1:]
    registers[: len(x)] = result[:, -1]
    return result


def _scalar(state: EngineState, x: Any, y: Any, op: str) -> Bits:
    """Compute on a sequencer's integers, which wrap. Division rounds towards zero."""
    x, y = (np.asarray(v).astype(np.int64).reshape(-1) for v in (x, y))
    if op == "divide":
        return Bits((x - np.fmod(x, y)) // y)
    if op == "right_shift":
        x = x & 2**32 - 1
    return Bits(x if op == "bypass" else getattr(np, op)(x, y))


def activation_input(x: Any, scale: Any, bias: Any) -> Array:
    x = fp32(x)
    if isinstance(scale, np.ndarray) or scale != 1:
        x = x * fp32(scale)
    return x if bias is None else x + fp32(bias)


def _activation(
    state: EngineState, x: Array, scale: Any, bias: Any, name: str, op: str | None, command: int
) -> tuple:
    result = _FUNCTIONS[name](activation_input(x, scale, bias))
    return result, _accumulated(state, result, op, command)


def _reduce(state: EngineState, x: Array, op: str, axes: tuple[int, ...], factor: float) -> Array | Bits:
    result = functions.reduce(op, x, axes, state.keep)
    return Bits(result) if op in BITVEC else result if factor == 1 else fp32(result) * fp32(factor)


def _scan(
    state: EngineState, a: Array, b: Array, start: Any, op0: str, swap0: bool, op1: str, swap1: bool
) -> Array:
    first, second = functions.EVERY_ARITHMETIC[op0], functions.EVERY_ARITHMETIC[op1]
    xs, ys = np.ascontiguousarray(fp32(_rows(a)).T), np.ascontiguousarray(fp32(_rows(b)).T)
    carry, result = fp32(start).reshape(-1), np.empty_like(xs)
    if (op0, op1) == ("multiply", "add"):  # The usual recurrence, with the fewest calls for each column.
        for x, y, out in zip(xs, ys, result, strict=True):
            carry = np.add(np.multiply(x, carry, out), y, out)
        return result.T
    for column, (x, y) in enumerate(zip(xs, ys, strict=True)):
        partial = first(carry, x) if swap0 else first(x, carry)
        result[column] = second(y, partial) if swap1 else second(partial, y)
        carry = result[column]
    return result.T


def _matmul(state: EngineState, stationary: Array, moving: Array, *_: Any) -> Array:
    return _rows(fp32(stationary)).T @ _rows(fp32(moving))


def _transpose(state: EngineState, x: Array, identity: Array | None = None) -> Array:
    """Transpose bit for bit. Each column of `identity` picks the row that has its one."""
    return _rows(x).T if identity is None else _rows(x).T[:, fp32(_rows(identity)).argmax(0)]


def _pattern(state: EngineState, offset: Any, steps: tuple[int, ...], shape: tuple[int, ...]) -> Bits:
    values = evaluate((int(np.asarray(offset).item()), steps), shape)
    return Bits(_rows(np.broadcast_to(values, shape)).astype(np.int32))


def _pattern_select(state: EngineState, x: Array, other: Any, offset: Any, op: str, *pattern: Any) -> Array:
    return np.where(functions.ARITHMETIC[op](_pattern(state, offset, *pattern).values, 0), x, fp32(other))


def _iota(state: EngineState, form: Affine) -> Array | Bits:
    return Bits(evaluate(form, state.shape))


def _affine_select(state: EngineState, x: Array, other: float, condition: Condition) -> Array:
    return np.where(holds(condition, state.shape), fp32(x), fp32(other))


def _range_select(
    state: EngineState, x: Array, low: Array, high: Array, op0: str, op1: str, start: int, command: int
) -> tuple:
    places = fp32(start + np.arange(x[0].size)).reshape(1, *x.shape[1:])
    chosen = functions.apply(op0, places, low) & functions.apply(op1, places, high)
    result = np.where(chosen, fp32(x), np.finfo(np.float32).min)
    return result, _accumulated(state, result, "maximum", command)


def _select(state: EngineState, predicate: Array, x: Any, y: Any) -> Array:
    like = next((v.dtype for v in (x, y) if isinstance(v, np.ndarray)), None)
    is_alike = like is not None and all(
        v.dtype == like if isinstance(v, np.ndarray) else isinstance(v, int) and like.kind in "iu"
        for v in (x, y)
    )
    x, y = (np.asarray(v).astype(like if is_alike else np.float32, copy=False) for v in (x, y))
    return np.where(predicate != 0, x, y)


def _seed(state: EngineState, seed: Any) -> tuple:
    state.random = np.random.default_rng(int(np.asarray(seed).flat[0]) % 2**32)
    return ()


def _random_bits(state: EngineState) -> Bits:
    state.seeds = None
    return Bits(state.random.integers(2**32, size=state.shape))


def _uniform(state: EngineState, low: Any, high: Any) -> Array:
    state.seeds = None
    return fp32(low) + _rows(state.random.random(state.shape, np.float32)) * (fp32(high) - fp32(low))


def _set_random_state(state: EngineState, seeds: Array) -> tuple:
    state.seeds, state.random = seeds.copy(), np.random.default_rng(seeds.ravel().tolist())
    return ()


def _random_state(state: EngineState) -> Array | None:
    """Return words from which the generator goes on, both now and after `_set_random_state`."""
    if state.seeds is None or state.seeds.size != np.prod(state.shape):
        _set_random_state(state, _random_bits(state).values.astype(np.uint32))
    return state.seeds


def _dropout(state: EngineState, x: Array, probability: Any) -> Array:
    return np.where(state.random.random(x.shape, np.float32) < fp32(probability), np.zeros((), x.dtype), x)


def _bn_stats(state: EngineState, x: Array) -> Array:
    x, columns = fp32(_rows(x)), []
    for half in (x[:, ::2], x[:, 1::2]):
        mean = half.sum(1) / max(half.shape[1], 1)
        columns += [np.full(len(x), half.shape[1]), mean, np.square(half - mean[:, None]).sum(1)]
    return fp32(np.stack(columns, 1))


def _bn_aggr(state: EngineState, x: Array) -> Array:
    counts, means, spreads = np.moveaxis(fp32(x).reshape(len(x), -1, 3), 2, 0)
    total = counts.sum(1)
    mean = (counts * means).sum(1) / total
    return np.stack([mean, (spreads + counts * np.square(means - mean[:, None])).sum(1) / total], 1)


def _gather(state: EngineState, x: Array, indices: Array) -> Array:
    """Gather within each partition. An index out of range wraps here, and gives garbage on the device."""
    return np.take_along_axis(_rows(x), _rows(indices).astype(np.int64) % x[0].size, 1)


def _local_gather(state: EngineState, x: Array, indices: Array, width: int, count: int) -> Array:
    by_group = _rows(indices).reshape(-1, _GROUP, indices[0].size).transpose(0, 2, 1)
    starts = np.repeat(_rows(by_group)[:, :count].astype(np.int64), _GROUP, 0)
    return _gather(state, x, starts[:, :, None] + np.arange(width))


def _max8(state: EngineState, x: Array) -> Array:
    x = fp32(_rows(x))
    return np.sort(np.pad(x, ((0, 0), (0, max(8 - x.shape[1], 0))), constant_values=-np.inf))[:, :-9:-1]


def _match8(x: Array, wanted: Array, missing: int = 0) -> tuple[Array, Array]:
    """Return the matched elements and their positions. A repeated value matches its next occurrence."""
    x, wanted, rows = fp32(_rows(x)), fp32(_rows(wanted)), np.arange(len(x))
    taken, places = np.zeros(x.shape, bool), np.zeros(wanted.shape, np.int64)
    for column in range(wanted.shape[1]):
        matches = (x == wanted[:, column, None]) & ~taken
        first = matches.argmax(1)
        places[:, column] = np.where(matches[rows, first], first, missing)
        taken[rows, first] |= matches[rows, first]
    return taken, places


def _find_index8(state: EngineState, x: Array, wanted: Array) -> Bits:
    return Bits((fp32(_rows(x))[:, None, :] == fp32(_rows(wanted))[:, :, None]).argmax(2))


def _match_replace8(state: EngineState, x: Array, wanted: Array, replacement: float) -> tuple:
    taken, places = _match8(x, wanted)
    return np.where(taken, fp32(replacement), fp32(_rows(x))), Bits(places)


def _replace8(state: EngineState, x: Array, wanted: Array, replacement: float) -> tuple:
    """Match the values from the last to the first. One that is not found gets all ones."""
    taken, places = _match8(x, wanted[:, ::-1], -1)
    return np.where(taken, fp32(replacement), fp32(x)), Bits(places[:, ::-1])


def _snake(x: Array, group: int = _GROUP) -> Array:
    """Read each `group` partitions column by column, into one row."""
    return _rows(x.reshape(-1, min(group, len(x)), x.shape[1]).transpose(0, 2, 1))


def _shared_indices(state: EngineState, indices: Array, group: int) -> Bits:
    return Bits(_snake(indices, group).repeat(group, 0)[: state.shape[0], : state.shape[1]])


def _topk(state: EngineState, x: Array, count: int, descends: bool) -> tuple:
    values = fp32(_snake(x)[:, :count])
    places = np.argsort(-values, 1, kind="stable")[:, : np.prod(state.shape[1:])][:, :: 1 if descends else -1]
    return np.take_along_axis(values, places, 1).repeat(_GROUP, 0), Bits(places.repeat(_GROUP, 0))


def _nonzero(state: EngineState, x: Array, offset: int, padding: int) -> Bits:
    places = np.flatnonzero(x)
    return Bits(np.concatenate([places + offset, np.full(x.size - len(places), padding), [len(places)]]))


def _sequence_bounds(state: EngineState, ids: Array) -> Bits:
    ids = ids.ravel()
    is_first = np.concatenate([[True], ids[1:] != ids[:-1]])
    edges, segment = np.append(np.flatnonzero(is_first), len(ids)), np.cumsum(is_first) - 1
    return Bits(np.where(ids == 0, [[len(ids)], [-1]], [edges[segment], edges[segment + 1]]))


def _shuffle(state: EngineState, x: Array, old: Array, order: tuple[int, ...]) -> Array:
    result = _rows(old).copy()
    for row in range(len(old)):
        wanted = order[row % QUADRANT]
        if wanted != UNCHANGED and (origin := row - row % QUADRANT + wanted) < len(x):
            result[row] = x[origin].reshape(-1)
    return result


def _print(state: EngineState, x: Any, prefix: str) -> tuple:
    print(prefix, fp32(x) if isinstance(x, np.ndarray) and x.dtype.kind == "V" else x, sep="\n")
    return ()


# How undefined elements spread. Each rule gets the state, the sources' values, and their flags.

Flags = list[Array]


def _each(state: EngineState, values: list, flags: Flags) -> Array:
    result = flags[0]
    for other in flags[1:]:
        result = result | other
    return result


def _by_row(state: EngineState, values: list, flags: Flags) -> Array:
    rows = _each(state, values, [np.asarray(_rows(flag).any(1)) for flag in flags if flag.ndim])
    return rows.reshape(-1, *[1] * (len(state.shape) - 1))


def _moved(state: EngineState, values: list, flags: Flags) -> Array:
    instruction = state.instruction
    return OPERATIONS[instruction.op].compute(state, *flags, *instruction.params) != 0


def _gathered(state: EngineState, values: list, flags: Flags) -> Array:
    instruction = state.instruction
    return OPERATIONS[instruction.op].compute(state, flags[0], values[1], *instruction.params)


def _reduced(state: EngineState, values: list, flags: Flags) -> Array:
    return functions.reduce("logical_or", flags[0], state.instruction.params[1], state.keep)


def _selected(state: EngineState, values: list, flags: Flags) -> Array:
    return flags[0] | np.where(values[0] != 0, flags[1], flags[2])


def _scanned(state: EngineState, values: list, flags: Flags) -> Array:
    return np.logical_or.accumulate(_rows(flags[0]) | _rows(flags[1]) | flags[2].reshape(-1, 1), 1)


def _multiplied(state: EngineState, values: list, flags: Flags) -> Array:
    """Spread undefined elements through a matmul, where a defined zero cancels them."""
    counts = [(value != 0) | flag for value, flag in zip(values, flags, strict=True)]
    return (_matmul(state, flags[0], counts[1]) + _matmul(state, counts[0], flags[1])) > 0


def _pattern_selected(state: EngineState, values: list, flags: Flags) -> Array:
    return _pattern_select(state, flags[0], 0, values[2], *state.instruction.params) != 0


def _range_selected(state: EngineState, values: list, flags: Flags) -> Array:
    params = *state.instruction.params[:3], 0
    return _range_select(state, flags[0], *values[1:], *params)[0] > 0


def _searched(state: EngineState, values: list, flags: Flags) -> Array:
    groups = _snake(flags[0])[:, : state.instruction.params[0]].any(1).repeat(_GROUP)
    return groups.reshape(-1, *[1] * (len(state.shape) - 1))


def _transposed(state: EngineState, values: list, flags: Flags) -> Array:
    return _transpose(state, flags[0], *values[1:])


def _everywhere(state: EngineState, values: list, flags: Flags) -> Array:
    return np.ones((1,) * len(state.shape), bool)


def _nowhere(state: EngineState, values: list, flags: Flags) -> None:
    return None


def _missed(state: EngineState, values: list) -> Array:
    """Return where a gather's index lies outside its partition."""
    x, indices = values
    length = x[0].size
    beyond = np.tile(np.arange(length + _WIDEST_GATHER + 1) >= length, (len(x), 1))
    return _gathered(state, [x, np.minimum(indices.astype(np.int64), length)], [beyond])


def _not_found(state: EngineState, values: list) -> Array:
    x, wanted = (fp32(_rows(value)) for value in values)
    return ~(x[:, None, :] == wanted[:, :, None]).any(2)


class Operation(NamedTuple):
    compute: Callable[..., Any]
    spread: Callable[[EngineState, list, Flags], Array | None] = _each
    # Where the device leaves its result undefined.
    garbage: Callable[[EngineState, list], Array] | None = None


OPERATIONS = {
    "activation": Operation(_activation),
    "affine_select": Operation(_affine_select, _moved),
    "bn_aggr": Operation(_bn_aggr, _by_row),
    "bn_stats": Operation(_bn_stats, _by_row),
    "broadcast": Operation(_copy),
    "copy": Operation(_copy),
    "dma": Operation(_copy),
    "dropout": Operation(_dropout),
    "find_index8": Operation(_find_index8, _by_row, _not_found),
    "gather": Operation(_gather, _gathered, _missed),
    "iota": Operation(_iota),
    "local_gather": Operation(_local_gather, _gathered, _missed),
    "match_replace8": Operation(_match_replace8, lambda state, values, flags: flags[0]),
    "matmul": Operation(_matmul, _multiplied),
    "max8": Operation(_max8, _by_row),
    "memset": Operation(_fill),
    "print": Operation(_print, _nowhere),
    "rand": Operation(lambda state: state.random.random(state.shape, np.float32)),
    "range_select": Operation(_range_select, _range_selected),
    "reduce": Operation(_reduce, _reduced),
    "scan": Operation(_scan, _scanned),
    "seed": Operation(_seed, _nowhere),
    "select": Operation(_select, _selected),
    "shuffle": Operation(_shuffle, _moved),
    "tensor_scalar": Operation(_arithmetic),
    "tensor_scalar_reduce": Operation(_arithmetic_reduce),
    "tensor_tensor": Operation(_arithmetic),
    "transpose": Operation(_transpose, _transposed),
    # Since format 2.
    "cumulative": Operation(_cumulative, lambda state, _, flags: _scanned(state, [], [flags[0], *flags])),
    "define": Operation(_copy, _nowhere),
    "dequantize_mx": Operation(
        lambda state, *operands: microscaling.dequantize(*operands),
        lambda state, _, flags: microscaling.undefined_elements(*flags),
    ),
    "load_accumulators": Operation(_load_accumulators, _nowhere),
    "match8": Operation(lambda state, x, wanted: Bits(_match8(x, wanted, -1)[1]), _by_row),
    "nonzero": Operation(_nonzero, _by_row),
    "pattern": Operation(_pattern, _everywhere),
    "pattern_select": Operation(_pattern_select, _pattern_selected),
    "quantize_mx": Operation(
        lambda state, *operands: microscaling.quantize(*operands),
        lambda state, _, flags: microscaling.undefined_groups(flags[0]),
    ),
    "random_bits": Operation(_random_bits),
    "random_state": Operation(_random_state),
    "rank": Operation(lambda state, answers: Bits(np.asarray(dict(answers).get(state.rank, state.rank)))),
    "replace8": Operation(_replace8, lambda state, values, flags: flags[0]),
    "scalar": Operation(_scalar, _everywhere),
    "sequence_bounds": Operation(_sequence_bounds, _everywhere),
    "set_random_state": Operation(_set_random_state, _nowhere),
    "shared_indices": Operation(_shared_indices, _nowhere),
    "topk": Operation(_topk, _searched),
    "uniform": Operation(_uniform, _by_row),
}
