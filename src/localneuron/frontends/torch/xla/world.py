"""The ranks of a job, and this process's rank, groups and visible cores."""

import os
from collections.abc import Sequence

from localneuron import settings
from localneuron.settings.declare import index_ranges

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
    """Whether this is rank 0 of its host, or with `local=False`, of the whole job."""
    return (local_ordinal() if local else global_ordinal()) == 0


def mesh(groups: Groups = None) -> Sequence[Sequence[int]]:
    """Check and return `groups`, which must partition the ranks. None means one group of all ranks."""
    everyone = list(range(world_size()))
    if not groups:
        return [everyone]
    is_nested = all(isinstance(ranks, Sequence) and ranks for ranks in groups)
    if not is_nested or sorted(rank for ranks in groups for rank in ranks) != everyone:
        raise ValueError(f"groups must be lists that hold each of the ranks {everyone} once, got {groups}")
    return [[int(rank) for rank in ranks] for ranks in groups]


def group(groups: Groups = None) -> list[int]:
    """Return the group that this rank is in."""
    return next((list(ranks) for ranks in mesh(groups) if global_ordinal() in ranks), [])


_NAME = settings.RT_VISIBLE_CORES.name


def get_visible_cores_list() -> list[int] | None:
    if not (text := os.environ.get(_NAME)):
        return None
    cores = [core for part in text.split(",") for span in index_ranges(part) for core in span]
    if len(set(cores)) < len(cores):
        raise ValueError(f"The ranges in {_NAME} overlap: {text}")
    return cores


def remap_visible_cores(local_rank: int, local_world_size: int) -> None:
    """Narrow `NEURON_RT_VISIBLE_CORES` to the one core of this worker."""
    cores = get_visible_cores_list() or []
    if not local_rank < len(cores) == local_world_size:
        raise ValueError(
            f"{_NAME} has the cores {cores}, so none for worker {local_rank} of {local_world_size}"
        )
    os.environ[_NAME] = str(cores[local_rank])
