"""One save that all the ranks write into: it succeeds on all of them, or fails on all of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from localneuron.errors import HostError, InputError
from localneuron.files import atomic_update
from localneuron.libraries.nxd import grid


@contextmanager
def agreeing(stage: str, value: Callable[[], Any] = lambda: None) -> Iterator[list[Any]]:
    """A barrier at the block's end, at which one rank's failure to write is raised on every rank.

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
    """Rank 0 enters `begin()`, and leaves it once all have ended the block. Each rank gets its result."""
    with ExitStack() as stack:
        name = ""
        with agreeing("checkpoint begun", lambda: name) as names:
            if grid.current().rank == 0:
                name = stack.enter_context(begin())
        with agreeing("checkpoint written"):
            yield names[0]
        with agreeing("checkpoint done"):
            stack.close()


@contextmanager
def joint_update(folder: Path, superseded: Callable[[], list[Path]]) -> Iterator[Path]:
    """`atomic_update`, for all the ranks together."""

    @contextmanager
    def begin() -> Iterator[str]:
        with atomic_update(folder, superseded) as new:
            yield str(new.relative_to(folder))

    with sharing(begin) as name:
        yield folder / name
