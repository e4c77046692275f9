"""Lossy gradient compressors. Workers compress; a server expands, sums and compresses again.

A payload's length follows from the compressor and the number of values, so it can be checked on arrival.
"""

import json
import math
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache

import numpy as np

_MOST_LEVELS = {"linear": 32767, "natural": 127}
_CHOICES = {
    "compressor": ("onebit", "topk", "randomk", "dithering"),
    "scaling": (False, True),
    "partition": tuple(_MOST_LEVELS),
    "normalize": ("max", "l2"),
    "ef": (None, "vanilla"),
}


@dataclass(frozen=True)
class Compressor:
    """A compressor's options, named as in BytePS's `compression_params`."""

    compressor: str
    k: float | None = None
    scaling: bool = False
    seed: int = 0
    partition: str = "linear"
    normalize: str = "max"
    ef: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise ValueError(f"seed must be a whole number of 0 or more, not {self.seed!r}")
        k = self.k
        if self.compressor == "onebit":
            if k is not None:
                raise ValueError("onebit takes no k")
        elif not isinstance(k, int | float) or not 0 < k < 2**63 or (k >= 1 and k != int(k)):
            raise ValueError(f"{self.compressor} needs k, a count or a fraction below 1, not {k!r}")
        elif self.compressor == "dithering" and not 1 <= k <= (most := _MOST_LEVELS[self.partition]):
            raise ValueError(f"{self.partition} dithering needs k from 1 to {most} levels, not {k!r}")

    @cached_property
    def text(self) -> str:
        return json.dumps(asdict(self))

    @cached_property
    def _method(self) -> "_Method":
        return _METHODS[self.compressor](self)

    def payload_bytes(self, count: int) -> int:
        return self._method.payload_bytes(count)

    def is_valid(self, payload: np.ndarray, count: int) -> bool:
        return payload.size == self.payload_bytes(count) and self._method.is_valid(payload, count)

    @np.errstate(all="ignore")
    def pack(self, values: np.ndarray, key: int, round: int, sender: int) -> np.ndarray:
        pieces = self._method.pack(values.astype(np.float32, copy=False), (self.seed, key, round), sender)
        return np.concatenate([piece.reshape(-1).view(np.uint8) for piece in pieces])

    @np.errstate(all="ignore")
    def expand(self, payload: np.ndarray, count: int, key: int, round: int) -> np.ndarray:
        return self._method.expand(payload, count, (self.seed, key, round))


@lru_cache(maxsize=64)
def parse(text: str) -> Compressor:
    try:
        return Compressor(**json.loads(text))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


class ErrorFeedback:
    """Keeps what compression dropped from one sender's key, and adds it to the next values."""

    def __init__(self, key: int, sender: int) -> None:
        self._key, self._sender = key, sender
        self._residual: np.ndarray | None = None
        self._rate = 0.0

    @np.errstate(all="ignore")
    def pack(self, compressor: Compressor, values: np.ndarray, round: int, rate: float) -> np.ndarray:
        if compressor.ef is None:
            return compressor.pack(values, self._key, round, self._sender)
        values = values.astype(np.float32)
        if self._residual is not None:
            # Rescale the residual, which dates from the previous learning rate.
            values += self._residual * np.float32(self._rate / rate if rate and self._rate else 1)
        payload = compressor.pack(values, self._key, round, self._sender)
        values -= compressor.expand(payload, values.size, self._key, round)
        values[~np.isfinite(values)] = 0  # A loss scaler skips an overflowed step, so forget it here too.
        self._residual, self._rate = values, rate
        return payload


Seed = tuple[int, int, int]


class _Method:
    def __init__(self, options: Compressor) -> None:
        self.options, self.k = options, options.k or 1

    def payload_bytes(self, count: int) -> int:
        raise NotImplementedError

    def pack(self, values: np.ndarray, seed: Seed, sender: int) -> list[np.ndarray]:
        raise NotImplementedError

    def expand(self, payload: np.ndarray, count: int, seed: Seed) -> np.ndarray:
        raise NotImplementedError

    def is_valid(self, payload: np.ndarray, count: int) -> bool:
        return True

    def kept(self, count: int) -> int:
        return min(count, max(1, int(self.k * count if self.k < 1 else self.k)))


