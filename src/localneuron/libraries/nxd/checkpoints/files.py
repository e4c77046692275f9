"""Read and write each rank's checkpoint files. A save succeeds or fails on all ranks together."""

import os
import pickle
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from localneuron.errors import HostError, InputError
from localneuron.files import atomic_update, make_folder
from localneuron.frontends.torch.xla import nested, saving
from localneuron.libraries.nxd import grid, placement

_NAME = re.compile(r"dp_rank_(\d+)(?:_ep_rank_(\d+))?_tp_rank_(\d+)_pp_rank_(\d+)\.pt")


class MissingCheckpointError(InputError, FileNotFoundError, RuntimeError):
    """Has both of the types that NxD raises, depending on what is missing."""


class Degrees(NamedTuple):
    data: int
    expert: int
    tensor: int
    pipeline: int


def name_of(data: int, tensor: int, pipeline: int, expert: int | None = None) -> str:
    of_expert = "" if expert is None else f"_ep_rank_{expert:02d}"
    return f"dp_rank_{data:02d}{of_expert}_tp_rank_{tensor:02d}_pp_rank_{pipeline:02d}.pt"


def own_name(by_replica: bool = False) -> str:
    """Name this rank's file. A replica's rank implies its experts, so only the other files name those."""
    place = grid.current()
    expert = place.experts.rank() if place.expert_degree > 1 and not by_replica else None
    return name_of(
        place.replicas.rank() if by_replica else 0, place.tensor.rank(), place.pipeline.rank(), expert
    )


def degrees_in(folder: Path) -> Degrees:
    """Return the degrees that the file names show."""
    ranks = [
        tuple(map(int, match.groups("0")))
        for path in folder.glob("*.pt")
        if (match := _NAME.fullmatch(path.name)) and path.exists()
    ]
    if not ranks:
        raise MissingCheckpointError(
            f"No checkpoint in {folder}", cause=f"it has no file like {name_of(0, 0, 0)}"
        )
    return Degrees(*(max(column) + 1 for column in zip(*ranks, strict=True)))


def write(value: Any, path: Path, in_parts: bool = False) -> None:
    """Write one rank's file. `in_parts` chooses torch-xla's xser format, with a file for each tensor."""
    if placement.is_trial_run():
        value = nested.replace(value, torch.is_tensor, _zero_stride_zeros)
    folder = make_folder(saving.tensors_folder(path) if in_parts else path.parent)

    described: dict[int, dict[str, Any]] = {}

    def store(tensors: list[torch.Tensor]) -> list[saving.TensorReference]:
        for index, tensor in enumerate(tensors):
            described[index] = {"dtype": tensor.dtype, "shape": tensor.shape, "expert_model_parallel": False}
            saving.save(_compact([tensor])[0], saving.tensor_file(folder, index), master_only=False)
        return list(map(saving.TensorReference, range(len(tensors))))

    saving.save(
        nested.replace(value, torch.is_tensor, store if in_parts else _compact), path, master_only=False
    )
    if in_parts and _NAME.fullmatch(path.name):  # NxD's own `load_checkpoint` fails without this file.
        saving.save(described, f"{path}.info.pt", master_only=False)


def link(source: Path, target: Path) -> None:
    """Hard-link a file, or else copy it. That is safe, since no checkpoint file is written in place."""
    make_folder(target.parent)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def _zero_stride_zeros(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Replace device tensors by zeros that take no space, since a trial run's model may be huge."""
    return [x if x.is_cpu else torch.zeros((), dtype=x.dtype).expand(x.shape) for x in tensors]


def _compact(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy views, since saving one would save its whole storage."""
    return [x.clone() if x.is_cpu and x.untyped_storage().nbytes() > x.nbytes else x for x in tensors]


def read(path: Path, holds_objects: bool = False) -> Any:
    """Read a file of either format. Only one that `holds_objects` may run a pickle's code."""
    torch.serialization.add_safe_globals([saving.TensorReference])  # `torch_xla` needs it to stay.

    def load(file: Path | str, weights_only: bool = True) -> Any:
        try:
            return torch.load(file, "cpu", weights_only=weights_only)
        except FileNotFoundError:
            raise MissingCheckpointError(
                f"The checkpoint lacks {file}", cause="there is no such file"
            ) from None
        except (OSError, RuntimeError, EOFError, ValueError, LookupError, pickle.UnpicklingError) as error:
            cause = str(error).strip().partition("\n")[0][:200] or "it is cut short"
            raise InputError(f"Cannot read the checkpoint file {file}", cause=cause) from None

    def fetch(references: list[saving.TensorReference]) -> list[Any]:
        return [load(saving.tensor_file(saving.tensors_folder(path), each.tid)) for each in references]

    return nested.replace(
        load(path, not holds_objects), lambda x: isinstance(x, saving.TensorReference), fetch
    )


@contextmanager
def failing_together(stage: str, value: Callable[[], Any] = lambda: None) -> Iterator[list[Any]]:
    """End the block with a barrier, at which one rank's failure is raised on every rank.

    The list then holds each rank's `value`.
    """
    world, values = grid.current().world, list[Any]()
    try:
        yield values
    except (HostError, InputError) as error:
        world.gather_objects(stage, (f"{error.text}: {error.cause}", None))
        raise
    for rank, (failure, given) in enumerate(world.gather_objects(stage, (None, value()))):
        if failure:
            raise HostError(f"Rank {rank} could not save the checkpoint", cause=failure)
        values.append(given)


@contextmanager
def sharing(begin: Callable[[], AbstractContextManager[str]]) -> Iterator[str]:
    """Enter `begin()` on rank 0, give all ranks its result, and exit it once all have finished."""
    with ExitStack() as stack:
        name = ""
        with failing_together("checkpoint begun", lambda: name) as names:
            if grid.current().rank == 0:
                name = stack.enter_context(begin())
        with failing_together("checkpoint written"):
            yield names[0]
        with failing_together("checkpoint done"):
            stack.close()


@contextmanager
def joint_update(folder: Path, superseded: Callable[[], list[Path]]) -> Iterator[Path]:
    """Run one `atomic_update` that all the ranks write into."""

    @contextmanager
    def begin() -> Iterator[str]:
        with atomic_update(folder, superseded) as new:
            yield str(new.relative_to(folder))

    with sharing(begin) as name:
        yield folder / name
