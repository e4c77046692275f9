"""`_internal.neuron_utils`: give each worker of a node one of the cores in `NEURON_RT_VISIBLE_CORES`."""

import os

from localneuron import settings
from localneuron.settings.declare import index_ranges

_NAME = settings.RT_VISIBLE_CORES.name


def get_visible_cores_list() -> list[int] | None:
    if not (text := os.environ.get(_NAME)):
        return None
    cores = [core for part in text.split(",") for span in index_ranges(part) for core in span]
    if len(set(cores)) < len(cores):
        raise ValueError(f"The ranges in {_NAME} overlap: {text}")
    return cores


def remap_visible_cores(local_rank: int, local_world_size: int) -> None:
    cores = get_visible_cores_list() or []
    if not local_rank < len(cores) == local_world_size:
        raise ValueError(
            f"{_NAME} has the cores {cores}, so none for worker {local_rank} of {local_world_size}"
        )
    os.environ[_NAME] = str(cores[local_rank])
