"""Keep recorded graphs and their stages between runs, in a folder of the user's own."""

import copyreg
import hashlib
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

from localneuron.analysis import sizing
from localneuron.compiler import memory
from localneuron.compiler.cost import fusion, stages, tiling, timing

T = TypeVar("T")
_LONGEST_CHAIN = 50_000  # Pickle follows a graph from each node to its operands.

folder: Path | None = None


def _read_only(table: dict) -> MappingProxyType:
    return MappingProxyType(table)


copyreg.pickle(MappingProxyType, lambda table: (_read_only, (dict(table),)))  # A node's attributes.


def recorded(key: tuple, make: Callable[[], T]) -> T:
    """Return what `make` gave for this key in an earlier run, or call it."""
    if folder is None:
        return make()
    path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}.pickle"
    if path.exists():
        return pickle.loads(path.read_bytes())
    made = make()
    sys.setrecursionlimit(_LONGEST_CHAIN)
    path.write_bytes(pickle.dumps(made))
    return made


@cache
def _version() -> tuple:
    sources = [Path(module.__file__) for module in (fusion, stages, tiling, memory)]
    sources += sorted(Path(sizing.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(), timing.Workload._fields


def fused(key: tuple, make: Callable[[], T]) -> T:
    """Likewise, but only while the code that sizes decoders and fuses graphs stays the same."""
    return recorded((*key, _version()), make)