class _OneBit(_Method):
    """Sends a scale, and then each value's sign."""

    def payload_bytes(self, count: int) -> int:
        return 4 + math.ceil(count / 8)

    def pack(self, values: np.ndarray, seed: Seed, sender: int) -> list[np.ndarray]:
        scale = np.abs(values).mean() if self.options.scaling else 1
        return [np.array(scale, np.float32), np.packbits(values < 0)]

    def expand(self, payload: np.ndarray, count: int, seed: Seed) -> np.ndarray:
        signs = 1 - 2 * np.unpackbits(payload[4:], count=count).view(np.int8)
        return signs * payload[:4].view(np.float32)


class _TopK(_Method):
    """Sends the indices of the largest magnitudes, and then their values."""

    def payload_bytes(self, count: int) -> int:
        return 8 * self.kept(count)

    def pack(self, values: np.ndarray, seed: Seed, sender: int) -> list[np.ndarray]:
        dropped = values.size - self.kept(values.size)
        positions = np.argpartition(np.abs(values), dropped)[dropped:]
        return [positions.astype(np.uint32), values[positions]]

    def is_valid(self, payload: np.ndarray, count: int) -> bool:
        return bool((payload[: payload.size // 2].view(np.uint32) < count).all())

    def expand(self, payload: np.ndarray, count: int, seed: Seed) -> np.ndarray:
        positions, kept = np.split(payload, 2)
        values = np.zeros(count, np.float32)
        values[positions.view(np.uint32)] = kept.view(np.float32)
        return values


class _RandomK(_Method):
    """Sends only values. All senders draw the same indices, so the server's second pass loses nothing."""

    def payload_bytes(self, count: int) -> int:
        return 4 * self.kept(count)

    def _positions(self, count: int, seed: Seed) -> np.ndarray:
        return np.random.default_rng(seed).choice(count, self.kept(count), replace=False, shuffle=False)

    def pack(self, values: np.ndarray, seed: Seed, sender: int) -> list[np.ndarray]:
        return [values[self._positions(values.size, seed)]]

    def expand(self, payload: np.ndarray, count: int, seed: Seed) -> np.ndarray:
        values = np.zeros(count, np.float32)
        values[self._positions(count, seed)] = payload.view(np.float32)
        return values


class _Dithering(_Method):
    """Sends a norm, the signs, and a bit plane for each bit of the levels. Rounding is unbiased."""

    def __init__(self, options: Compressor) -> None:
        super().__init__(options)
        k = int(self.k)
        above_zero = np.arange(1, k + 1) / k if options.partition == "linear" else 2.0 ** np.arange(1 - k, 1)
        self._levels, self._bits = np.append(0, above_zero).astype(np.float32), k.bit_length()

    def payload_bytes(self, count: int) -> int:
        return 4 + (1 + self._bits) * math.ceil(count / 8)

    def pack(self, values: np.ndarray, seed: Seed, sender: int) -> list[np.ndarray]:
        sizes, levels = np.abs(values), self._levels
        is_max = self.options.normalize == "max"
        norm = np.array(sizes.max() if is_max else np.sqrt(np.square(sizes, dtype=float).sum()), np.float32)
        sizes /= norm or 1
        below = np.searchsorted(levels[1:-1], sizes, "right")
        draws = np.random.default_rng((*seed, sender)).random(values.size, np.float32)
        chosen = (below + (draws * np.diff(levels)[below] < sizes - levels[below])).astype(np.uint16)
        planes = [np.packbits(chosen >> bit & 1) for bit in range(self._bits)]
        return [norm, np.packbits(values < 0), *planes]

    def expand(self, payload: np.ndarray, count: int, seed: Seed) -> np.ndarray:
        negative, *planes = np.unpackbits(payload[4:].reshape(1 + self._bits, -1), axis=1, count=count)
        chosen = sum(plane.astype(np.uint16) << bit for bit, plane in enumerate(planes))
        sizes = self._levels.take(chosen, mode="clip") * payload[:4].view(np.float32)
        return np.where(negative, -sizes, sizes)


_METHODS = {"onebit": _OneBit, "topk": _TopK, "randomk": _RandomK, "dithering": _Dithering}
