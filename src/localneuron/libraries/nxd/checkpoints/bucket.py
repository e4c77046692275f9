"""Tagged checkpoints in S3, with NxD's keys.

S3 has no rename. So the ranks upload under a hidden prefix, and one PUT of the tag's `done` marker names that
prefix and commits the save. The objects are then copied to their own keys. Until that has ended, a load reads
them from the prefix, and if it is cut short the next save ends it.
"""

import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize
from pathlib import Path

from localneuron.compiler.cache.s3 import S3Store
from localneuron.errors import HostError
from localneuron.files import leaves, make_folder, temporary
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.checkpoints import files, folder
from localneuron.libraries.nxd.checkpoints.folder import BEGUN, DONE, OUR_FILES, Record

_SAVE_LOCK, _STAGED, _IN_USE = ".save.lock", "staged", "in_use.lock"

# For each URL, the tag that this process saved last and what ends its lease on it. The lease tells other jobs
# that this one would resume from there.
_leases: dict[str, tuple[str, Finalize]] = {}


def url_of(path: str | os.PathLike[str]) -> str | None:
    """Return the S3 URL that `path` names, if any. `Path` folds its two slashes into one."""
    match = re.fullmatch(r"s3://?(.*?)/*", os.fspath(path))
    return f"s3://{match[1]}" if match else None


def _unusable(location: str, cause: str, fix: str) -> HostError:
    return HostError(f"Cannot use the checkpoints at {location}", cause=cause, fix=f"{fix}.")


def _is_needed(name: str, of_all_replicas: bool) -> bool:
    """Whether this rank may read a file."""
    rank_file, own = re.search(r"dp_rank_.*?\.pt", name), files.own_name(by_replica=True)
    if not rank_file or (of_all_replicas and name.startswith("optim/") and own[own.index("_tp_") :] in name):
        return True
    return rank_file[0] in (files.own_name(), own)


