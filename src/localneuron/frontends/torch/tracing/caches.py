"""The caches that transformers' models return, as plain tensors. transformers itself is never imported."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

# In transformers 4, each of these has an item for each layer.
_PER_LAYER = "key_cache", "value_cache", "conv_states", "ssm_states"
_DEEPEST = 6


def is_cache(value: Any) -> bool:
    return any(kind.__name__.endswith(("Cache", "CacheLayer")) for kind in type(value).__mro__)


def cache_contents(cache: Any) -> tuple | dict[str, Any]:
    """A tuple of tensors for each layer, keys and values first, as older versions returned.

    A cache that is not laid out by layer gives its attributes that hold tensors, by name.
    """
    if hasattr(cache, "self_attention_cache"):
        parts = map(cache_contents, (cache.self_attention_cache, cache.cross_attention_cache))
        return tuple(own + cross for own, cross in itertools.zip_longest(*parts, fillvalue=()))
    if isinstance(getattr(cache, "layers", None), list):
        return tuple(_layer_contents(layer) for layer in cache.layers)
    if columns := [getattr(cache, name) for name in _PER_LAYER if hasattr(cache, name)]:
        rows = itertools.zip_longest(*(c.values() if isinstance(c, Mapping) else c for c in columns))
        return tuple(tuple(_held(row)) for row in rows)
    held = {name: tuple(_held(value)) for name, value in _attributes(cache).items()}
    return {name: found[0] if len(found) == 1 else found for name, found in held.items() if found}


def _layer_contents(layer: Any) -> tuple[Tensor, ...]:
    """Its counters are left out."""
    states = {"keys": None, "values": None, **_attributes(layer)}
    return tuple(x for x in _held(states) if x.is_floating_point())


def _attributes(value: Any) -> dict[str, Any]:
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def _held(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and is_cache(value):
        yield from _held(_attributes(value), depth - 1)
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _held(item, depth - 1)
