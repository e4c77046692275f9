"""Where a cache's files are kept. Names are relative, with `/` between their parts."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from localneuron import settings
from localneuron.errors import HostError

MAX_FILE_BYTES = 2**31


class Stored(NamedTuple):
    nbytes: int
    modified: float


class Lock(NamedTuple):
    release: Callable[[], None]
    was_abandoned: bool  # Its last owner died while holding it.


class Store(Protocol):
    """Every method raises `HostError`, naming the location, if the storage fails."""

    location: str
    poll_seconds: float

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    def write(self, name: str, data: bytes) -> None:
        """A reader sees all of the file or none of it."""

    def touch(self, name: str) -> None:
        """Mark an empty file as used now, if the storage allows it."""

    def remove(self, name: str) -> None:
        """A missing file is no error."""

    def files(self, prefix: str, may_lag: bool = False) -> dict[str, Stored]:
        """The files, up to three parts deep, whose names start with `prefix`.

        With `may_lag` the cost does not grow with the cache, but a large one's newest files may be missing.
        """

    def try_lock(self, name: str) -> Lock | None:
        """None while a living process holds the lock."""

    def is_locked(self, name: str) -> bool: ...


def unusable(location: str, cause: str, fix: str) -> HostError:
    elsewhere = f"name another cache with {settings.COMPILE_CACHE_URL.name} or --cache_dir, or use --no_cache"
    return HostError(f"Cannot use the compile cache at {location}", cause=cause, fix=f"{fix}, {elsewhere}.")
