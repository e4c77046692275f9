"""The tree of draft tokens that Medusa verifies.

`medusa_tree` lists its paths. `[0, 2]` is the first head's best token, followed by the second head's third.
"""

from typing import Any

import torch
from torch import Tensor

CANDIDATES = 10  # The tokens that each head proposes.


def fault_of(paths: Any, heads: int, length: int) -> str | None:
    """Say why `paths` is no tree of `length` nodes for so many heads, if it is none."""
    if not isinstance(paths, list | tuple) or not paths:
        return f"medusa_tree is {paths!r:.80}, which is not a list of paths"
    for path in paths:
        is_listed = isinstance(path, list | tuple) and 1 <= len(path) <= heads
        if not is_listed or not all(type(rank) is int and 0 <= rank < CANDIDATES for rank in path):
            return (
                f"medusa_tree holds {path!r:.80}, and a path is a list of 1 to num_medusa_heads={heads} "
                f"whole numbers below {CANDIDATES}"
            )
    known = {(), *map(tuple, paths)}
    if orphans := [path for path in paths if tuple(path[:-1]) not in known]:
        return f"medusa_tree holds {list(orphans[0])}, but not {list(orphans[0][:-1])}"
    if length != len(paths) + 1:
        return (
            f"medusa_speculation_length is {length}, and medusa_tree has {len(paths) + 1} nodes with its root"
        )
    return None


class Tree:
    """The nodes are numbered by depth. Node 0, the root, is the token that the model itself chose."""

    def __init__(self, paths: Any) -> None:
        self.paths = sorted([(), *map(tuple, paths)], key=lambda path: (len(path), path))
        self.ancestors = torch.tensor(
            [[path[: len(other)] == other for other in self.paths] for path in self.paths], dtype=torch.int32
        )

    def children(self, node: int) -> list[int]:
        return [number for number, path in enumerate(self.paths) if path and path[:-1] == self.paths[node]]

    def tokens(self, root: int, candidates: Tensor) -> list[int]:
        """Return each node's token, given `candidates` of [heads, ranks]."""
        ranked = candidates.tolist()
        return [root, *(ranked[len(path) - 1][path[-1] % len(ranked[0])] for path in self.paths[1:])]
