"""The workers of a job, and this process's place among them.

Whatever needs another worker goes through `group` or `exchange`, which so far serve a world of one.
"""

from collections.abc import Sequence

from localneuron import settings
from localneuron.errors import NotBuiltError

Groups = Sequence[Sequence[int]] | None


def world_size() -> int:
    return settings.WORLD_SIZE.get()


def global_ordinal() -> int:
    return settings.RANK.get()


def local_ordinal() -> int:
    return settings.LOCAL_RANK.get()


def local_process_count() -> int:
    return settings.LOCAL_WORLD_SIZE.get()


def host_index() -> int:
    return settings.GROUP_RANK.get() or 0


def is_master_ordinal(local: bool = True) -> bool:
    """By default each host has a master."""
    return (local_ordinal() if local else global_ordinal()) == 0


def check_size(size: int, origin: str) -> None:
    if size > 1:
        raise NotBuiltError(
            "Training in several processes is not built",
            cause=f"{origin} is {size}",
            fix="Run one worker.",
        )


def group(groups: Groups = None) -> list[int]:
    """The ranks that this worker's collective spans. `groups` divides the world; None leaves it whole."""
    check_size(world_size(), settings.WORLD_SIZE.name)
    everyone = list(range(world_size()))
    if not groups:
        return everyone
    is_nested = all(isinstance(ranks, Sequence) for ranks in groups)
    if not is_nested or sorted(rank for ranks in groups for rank in ranks) != everyone:
        raise ValueError(f"groups must be lists that hold each of the ranks {everyone} once, got {groups}")
    return next(list(ranks) for ranks in groups if global_ordinal() in ranks)


def exchange(payload: bytes) -> list[bytes]:
    """Every worker's payload, in rank order. It travels between hosts, so it works in a trial run too."""
    return [payload for _ in group()]
