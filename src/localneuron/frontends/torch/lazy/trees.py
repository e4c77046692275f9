"""An operator's arguments and results: lists and tuples, nested."""

from collections.abc import Callable, Iterator
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind(map_leaves(function, item) for item in tree)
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
    """Named tuples of results as plain ones."""
    return tuple(results) if isinstance(results, tuple) else results
