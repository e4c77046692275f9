"""The table of lowerings.

A lowering takes its node's `Attributes` and then its operands, and gives a node or a list of them. Where the
graph is wrong it raises a ValueError, to which its caller adds the node's name.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from localneuron.graph.ir import Node
from localneuron.graph.types import ELEMENT_TYPES, is_float

Lowering = Callable[..., Node | Sequence[Node]]
Function = TypeVar("Function", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
MAX_PARTS = 2**16  # Of one operator's outputs, or of the copies that it is made of.

_REQUIRED: Any = object()
_TYPES = {numpy.name: name for numpy, name in ELEMENT_TYPES.items() if numpy.kind != "c"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def lowers(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Unbuilt(Exception):
    """A valid use of an operator that has no lowering."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise ValueError(rule)


def require_shape(x: Node, shape: Sequence[int], what: str) -> None:
    require(x.shape == tuple(shape), f"its {what} must have the shape {list(shape)}")


def require_floats(*operands: Node) -> None:
    require(len({x.dtype for x in operands}) == 1 and is_float(operands[0].dtype), "it takes one float type")


def dimension(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"the axis {axis} is out of range")
    return axis % rank


def _whole(text: str) -> int | None:
    if text == "None":
        return None
    require(re.fullmatch(r"[-+]?\d{1,12}L?", text), "")
    return int(text.removesuffix("L"))


def _wholes(text: str) -> list[int | None]:
    return [_whole(word) for word in re.findall(r"[^\s,()\[\]]+", text)]


class Attributes:
    """A node's parameters, which the JSON holds as printed Python values. "None" means the default."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def _parsed(self, name: str, parse: Callable[[str], Any], default: Any) -> Any:
        text = self._texts.get(name, "None").strip()
        if text == "None":
            require(default is not _REQUIRED, f"it has no {name}")
            return default
        try:
            return parse(text)
        except (ValueError, KeyError):
            raise ValueError(f"its {name} cannot be {text[:60]!r}") from None

    def __contains__(self, name: str) -> bool:
        return self._texts.get(name, "None").strip() != "None"

    def text(self, name: str, default: str = _REQUIRED) -> str:
        return self._parsed(name, str, default)

    def choice(self, name: str, choices: Mapping[str, Any], default: str = _REQUIRED) -> Any:
        text = self.text(name, default)
        require(text in choices, f"its {name} cannot be {text[:60]!r}")
        return choices[text]

    def one_of(self, name: str, words: str) -> str:
        """The attribute, which must be one of `words`. The first word is the default."""
        return self.choice(name, {word: word for word in words.split()}, words.split()[0])

    def flag(self, name: str, default: bool = False) -> bool:
        return self._parsed(name, lambda text: _TRUTH[text.lower()], default)

    def number(self, name: str, default: float = _REQUIRED) -> float:
        return self._parsed(name, float, default)

    def whole(self, name: str, default: int = _REQUIRED) -> int:
        return self._parsed(name, _whole, default)

    def count(self, name: str, default: int = _REQUIRED) -> int:
        require((value := self.whole(name, default)) > 0, f"its {name} must be above 0")
        return value

    def bounds(self, name: str) -> list[int | None]:
        return self._parsed(name, _wholes, [])

    def wholes(self, name: str) -> list[int]:
        values = self.bounds(name)
        require(None not in values, f"its {name} cannot hold None")
        return [value or 0 for value in values]

    def sizes(self, name: str, rank: int, default: int) -> list[int]:
        """A list with one number for each dimension, none of them below `default`."""
        values = self.wholes(name) or [default] * rank
        require(len(values) == rank, f"its {name} needs {rank} numbers")
        require(min(values, default=default) >= default, f"its {name} cannot hold less than {default}")
        return values

    def axis(self, name: str, rank: int, default: int = _REQUIRED) -> int:
        return dimension(self.whole(name, default), rank)

    def axes(self, name: str, rank: int) -> list[int]:
        axes = [dimension(axis, rank) for axis in self.wholes(name)]
        require(len(set(axes)) == len(axes), f"its {name} repeats a dimension")
        return axes

    def dtype(self, name: str = "dtype", default: str = "f32") -> str:
        return self._parsed(name, _TYPES.__getitem__, default)
