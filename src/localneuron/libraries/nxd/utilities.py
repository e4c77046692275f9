"""Small helpers that NxD's examples import."""

import logging
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron.errors import LocalNeuronError
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.parallel_state import is_global_rank_zero
from localneuron.libraries.nxd.splits import divide
from localneuron.targets.chips import TARGETS


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    parts = tensor.split(divide(tensor.shape[-1], num_partitions), -1)
    return tuple(part.contiguous() for part in parts) if contiguous_split_chunks else parts


def get_padding_length(numerator: int, denominator: int) -> int:
    return -numerator % denominator


def requires_init_pg_override() -> bool:
    """Return False, since only PyTorch 2.0 needed an override."""
    return False


def is_torch_version_greater_than_2() -> bool:
    return True


class hardware(Enum):
    """`hardware(get_platform_target())` is the chip in use."""

    TRN1 = "trn1"
    TRN2 = "trn2"
    TRN3 = "trn3"

    @classmethod
    def _missing_(cls, value: object) -> "hardware | None":
        chip = TARGETS.get(str(value))
        return next((each for each in cls if chip and chip.runs_neffs_of(TARGETS[each.value])), None)


def is_pjrt_device() -> bool:
    return True


class EmbeddingUtility:
    @staticmethod
    def range_from_per_partition_vocab_size(
        per_partition_vocab_size: int, rank: int, world_size: int
    ) -> tuple[int, int]:
        return rank * per_partition_vocab_size, (rank + 1) * per_partition_vocab_size

    @staticmethod
    def range_from_global_vocab_size(global_vocab_size: int, rank: int, world_size: int) -> tuple[int, int]:
        share = divide(global_vocab_size, world_size)
        return rank * share, (rank + 1) * share


def get_batch_on_this_context_parallel_rank(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Keep this rank's tokens of each [batch, tokens] tensor."""
    group = grid.current().context
    return {
        key: group.local_shard(x, 1) if torch.is_tensor(x) and x.dim() > 1 else x for key, x in batch.items()
    }


@cache
def get_logger(name: str = "neuronx_distributed", rank0_only: bool = True) -> logging.Logger:
    logger, handler = logging.getLogger(name), logging.StreamHandler(sys.stdout)
    handler.setFormatter(
        logging.Formatter("[%(asctime)s %(levelname).1s %(filename)s:%(lineno)d] %(message)s")
    )
    handler.addFilter(lambda _: not rank0_only or is_global_rank_zero())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return logger


def exit_with(action: Callable[[], None]) -> None:
    """Run a command's `action`. If it raises one of our errors, print that and exit."""
    try:
        action()
    except LocalNeuronError as error:
        print(error, file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
