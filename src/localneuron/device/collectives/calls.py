"""The description of a collective call, which ranks compare to find mismatches."""

import hashlib
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from localneuron.errors import Source
from localneuron.graph.ir import Node

_TENSORS_NAMED = 3


class Call(NamedTuple):
    group: str  # The ranks that meet, as `spans` writes them.
    what: str
    digest: str  # Of all that the ranks must agree on, which `what` may abridge.
    line: str

    @property
    def is_point_to_point(self) -> bool:
        return self.what.startswith(("send ", "recv "))

    def __str__(self) -> str:
        among = "" if self.is_point_to_point else f" among ranks {self.group}"
        return f"{self.what}{among}, at {self.line}"


def spans(ranks: Iterable[int]) -> str:
    """Format numbers as ranges, such as `0-3, 6`."""
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    ends = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends)


def named(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}"


def line_of(source: Source | None) -> str:
    return str(source or "an unknown line")


def _options(node: Node, group: tuple[int, ...]) -> str:
    options = [
        str(value) if name == "combiner" else f"{name}={value}"
        for name, value in sorted(node.attrs.items())
        if name not in ("replica_groups", "split_count")
    ]
    if node.op == "collective_broadcast":
        options.append(f"from rank {group[0]}")
    elif node.op != "all_reduce" and group != tuple(sorted(group)):
        options.append(f"in the order {list(group)}")
    return ", ".join(options)


def of_node(node: Node, group: tuple[int, ...]) -> Call:
    name, types = f"{node.op}({_options(node, group)})", [x.type for x in node.operands]
    tensors = ", ".join(f"{type.dtype}{list(type.shape)}" for type in types[:_TENSORS_NAMED])
    if len(types) > _TENSORS_NAMED:
        elements = sum(type.size for type in types)
        tensors += f" and {len(types) - _TENSORS_NAMED} more, {elements:,} elements in all"
    digest = hashlib.blake2s(repr((name, types)).encode(), digest_size=8).hexdigest()
    return Call(spans(group), f"{name} of {tensors}", digest, line_of(node.source))


def of_rendezvous(tag: str, ranks: Iterable[int], source: Source | None) -> Call:
    """Describe a rendezvous. Its tag is shown in errors but, as on the device, never compared."""
    return Call(spans(ranks), f"rendezvous {str(tag)[:100]!r}", "rendezvous", line_of(source))
