"""Walk an operator's nested arguments and results. This is a faster subset of PyTorch's pytree."""

from collections.abc import Callable, Iterator
from typing import Any

_NESTED = frozenset({list, tuple, dict})


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind([map_leaves(function, x) if type(x) in _NESTED else function(x) for x in tree])
    if kind is dict:
        return {name: map_leaves(function, item) for name, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    kind = type(tree)
    if kind is list or kind is tuple or kind is dict:
        for item in tree.values() if kind is dict else tree:
            yield from leaves(item)
    else:
        yield tree


def plain(results: Any) -> Any:
    """Convert a named tuple of results to a plain tuple."""
    return tuple(results) if isinstance(results, tuple) else results
