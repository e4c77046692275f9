"""A folder of tagged checkpoints. One is written under a hidden name, and gets its tag only when whole."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from localneuron.errors import HostError, InputError, NotBuiltError
from localneuron.files import atomic_write, make_folder
from localneuron.libraries.nxd.checkpoints.files import MissingCheckpointError

VERSION = 1
_BEGUN, _DONE = "checkpoint", "done"  # NxD's markers.
_PARTIAL, _REPLACED, _DISCARDED = ".nxd-partial", ".nxd-replaced", ".nxd-discarded"


def _record(checkpoint: Path) -> dict[str, Any]:
    """NxD's own marker holds no record."""
    try:
        record = json.loads((checkpoint / _DONE).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise NotBuiltError(f"Checkpoints at {path} are not built", cause="only local folders are")
        self.path = Path(path).expanduser()

    def _beside(self, tag: str, suffix: str) -> Path:
        place = self.path / tag
        return place.with_name(f".{place.name}{suffix}")

    def _place(self, tag: str) -> Path:
        """A save that was killed between its two renames has left the old checkpoint aside."""
        aside = self._beside(tag, _REPLACED)
        return aside if aside.is_dir() and not (self.path / tag).exists() else self.path / tag

    def tags(self) -> list[str]:
        """Of the whole checkpoints, oldest first."""
        names = [each.name for each in self.path.iterdir()] if self.path.is_dir() else []
        tags = {name[1 : -len(_REPLACED)] if name.endswith(_REPLACED) else name for name in names}
        whole = [
            tag
            for tag in tags
            if not tag.endswith((_PARTIAL, _DISCARDED)) and (self._place(tag) / _DONE).is_file()
        ]
        return sorted(whole, key=self._age)

    def _age(self, tag: str) -> tuple[int, int]:
        return _record(self._place(tag)).get("sequence", 0), (self._place(tag) / _DONE).stat().st_mtime_ns

    def find(self, tag: str | None) -> Path:
        """The newest, if no tag is given. A converter's output needs no markers."""
        tags = self.tags()
        known = f"its whole checkpoints are {', '.join(tags)}" if tags else "it holds no whole checkpoint"
        if not tag and not tags:
            raise MissingCheckpointError(f"Error: no checkpoint under directory {self.path}", cause=known)
        place = self._place(tag or tags[-1])
        if not place.is_dir():
            raise MissingCheckpointError(f"No checkpoint {tag} under {self.path}", cause=known)
        check(place)
        return place

    def partial(self, tag: str) -> Path:
        return self._beside(tag, _PARTIAL)

    def begin(self, tag: str) -> None:
        for suffix in (_PARTIAL, _DISCARDED):
            for stale in make_folder(self.partial(tag).parent).glob(f".*{suffix}"):
                shutil.rmtree(stale, ignore_errors=True)
        with atomic_write(make_folder(self.partial(tag)) / _BEGUN) as file:
            file.write(b"1")

    def commit(self, tag: str, kept: int | None = None) -> None:
        """What an earlier save under this tag wrote, and this one did not, stays."""
        new, old, tags = self.partial(tag), self._place(tag), self.tags()
        record = {"version": VERSION, "sequence": 1 + (self._age(tags[-1])[0] if tags else 0)}
        with atomic_write(new / _DONE) as file:
            file.write(json.dumps(record).encode())
        try:
            if old.is_dir():
                if not _is_unfinished(old):
                    carry_over(old, new)
                if old != (aside := self._beside(tag, _REPLACED)):
                    self._discard(aside)
                    old.rename(aside)
            new.rename(self.path / tag)
            self._discard(self._beside(tag, _REPLACED))
            for stale in self.tags()[:-kept] if kept and kept > 0 else ():
                self._discard(self._place(stale))
        except OSError as error:
            raise HostError(f"Cannot finish the checkpoint {self.path / tag}", cause=str(error)) from None

    def _discard(self, place: Path) -> None:
        if place.exists():
            shutil.rmtree(place.rename(place.with_name(f".{place.name}{_DISCARDED}")))


def link(source: str | Path, target: str | Path) -> None:
    """A copy, which shares its data where it can. No file of a checkpoint is ever written in place."""
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def carry_over(old: Path, new: Path) -> None:
    """What `new` lacks, but for the markers."""
    for entry in old.iterdir():
        if entry.name not in (_BEGUN, _DONE) and not (new / entry.name).exists():
            if entry.is_dir():
                shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=link)
            else:
                link(entry, new / entry.name)


@contextmanager
def replacing(shards: Path) -> Iterator[Path]:
    """A converter's folder of the ranks' files, which takes the place of `shards` once it is whole."""
    if foreign := [each.name for each in shards.glob("*") if "_tp_rank_" not in each.name]:
        raise InputError(
            f"Cannot replace {shards}",
            cause=f"{foreign[0]} in it is no rank's file",
            fix="Choose another --output_dir.",
        )
    new, old = (shards.with_name(f".{shards.name}{suffix}") for suffix in (_PARTIAL, _DISCARDED))
    for stale in (new, old):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        yield make_folder(new)
        if shards.exists():
            shards.rename(old)
        new.rename(shards)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _is_unfinished(checkpoint: Path) -> bool:
    return (checkpoint / _BEGUN).is_file() and not (checkpoint / _DONE).exists()


def check(checkpoint: Path) -> None:
    if _is_unfinished(checkpoint):
        raise MissingCheckpointError(
            f"The checkpoint {checkpoint} is incomplete",
            cause="its save began and never ended",
            fix="Load an earlier one. With no tag, the newest whole one is found.",
        )
    if (version := _record(checkpoint).get("version", VERSION)) != VERSION:
        raise InputError(
            f"The checkpoint {checkpoint} has version {version}",
            cause=f"this localneuron reads version {VERSION}",
        )