class Bucket:
    """Checkpoints under an S3 prefix, with the interface of `Folder`."""

    def __init__(self, url: str) -> None:
        self.path, self._store = url, S3Store(url, _unusable)

    def _names(self, prefix: str) -> list[str]:
        return [name.removeprefix(f"{prefix}/") for name in self._store.files(f"{prefix}/")]

    def _record(self, tag: str) -> Record:
        return folder.parse_record(self._store.read(f"{tag}/{DONE}"))

    def records(self) -> dict[str, Record]:
        found = []
        for name, stored in self._store.files("").items():
            tag, _, rest = name.rpartition("/")
            if not tag or rest != DONE or not folder.belongs_here(tag, record := self._record(tag)):
                continue
            if record or self._store.read(f"{tag}/{BEGUN}"):
                found.append((record.get("sequence", 0), stored.modified, tag, record))
        return {tag: record for *_, tag, record in sorted(found)}

    def own_records(self) -> dict[str, Record]:
        return {tag: record for tag, record in self.records().items() if folder.is_ours(tag, record)}

    def _keys(self, tag: str, record: Record) -> dict[str, str]:
        """Map each of our files in a checkpoint to the key that holds it now."""
        keys = {name: f"{tag}/{name}" for name in self._names(tag) if OUR_FILES.fullmatch(name)}
        if not temporary.NAME.fullmatch(prefix := str(record.get(_STAGED))):
            return keys
        new = {
            name: f"{prefix}/new/{name}" for name in self._names(f"{prefix}/new") if OUR_FILES.fullmatch(name)
        }
        parts = {name.partition("/")[0] for name in new}
        return {name: key for name, key in keys.items() if name.partition("/")[0] not in parts} | new

    @contextmanager
    def opened(self, tag: str | None, of_all_replicas: bool = False) -> Iterator[Path]:
        """Download a checkpoint. Other ranks' files are left empty, and only show the job's degrees."""
        while True:
            tags = [] if tag else list(self.records())
            chosen = tag or "".join(tags[-1:])
            record = self._record(chosen) if chosen else {}
            if not chosen or not (keys := self._keys(chosen, record)):
                raise folder.missing(self.path, tag, list(self.records()))
            with tempfile.TemporaryDirectory(prefix="localneuron-s3-") as local:
                place = Path(local, Path(chosen).name)
                try:
                    for name, key in keys.items():
                        (make_folder((place / name).parent) / Path(name).name).touch()
                        if _is_needed(name, of_all_replicas):
                            self._store.download(key, place / name)
                except HostError:
                    if self._record(chosen) == record:
                        raise
                if self._record(chosen) == record:  # Else a save has replaced it meanwhile.
                    folder.check(place)
                    yield place
                    return

    @contextmanager
    def saving(self, tag: str, notes: Record) -> Iterator[Path]:
        with (
            files.sharing(lambda: self._update(tag, notes)) as prefix,
            tempfile.TemporaryDirectory(prefix="localneuron-s3-") as local,
        ):
            yield Path(local)
            if grid.current().rank == 0:
                self._store.write(f"{prefix}/new/{BEGUN}", b"1")
            for path in leaves(Path(local)):
                self._store.upload(path, f"{prefix}/new/{path.relative_to(local)}")

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        while not (lock := self._store.try_lock(name)):
            time.sleep(self._store.poll_seconds)
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _update(self, tag: str, notes: Record) -> Iterator[str]:
        prefix = temporary.new_name("save")
        with self._locked(f"{prefix}/lock"):
            yield prefix
            with self._locked(_SAVE_LOCK):
                self._finish_killed_saves()
                old, new = ({x.partition("/")[0] for x in self._names(at)} for at in (tag, f"{prefix}/new"))
                record = folder.next_record(self.records(), tag, notes, old, new) | {_STAGED: prefix}
                self._store.write(f"{prefix}/tag", tag.encode())
                self._store.write(f"{tag}/{DONE}", json.dumps(record).encode())
                self._finish(prefix)
                self._lease(tag)

    def _lease(self, tag: str | None) -> None:
        """Move this process's lease to `tag`, or end it."""
        if self.path in _leases and _leases[self.path][0] != tag:
            _leases.pop(self.path)[1]()
        if tag and self.path not in _leases and (lock := self._store.try_lock(f"{tag}/{_IN_USE}")):
            # Unlike `atexit`, this also runs when a spawned rank ends, and never in a forked child.
            _leases[self.path] = tag, Finalize(None, lock.release, exitpriority=0)

    def _finish_killed_saves(self) -> None:
        for prefix in {name.partition("/")[0] for name in self._store.files(".save.")}:
            # A save that has written its tag held the save lock, which we hold now, so it has died.
            if temporary.NAME.fullmatch(prefix) and (
                self._store.read(f"{prefix}/tag") or not self._store.is_locked(f"{prefix}/lock")
            ):
                self._finish(prefix)

    def _finish(self, prefix: str) -> None:
        """Copy a committed save's objects to their own keys, and delete the hidden prefix."""
        tag = (self._store.read(f"{prefix}/tag") or b"").decode()
        if tag and (record := self._record(tag)).get(_STAGED) == prefix:
            keys = self._keys(tag, record)
            for name in filter(OUR_FILES.fullmatch, set(self._names(tag)) - keys.keys()):
                self._store.remove(f"{tag}/{name}")
            for name, key in keys.items():
                if key != f"{tag}/{name}":
                    self._store.copy(key, f"{tag}/{name}")
            del record[_STAGED]
            self._store.write(f"{tag}/{DONE}", json.dumps(record).encode())
        for name in self._names(prefix):
            self._store.remove(f"{prefix}/{name}")

    def discard(self, tag: str) -> None:
        """Delete our objects of one of our checkpoints, unless it is another running job's newest."""
        if self.path in _leases and _leases[self.path][0] == tag:
            self._lease(None)
        with self._locked(_SAVE_LOCK):
            if folder.is_ours(tag, self._record(tag)) and not self._store.is_locked(f"{tag}/{_IN_USE}"):
                names = sorted(self._keys(tag, {}), key=lambda name: (name != DONE, name == BEGUN))
                for name in (*names, _IN_USE):
                    self._store.remove(f"{tag}/{name}")
